"""Pause an Airflow DAG run without holding a worker.

These are the names that DAGs import. Each loads on first use, because DAG files are parsed all day long, and
a DAG that has only a ``DelayOperator`` should not pay for the hook and the ledger.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_delay_provider.errors import DelayError as DelayError
    from airflow_delay_provider.flow import Debounce as Debounce
    from airflow_delay_provider.flow import Throttle as Throttle
    from airflow_delay_provider.hooks.delay import DelayHook as DelayHook
    from airflow_delay_provider.monitor.dag import monitor_dag as monitor_dag
    from airflow_delay_provider.operators.delay import DelayOperator as DelayOperator
    from airflow_delay_provider.operators.delayed_run import DelayedRunOperator as DelayedRunOperator
    from airflow_delay_provider.service.run_arguments import DelayedRun as DelayedRun
    from airflow_delay_provider.timing.window import Window as Window

__version__ = "0.4.0"

_MODULES = {
    "Debounce": "flow",
    "DelayError": "errors",
    "DelayHook": "hooks.delay",
    "DelayOperator": "operators.delay",
    "DelayedRun": "service.run_arguments",
    "DelayedRunOperator": "operators.delayed_run",
    "Throttle": "flow",
    "Window": "timing.window",
    "monitor_dag": "monitor.dag",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

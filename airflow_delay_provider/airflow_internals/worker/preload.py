"""Importing once, in the processes that fork workers, what each delay's launch would import for itself.

The plugin calls this as it is loaded. A forked worker inherits the modules, which saves it their import.
"""

import sys
from contextlib import suppress
from importlib import import_module

_FORKING_COMMANDS = {"scheduler", "dag-processor", "celery"}


def preload() -> None:
    # Anywhere else, such as in a task's own pod, this would slow down tasks that have no delay.
    if not _FORKING_COMMANDS.intersection(sys.argv[1:2]):
        return
    from airflow_delay_provider import settings

    import_module("airflow_delay_provider.operators.on_worker.pause")
    import_module("airflow_delay_provider.operators.on_worker.start_check")
    if settings.conn_id():
        for driver in ("mysql", "postgres"):
            with suppress(ImportError):
                import_module(f"airflow_delay_provider.airflow_internals.connections.{driver}")

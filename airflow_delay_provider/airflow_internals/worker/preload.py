"""Doing once, in the processes that fork workers, what each delay's launch would do for itself.

The plugin calls this as it is loaded. A forked worker inherits the imported modules and the compiled
patterns. Nothing here reads a Connection or opens the ledger.
"""

import sys
from contextlib import suppress
from importlib import import_module

_FORKING_COMMANDS = {"scheduler", "dag-processor", "celery"}


def preload() -> None:
    # Anywhere else, such as in a task's own pod, this would slow down tasks that have no delay.
    if not _FORKING_COMMANDS.intersection(sys.argv[1:2]):
        return
    import_module("airflow_delay_provider.operators.on_worker.pause")
    import_module("airflow_delay_provider.operators.on_worker.start_check")
    _import_drivers()
    _compile_patterns()


def _import_drivers() -> None:
    from airflow_delay_provider import settings

    if settings.conn_id():
        for driver in ("mysql", "postgres"):
            with suppress(ImportError):
                import_module(f"airflow_delay_provider.airflow_internals.connections.{driver}")


def _compile_patterns() -> None:
    """Read one time of each kind. A pattern is compiled at its first use, which takes milliseconds."""
    from datetime import UTC

    from airflow_delay_provider.errors import InvalidArgument
    from airflow_delay_provider.timing.durations import parse_duration
    from airflow_delay_provider.timing.moments import parse_moment
    from airflow_delay_provider.timing.time_of_day import parse_time_of_day

    # This is the last form of a length that is tried, so the patterns of the others are compiled too.
    parse_duration("1 day, 0:00:00", "duration", InvalidArgument)
    parse_moment("2031-03-04 09:00", UTC)
    parse_time_of_day("09:00")

"""The parts from which Airflow builds its commands, for those of ``airflow delays``.

Every ``airflow`` command loads this, and has loaded these modules already. If a name is gone, Airflow logs
that, and goes on without our commands.
"""

from airflow.cli.cli_config import (
    ARG_OUTPUT,
    ARG_VERBOSE,
    ARG_YES,
    DB_COMMANDS,
    ActionCommand,
    Arg,
    GroupCommand,
    lazy_load_command,
    positive_int,
    string_lower_type,
)
from airflow.utils.cli import suppress_logs_and_warning

__all__ = [
    "ARG_OUTPUT",
    "ARG_VERBOSE",
    "ARG_YES",
    "DB_COMMANDS",
    "ActionCommand",
    "Arg",
    "GroupCommand",
    "lazy_load_command",
    "positive_int",
    "string_lower_type",
    "suppress_logs_and_warning",
]

"""The ``airflow delays`` commands and their flags. Airflow finds them through ``provider_info``.

Most flags are made from the fields in ``commands``. Every ``airflow`` command loads this module, so it
imports little: ``handlers``, which does the work, is loaded only when a command runs.
"""

from typing import Any

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.interfaces.command_line import (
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
from airflow_delay_provider.cli.compounds import PARTS

_SHORT = {"dag_id": ("-d",)}
# The fields whose flags take something other than one text.
_FORMS: dict[str, dict[str, Any]] = {
    "ids": {"nargs": "+", "metavar": "ID"},
    "if_due_at": {"nargs": "+", "metavar": "TIME"},
    "data": {"metavar": "JSON", "help": "The data as JSON, or - to read it from stdin"},
}


def _arg(*flags: str, **options: object) -> Arg:
    return Arg(flags, **options)


def _flag(name: str, field: commands.Field, default: str | None = None) -> Arg:
    options: dict[str, Any] = {"help": field.takes.help, "required": field.is_required}
    if field.annotation is bool:
        options["action"] = "store_true"
    if default:
        options |= {"default": default, "help": f"{field.takes.help}. Default: {default}"}
    return _arg(*_SHORT.get(name, ()), f"--{name.replace('_', '-')}", **options | _FORMS.get(name, {}))


def _flags(command: Any, **defaults: str) -> list[Arg]:
    """Return a flag for each field of a command."""
    return [_flag(name, field, defaults.get(name)) for name, field in commands.fields_of(command).items()]


def _schedule_flags() -> list[Arg]:
    fields = commands.fields_of(commands.ScheduleRun)
    flags = [_flag(name, field) for name, field in fields.items() if name not in PARTS]
    flags.append(
        _arg("--debounce", action="store_true", help="Keep only the newest, as --if-waiting replace does")
    )
    for parts in PARTS.values():
        for part in parts.values():
            action = "store_true" if part.is_switch else "store"
            flags.append(_arg(part.flag, action=action, default=None, help=part.help))
    return flags


_OUTPUT = _arg(*ARG_OUTPUT.flags, **{**ARG_OUTPUT.kwargs, "type": string_lower_type})
_ASKS = (ARG_YES, _OUTPUT)
_ID = _arg("id", nargs="?", help="The delay's id, unless --key, --ids or --all is given")
_WAITING = _flags(commands.Where, status="waiting")
_LIST = (
    *_WAITING,
    _arg("--limit", type=positive_int(allow_zero=False), default=100, help="Default: 100. At most 10,000"),
    _arg("--offset", type=positive_int(allow_zero=True), default=0, help="How many to pass over"),
    _OUTPUT,
)
_EXPORT = (*_WAITING, _arg("--history", action="store_true", help="Print each line of their histories"))
_ACTION = (_ID, *_flags(commands.Action), *_ASKS)
_RESCHEDULE = (_ID, *_flags(commands.Reschedule), *_ASKS)
_SIGNAL = (_ID, *_flags(commands.Signal), *_ASKS)
_SCHEDULE = (*_schedule_flags(), _OUTPUT)
_HOLD = (*_flags(commands.PlaceHold), *_ASKS)
_RELEASE = (
    _arg("id", nargs="?", help="The hold's id, unless --key is given"),
    *_flags(commands.Release),
    *_ASKS,
)
_HOLDS = (
    _arg("--ended", action="store_true", help="Also list those that have ended"),
    *_flags(commands.WhichHolds),
    _OUTPUT,
)
_PURGE = (
    _arg("--older-than", metavar="AGE", help="How long ago they closed, such as 90d. Default: any age"),
    _arg("--dry-run", action="store_true", help="Count, and change nothing"),
    *_flags(commands.Where),
    *_ASKS,
)


def _command(name: str, summary: str, *args: Arg, function: str = "") -> ActionCommand:
    run = lazy_load_command(f"airflow_delay_provider.cli.handlers.{function or name}")
    return ActionCommand(name=name, help=summary, func=run, args=(*args, ARG_VERBOSE))


def _db_clean() -> ActionCommand:
    (args,) = (each.args for each in DB_COMMANDS if isinstance(each, ActionCommand) and each.name == "clean")
    run = lazy_load_command("airflow_delay_provider.cli.db_clean.db_clean")
    return ActionCommand(
        "db-clean", "Run `airflow db clean`, and spare the runs that have not ended", run, args
    )


def _hand_over() -> ActionCommand:
    run = lazy_load_command("airflow_delay_provider.cli.hand_over.hand_over")
    args = (_arg("--dry-run", action="store_true", help="Change nothing"), *_WAITING, *_ASKS, ARG_VERBOSE)
    return ActionCommand("hand-over", "Leave waiting delays to Airflow, to remove the provider", run, args)


def get_cli_commands() -> list[GroupCommand]:
    subcommands = [
        _command("migrate", "Create or upgrade the ledger's tables"),
        _command("check", "Check all that delays rely on, and exit with 1 on a fault", _OUTPUT),
        _command("list", "List delays, earliest deadline first", *_LIST, function="list_delays"),
        _command("export", "Print every match as CSV", *_EXPORT, function="export_delays"),
        _command("show", "Show a delay with its data and history", _arg("id", help="Its id"), _OUTPUT),
        _command("resume", "End waits now", *_ACTION),
        _command("reschedule", "Move deadlines", *_RESCHEDULE),
        _command("cancel", "Call delays off, so that what follows them never runs", *_ACTION),
        _command("signal", "Answer the delays that wait on a key", *_SIGNAL),
        _command("schedule", "Start a run of a DAG later", *_SCHEDULE),
        _command("hold", "Keep delays from firing for a time", *_HOLD),
        _command("release", "End a hold, or the holds of a key", *_RELEASE),
        _command("holds", "List the holds", *_HOLDS),
        _command("purge", "Delete closed delays and their history, by age or by filter", *_PURGE),
        _db_clean(),
        _hand_over(),
    ]
    return [GroupCommand(name="delays", help="See and steer delays", subcommands=subcommands)]

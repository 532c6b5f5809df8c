"""The commands and their arguments. Every ``airflow`` command loads this, so it imports little."""

from airflow.cli.cli_config import (
    ARG_OUTPUT,
    ARG_VERBOSE,
    ARG_YES,
    ActionCommand,
    Arg,
    GroupCommand,
    lazy_load_command,
    positive_int,
    string_lower_type,
)


def _arg(*flags: str, **options: object) -> Arg:
    return Arg(flags, **options)


_OUTPUT = _arg(*ARG_OUTPUT.flags, **{**ARG_OUTPUT.kwargs, "type": string_lower_type})
_ID = _arg("id", help="The delay's id")
_NARROWING = (
    _arg("--key", help="The delays with this key"),
    _arg("-d", "--dag-id", help="Only this DAG's delays"),
    _arg("--client-id", help="Only this tenant's delays"),
)
_ACTION = (_arg("--reason", help="Why, for the history"), ARG_YES, _OUTPUT)
_BY_ID_OR_KEY = (_arg("id", nargs="?", help="The delay's id, unless --key is given"), *_NARROWING, *_ACTION)
_LIST = (
    *_NARROWING,
    _arg("--status", default="waiting", help="waiting (default), overdue, executed, cancelled, error or all"),
    _arg("--due-from", metavar="TIME", help="Only deadlines from this time on"),
    _arg("--due-before", metavar="TIME", help="Only deadlines before this time"),
    _arg("--limit", type=positive_int(allow_zero=False), default=100, help="Default: 100. At most 10,000"),
    _arg("--offset", type=positive_int(allow_zero=True), default=0, help="How many to pass over"),
    _OUTPUT,
)
_RESCHEDULE = (
    _ID,
    _arg("--until", metavar="TIME", help="The new deadline, such as '2031-03-04 09:00'"),
    _arg("--delay-amount", metavar="NUMBER", help="The new deadline is this long from now"),
    _arg("--delay-unit", metavar="UNIT", help="seconds, minutes, hours or days"),
    _arg("--extend", action="store_true", help="Add the amount to the present deadline instead"),
    *_ACTION,
)
_PURGE = (
    _arg("--older-than", metavar="AGE", required=True, help="How long ago they closed, such as 90d"),
    _arg("--dry-run", action="store_true", help="Count them, and delete nothing"),
    ARG_YES,
    _OUTPUT,
)


def _command(name: str, summary: str, *args: Arg, function: str = "") -> ActionCommand:
    run = lazy_load_command(f"airflow_delay_provider.cli.commands.{function or name}")
    return ActionCommand(name=name, help=summary, func=run, args=(*args, ARG_VERBOSE))


def get_cli_commands() -> list[GroupCommand]:
    commands = [
        _command("migrate", "Create or upgrade the ledger's tables"),
        _command("check", "Check all that delays rely on, and exit with 1 on a fault", _OUTPUT),
        _command("list", "List delays, earliest deadline first", *_LIST, function="list_delays"),
        _command("show", "Show a delay with its data and history", _ID, _OUTPUT),
        _command("resume", "End a wait now", *_BY_ID_OR_KEY),
        _command("reschedule", "Move a deadline", *_RESCHEDULE),
        _command("cancel", "Call a delay off, so that what follows it never runs", *_BY_ID_OR_KEY),
        _command("purge", "Delete old, closed delays and their history", *_PURGE),
    ]
    return [GroupCommand(name="delays", help="See and steer delays", subcommands=commands)]

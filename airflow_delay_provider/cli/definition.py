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


def _timing(flag: str, what: str) -> tuple[Arg, ...]:
    return (
        _arg(flag, dest="moment", metavar="TIME", help=f"{what}, such as '2031-03-04 09:00'"),
        _arg("--duration", help="Or this long from now, such as 90s, 2h or '3 days'"),
        _arg("--delay-amount", metavar="NUMBER", help="Or this many of --delay-unit from now"),
        _arg("--delay-unit", metavar="UNIT", help="seconds, minutes, hours or days"),
    )


def _status(default: str | None = None) -> Arg:
    choices = "waiting, overdue, held, executed, cancelled, error or all"
    return _arg("--status", default=default, help=choices + (f". Default: {default}" if default else ""))


_OUTPUT = _arg(*ARG_OUTPUT.flags, **{**ARG_OUTPUT.kwargs, "type": string_lower_type})
_DAG = _arg("-d", "--dag-id", help="Only the delays that this DAG armed, or that start it")
_CLIENT = _arg("--client-id", help="Only this tenant's delays")
_PREFIX = _arg("--key-prefix", help="Only keys that begin with this")
_REASON = _arg("--reason", help="Why, for the history")
_DATA = _arg("--data", metavar="JSON", help="The data as JSON, or - to read it from stdin")
_DRY_RUN = _arg("--dry-run", action="store_true", help="Count, and change nothing")
_FILTER = (
    _arg("--key", help="The delays with this key"),
    _PREFIX,
    _DAG,
    _CLIENT,
    _arg("--target-dag-id", help="Only the delayed runs that start this DAG"),
    _arg("--run-id", help="Only the delays that this run armed"),
    _arg("--task-id", help="Only the delays that this task armed"),
    _arg("--due-from", metavar="TIME", help="Only deadlines from this time on"),
    _arg("--due-before", metavar="TIME", help="Only deadlines before this time"),
)
_LIST = (
    *_FILTER,
    _status("waiting"),
    _arg("--limit", type=positive_int(allow_zero=False), default=100, help="Default: 100. At most 10,000"),
    _arg("--offset", type=positive_int(allow_zero=True), default=0, help="How many to pass over"),
    _OUTPUT,
)
_ACTION = (
    _arg("id", nargs="?", help="The delay's id, unless --key or --all is given"),
    _arg("--all", action="store_true", help="Act on every match of the filter"),
    *(*_FILTER, _status(), _DRY_RUN, _REASON, ARG_YES, _OUTPUT),
)
_RESCHEDULE = (
    *_timing("--until", "The new deadline"),
    _arg("--extend", action="store_true", help="Add the length to the present deadline instead"),
    *_ACTION,
)
_SIGNAL = (
    _arg("--key", required=True, help="The key that the delays wait on"),
    *(_DATA, _DAG, _CLIENT, _REASON, ARG_YES, _OUTPUT),
)
_SCHEDULE = (
    _arg("--target-dag-id", required=True, help="The DAG to run"),
    _arg("--key", required=True, help="Names the run, so that a repeat does not double it"),
    _arg("--client-id", help="The tenant. Default: [delay] client_id"),
    _arg("--if-waiting", default="replace", help="replace (default), keep or add, if this key waits already"),
    *(*_timing("--at", "When to start it"), _DATA, _OUTPUT),
)
_HOLD = (_CLIENT, _DAG, _PREFIX, *_timing("--until", "When the hold ends"), _REASON, ARG_YES, _OUTPUT)
_HOLDS = (_arg("--ended", action="store_true", help="Also list those that have ended"), _OUTPUT)
_PURGE = (
    _arg("--older-than", metavar="AGE", help="How long ago they closed, such as 90d. Default: any age"),
    *(*_FILTER, _status(), _DRY_RUN, ARG_YES, _OUTPUT),
)


def _command(name: str, summary: str, *args: Arg, function: str = "") -> ActionCommand:
    run = lazy_load_command(f"airflow_delay_provider.cli.commands.{function or name}")
    return ActionCommand(name=name, help=summary, func=run, args=(*args, ARG_VERBOSE))


def get_cli_commands() -> list[GroupCommand]:
    commands = [
        _command("migrate", "Create or upgrade the ledger's tables"),
        _command("check", "Check all that delays rely on, and exit with 1 on a fault", _OUTPUT),
        _command("list", "List delays, earliest deadline first", *_LIST, function="list_delays"),
        _command(
            "export", "Print every match as CSV", *_FILTER, _status("waiting"), function="export_delays"
        ),
        _command("show", "Show a delay with its data and history", _arg("id", help="Its id"), _OUTPUT),
        _command("resume", "End waits now", *_ACTION),
        _command("reschedule", "Move deadlines", *_RESCHEDULE),
        _command("cancel", "Call delays off, so that what follows them never runs", *_ACTION),
        _command("signal", "Answer the delays that wait on a key", *_SIGNAL),
        _command("schedule", "Start a run of a DAG later", *_SCHEDULE),
        _command("hold", "Keep delays from firing for a time", *_HOLD),
        _command("release", "End a hold", _arg("id", help="The hold's id"), ARG_YES, _OUTPUT),
        _command("holds", "List the holds", *_HOLDS),
        _command("purge", "Delete closed delays and their history, by age or by filter", *_PURGE),
    ]
    return [GroupCommand(name="delays", help="See and steer delays", subcommands=commands)]

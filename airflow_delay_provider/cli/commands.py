"""What the commands do."""

import re
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any

from airflow.utils.cli import suppress_logs_and_warning

from airflow_delay_provider.cli.output import (
    FOR_PROGRAMS,
    inert,
    print_document,
    print_fields,
    print_records,
    tell,
)
from airflow_delay_provider.cli.records import COLUMNS, delay_record, event_record
from airflow_delay_provider.errors import DelayError, InvalidArgument, InvalidInput
from airflow_delay_provider.hooks.delay import DelayHook, Delays, read_filter, read_moment
from airflow_delay_provider.ledger import purging, queries
from airflow_delay_provider.ledger.model import Status, iso, utcnow
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.masking import masked
from airflow_delay_provider.service.lateness import overdue_before
from airflow_delay_provider.timing.amounts import span
from airflow_delay_provider.timing.durations import parse_duration
from airflow_delay_provider.timing.text import quote, tidy

Command = Callable[[Namespace], None]
MAX_LIMIT = 10_000
MAX_OFFSET = 1_000_000_000


def _command(run: Command) -> Command:
    # Airflow logs to stdout, which would spoil JSON and YAML.
    @suppress_logs_and_warning
    @wraps(run)
    def command(args: Namespace) -> None:
        try:
            run(args)
        except DelayError as error:
            raise SystemExit(inert(str(error))) from None

    return command


def _confirm(question: str) -> None:
    tell(f"{question} [y/N]")
    with suppress(EOFError, KeyboardInterrupt):
        if tidy(input()) in ("y", "yes"):
            return
    raise SystemExit("Nothing was changed. Answer yes, or pass --yes.")


def _print_delays(delays: Delays, output: str) -> None:
    print_records([delay_record(delay) for delay in delays], output, COLUMNS)


@_command
def migrate(args: Namespace) -> None:
    from airflow_delay_provider.ledger import migrations

    print("Migrated the ledger." if migrations.migrate(open_ledger()) else "The ledger is up to date.")


@_command
def check(args: Namespace) -> None:
    from airflow_delay_provider.service.health import findings

    records = [{"check": name, **finding._asdict()} for name, finding in findings()]
    print_records(records, args.output)
    if any(record["status"] == "fault" for record in records):
        raise SystemExit(1)


def _narrowing(args: Namespace) -> dict[str, Any]:
    return {"key": args.key, "dag_id": args.dag_id, "client_id": args.client_id}


@_command
def list_delays(args: Namespace) -> None:
    for flag, value, most in (("--limit", args.limit, MAX_LIMIT), ("--offset", args.offset, MAX_OFFSET)):
        if value > most:
            raise InvalidArgument(f"{flag} is {quote(value)}, over {most:,}. Give less.")
    status, due_before = tidy(args.status), args.due_before
    if status == "overdue":
        due_before = min(overdue_before(), utcnow() if due_before is None else read_moment(due_before))
    found = DelayHook().list(
        status={"all": None, "overdue": Status.WAITING}.get(status, args.status),
        due_from=args.due_from,
        due_before=due_before,
        limit=args.limit + 1,
        offset=args.offset,
        **_narrowing(args),
    )
    _print_delays(found[: args.limit], args.output)
    if len(found) > args.limit:
        tell(f"There are more. Pass --offset {args.offset + args.limit}.")
    elif not found:
        tell("No delay matches." + ("" if status == "all" else " --status all includes every status."))


@_command
def show(args: Namespace) -> None:
    hook = DelayHook()
    record = {**delay_record(hook.get(args.id)), "data": masked(hook.data(args.id))}
    history = [event_record(event) for event in hook.history(args.id)]
    if args.output in FOR_PROGRAMS:
        print_document({**record, "history": history}, args.output)
    else:
        print_fields(record)
        print()
        print_records(history, args.output)


def _name(delay_id: str) -> str:
    delay = DelayHook().get(delay_id)
    return f"delay {delay.id} ({delay.workflow_id}, {delay.delay_node_id}, due {iso(delay.scheduled_at)})"


def _steer(args: Namespace, verb: str, action: Callable[..., Delays]) -> None:
    where = _narrowing(args)
    if (args.id is None) == (args.key is None):
        raise InvalidArgument("give either a delay's id, or --key.")
    if not args.yes and args.id is not None:
        _confirm(f"{verb} {_name(args.id)}?")
    elif not args.yes:
        waiting = queries.count(open_ledger(), read_filter(status=Status.WAITING, **where))
        _confirm(f"{verb} every waiting delay with the key {args.key!r} ({waiting:,} now)?")
    changed = action(args.id, reason=args.reason, **where)
    _print_delays(changed, args.output)
    if not changed:
        tell("No waiting delay matches, so nothing was changed.")


@_command
def resume(args: Namespace) -> None:
    _steer(args, "Resume", DelayHook().resume)


@_command
def cancel(args: Namespace) -> None:
    _steer(args, "Cancel", DelayHook().cancel)


@_command
def reschedule(args: Namespace) -> None:
    if (args.until is None) == (args.delay_amount is None):
        raise InvalidArgument("give either --until, or --delay-amount and --delay-unit.")
    if not args.yes:
        _confirm(f"Reschedule {_name(args.id)}?")
    moved = DelayHook().reschedule(
        args.id,
        until=args.until,
        delay_amount=args.delay_amount,
        delay_unit=args.delay_unit,
        extend=args.extend,
        reason=args.reason,
    )
    _print_delays(moved, args.output)


def _read_age(text: str) -> timedelta:
    with suppress(InvalidInput):
        if amount_and_unit := re.fullmatch(r"([\d.,]+) ?([a-z]+)", tidy(text)):
            return span(*amount_and_unit.groups())
        if tidy(text).startswith("p") and (age := parse_duration(text, "age", InvalidArgument).total):
            return age
    raise InvalidArgument(
        f"--older-than is {quote(text)}, which is no clear age. Give a positive number of seconds, "
        "minutes, hours or days, up to 100 years: 90d, '12 hours' or P90D."
    )


@_command
def purge(args: Namespace) -> None:
    before = utcnow() - _read_age(args.older_than)
    count = purging.count_purgeable(open_ledger(), before)
    if count and not args.dry_run:
        if not args.yes:
            _confirm(f"Delete the delays that closed before {iso(before)} ({count:,}), with their history?")
        count = purging.purge(open_ledger(), before)
    result = {"closed_before": iso(before), "would_delete" if args.dry_run else "deleted": count}
    if args.output in FOR_PROGRAMS:
        print_document(result, args.output)
    else:
        print_fields(result)

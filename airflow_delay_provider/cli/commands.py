"""What the commands do."""

import getpass
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial, wraps
from typing import Any, cast

from airflow.utils.cli import suppress_logs_and_warning

from airflow_delay_provider.cli.output import (
    FOR_PROGRAMS,
    inert,
    print_document,
    print_fields,
    print_record,
    print_records,
    progress,
    tell,
)
from airflow_delay_provider.cli.records import COLUMNS, delay_records, plain
from airflow_delay_provider.errors import DelayError, InvalidArgument, InvalidData, InvalidInput
from airflow_delay_provider.ledger import purging, queries
from airflow_delay_provider.ledger.filters import EVERYTHING, Filter
from airflow_delay_provider.ledger.model import Delay, iso
from airflow_delay_provider.runtime import database
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.masking import masked
from airflow_delay_provider.service import actions, export, health, scheduling, views
from airflow_delay_provider.service.actions import Caller, Order
from airflow_delay_provider.service.inputs import (
    Where,
    default_zone,
    read_deadline,
    read_filter,
    read_id,
    read_length,
)
from airflow_delay_provider.timing.text import quote, tidy
from airflow_delay_provider.values import encode_data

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
            raise SystemExit(inert(masked(str(error)))) from None
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python would complain as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    return command


def _confirm(question: str) -> None:
    tell(f"{question} [y/N]")
    with suppress(EOFError, KeyboardInterrupt):
        if tidy(input()) in ("y", "yes"):
            return
    raise SystemExit("Nothing was changed. Answer yes, or pass --yes.")


def _caller() -> Caller:
    return Caller(f"system user {getpass.getuser()}")


def _filter(args: Namespace) -> Filter:
    given: Any = {name: getattr(args, name, None) for name in Where.__annotations__}
    return read_filter(open_ledger(), open_ledger().now(), **given)


def _deadline(args: Namespace, extend: bool = False) -> datetime | timedelta:
    if [args.moment, args.duration, args.delay_amount].count(None) != 2:
        raise InvalidArgument("give one of a time, --duration, or --delay-amount and --delay-unit.")
    length = {name: getattr(args, name) for name in ("duration", "delay_amount", "delay_unit")}
    return read_deadline(open_ledger().now(), until=args.moment, extend=extend, **length)


def _data(args: Namespace) -> Any:
    try:
        return None if args.data is None else json.loads(sys.stdin.read() if args.data == "-" else args.data)
    except (ValueError, RecursionError) as error:
        raise InvalidData(f"""--data is not JSON: {error}. Write it as '{{"approved": true}}'.""") from None


def _print_delays(delays: Iterable[Delay], output: str) -> None:
    print_records(delay_records(delays), output, COLUMNS)


@_command
def migrate(args: Namespace) -> None:
    from airflow_delay_provider.ledger import migrations

    print("Migrated the ledger." if migrations.migrate(open_ledger()) else "The ledger is up to date.")


@_command
def check(args: Namespace) -> None:
    records = [{"check": name, **masked(finding._asdict())} for name, finding in health.findings().items()]
    print_records(records, args.output)
    if any(record["status"] == "fault" for record in records):
        raise SystemExit(1)


@_command
def list_delays(args: Namespace) -> None:
    for flag, value, most in (("--limit", args.limit, MAX_LIMIT), ("--offset", args.offset, MAX_OFFSET)):
        if value > most:
            raise InvalidArgument(f"{flag} is {quote(value)}, over {most:,}. Give less.")
    where = _filter(args)
    found = queries.search(open_ledger(), where, limit=args.limit + 1, offset=args.offset)
    _print_delays(found[: args.limit], args.output)
    if len(found) > args.limit:
        tell(f"There are more. Pass --offset {args.offset + args.limit}.")
    elif not found:
        tell("No delay matches." + (" --status all includes every status." if where.status else ""))


@_command
def export_delays(args: Namespace) -> None:
    for text in export.as_csv(open_ledger(), _filter(args)):
        if sys.stdout.isatty():
            sys.stdout.write("\n".join(map(inert, text.removeprefix(export.BYTE_ORDER_MARK).split("\r\n"))))
        else:
            # The byte order mark promises UTF-8, whatever the locale is.
            sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


@_command
def show(args: Namespace) -> None:
    ledger = open_ledger()
    delay = queries.get(ledger, read_id(args.id))
    record = delay_records([delay])[0] | views.data(ledger, delay)
    history = [plain(views.of_event(event)) for event in views.history(ledger, delay)]
    if args.output in FOR_PROGRAMS:
        print_document({**record, "history": history}, args.output)
    else:
        print_fields(record)
        print()
        print_records(history, args.output)


def _what(where: Filter, count: int) -> str:
    if where.ids:
        delay = queries.get(open_ledger(), where.ids[0])
        return f"delay {delay.id} ({delay.workflow_id}, {delay.delay_node_id}, due {iso(delay.scheduled_at)})"
    return f"every delay {f'with the key {where.key!r}' if where.key else 'that matches'} ({count:,} now)"


def _steer(args: Namespace, order: Order) -> None:
    where, one = _filter(args), None if args.id is None else read_id(args.id)
    if one is not None:
        if where != Filter() or args.all:
            raise InvalidArgument("give either a delay's id, or --key or a filter, but not both.")
        where = Filter(ids=(one,))
    elif where.key is None and not args.all:
        raise InvalidArgument("give a delay's id, or --key. To act on every match of a filter, add --all.")
    steer = partial(actions.steer, open_ledger(), order, where, _caller(), every=args.all)
    if not (args.yes or args.dry_run):
        _confirm(f"{order.action.capitalize()} {_what(where, len(steer(dry_run=True).changed))}?")
    outcome = steer(dry_run=args.dry_run, progress=progress())
    if args.all:
        counted = {"would_change" if args.dry_run else "changed": len(outcome.changed)}
        print_record(counted | {"missed": dict(outcome.missed)}, args.output)
    else:
        actions.insist(outcome, one)
        _print_delays(outcome.changed, args.output)
        if args.dry_run:
            tell(f"This was a dry run, so nothing was changed. {len(outcome.changed):,} would change.")
        elif not outcome.changed:
            tell("No waiting delay matches, so none was changed.")
    if outcome.remembered:
        tell(f"The {order.action} is remembered for the runs that were triggered before it.")


@_command
def resume(args: Namespace) -> None:
    _steer(args, Order("resume", args.reason))


@_command
def cancel(args: Namespace) -> None:
    _steer(args, Order("cancel", args.reason))


@_command
def reschedule(args: Namespace) -> None:
    _steer(args, Order("reschedule", args.reason, _deadline(args, args.extend)))


@_command
def signal(args: Namespace) -> None:
    order = Order("signal", args.reason, signal_data=encode_data(_data(args)))
    _steer(Namespace(**vars(args), id=None, all=False, dry_run=False), order)


@_command
def schedule(args: Namespace) -> None:
    at, target = cast(datetime, _deadline(args)), args.target_dag_id.strip()
    run = scheduling.DelayedRun(
        dag_id=target, key=args.key, at=at, data=_data(args), client_id=args.client_id
    )
    team = database.teams_that_tasks_know().get(target)
    outcome, delay = scheduling.schedule_one(
        open_ledger(), run, default_zone(), _caller().actor, args.if_waiting, team
    )
    print_record({"outcome": outcome.value, **delay_records([delay])[0]}, args.output)


@_command
def hold(args: Namespace) -> None:
    matching = {name: getattr(args, name) for name in ("client_id", "dag_id", "key_prefix", "reason")}
    ends = cast(datetime, _deadline(args))
    if not args.yes:
        _confirm(f"Keep the matching delays from firing until {iso(ends)}?")
    placed = actions.hold(open_ledger(), _caller(), ends, **matching)
    print_record(plain(views.of_hold(placed)), args.output)


@_command
def release(args: Namespace) -> None:
    hold_id = read_id(args.id, "hold")
    if not args.yes:
        _confirm(f"Release hold {hold_id}, so that its delays that are due fire?")
    print_record(plain(views.of_hold(actions.release(open_ledger(), _caller(), hold_id))), args.output)


@_command
def holds(args: Namespace) -> None:
    found = actions.visible_holds(open_ledger(), EVERYTHING, ended=args.ended)
    print_records([plain(views.of_hold(each)) for each in found], args.output)
    if not found:
        tell("There is no hold.")


def _read_age(text: str) -> timedelta:
    # Who purges by "6m" means months, and would lose all but six minutes.
    if not re.search(r"^[^p].*(?<![a-z])m$", tidy(text)):
        with suppress(InvalidInput):
            return read_length(text)
    raise InvalidArgument(
        f"--older-than is {quote(text)}, which is no clear age. Give a positive number of seconds, "
        "minutes, hours or days, up to 100 years: 90d, '12 hours' or P90D."
    )


@_command
def purge(args: Namespace) -> None:
    ledger, where, now = open_ledger(), _filter(args), open_ledger().now()
    before = None if args.older_than is None else now - _read_age(args.older_than)
    if before is None and where == Filter():
        raise InvalidArgument("give --older-than, or a filter such as --client-id whose delays to erase.")
    purged = purging.purge(ledger, where, now, before, dry_run=True)
    if any(purged) and not args.dry_run:
        if not args.yes:
            _confirm(
                f"Delete the delays that closed before {iso(before or now)} ({purged.delays:,}) with their "
                f"history, remembered cancels and signals ({purged.notices:,}) and holds ({purged.holds:,})?"
            )
        purged = purging.purge(ledger, where, now, before, progress=progress())
    result = {
        "closed_before": iso(before or now),
        "would_delete" if args.dry_run else "deleted": purged.delays,
    }
    print_record(result | {"remembered": purged.notices, "holds": purged.holds}, args.output)
    if before is None and (left := queries.count(ledger, where) - (purged.delays if args.dry_run else 0)):
        tell(f"Some matches stay ({left:,}). Cancel those that wait, let their tasks end, and purge again.")

"""What each ``airflow delays`` command does. Airflow calls the function that ``definition`` names for it.

A handler reads its flags into a command, asks before a change, calls the service, and prints the answer.
"""

import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, cast

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.airflow_internals.metadata import airflow_db, dag_runs
from airflow_delay_provider.cli import compounds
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
from airflow_delay_provider.cli.printed import COLUMNS, delay_records, plain
from airflow_delay_provider.cli.steps import confirm, handler, read_filter, read_flags, system_user
from airflow_delay_provider.commands import Given, read_id
from airflow_delay_provider.errors import InvalidArgument, InvalidInput
from airflow_delay_provider.flow import read_length
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import EVERYTHING
from airflow_delay_provider.ledger.store.model import Delay, iso
from airflow_delay_provider.service import (
    actions,
    export,
    health,
    hold_commands,
    scheduling,
    views,
)
from airflow_delay_provider.service.action_reports import Report, raise_if_missed
from airflow_delay_provider.timing.text import quote, tidy

MAX_LIMIT = 10_000
MAX_OFFSET = 1_000_000_000


def _tell_of_repeat(repeat: bool) -> None:
    if repeat:
        tell("This request had come before, so nothing was changed again.")


def _print_delays(delays: Iterable[Delay], output: str) -> None:
    print_records(delay_records(delays), output, COLUMNS)


@handler
def migrate(args: Namespace) -> None:
    from airflow_delay_provider.ledger.store import migrations

    print("Migrated the ledger." if migrations.migrate(open_ledger()) else "The ledger is up to date.")


@handler
def check(args: Namespace) -> None:
    records = [{"check": name, **masked(finding._asdict())} for name, finding in health.findings().items()]
    print_records(records, args.output)
    if any(record["status"] == "fault" for record in records):
        raise SystemExit(1)


@handler
def list_delays(args: Namespace) -> None:
    for flag, value, most in (("--limit", args.limit, MAX_LIMIT), ("--offset", args.offset, MAX_OFFSET)):
        if value > most:
            raise InvalidArgument(f"{flag} is {quote(value)}, over {most:,}. Give less.")
    where = read_filter(args)
    found = queries.search(open_ledger(), where, limit=args.limit + 1, offset=args.offset)
    _print_delays(found[: args.limit], args.output)
    if len(found) > args.limit:
        tell(f"There are more. Pass --offset {args.offset + args.limit}.")
    elif not found:
        tell("No delay matches." + (" --status all includes every status." if where.status else ""))


@handler
def export_delays(args: Namespace) -> None:
    as_csv = export.history_as_csv if args.history else export.as_csv
    for text in as_csv(open_ledger(), read_filter(args)):
        if sys.stdout.isatty():
            sys.stdout.write("\n".join(map(inert, text.removeprefix(export.BYTE_ORDER_MARK).split("\r\n"))))
        else:
            # The byte order mark promises UTF-8, whatever the locale is.
            sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


@handler
def show(args: Namespace) -> None:
    ledger = open_ledger()
    delay = queries.get(ledger, read_id(args.id))
    record = delay_records([delay], with_work=True)[0] | views.data(ledger, delay)
    history = [plain(views.of_event(event)) for event in views.history(ledger, delay)]
    if args.output in FOR_PROGRAMS:
        print_document({**record, "history": history}, args.output)
    else:
        print_fields(record)
        print()
        print_records(history, args.output)


def _describe_matches(given: Given, count: int) -> str:
    """Say what an action is about to change, for the question before it."""
    if len(given.get("ids", ())) == 1:
        delay = queries.get(open_ledger(), given["ids"][0])
        return f"delay {delay.id} ({delay.workflow_id}, {delay.delay_node_id}, due {iso(delay.scheduled_at)})"
    key = given.get("key")
    return f"every delay {f'with the key {key!r}' if key else 'that matches'} ({count:,} now)"


def _confirmed(action: str, given: Given) -> Given:
    """Ask before an action. Return it held to what the question counted, unless it is to be remembered."""
    dry_run = actions.steer(open_ledger(), action, given | {"dry_run": True}, system_user())
    question = f"{action.capitalize()} {_describe_matches(given, len(dry_run.changed))}"
    if dry_run.can_be_remembered and "preview" not in given:
        confirm(f"{question}, and those that runs under way arm later?")
        return given
    confirm(f"{question}?")
    return {"preview": dry_run.preview} | given


def _tell_of_unchanged(report: Report, is_dry: bool) -> None:
    if is_dry:
        tell(f"This was a dry run, so nothing was changed. {len(report.changed):,} would change.")
        tell(f"To change no more than that, pass --preview {report.preview}.")
    elif report.missed:
        causes = ", ".join(f"{number:,} {cause}" for cause, number in report.missed.items())
        tell(f"These matches did not change: {causes}.")
    elif not report.changed:
        tell("No waiting delay matches, so none was changed.")


def _steer(action: str, command: Any, args: Namespace) -> None:
    one = None if args.id is None else read_id(args.id)
    given = commands.by_id(read_flags(command, args), one)
    if not given.keys() & {"ids", "key", "all"}:
        raise InvalidArgument("give a delay's id, or --key. To act on every match of a filter, add --all.")
    if not (args.yes or "dry_run" in given):
        given = _confirmed(action, given)
    report = actions.steer(open_ledger(), action, given, system_user(), progress=progress())
    _tell_of_repeat(report.repeat)
    is_dry = "dry_run" in given
    if "all" in given:
        # There may be millions, so they are only counted.
        counted = {"would_change" if is_dry else "changed": len(report.changed)}
        preview = {"preview": report.preview} if is_dry else {}
        print_record(
            {**counted, "missed": dict(report.missed), "repeat": report.repeat, **preview}, args.output
        )
    else:
        raise_if_missed(report, one)
        _print_delays(report.changed, args.output)
        _tell_of_unchanged(report, is_dry)
    if report.remembered:
        tell(f"The {action} is remembered for the runs that were triggered before it.")


@handler
def resume(args: Namespace) -> None:
    _steer("resume", commands.Action, args)


@handler
def cancel(args: Namespace) -> None:
    _steer("cancel", commands.Action, args)


@handler
def reschedule(args: Namespace) -> None:
    _steer("reschedule", commands.Reschedule, args)


@handler
def signal(args: Namespace) -> None:
    _steer("signal", commands.Signal, args)


def _print_booking(booking: scheduling.Booking, preview_id: str, output: str) -> None:
    record = {
        "outcome": booking.outcome.value,
        "scheduled_at": booking.delay and iso(booking.delay.scheduled_at),
        "would_change": [row.id for row in booking.changed],
        "preview": preview_id,
    }
    print_record(record, output)


@handler
def schedule(args: Namespace) -> None:
    given = read_flags(commands.ScheduleRun, args, **compounds.assembled(args))
    team = airflow_db.teams_that_tasks_know().get(given["target_dag_id"])
    if "dry_run" in given:
        _print_booking(*scheduling.preview_one(open_ledger(), given, system_user(), team), args.output)
        return
    outcome, delay_id, delay, repeat = scheduling.schedule_one(open_ledger(), given, system_user(), team)
    shown = delay_records([delay])[0] if delay else {"id": delay_id}
    print_record({"outcome": outcome.value, "repeat": repeat, **shown}, args.output)


def _hold_record(answer: hold_commands.HoldOutcome) -> dict[str, Any]:
    return plain(views.of_hold(answer.hold)) | {"repeat": answer.repeat}


@handler
def hold(args: Namespace) -> None:
    given = read_flags(commands.PlaceHold, args)
    if not args.yes:
        ends = cast(datetime, commands.deadline(given, open_ledger().now()))
        confirm(f"Keep the matching delays from firing until {iso(ends)}?")
    print_record(_hold_record(hold_commands.hold(open_ledger(), given, system_user())), args.output)


def _release_by_key(given: Given, args: Namespace) -> None:
    if not args.yes:
        count = len(hold_commands.visible(open_ledger(), EVERYTHING, given))
        confirm(f"Release every hold with the key {given['key']!r} ({count:,} now)?")
    released = hold_commands.release_by_key(open_ledger(), given, system_user())
    print_records([_hold_record(each) for each in released], args.output)
    if not released:
        tell("No hold in force has this key, so none was released.")


@handler
def release(args: Namespace) -> None:
    given = read_flags(commands.Release, args)
    hold_commands.check_release(args.id, given)
    if args.id is None:
        _release_by_key(given, args)
        return
    hold_id = read_id(args.id, "hold")
    if not args.yes:
        confirm(f"Release hold {hold_id}, so that its delays that are due fire?")
    released = hold_commands.release(open_ledger(), hold_id, given, system_user())
    print_record(_hold_record(released), args.output)


@handler
def holds(args: Namespace) -> None:
    which = read_flags(commands.WhichHolds, args)
    found = hold_commands.visible(open_ledger(), EVERYTHING, which, ended=args.ended)
    print_records([plain(views.of_hold(each)) for each in found], args.output)
    if not found:
        tell("There is no hold.")


def _read_age(text: str) -> timedelta:
    # Somebody who purges by "6m" probably means months, and would lose all but the last six minutes.
    # "PT6M" and "6min" are clear.
    ends_in_a_bare_m = re.search(r"^[^p].*(?<![a-z])m$", tidy(text))
    if not ends_in_a_bare_m:
        with suppress(InvalidInput):
            return read_length("--older-than", text)
    raise InvalidArgument(
        f"--older-than is {quote(text)}, which is no clear age. Give a positive number of seconds, "
        "minutes, hours or days, up to 100 years: 90d, '12 hours' or P90D."
    )


@handler
def purge(args: Namespace) -> None:
    ledger, where, now = open_ledger(), read_filter(args), open_ledger().now()
    before = None if args.older_than is None else now - _read_age(args.older_than)
    if before is None and not where.named:
        raise InvalidArgument("give --older-than, or a filter such as --client-id whose delays to erase.")
    erase = partial(purging.purge, ledger, where, now, before, oldest_live_run=dag_runs.oldest_live())
    purged = erase(dry_run=True)
    if not args.dry_run:
        if (purged.delays or purged.notices or purged.holds) and not args.yes:
            confirm(
                f"Delete the delays that closed before {iso(before or now)} ({purged.delays:,}) with their "
                f"history, remembered cancels and signals ({purged.notices:,}) and holds ({purged.holds:,})?"
            )
        purged = erase(progress=progress())
    result = {
        "closed_before": iso(before or now),
        "would_delete" if args.dry_run else "deleted": purged.delays,
    }
    print_record(result | {"remembered": purged.notices, "holds": purged.holds}, args.output)
    if before is None and (left := queries.count(ledger, where) - (purged.delays if args.dry_run else 0)):
        tell(f"Some matches stay ({left:,}). Cancel those that wait, let their tasks end, and purge again.")
    if purged.spared:
        tell(
            f"Some remembered cancels and signals stay ({purged.spared:,}), as a run could still meet them. "
            f"Purge again once the runs from before {iso(purged.spared_until or now)} have ended."
        )

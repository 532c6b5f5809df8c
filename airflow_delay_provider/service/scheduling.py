"""Scheduling delayed runs by key: in bulk from a task, or one at a time from anywhere."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo
from typing import Any, NamedTuple

from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import DelayConflict, InvalidArgument, InvalidInput
from airflow_delay_provider.ledger import booking, notices, queries, receipts
from airflow_delay_provider.ledger.booking import Booker, Entry
from airflow_delay_provider.ledger.database import BULK_SIZE, Ledger, Transaction, without_data
from airflow_delay_provider.ledger.model import Delay, Request
from airflow_delay_provider.ledger.series import CHANGING, Outcome
from airflow_delay_provider.service import callers, targets
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.lists import ListCall, Records, packed, record_of
from airflow_delay_provider.service.run_arguments import DelayedRun, ListReader, read_single

log = logging.getLogger(__name__)

# With one more row of 1 MiB, and escaped, this stays under MariaDB's default packet of 16 MiB.
_BATCH_CHARACTERS = 1_000_000
_LOG_EVERY = 5 * BULK_SIZE


def _set_apart(request: Request, named: Records) -> Request | None:
    """A key and a time name one run, so each further run with other data is a microsecond later."""
    record = packed(f"{booking.identity(request)} {request.stated_at}", request.continuation_data)
    if named.find(record) == record:
        return None
    at = request.scheduled_at + named.count(record) * receipts.MICROSECOND
    named.add(record)
    return request._replace(scheduled_at=at, stated_at=at)


def _batches(
    ledger: Ledger, runs: Iterable[DelayedRun], reader: ListReader
) -> Iterator[dict[int, list[tuple[Entry, bytes]]]]:
    """Yield the runs with their records. Within a batch, a key that repeats goes into a later round."""
    checked, named = set(), Records()
    rounds: dict[int, list[tuple[Entry, bytes]]] = defaultdict(list)
    repeats: Counter[object] = Counter()
    characters, done, now = 0, 0, ledger.now()
    for number, run in enumerate(runs, 1):
        try:
            request, rule = entry = reader.read(run, now)
            record = record_of(request, rule, is_stated=run.at is not None)
            turn = 0
            if rule.is_additive:
                if rule.is_stated and not rule.collect:
                    if (apart := _set_apart(request, named)) is None:
                        continue
                    entry = apart, rule
                turn = repeats[booking.identity(request)] = repeats[booking.identity(request)] + 1
            elif (earlier := named.find(record)) is None:
                named.add(record)
            elif earlier == record:
                continue
            else:
                raise InvalidArgument(
                    f"the key {request.key!r} is named twice, with different times or data. "
                    "Name it once, or pass if_waiting='add'."
                )
        except InvalidInput as error:
            raise type(error)(
                f"run number {number:,}: {error.detail} The first {done:,} are scheduled."
            ) from None
        if request.target_dag_id not in checked:
            targets.require_startable(ledger, str(request.target_dag_id))
            checked.add(request.target_dag_id)
        rounds[turn].append((entry, record))
        characters += len(request.continuation_data)
        if number - done >= BULK_SIZE or characters > _BATCH_CHARACTERS:
            yield rounds
            rounds, repeats, characters, done, now = defaultdict(list), Counter(), 0, number, ledger.now()
        if number % _LOG_EVERY == 0:
            log.info("Read %d runs so far.", number)
    yield rounds


def schedule_runs(
    ledger: Ledger,
    caller: Caller,
    runs: Iterable[DelayedRun],
    zone: tzinfo,
    if_waiting: str = "replace",
    cancel_missing: bool = False,
    request_id: str | None = None,
) -> int:
    """Schedule the runs that a task names. Return how many were armed or replaced."""
    assert caller.attempt
    call, counts = ListCall(ledger, caller, request_id), Counter[Outcome]()
    for rounds in _batches(ledger, runs, ListReader(zone, if_waiting)):
        for _, entries in sorted(rounds.items()):
            results = call.write(entries)
            counts.update(outcome for outcome, _ in results)
            new = [row for outcome, row in results if row and outcome in CHANGING]
            notices.collect(ledger, new, entries[0][0][0].created_at)
    cancelled = 0
    if not call.is_repeat(cancel_missing) and cancel_missing:
        ticket = callers.ticket(ledger, "cancel_missing", {}, caller)
        first, _ = receipts.once(ledger, ticket, 0, lambda _: {"at": ledger.now().isoformat()})
        asked_at = datetime.fromisoformat(first["at"])
        cancelled = booking.cancel_missing(ledger, caller.attempt, call.has_named, asked_at)
    call.close(cancel_missing)
    log.info(
        "Armed %d runs, replaced %d, left %d as they were, and cancelled %d that were missing.",
        *(
            counts[Outcome.ARMED],
            counts[Outcome.REPLACED],
            counts[Outcome.SAME] + counts[Outcome.KEPT],
            cancelled,
        ),
    )
    return call.changed


class Scheduled(NamedTuple):
    """``delay`` is empty if it has been purged. So is ``id``, unless this request had armed it."""

    outcome: Outcome
    id: int | None
    delay: Delay | None
    repeat: bool


def schedule_one(ledger: Ledger, given: Given, caller: Caller, team: str | None = None) -> Scheduled:
    """Schedule a run that no task asks for. It counts as a delay of its target."""
    now, target = ledger.now(), given["target_dag_id"]
    request, rule, content = read_single(given, caller.actor, now)
    by, ticket = (
        Booker.outsider(caller.actor, target, team),
        callers.ticket(ledger, "schedule", content, caller),
    )
    # A repeat gets its answer, whatever has become of the target.
    if not (ticket and receipts.find(ledger, ticket.name, 0)):
        draft = Delay(id=0, **without_data(by.columns | request.columns()))
        targets.require_startable(ledger, target, draft.output(request.continuation_data))

    def book(tx: Transaction) -> dict[str, Any]:
        ((outcome, row),) = booking.book(tx, by, [(request, rule)])
        if row and row.late_cancel and not row.late_cancel.supersedes:
            raise DelayConflict(
                f"delay {row.id} has this time, and was cancelled just as its run was being started. "
                "Send this again in a moment, when it is known whether that run has begun."
            )
        return {"outcome": outcome, "id": row and row.id}

    answer, repeat = receipts.once(ledger, ticket, 0, book)
    found = notices.collect(ledger, queries.get_many(ledger, [answer["id"]] if answer["id"] else []), now)
    return Scheduled(Outcome(answer["outcome"]), answer["id"], next(iter(found), None), repeat)

"""Scheduling delayed runs by key: in bulk from a task, or one at a time from anywhere."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import DelayConflict, InvalidArgument, InvalidInput
from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.keys import rivals, runs_by_key, series
from airflow_delay_provider.ledger.keys.runs_by_key import Booker
from airflow_delay_provider.ledger.keys.series import CHANGING, Outcome, Rule
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import BULK_SIZE, Ledger, Transaction, without_data
from airflow_delay_provider.ledger.store.model import Delay, DelayRequest, Status
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service import callers, previews, targets
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.list_retries import ListCall, ListedRun
from airflow_delay_provider.service.run_arguments import DelayedRun, ListReader, read_single
from airflow_delay_provider.service.run_records import Records, also_asking, packed, record_of

log = logging.getLogger(__name__)

# With one more row of 1 MiB, and escaped, this stays under MariaDB's default packet of 16 MiB.
_BATCH_CHARACTERS = 1_000_000
_LOG_EVERY = 5 * BULK_SIZE


def _is_named_first(run: ListedRun, given: DelayedRun, named: Records) -> bool:
    """Note a run among those of its list. Tell if it is new there, and refuse it if it contradicts one."""
    request, rule, record = run
    if not rule.is_additive:
        problem = "twice, with different times or data. Name it once, or give each run its own key."
        if given.time_of_day is not None or given.lookback is not None:
            # Released records leave these two out, and how a record is made must never change.
            record = also_asking(record, f"{given.time_of_day} {request.options.lookback}")
    elif series.has_identity(rule):
        record = packed(f"{runs_by_key.series_of(request)} {request.stated_at}", request.continuation_data)
        problem = (
            "twice for one time, with different data. A key and a time are one run: give each its own key."
        )
    else:
        # Each item of a digest counts, and so does each added run that states no time.
        return True
    earlier = named.find(record)
    if earlier is None:
        named.add(record)
    elif earlier != record:
        raise InvalidArgument(f"the key {request.key!r} is named {problem}")
    return earlier is None


def _in_rounds(batch: Iterable[ListedRun]) -> Iterable[list[ListedRun]]:
    """Split a batch so that no round has two runs of one series, and those of a series keep their order."""
    rounds: dict[int, list[ListedRun]] = defaultdict(list)
    runs_so_far: dict[runs_by_key.Series, int] = defaultdict(int)
    for run in batch:
        its_series = runs_by_key.series_of(run.request)
        rounds[runs_so_far[its_series]].append(run)
        runs_so_far[its_series] += 1
    return rounds.values()


def _read_in_rounds(
    ledger: Ledger, runs: Iterable[DelayedRun], reader: ListReader
) -> Iterator[list[ListedRun]]:
    """Read and check the runs a batch at a time, and yield what can be written in one transaction."""
    checked_targets, named = set(), Records()
    batch: list[ListedRun] = []
    characters, done, now = 0, 0, ledger.now()
    for number, given in enumerate(runs, 1):
        try:
            request, rule = reader.read(given, now)
            run = ListedRun(request, rule, record_of(request, rule, given))
            if not _is_named_first(run, given, named):
                continue
        except InvalidInput as error:
            where = f"run number {number:,}: {error.detail} The first {done:,} are scheduled."
            raise type(error)(where) from None
        if request.target_dag_id not in checked_targets:
            targets.require_startable(ledger, str(request.target_dag_id))
            checked_targets.add(request.target_dag_id)
        batch.append(run)
        characters += len(request.continuation_data)
        if number - done >= BULK_SIZE or characters > _BATCH_CHARACTERS:
            yield from _in_rounds(batch)
            batch, characters, done, now = [], 0, number, ledger.now()
        if number % _LOG_EVERY == 0:
            log.info("Read %d runs so far.", number)
    yield from _in_rounds(batch)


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
    for one_round in _read_in_rounds(ledger, runs, ListReader(zone, if_waiting, cancel_missing)):
        results = call.write(one_round)
        counts.update(outcome for outcome, _ in results)
        new = [row for outcome, row in results if row and outcome in CHANGING]
        notices.collect(ledger, new, one_round[0].request.created_at)

    cancelled = 0
    if not call.is_repeat(cancel_missing) and cancel_missing:
        ticket = callers.ticket(ledger, "cancel_missing", {}, caller)
        first, _ = receipts.once(ledger, ticket, 0, lambda _: {"at": ledger.now().isoformat()})
        asked_at = datetime.fromisoformat(first["at"])
        cancelled = runs_by_key.cancel_missing(ledger, caller.attempt, call.has_named, asked_at)
    call.close(cancel_missing)
    log.info(
        "Armed %d runs, replaced %d, updated %d, left %d as they were, and cancelled %d that were missing.",
        counts[Outcome.ARMED],
        counts[Outcome.REPLACED],
        counts[Outcome.UPDATED],
        counts[Outcome.SAME] + counts[Outcome.KEPT],
        cancelled,
    )
    return call.changed


class Scheduled(NamedTuple):
    """``delay`` is empty if it has been purged. So is ``id``, unless this request had armed it."""

    outcome: Outcome
    id: int | None
    delay: Delay | None
    repeat: bool


class Booking(NamedTuple):
    """What one request does to the runs of its target that have its key.

    :param delay: The run that then answers for the request, unless it has been purged.
    :param changed: The earlier runs that it moves, updates or cancels, as they were before.
    :param untouched: Those that go on waiting as they are, such as a task's or another client's.
    """

    outcome: Outcome
    delay: Delay | None
    changed: list[Delay]
    untouched: list[Delay]


def _require_startable(ledger: Ledger, by: Booker, request: DelayRequest) -> None:
    draft = Delay(id=0, **without_data(by.columns | request.columns()))
    targets.require_startable(ledger, str(request.target_dag_id), draft.output(request.continuation_data))


def _book_and_compare(tx: Transaction, by: Booker, request: DelayRequest, rule: Rule) -> Booking:
    """Book a run, and find out what that has changed by reading the key's runs before and after."""
    rivals.take_turn(tx, by.dag_id, by.task_id, [request.key])
    of_key = Filter(key=request.key, target_dag_id=request.target_dag_id)
    can_change = of_key.column("status").in_([Status.WAITING.value, Status.ERROR.value])
    ids = [
        delay_id for (delay_id,) in tx.read(sa.select(delays.c.id).where(*of_key.conditions(), can_change))
    ]
    before = tx.lock(ids)
    ((outcome, delay),) = runs_by_key.book(tx, by, [(request, rule)])

    after = {row.id: row for row in tx.lock(ids)}
    # New data alone shows in no field of the row.
    updated_id = delay.id if delay and outcome is Outcome.UPDATED else None
    changed = [row for row in before if row != after[row.id] or row.id == updated_id]
    changed_ids = {row.id for row in changed}
    untouched = [row for row in before if row.is_waiting and row.id not in changed_ids]
    return Booking(outcome, delay, changed, untouched)


def _book_as_shown(
    tx: Transaction, by: Booker, request: DelayRequest, rule: Rule, preview_id: str
) -> Booking:
    shown, booking = previews.load(tx, preview_id), _book_and_compare(tx, by, request, rule)
    if booking.outcome != shown.outcome or not all(map(shown.shows, booking.changed)):
        raise DelayConflict(
            "the runs with this key have changed since the preview, so nothing was scheduled."
        )
    return booking


def preview_one(ledger: Ledger, given: Given, caller: Caller, team: str | None = None) -> tuple[Booking, str]:
    """Do what ``schedule_one`` would, and roll it back. Return that, and the id of its preview."""
    now, by = ledger.now(), Booker.outsider(caller.actor, given["target_dag_id"], team)
    request, rule, _ = read_single(given, caller.actor, now)
    _require_startable(ledger, by, request)

    def book(tx: Transaction) -> Booking:
        booking = _book_and_compare(tx, by, request, rule)
        return booking._replace(delay=booking.delay and notices.apply(tx, [booking.delay], now)[0])

    booking = previews.rehearse(ledger, book)
    preview = previews.Preview(booking.outcome)
    preview.add(booking.changed)
    return booking, previews.save(ledger, preview)


def schedule_one(ledger: Ledger, given: Given, caller: Caller, team: str | None = None) -> Scheduled:
    """Schedule a run that no task asks for. It counts as a delay of its target."""
    now, by = ledger.now(), Booker.outsider(caller.actor, given["target_dag_id"], team)
    request_id = given.get("request_id")
    is_repeat = bool(request_id and receipts.find(ledger, caller.name_of("schedule", request_id), 0))
    request, rule, content = read_single(given, caller.actor, now, is_repeat)
    ticket = callers.ticket(ledger, "schedule", content, caller)
    # A repeat gets its answer, whatever has become of the target.
    if not is_repeat:
        _require_startable(ledger, by, request)

    def book(tx: Transaction) -> dict[str, Any]:
        if "preview" in given:
            outcome, row, *_ = _book_as_shown(tx, by, request, rule, given["preview"])
        else:
            ((outcome, row),) = runs_by_key.book(tx, by, [(request, rule)])
        return {"outcome": outcome, "id": row and row.id}

    answer, repeat = receipts.once(ledger, ticket, 0, book)
    found = notices.collect(ledger, queries.get_many(ledger, [answer["id"]] if answer["id"] else []), now)
    return Scheduled(Outcome(answer["outcome"]), answer["id"], next(iter(found), None), repeat)

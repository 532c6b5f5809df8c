"""Scheduling delayed runs by key: in bulk from a task, or one at a time from anywhere."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any, Literal, NamedTuple, cast

from airflow_delay_provider import commands, flow, settings
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import DelayConflict, InvalidArgument, InvalidDelayAmount, InvalidInput
from airflow_delay_provider.flow import Debounce, Flow, Throttle
from airflow_delay_provider.ledger import booking, notices, queries, receipts
from airflow_delay_provider.ledger.booking import Booker, Entry
from airflow_delay_provider.ledger.database import BULK_SIZE, Ledger, Transaction, without_data
from airflow_delay_provider.ledger.model import Delay, Request, utcnow
from airflow_delay_provider.ledger.options import Options
from airflow_delay_provider.ledger.series import CHANGING, Outcome, Rule
from airflow_delay_provider.service import callers, targets
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.filtering import default_zone
from airflow_delay_provider.service.lists import ListCall, Records, packed, record_of
from airflow_delay_provider.service.planning import options_of, rule_of
from airflow_delay_provider.timing.deadline import TimeRules, plan
from airflow_delay_provider.timing.moments import check_horizon, parse_moment
from airflow_delay_provider.values import (
    Moment,
    encode_data,
    parse_client_id,
    parse_dag_id,
    parse_key,
    parse_shared_key,
)

log = logging.getLogger(__name__)

# With one more row of 1 MiB, and escaped, this stays under MariaDB's default packet of 16 MiB.
_BATCH_CHARACTERS = 1_000_000
_LOG_EVERY = 5 * BULK_SIZE


@dataclass(frozen=True, kw_only=True)
class DelayedRun:
    """A run to start later. The arguments from ``time_of_day`` on are those of the operators.

    :param dag_id: The DAG to run.
    :param key: Names the run among those that the calling task schedules for that DAG and client.
    :param at: When to start it. Without an offset, in the calling DAG's zone. If it has passed, at once. With
        a ``time_of_day`` or a ``throttle`` it may be left out.
    :param data: The run's ``conf``, to which ``delayInfo`` is added.
    :param client_id: The tenant. Default: ``[delay] client_id``.
    :param if_waiting: Default: that of the call.
    """

    dag_id: str
    key: str | int
    at: Moment | None = None
    data: Any = None
    client_id: int | str | None = None
    time_of_day: str | None = None
    if_waiting: Literal["replace", "keep", "add"] | None = None
    debounce: Debounce | bool | None = None
    throttle: Throttle | None = None
    expires_after: timedelta | str | None = None
    lookback: timedelta | str | None = None


def _deadline(
    at: datetime | None, rules: dict[str, Any], flow: Flow, now: datetime, zone: tzinfo
) -> datetime:
    """Return the time of a run that is scheduled ``at`` a moment, or by a length or a time of day."""
    if at:
        check_horizon(at, now)
        if rules and rules.keys() != {"time_of_day"}:
            raise InvalidDelayAmount("give one of at, a duration, or delay_amount with delay_unit.")
    if "time_of_day" in rules:
        # Counted from the stated time even once that has passed, so that it is the same every night.
        start = min(now, at - timedelta(days=1)) if at else now
        return plan(TimeRules(until=at, **rules), now=start, zone=zone, seed="").at
    if rules:
        return cast(datetime, commands.deadline(rules, now))
    if not (at or flow.throttle):
        raise InvalidDelayAmount("there is no time. Give at, a duration, a time_of_day or a throttle.")
    return at or now


@lru_cache(maxsize=256)
def _shared(wanted: Flow, is_stated: bool) -> tuple[Options, Rule]:
    """The runs of a list mostly have the same options, which are then built and stored once."""
    return options_of(wanted), rule_of(wanted, syncs=True, is_stated=is_stated)


def _read(run: DelayedRun, usual: Flow, client_id: int, now: datetime, zone: tzinfo) -> Entry:
    target, key, data = parse_dag_id(run.dag_id), parse_key(run.key), encode_data(run.data)
    if key is None:
        raise InvalidArgument("key is empty. Give each run a key, which keeps a repeat from doubling it.")
    wanted = usual
    if (run.if_waiting, run.debounce, run.throttle, run.expires_after, run.lookback) != (None,) * 5:
        flow.check_data(data, wanted := flow.read(vars(run), usual.if_waiting), False)
        key = parse_shared_key(key) if run.debounce else key
    rules = {} if run.time_of_day is None else {"time_of_day": run.time_of_day}
    at = _deadline(None if run.at is None else parse_moment(run.at, zone), rules, wanted, now, zone)
    client_id = client_id if run.client_id is None else parse_client_id(run.client_id)
    # A list that is sent again before its time of day comes names the same time.
    options, rule = _shared(wanted, run.at is not None or (bool(rules) and wanted.if_waiting != "add"))
    return Request(now, at, data, client_id, options, key, "", target, wanted.throttle, at), rule


def _set_apart(request: Request, named: Records) -> Request | None:
    """A key and a time name one run, so each further run with other data is a microsecond later."""
    record = packed(f"{booking.identity(request)} {request.stated_at}", request.continuation_data)
    if named.find(record) == record:
        return None
    at = request.scheduled_at + named.count(record) * receipts.MICROSECOND
    named.add(record)
    return request._replace(scheduled_at=at, stated_at=at)


def _batches(
    ledger: Ledger, runs: Iterable[DelayedRun], zone: tzinfo, usual: Flow
) -> Iterator[dict[int, list[tuple[Entry, bytes]]]]:
    """Yield the runs with their records. Within a batch, a key that repeats goes into a later round."""
    client_id, checked, named = parse_client_id(settings.client_id()), set(), Records()
    rounds: dict[int, list[tuple[Entry, bytes]]] = defaultdict(list)
    repeats: Counter[object] = Counter()
    characters, done, now = 0, 0, ledger.now()
    for number, run in enumerate(runs, 1):
        try:
            request, rule = entry = _read(run, usual, client_id, now, zone)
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
    for rounds in _batches(ledger, runs, zone, flow.read({"if_waiting": if_waiting}, "replace")):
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
    now, wanted, target = ledger.now(), flow.read(given, "replace"), given["target_dag_id"]
    rules: dict[str, Any] = {
        name: given[name]
        for name in ("duration", "delay_amount", "delay_unit", "time_of_day")
        if name in given
    }
    at = _deadline(given.get("at"), rules, wanted, now, given.get("timezone") or default_zone())
    client_id, data = given.get("client_id", parse_client_id(settings.client_id())), given.get("data", "{}")
    flow.check_data(data, wanted, False)
    if given.get("debounce"):
        parse_shared_key(given["key"])
    options = options_of(wanted, asked_by=caller.actor, asked_at=utcnow())
    request = Request(now, at, data, client_id, options, given["key"], "", target, wanted.throttle, at)
    content = {name: value for name, value in given.items() if name not in flow.ARGUMENTS} | wanted._asdict()
    by, ticket = (
        Booker.outsider(caller.actor, target, team),
        callers.ticket(ledger, "schedule", content, caller),
    )
    # A repeat gets its answer, whatever has become of the target.
    if not (ticket and receipts.find(ledger, ticket.name, 0)):
        draft = Delay(id=0, **without_data(by.columns | request.columns()))
        targets.require_startable(ledger, target, draft.output(data))

    def book(tx: Transaction) -> dict[str, Any]:
        ((outcome, row),) = booking.book(tx, by, [(request, rule_of(wanted, is_stated="at" in given))])
        if row and row.late_cancel and not row.late_cancel.supersedes:
            raise DelayConflict(
                f"delay {row.id} has this time, and was cancelled just as its run was being started. "
                "Send this again in a moment, when it is known whether that run has begun."
            )
        return {"outcome": outcome, "id": row and row.id}

    answer, repeat = receipts.once(ledger, ticket, 0, book)
    found = notices.collect(ledger, queries.get_many(ledger, [answer["id"]] if answer["id"] else []), now)
    return Scheduled(Outcome(answer["outcome"]), answer["id"], next(iter(found), None), repeat)

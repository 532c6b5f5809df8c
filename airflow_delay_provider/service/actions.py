"""Resume, reschedule, cancel and signal, on one delay or on millions.

An action is a first step, which remembers a cancel or a signal, and then a step for each batch of matches, in
the order of their ids. With a ticket each step leaves a receipt, so a repeat takes only the missing steps.
"""

import logging
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property, partial
from itertools import count
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.worker.supervisor import GONE
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import (
    DelayConflict,
    Forbidden,
    InvalidArgument,
    InvalidExecutionTime,
    LedgerError,
    LedgerUnavailable,
    StatementRefused,
)
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_FOLLOWED, IS_PAUSE, Filter, Scope, unindexed
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store import locks, receipts
from airflow_delay_provider.ledger.store.database import BATCH_SIZE, Ledger, Source, Transaction, batched
from airflow_delay_provider.ledger.store.model import Delay, Status, iso, utcnow
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service import callers, filtering, reconciling
from airflow_delay_provider.service.callers import Caller

log = logging.getLogger(__name__)

# How long to wait for the keeper to say whether it has created a run, while it says nothing at all.
_PATIENCE_SECONDS = 5.0
_REMEMBERED = {"key", "key_prefix", "dag_id", "client_id"}
Step = dict[str, Any]


@dataclass
class Report:
    """What came of an action.

    :param changed: The delays that changed, or on a dry run would.
    :param missed: How many matches did not change, by cause: a status that the delay has ended in,
        ``starting``, ``signalled``, ``timed_out``, ``resumed``, ``moved``, ``out_of_range``,
        ``takes_no_signal``, ``forbidden`` or ``not_found``.
    :param missed_ids: The cause for each of the first 500 of those.
    :param remembered: Whether it also reaches delays that earlier runs arm later.
    :param repeat: Whether the request had come before.
    :param has_worked: Whether this call has taken a step, as a repeat does only if the first was cut short.
    :param to: For a reschedule, the new deadline or the length of the extension.
    """

    changed: Selection
    missed: Counter[str] = field(default_factory=Counter)
    missed_ids: dict[int, str] = field(default_factory=dict)
    remembered: bool = False
    repeat: bool = False
    has_worked: bool = False
    to: datetime | timedelta | None = None

    def miss(self, cause: str, ids: Sequence[int]) -> None:
        self.missed.update([cause] * len(ids))
        self.missed_ids |= dict.fromkeys(ids[: BATCH_SIZE - len(self.missed_ids)], cause)


class CutShort(LedgerUnavailable):
    """The ledger failed in the middle of an action. ``report`` has what was done until then."""

    def __init__(self, cause: LedgerError | StatementRefused, report: Report, unreached: int) -> None:
        super().__init__(
            f"{cause.detail} The action was cut short: {len(report.changed):,} changed, "
            f"{report.missed.total():,} missed and {unreached:,} not reached. "
            "Send it again with the same request_id to go on."
        )
        self.code, self.report = cause.code, report


def _check(action: str, given: Given, where: Filter) -> None:
    # Only waiting delays are steered, so that status selects nothing.
    if "all" in given and not where.named - ({"status"} if where.status == Status.WAITING else set()):
        raise InvalidArgument("all needs a filter, such as client_id, dag_id or key_prefix.")
    if "all" not in given and where.ids is None and where.key is None:
        raise InvalidArgument(
            "give either a delay's id, or a key."
            + ("" if action == "signal" else " To act on every match of a filter, pass all.")
        )
    if "if_due_at" in given and len(given["if_due_at"]) != len(where.ids or ()):
        raise InvalidArgument("if_due_at needs one time for each id, in the same order.")


def _begin(source: Source, action: str, given: Given, where: Filter, caller: Caller, now: datetime) -> Step:
    if action == "reschedule":
        if isinstance(to := commands.deadline(given, now), timedelta):
            return {"by": to // receipts.MICROSECOND}
        if to <= now:
            raise InvalidExecutionTime(
                f"the new deadline {iso(to)} has passed. Choose a later one, or resume the delay now."
            )
        return {"to": to.isoformat()}
    named = where.named - ({"status"} if where.status == Status.WAITING else set())
    if action == "resume" or "dry_run" in given or named - _REMEMBERED or caller.scope.dags == frozenset():
        return {}
    notice = notices.Notice(
        action=action,
        key=where.key or "",
        actor=caller.actor,
        # Not the ledger's clock: this is compared with the times that Airflow gives its runs.
        created_at=utcnow(),
        reason=given.get("reason"),
        key_prefix=where.key_prefix,
        dag_id=where.dag_id,
        client_id=where.client_id,
        scope=caller.scope.dump(),
        workflow_id=caller.attempt.workflow_id if caller.attempt else None,
    )
    return {
        "notice": notices.remember(source, notice, given.get("data", "{}") if action == "signal" else None).id
    }


def _matches(ledger: Ledger, action: str, where: Filter) -> Selection:
    """Unless the filter names ids or a status, select only the rows that the action could change."""
    query, status = sa.select(delays.c.id).where(*where.conditions()), where.column("status")
    if where.named & {"ids", "status", "state"}:
        return Selection.in_order_of_ids(ledger, query)
    if action == "cancel":
        is_open = (status == "waiting") | ((status == "error") & ~IS_PAUSE)
        return Selection.in_order_of_ids(ledger, query.where(is_open), query.where(IS_FOLLOWED))
    waiting = query.where(status == "waiting", IS_PAUSE if action == "signal" else sa.true())
    put_off = [query.where(IS_FOLLOWED, delays.c.set_aside_by + 0 != 0)] if action == "resume" else []
    return Selection.in_order_of_ids(ledger, waiting, *put_off)


def _close_ended(ledger: Ledger, ids: Sequence[int], now: datetime) -> None:
    """Close the pauses whose tasks were marked a moment ago, so that no action on them seems to work."""
    found = queries.get_many(ledger, ids, unindexed(delays.c.target_dag_id).is_(None))
    if not (pauses := [row for row in found if row.is_waiting]):
        return
    try:
        states = reconciling.task_states(pauses)
    except Exception as error:
        # A cancel is most needed when Airflow is unwell.
        log.debug("The tasks' states are unknown (%s).", type(error).__name__)
        return
    reconciling.close_ended(ledger, [row for row in pauses if states[row.id] != GONE], states, now, "airflow")


def _await_keeper(ledger: Ledger, ids: Sequence[int]) -> list[int]:
    """Give the keeper time to settle leased rows. Return the ids of the rows that it has not."""
    left, end = list(ids), time.monotonic() + _PATIENCE_SECONDS
    while left:
        still = [row.id for row in queries.get_many(ledger, left, delays.c.lease_until.is_not(None))]
        if len(still) < len(left):
            left, end = still, time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > end or not locks.is_kept(ledger):
            break
        else:
            time.sleep(0.05)
    return left


@dataclass
class _Action:
    name: str
    given: Given
    caller: Caller
    to: datetime | timedelta | None
    notice_id: int | None

    @cached_property
    def _deadlines(self) -> dict[int, datetime]:
        return dict(zip(self.given.get("ids", ()), self.given.get("if_due_at", ()), strict=False))

    def _has_moved(self, row: Delay) -> bool:
        # The CLI prints milliseconds, so no finer difference counts.
        return row.id in self._deadlines and iso(self._deadlines[row.id]) != iso(row.scheduled_at)

    def _cause(self, row: Delay) -> str:
        if self.name == "signal" and (row.signalled_at or not row.on_signal):
            return "signalled" if row.on_signal else "takes_no_signal"
        if not row.is_waiting:
            return row.status
        if self.name == "signal" and row.only_awaits_its_turn:
            return "timed_out"
        if self.name not in row.actions:
            return "signalled" if row.signalled_at else "resumed"
        return "moved" if self._has_moved(row) else "signalled" if self.name == "signal" else "out_of_range"

    def _change(self, tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
        by = self.caller.actor, self.given.get("reason")
        if self.to is not None:
            return steering.reschedule(tx, rows, self.to, now, *by)
        if self.name == "signal" and "ids" in self.given:
            return notices.signal_only(tx, rows, notices.Sent(*by, now, self.given.get("data", "{}")), now)
        if self.name == "signal":
            return notices.deliver_signal(tx, rows, self.notice_id, now) if self.notice_id else []
        return (steering.cancel if self.name == "cancel" else steering.resume)(tx, rows, now, *by)

    def _would_change(self, row: Delay, now: datetime) -> bool:
        return self.name in row.actions and (
            self.to is None or bool(steering.new_deadline(row, self.to, now))
        )

    def step(self, source: Source, ids: Sequence[int], now: datetime) -> Step:
        """Act on a batch, or outside a transaction only count. Rows whose runs are being made are pending."""
        rows = source.lock(ids) if isinstance(source, Transaction) else queries.get_many(source, ids)
        # A signal by key passes by the delays that wait for none.
        rows = [row for row in rows if self.name != "signal" or row.on_signal or "ids" in self.given]
        own = [row for row in rows if self.caller.scope.covers(row) and not self._has_moved(row)]
        if isinstance(source, Transaction):
            changed = {row.id for row in self._change(source, own, now)}
        else:
            changed = {row.id for row in own if self._would_change(row, now)}
        if self.name == "cancel" and self.notice_id and len(changed) < len(rows):
            changed |= receipts.parts_among(source, notices.uses_of(self.notice_id), ids)
        missed, pending = defaultdict(list), []
        for row in (row for row in rows if row.id not in changed):
            if not self.caller.scope.covers(row):
                missed["forbidden"].append(row.id)
            elif row.lease_until:
                pending.append(row.id)
            else:
                missed[self._cause(row)].append(row.id)
        return {"changed": sorted(changed), "missed": missed, "pending": pending}


def steer(
    ledger: Ledger,
    name: str,
    given: Given,
    caller: Caller,
    sees: Scope | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Carry out ``resume``, ``reschedule``, ``cancel`` or ``signal`` on what matches now.

    :param sees: The delays that the caller may see. Default: those that it may steer.
    :param progress: Told after each batch how many matches are done, and how many there are.
    """
    where, now = filtering.resolve(ledger, given, sees or caller.scope), ledger.now()
    _check(name, given, where)
    is_dry = "dry_run" in given
    ticket = None if is_dry else callers.ticket(ledger, name, given, caller)
    begin = partial(_begin, action=name, given=given, where=where, caller=caller, now=now)
    first, repeat = receipts.once(ledger, ticket, 0, begin) if ticket else (begin(ledger), False)
    to = (
        datetime.fromisoformat(first["to"])
        if "to" in first
        else first.get("by", 0) * receipts.MICROSECOND or None
    )
    action = _Action(name, given, caller, to, first.get("notice"))
    report = Report(Selection(ledger), remembered="notice" in first, repeat=repeat, to=to)
    numbers, pending = count(1), set[int]()

    def note(step: Step) -> Step:
        report.changed.ids.extend(step["changed"])
        for cause, ids in step["missed"].items():
            report.miss(cause, ids)
        pending.difference_update(step.get("settled", ()))
        pending.update(step["pending"])
        return step

    def take(ids: Sequence[int], unknown: list[int], **place: Any) -> Step:
        now = ledger.now()

        def work(source: Source) -> Step:
            step = action.step(source, ids, now) | place
            step["missed"]["not_found"] = unknown
            return step

        if is_dry:
            return note(work(ledger))
        _close_ended(ledger, ids, now)
        step, was_taken = receipts.once(ledger, ticket, next(numbers), work)
        report.has_worked |= not was_taken
        return note(step)

    through, last = -1, 2**63
    for step in receipts.parts_of(ledger, ticket.name)[1:] if ticket and repeat else ():
        next(numbers)
        through, last = note(step)["through"], step["last"]
    matches = _matches(ledger, name, where) if through < last else Selection(ledger)
    if action.notice_id and (reached := notices.takers(ledger, action.notice_id)):
        matches = Selection(ledger, sorted(reached.union(matches.ids)))
    try:
        while through < last:
            start, end = bisect_right(matches.ids, through), bisect_right(matches.ids, last)
            batch = matches.ids[start : min(start + matches.batch_size, end)].tolist()
            last = matches.ids[end - 1] if batch else max(through, 0)
            unknown = sorted(set(where.ids or ()) - set(batch)) if through < 0 else []
            step = take(batch, unknown, through=batch[-1] if batch else last, last=last)
            through, last = step["through"], step["last"]
            if progress and batch:
                progress(bisect_right(matches.ids, through), len(matches))
        for batch in batched(sorted(pending) if not is_dry else ()):
            if settled := sorted(pending.intersection(batch) - set(_await_keeper(ledger, batch))):
                take(settled, [], settled=settled, through=last, last=last)
    except (LedgerError, StatementRefused) as error:
        if is_dry or not (report.changed or pending):
            raise
        report.miss("starting", sorted(pending))
        unreached = bisect_right(matches.ids, last) - bisect_right(matches.ids, through)
        raise CutShort(error, report, unreached) from None
    report.miss("starting", sorted(pending))
    return report


def raise_if_missed(report: Report, delay_id: int | None = None) -> None:
    """Raise if an action on one id did nothing, or if one on a key has to be sent again."""
    if delay_id is None:
        # The action is lost if the row's lease is given back, so its sender is told.
        for missed in (each for each, cause in report.missed_ids.items() if cause == "starting"):
            raise DelayConflict(
                f"delay {missed} is being started, so it was not changed. Try again. "
                f"Delays with this key that did change: {report.changed.ids[:20].tolist() or 'none'}."
            )
        return
    match report.missed_ids.get(delay_id):
        case "not_found":
            raise queries.not_found(delay_id)
        case "forbidden":
            raise Forbidden(f"you may not steer delay {delay_id}.")
        case "out_of_range":
            raise InvalidExecutionTime(
                "the new deadline has passed, or is over 100 years away. Choose another."
            )
        case "takes_no_signal":
            raise InvalidArgument(f"delay {delay_id} has no on_signal. Resume or cancel it instead.")
        case str(cause):
            state = {
                "starting": "is being started",
                "signalled": "has got its signal",
                "timed_out": "has passed its deadline",
                "moved": "has another deadline by now",
            }.get(cause)
            raise DelayConflict(
                f"delay {delay_id} {state or f'has already ended as {cause}'}, so nothing was changed."
            )

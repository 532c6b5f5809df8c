"""Resume, reschedule, cancel and signal, on one delay or on millions. The three interfaces call ``steer``.

An action is a first step, which remembers a cancel or a signal, and then a step for each batch of matches, in
the order of their ids. With a ticket each step leaves a receipt, so a repeat takes only the missing steps.
``action_steps`` has what happens to a batch, and ``action_reports`` what the caller is told.
"""

import logging
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.worker.supervisor import GONE
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import InvalidArgument, InvalidExecutionTime, LedgerError, StatementRefused
from airflow_delay_provider.ledger.conditions import holds, notices
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_FOLLOWED, IS_PAUSE, Filter, Scope, unindexed
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store import locks, receipts
from airflow_delay_provider.ledger.store.database import BATCH_SIZE, Ledger, Transaction, batched
from airflow_delay_provider.ledger.store.model import Delay, Status, iso
from airflow_delay_provider.ledger.store.receipts import Ticket
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service import callers, filtering, previews, reconciling
from airflow_delay_provider.service.action_reports import CutShort, Report
from airflow_delay_provider.service.action_steps import Action, Step
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.previews import Preview

log = logging.getLogger(__name__)

# How long to wait for the keeper to say whether it has created a run, while it says nothing at all.
_PATIENCE_SECONDS = 5.0
# The fields of a filter that a remembered cancel or signal can keep.
_REMEMBERED_FIELDS = {"key", "key_prefix", "dag_id", "client_id"}
# Told after each batch how many matches are done, and how many there are.
Progress = Callable[[int, int], None]


def steer(
    ledger: Ledger,
    name: str,
    given: Given,
    caller: Caller,
    sees: Scope | None = None,
    progress: Progress | None = None,
) -> Report:
    """Carry out ``resume``, ``reschedule``, ``cancel`` or ``signal`` on what matches now.

    :param sees: The delays that the caller may see. Default: those that it may steer.
    """
    action = _read(ledger, name, given, caller, sees or caller.scope)
    if "dry_run" in given:
        return _dry_run(ledger, action, progress)
    return _Job(ledger, action, callers.ticket(ledger, name, given, caller)).run(progress)


def only_forbidden(ledger: Ledger, name: str, given: Given, caller: Caller, sees: Scope) -> Delay | None:
    """Return a match that the caller may only see, unless there is also one that the action can change."""
    forbidden = None
    for row in _matches(ledger, _read(ledger, name, given, caller, sees)):
        if not caller.scope.covers(row):
            forbidden = forbidden or row
        elif name in row.actions:
            return None
    return forbidden


def _narrowing_fields(where: Filter) -> set[str]:
    """Actions are for delays that wait, so that status narrows nothing."""
    return where.named - ({"status"} if where.status == Status.WAITING else set())


def _read(ledger: Ledger, name: str, given: Given, caller: Caller, sees: Scope) -> Action:
    where = filtering.resolve(ledger, given, sees)
    if "all" in given and not _narrowing_fields(where):
        raise InvalidArgument("all needs a filter, such as client_id, dag_id or key_prefix.")
    if "all" not in given and where.ids is None and where.key is None:
        hint = "" if name == "signal" else " To act on every match of a filter, pass all."
        raise InvalidArgument(f"give either a delay's id, or a key.{hint}")
    if "if_due_at" in given and len(given["if_due_at"]) != len(where.ids or ()):
        raise InvalidArgument("if_due_at needs one time for each id, in the same order.")
    return Action(name, given, where, caller)


def _can_be_remembered(action: Action) -> bool:
    return (
        action.name in ("cancel", "signal")
        and _narrowing_fields(action.where) <= _REMEMBERED_FIELDS
        and action.caller.scope.dags != frozenset()
    )


def _destination(given: Given, now: datetime) -> datetime | timedelta:
    """Return a reschedule's new deadline, or the length of its extension."""
    to = commands.deadline(given, now)
    if isinstance(to, datetime) and to <= now:
        raise InvalidExecutionTime(
            f"the new deadline {iso(to)} has passed. Choose a later one, or resume the delay now."
        )
    return to


def _matches(ledger: Ledger, action: Action) -> Selection:
    """Unless the filter names ids or a status, select only the rows that the action could change."""
    where = action.where
    query, status = sa.select(delays.c.id).where(*where.conditions()), where.column("status")
    if where.named & {"ids", "status", "state"}:
        parts = [query]
    elif action.name == "cancel":
        is_open = (status == "waiting") | ((status == "error") & ~IS_PAUSE)
        parts = [query.where(is_open), query.where(IS_FOLLOWED)]
    elif action.name == "resume":
        is_put_off_at_its_start = IS_FOLLOWED & (delays.c.set_aside_by + 0 != 0)
        parts = [query.where(status == "waiting"), query.where(is_put_off_at_its_start)]
    else:
        parts = [query.where(status == "waiting", IS_PAUSE if action.name == "signal" else sa.true())]
    return Selection.in_order_of_ids(ledger, *parts)


def _is_among(delay_id: int, sorted_ids: Sequence[int]) -> bool:
    position = bisect_left(sorted_ids, delay_id)
    return position < len(sorted_ids) and sorted_ids[position] == delay_id


def _unknown_ids(action: Action, matches: Selection) -> list[int]:
    return sorted(each for each in action.where.ids or () if not _is_among(each, matches.ids))


def _add(report: Report, step: Step) -> None:
    report.changed.ids.extend(step["changed"])
    for cause, ids in step["missed"].items():
        report.miss(cause, ids)


def _dry_run(ledger: Ledger, action: Action, progress: Progress | None) -> Report:
    if action.name == "reschedule":
        action.to = _destination(action.given, ledger.now())
    if "preview" in action.given:
        action.shown = previews.load(ledger, action.given["preview"])
    report = Report(Selection(ledger), can_be_remembered=_can_be_remembered(action), to=action.to)
    preview = Preview(hold_ids=(hold.id for hold in holds.active(ledger, ledger.now())))
    matches = _matches(ledger, action)
    report.miss("not_found", _unknown_ids(action, matches))

    for batch in matches.id_batches():
        step, would_change, signalled = action.dry_run(ledger, batch, ledger.now())
        _add(report, step)
        report.miss("starting", step["pending"])
        report.signalled |= {row.id: row for row in signalled[: BATCH_SIZE - len(report.signalled)]}
        preview.add(would_change)
        if progress:
            progress(bisect_right(matches.ids, batch[-1]), len(matches))
    report.preview = previews.save(ledger, preview)
    return report


class _Job:
    """Takes an action through its steps. A repeat first reads the steps that have been taken.

    The job has dealt with the ids up to ``_through``, and ends at ``_last``. Its first batch sets that, so a
    repeat leaves alone what has been armed since. Each step's receipt keeps both.
    """

    def __init__(self, ledger: Ledger, action: Action, ticket: Ticket | None) -> None:
        self._ledger, self._action, self._ticket = ledger, action, ticket
        self._report = Report(Selection(ledger), can_be_remembered=_can_be_remembered(action))
        self._steps_taken = 0
        self._through, self._last = -1, 2**63
        # The rows whose runs the keeper was creating when their batch came.
        self._pending: set[int] = set()
        self._matches = self._to_visit = Selection(ledger)

    def run(self, progress: Progress | None) -> Report:
        self._begin()
        if self._through < self._last or self._pending:
            self._select()
        try:
            self._take_batches(progress)
            self._take_pending()
        except (LedgerError, StatementRefused) as error:
            if not (self._report.changed or self._pending):
                raise
            self._report.miss("starting", sorted(self._pending))
            raise CutShort(error, self._report, len(self._unreached())) from None
        self._report.miss("starting", sorted(self._pending))
        return self._report

    def _begin(self) -> None:
        action, report, now = self._action, self._report, self._ledger.now()

        def first_step(tx: Transaction) -> dict[str, Any]:
            if "preview" in action.given:
                previews.require(tx, action.given["preview"])
            if action.name == "reschedule":
                # The receipt keeps this, so that "in an hour" is the same moment for a repeat.
                to = _destination(action.given, now)
                return {"to": to.isoformat()} if isinstance(to, datetime) else {}
            # A remembered action reaches delays that no preview can have shown.
            is_remembered = report.can_be_remembered and "preview" not in action.given
            return {"notice": action.remember(tx)} if is_remembered else {}

        first, report.repeat = receipts.once(self._ledger, self._ticket, 0, first_step)
        if "to" in first:
            action.to = report.to = datetime.fromisoformat(first["to"])
        elif action.name == "reschedule":
            action.to = report.to = _destination(action.given, now)
        action.notice_id, report.remembered = first.get("notice"), "notice" in first
        if self._ticket and report.repeat:
            for step in receipts.parts_of(self._ledger, self._ticket.name, first=1):
                self._note(step)

    def _select(self) -> None:
        ledger, action = self._ledger, self._action
        self._matches = _matches(ledger, action)
        if action.notice_id and (reached := notices.takers(ledger, action.notice_id)):
            # These have met the notice by themselves, and may have left the filter through it.
            self._matches = Selection(ledger, sorted(reached.union(self._matches.ids)))
        self._to_visit = self._matches
        if "preview" in action.given:
            action.shown = previews.load(ledger, action.given["preview"])
            # The answer accounts for each id that was given, and otherwise for each delay that was shown.
            if action.where.ids is None:
                self._to_visit = Selection(ledger, action.shown.ids)

    def _unreached(self) -> range:
        """Return the positions in ``_to_visit`` that are still to be dealt with."""
        ids = self._to_visit.ids
        return range(bisect_right(ids, self._through), bisect_right(ids, self._last))

    def _take_batches(self, progress: Progress | None) -> None:
        ids = self._to_visit.ids
        while self._through < self._last:
            unreached = self._unreached()
            batch = [ids[position] for position in unreached[: self._to_visit.batch_size]]
            last = ids[unreached[-1]] if batch else max(self._through, 0)
            unknown = _unknown_ids(self._action, self._matches) if self._through < 0 else []
            self._take(batch, unknown, through=batch[-1] if batch else last, last=last)
            if progress and batch:
                progress(bisect_right(ids, self._through), len(ids))

    def _take_pending(self) -> None:
        for batch in batched(sorted(self._pending)):
            if settled := sorted(self._pending.intersection(batch) - set(_await_keeper(self._ledger, batch))):
                self._take(settled, [], settled=settled, through=self._last, last=self._last)

    def _take(self, ids: Sequence[int], unknown: list[int], **place: Any) -> None:
        """Take one step. ``place`` says in its receipt how far the job has come."""
        now, action = self._ledger.now(), self._action
        left_filter = {each for each in ids if action.shown and not _is_among(each, self._matches.ids)}

        def work(tx: Transaction) -> Step:
            step = action.carry_out(tx, ids, left_filter, now) | place
            step["missed"]["not_found"] = unknown
            return step

        _close_ended(self._ledger, ids, now)
        step, was_taken = receipts.once(self._ledger, self._ticket, self._steps_taken + 1, work)
        self._report.has_worked |= not was_taken
        self._note(step)

    def _note(self, step: Step) -> None:
        _add(self._report, step)
        self._pending.difference_update(step.get("settled", ()))
        self._pending.update(step["pending"])
        self._through, self._last = step["through"], step["last"]
        self._steps_taken += 1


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

"""The actions, and debounce. Each returns the delays that it changed, and leaves the others alone."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.ledger import delayed_runs, pauses, queries
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import Ledger, Transaction, transactional
from airflow_delay_provider.ledger.filters import Filter
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.ledger.schema import history
from airflow_delay_provider.timing.amounts import MAX_SPAN
from airflow_delay_provider.timing.deadline import reopening

# A row that gets a new deadline is back in its queue, and its day of patience starts again.
REQUEUED: dict[str, Any] = {"hold_id": 0, "failing_since": None, "error_message": None}


def allowed(row: Delay) -> tuple[str, ...]:
    """Return the actions that the row's phase allows."""
    if row.target_dag_id:
        return delayed_runs.ALLOWED[delayed_runs.phase(row)]
    return tuple(
        action for action in pauses.ALLOWED[pauses.phase(row)] if action != "signal" or row.on_signal
    )


def _allowing(action: str, rows: Iterable[Delay]) -> list[Delay]:
    return [row for row in rows if action in allowed(row)]


def _marks(rows: Sequence[Delay], now: datetime) -> list[tuple[list[Delay], dict[str, Any]]]:
    """Group rows with the mark to give them. A task instance's row gets one, for a try that is pending."""
    of_series = [row for row in rows if row.requested_at]
    return [([row for row in rows if not row.requested_at], {"changed_at": now}), (of_series, {})]


def _change(tx: Transaction, rows: Sequence[Delay], now: datetime, **values: Any) -> list[Delay]:
    return [row for group, mark in _marks(rows, now) for row in tx.update(group, **mark, **values)]


def make_due(tx: Transaction, rows: Sequence[Delay], now: datetime, **values: Any) -> list[Delay]:
    """Make rows due whatever their window. One that is overdue keeps its place in the queue."""
    values |= {**REQUEUED, "time_window": None}
    overdue = _change(tx, [row for row in rows if row.scheduled_at <= now], now, **values)
    coming = [row for row in rows if row.scheduled_at > now]
    return overdue + _change(tx, coming, now, scheduled_at=now, **values)


@transactional
def resume(
    tx: Transaction, ids: Collection[int], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    """Make delays due now, in spite of holds. A delayed run that could not be started is tried again."""
    rows = _allowing("resume", tx.lock(ids))
    resumed = make_due(tx, rows, now, resumed_at=now, status=Status.WAITING.value, closed_at=None)
    tx.record("resumed", resumed, actor, now, reason, before=rows)
    return resumed


def extended(row: Delay, by: timedelta) -> datetime:
    """Return the row's deadline after an extension, which stays inside its window."""
    deadline = row.scheduled_at + by
    with suppress(InvalidWindow):
        if row.time_window and (opening := reopening(row.time_window, deadline)):
            return opening[0]
    return deadline


def is_in_range(deadline: datetime, now: datetime) -> bool:
    """Tell whether an extension may end at ``deadline``."""
    return now < deadline <= now + MAX_SPAN


@transactional
def reschedule(
    tx: Transaction,
    ids: Collection[int],
    to: datetime | timedelta,
    now: datetime,
    actor: str,
    reason: str | None,
    request_id: str | None = None,
) -> list[Delay]:
    """Move deadlines to a moment, or extend them by a span. Each must end up within the next 100 years.

    A row that an earlier request with this ``request_id`` moved is returned, and not moved again.
    """
    locked = tx.lock(ids)
    done = sa.select(history.c.delay_id).where(
        among(history.c.delay_id, ids), history.c.request_id == request_id
    )
    repeats = {row.delay_id for row in tx.read(done)} if request_id else set()
    rows = [row for row in _allowing("reschedule", locked) if row.id not in repeats]
    values = {**REQUEUED, "resumed_at": None}
    if isinstance(to, timedelta):
        moved = []
        for group, mark in _marks(rows, now):
            deadlines = [(row, at) for row in group if is_in_range(at := extended(row, to), now)]
            moved += tx.update_each([(row, {"scheduled_at": at, **mark, **values}) for row, at in deadlines])
    else:
        # A time that a person states overrides the window.
        moved = _change(tx, rows if to > now else [], now, scheduled_at=to, time_window=None, **values)
    tx.record("moved", moved, actor, now, reason, before=rows, request_id=request_id)
    return moved + [row for row in locked if row.id in repeats]


@transactional
def cancel(
    tx: Transaction, ids: Collection[int], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    return cancel_locked(tx, tx.lock(ids), now, actor, reason)


def cancel_locked(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str | None, **values: Any
) -> list[Delay]:
    rows = _allowing("cancel", rows)
    cancelled = []
    for group, mark in _marks(rows, now):
        cancelled += tx.close(group, Status.CANCELLED, now, error_message=reason, **mark, **values)
    tx.record("cancelled", cancelled, actor, now, reason, before=rows)
    return cancelled


def supersede(tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str) -> list[Delay]:
    """Cancel waiting rows. One whose run is being started is cancelled if that comes to nothing."""
    tx.update([row for row in rows if row.lease_until], superseded=reason)
    return cancel_locked(tx, rows, now, actor, reason)


def debounce(ledger: Ledger, delay: Delay, now: datetime) -> list[Delay]:
    """Of the task's waiting delays with this key and client, cancel all but the newest run's.

    Call it once ``delay`` is committed: of two that arm at once, at least one then sees the other.
    """
    rivals = Filter(status=Status.WAITING, key=delay.key, task_id=delay.task_id, client_id=delay.client_id)
    ids = [row.id for row in queries.search(ledger, rivals) if row.dag_id == delay.dag_id]
    return _keep_newest(ledger, ids, delay.key, now) if len(ids) > 1 else []


@transactional
def _keep_newest(tx: Transaction, ids: Collection[int], key: str | None, now: datetime) -> list[Delay]:
    rows = [row for row in tx.lock(ids) if row.is_waiting and row.key == key]
    if not rows:
        return []
    newest = max(rows, key=lambda row: (row.run_after, row.run_id))
    older = [row for row in rows if row.run_id != newest.run_id]
    return supersede(tx, older, now, "debounce", f"The newer run {newest.run_id} has the same key.")

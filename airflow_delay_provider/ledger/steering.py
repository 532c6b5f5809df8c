"""The three actions, and debounce. Each returns the delays that it changed, and leaves the others alone."""

from collections.abc import Collection
from datetime import datetime, timedelta

from airflow_delay_provider.errors import InvalidExecutionTime
from airflow_delay_provider.ledger.database import SELECT_DELAYS, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.model import Delay, Status, iso
from airflow_delay_provider.ledger.schema import delays
from airflow_delay_provider.timing.amounts import MAX_SPAN


def _steerable(rows: list[Delay]) -> list[Delay]:
    return [row for row in rows if row.is_steerable]


def _move(tx: Transaction, rows: list[Delay], deadline: datetime, now: datetime) -> list[Delay]:
    # A person's choice overrides the window.
    moved = tx.update(rows, scheduled_at=deadline, time_window=None, failing_since=None, error_message=None)
    return _tell_tasks(tx, moved, now)


def _tell_tasks(tx: Transaction, rows: list[Delay], now: datetime) -> list[Delay]:
    tx.update([row for row in rows if not row.target_dag_id], changed_at=now)
    return rows


@transactional
def resume(
    tx: Transaction, ids: Collection[int], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    """Make delays due now. A delayed run that could not be started is tried again."""
    rows = tx.lock(ids)
    failed = [row for row in rows if row.target_dag_id and row.status == Status.ERROR]
    reopened = tx.update(failed, status=Status.WAITING.value, closed_at=None)
    resumed = _move(tx, _steerable(rows) + reopened, now, now)
    tx.record("resumed", resumed, actor, now, reason, before=rows)
    return resumed


@transactional
def reschedule(
    tx: Transaction, delay_id: int, to: datetime | timedelta, now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    """Move a deadline to a moment, or extend it by a span."""
    rows = _steerable(tx.lock([delay_id]))
    if not rows:
        return []
    deadline = rows[0].scheduled_at + to if isinstance(to, timedelta) else to
    if deadline <= now:
        raise InvalidExecutionTime(
            f"the new deadline {iso(deadline)} has passed. Choose a later one, or resume the delay now."
        )
    if deadline - now > MAX_SPAN:
        raise InvalidExecutionTime(
            f"the new deadline {iso(deadline)} is over 100 years away. Choose a nearer one."
        )
    moved = _move(tx, rows, deadline, now)
    tx.record("moved", moved, actor, now, reason, before=rows)
    return moved


@transactional
def cancel(
    tx: Transaction, ids: Collection[int], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    return _cancel(tx, _steerable(tx.lock(ids)), now, actor, reason)


def _cancel(tx: Transaction, rows: list[Delay], now: datetime, actor: str, reason: str | None) -> list[Delay]:
    cancelled = tx.close(rows, Status.CANCELLED, now, error_message=reason)
    tx.record("cancelled", cancelled, actor, now, reason, before=rows)
    return _tell_tasks(tx, cancelled, now)


def debounce(ledger: Ledger, delay: Delay, now: datetime) -> list[Delay]:
    """Of the task's waiting delays with this key and client, cancel all but the newest run's.

    Call it once ``delay`` is committed: of two that arm at once, at least one then sees the other.
    """
    rivals = SELECT_DELAYS.filter_by(
        key=delay.key, dag_id=delay.dag_id, task_id=delay.task_id, client_id=delay.client_id
    ).where(delays.c.status == Status.WAITING.value)
    ids = [row.id for row in ledger.read_delays(rivals)]
    return _keep_newest(ledger, ids, delay.key, now) if len(ids) > 1 else []


@transactional
def _keep_newest(tx: Transaction, ids: Collection[int], key: str | None, now: datetime) -> list[Delay]:
    rows = [row for row in tx.lock(ids) if row.is_waiting and row.key == key]
    if not rows:
        return []
    newest = max(rows, key=lambda row: (row.run_after, row.run_id))
    older = [row for row in _steerable(rows) if row.run_id != newest.run_id]
    return _cancel(tx, older, now, "debounce", f"The newer run {newest.run_id} has the same key.")

"""Writing a delay, and telling a retry, which keeps it, from a clear, which replaces it."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.database import Transaction, transactional
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, Status
from airflow_delay_provider.ledger.schema import delays

_UNTOUCHED = dict.fromkeys(
    ["executed_at", "closed_at", "error_message", "changed_at", "backfill_at", "lease_until", "failing_since"]
)
_OWNER = ("ti_id", "try_number", "max_tries", "run_after", "run_started_at")


def _came_after_clear(attempt: Attempt, change: datetime | None) -> bool:
    """Tell whether a change to the old row was made while the new try was already pending."""
    # Airflow mints the id at the clear, and a UUIDv7 starts with its time in whole milliseconds.
    return change is not None and change.timestamp() * 1000 > (UUID(attempt.ti_id).int >> 80) + 1


def _is_backfill(attempt: Attempt, row: Delay) -> bool:
    if row.backfill_at and row.executed_at and row.backfill_at < row.executed_at:
        # The stamp's hold ran out, so a clear that follows the firing is a user's.
        return _came_after_clear(attempt, row.executed_at)
    return row.backfill_at is not None


def _continues(attempt: Attempt, row: Delay) -> bool:
    """Tell whether ``attempt`` goes on with the row's arming. A try that has been superseded is refused."""
    if attempt.ti_id == row.ti_id:
        return True
    # A scheduled run that is re-created has the same run_after, but starts anew.
    is_same_run = (attempt.run_after, attempt.run_started_at) == (row.run_after, row.run_started_at)
    if is_same_run and attempt.try_number > row.try_number:
        if attempt.max_tries == row.max_tries or _is_backfill(attempt, row):
            return True
    # Task instance ids are UUIDv7, which sort by age.
    elif attempt.ti_id < row.ti_id:
        raise DelayConflict(f"delay {row.id} belongs to a newer try of this task, which goes on with it.")
    # A row that was closed because its task had ended is not marked as changed.
    was_called_off = row.status == Status.CANCELLED and bool(row.changed_at or row.target_dag_id)
    return was_called_off and _came_after_clear(attempt, row.closed_at)


def _lock(tx: Transaction, attempt: Attempt, node_ids: Collection[str]) -> list[Delay]:
    return tx.lock_where(delays.c.workflow_id == attempt.workflow_id, delays.c.delay_node_id.in_(node_ids))


def _take_over(tx: Transaction, attempt: Attempt, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    inherited = [row for row in rows if row.ti_id != attempt.ti_id]
    backfilled = [row for row in inherited if row.backfill_at and row.max_tries != attempt.max_tries]
    tx.record("backfilled", backfilled, "monitor", now, "Its task was still deferred.", before=backfilled)
    taken = tx.update(inherited, backfill_at=None, **{name: getattr(attempt, name) for name in _OWNER})
    return taken + [row for row in rows if row.ti_id == attempt.ti_id]


def _columns(attempt: Attempt, request: Request) -> dict[str, Any]:
    return {
        **attempt._asdict(),
        **request._asdict(),
        "workflow_id": attempt.workflow_id,
        "status": Status.WAITING.value,
        "token": uuid4().hex if request.target_dag_id else None,
    }


def _write(
    tx: Transaction, attempt: Attempt, requests: Sequence[Request], old: Sequence[Delay], reason: str | None
) -> list[Delay]:
    """Write each request, in place of its row in ``old`` if it has one."""
    if not requests:
        return []
    now = requests[0].created_at
    fresh = {request.delay_node_id: _columns(attempt, request) for request in requests}
    replaced = [
        tx.update([row], **fresh.pop(row.delay_node_id), **_UNTOUCHED)[0]
        for row in old
        if row.delay_node_id in fresh
    ]
    tx.record("replaced", replaced, attempt.actor, now, reason, before=old)
    armed = []
    if fresh:
        tx.connection.execute(delays.insert(), list(fresh.values()))
        armed = _lock(tx, attempt, list(fresh))
        tx.record("armed", armed, attempt.actor, now, reason)
    tx.outcomes.append(("armed", replaced + armed))
    return replaced + armed


@transactional
def adopt(tx: Transaction, attempt: Attempt, now: datetime) -> Delay | None:
    """Return the delay that an earlier try armed, if this try goes on with it."""
    rows = [row for row in _lock(tx, attempt, [attempt.node_id]) if _continues(attempt, row)]
    return next(iter(_take_over(tx, attempt, rows, now)), None)


@transactional
def arm(tx: Transaction, attempt: Attempt, request: Request, reason: str | None = None) -> Delay:
    """Write the task's delay, unless this try goes on with one that is already there."""
    rows = _lock(tx, attempt, [request.delay_node_id])
    if rows and _continues(attempt, rows[0]):
        return _take_over(tx, attempt, rows, request.created_at)[0]
    if rows and rows[0].is_waiting and _came_after_clear(attempt, rows[0].changed_at):
        request = request._replace(scheduled_at=rows[0].scheduled_at, time_window=None)
        reason = "It keeps the deadline that it was given after the clear."
    return _write(tx, attempt, [request], rows, reason)[0]


@transactional
def arm_many(tx: Transaction, attempt: Attempt, requests: Sequence[Request]) -> int:
    """Write one batch of delayed runs, and return how many were written.

    A retry keeps what an earlier try wrote. A request that this try repeats replaces the row,
    unless that has ended or is being started.
    """
    latest: dict[str, Request] = {}
    repeated = set()
    for request in requests:
        if request.delay_node_id in latest:
            repeated.add(request.delay_node_id)
        latest[request.delay_node_id] = request
    rows = _lock(tx, attempt, list(latest))
    kept = []
    for row in rows:
        is_repeat = row.ti_id == attempt.ti_id or row.delay_node_id in repeated
        if _continues(attempt, row) and not (is_repeat and row.is_steerable):
            kept.append(row)
            del latest[row.delay_node_id]
    _take_over(tx, attempt, kept, requests[0].created_at)
    return len(_write(tx, attempt, list(latest.values()), rows, None))

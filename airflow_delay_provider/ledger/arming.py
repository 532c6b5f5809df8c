"""Writing a delay, and telling a retry, which keeps it, from a clear, which replaces it."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any
from uuid import uuid4

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.database import Transaction, transactional
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, Status
from airflow_delay_provider.ledger.schema import delays

_UNTOUCHED = dict.fromkeys(
    ["executed_at", "closed_at", "error_message", "changed_at", "backfill_at", "lease_until", "failing_since"]
)


def _continues(attempt: Attempt, row: Delay) -> bool:
    """Tell whether ``attempt`` goes on with the row's arming. A try that has been superseded is refused."""
    if attempt.ti_id == row.ti_id:
        return True
    if attempt.run_after == row.run_after and attempt.try_number > row.try_number:
        return attempt.max_tries == row.max_tries or row.backfill_at is not None
    # Task instance ids are UUIDv7, which sort by age.
    if attempt.ti_id < row.ti_id:
        raise DelayConflict(f"delay {row.id} belongs to a newer try of this task, which goes on with it.")
    return False


def _lock(tx: Transaction, attempt: Attempt, node_ids: Collection[str]) -> list[Delay]:
    return tx.lock_where(delays.c.workflow_id == attempt.workflow_id, delays.c.delay_node_id.in_(node_ids))


def _take_over(tx: Transaction, attempt: Attempt, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    inherited = [row for row in rows if row.ti_id != attempt.ti_id]
    backfilled = [row for row in inherited if row.backfill_at and row.max_tries != attempt.max_tries]
    tx.record("backfilled", backfilled, "monitor", now, "Its task was still deferred.", before=backfilled)
    owner = {"ti_id": attempt.ti_id, "try_number": attempt.try_number, "max_tries": attempt.max_tries}
    taken = tx.update(inherited, backfill_at=None, **owner)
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
        if _continues(attempt, row) and not (is_repeat and row.is_waiting and not row.lease_until):
            kept.append(row)
            del latest[row.delay_node_id]
    _take_over(tx, attempt, kept, requests[0].created_at)
    return len(_write(tx, attempt, list(latest.values()), rows, None))

"""Writing the delay of an operator's task instance, which has one row through all its tries."""

from datetime import datetime
from typing import Any
from uuid import uuid4

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.database import (
    SELECT_DELAYS,
    Ledger,
    Transaction,
    transactional,
    without_data,
)
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, Status
from airflow_delay_provider.ledger.queries import Selection
from airflow_delay_provider.ledger.schema import delays, history
from airflow_delay_provider.ledger.tries import Try, classify

_UNTOUCHED = {**Delay._field_defaults, "signal_data": None}
# What a person's action on a waiting row has set.
_STEERED = ("scheduled_at", "time_window", "resumed_at", "signalled_at", "notice_id")


def new_columns(attempt: Attempt, request: Request) -> dict[str, Any]:
    return {
        **attempt.columns(),
        **request._asdict(),
        "delay_node_id": attempt.node_id,
        "status": Status.WAITING.value,
        "token": uuid4().hex if request.target_dag_id else None,
    }


def lock_own(tx: Transaction, attempt: Attempt) -> tuple[Delay, Try] | None:
    """Lock the task instance's row. A try that has been superseded is refused."""
    own = delays.c.workflow_id == attempt.workflow_id, delays.c.delay_node_id == attempt.node_id
    for row in tx.lock_found(SELECT_DELAYS.where(*own)):
        if (kind := classify(attempt, row)) is Try.SUPERSEDED:
            raise DelayConflict(f"delay {row.id} belongs to a newer try of this task, which goes on with it.")
        return row, kind
    return None


def _goes_on(row: Delay, kind: Try) -> bool:
    """Tell whether the try keeps the row as it is."""
    is_cancelled = row.status == Status.CANCELLED
    if kind is Try.UNSURE:
        # Only a certain clear undoes a cancel, or starts a second run.
        return is_cancelled or bool(row.target_dag_id and (row.executed_at or row.lease_until))
    # A clear does not undo a cancel that came after it.
    return kind is not Try.CLEAR or (is_cancelled and bool(row.changed_at))


def _take_over(tx: Transaction, attempt: Attempt, row: Delay, kind: Try) -> Delay:
    if kind is Try.OWNER:
        return row
    owner = attempt.columns() | {"task_ended_at": None}
    if kind is not Try.CLEAR:
        del owner["triggered_at"]
    if row.status != Status.EXECUTED:
        owner["changed_at"] = None
    return tx.update([row], **owner)[0]


@transactional
def adopt(tx: Transaction, attempt: Attempt) -> tuple[Delay | None, Try | None]:
    """Return the delay that an earlier try armed, if this try goes on with it, and what this try is."""
    if (own := lock_own(tx, attempt)) is None:
        return None, None
    return _take_over(tx, attempt, *own) if _goes_on(*own) else None, own[1]


@transactional
def arm(tx: Transaction, attempt: Attempt, request: Request, reason: str | None = None) -> Delay:
    """Write the task's delay, unless this try goes on with one that is already there."""
    # A first try seldom finds a row, so it saves the round trip. The unique key tells it when there is one.
    own = lock_own(tx, attempt) if attempt.try_number > 1 or tx.is_repeat else None
    columns, now = new_columns(attempt, request), request.created_at
    if own is None:
        armed = Delay(id=tx.insert(delays, columns), **without_data(columns))
        tx.record("armed", [armed], attempt.actor, now, reason)
    elif _goes_on(*own):
        return _take_over(tx, attempt, *own)
    else:
        armed = _replace(tx, *own, columns, attempt.actor, now, reason)
    tx.outcomes.append(("armed", [armed]))
    return armed


def _replace(
    tx: Transaction, row: Delay, kind: Try, new: dict[str, Any], actor: str, now: datetime, reason: str | None
) -> Delay:
    columns = _UNTOUCHED | new
    if kind is Try.UNSURE:
        # It may be a retry, which must neither cut the wait short nor escape a cancel.
        columns["scheduled_at"] = max(new["scheduled_at"], row.scheduled_at)
        columns["triggered_at"] = row.triggered_at
        reason = "Airflow does not tell whether this try is a retry or a clear, so it waits again."
    if row.is_waiting and row.changed_at:
        columns |= {name: getattr(row, name) for name in _STEERED}
        del columns["signal_data"]
        reason = "It keeps the deadline that it was given while no try was there to follow."
    if firing := row.firing():
        tx.insert(history, {"delay_id": row.id, **firing._asdict()})
    (replaced,) = tx.update([row], **columns)
    tx.record("replaced", [replaced], actor, now, reason, before=[row])
    return replaced


def assign_team(ledger: Ledger, dag_id: str, team: str) -> None:
    """Give a DAG's team to the rows that were written before it had one."""
    for ids in Selection.where(ledger, delays.c.dag_id == dag_id, delays.c.team.is_(None)).id_batches():
        _assign_team(ledger, ids, team)


@transactional
def _assign_team(tx: Transaction, ids: list[int], team: str) -> None:
    tx.update(tx.lock(ids), team=team)

"""Ending the delays that hold a task. Each change is fenced by the task instance's id."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from airflow_delay_provider.ledger.database import SELECT_DELAYS, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.model import Attempt, Delay, Status
from airflow_delay_provider.ledger.queries import IS_CHANGED
from airflow_delay_provider.ledger.schema import delays

# How long the monitor's stamp holds firing off. Its clear, which deletes the task's XComs, must not land
# on a task that has just succeeded. The limit frees the row if the monitor dies before it clears.
BACKFILL_HOLD = timedelta(seconds=60)


class Claim(NamedTuple):
    """A row as its task last saw it."""

    id: int
    ti_id: str
    scheduled_at: datetime

    @classmethod
    def of(cls, delay: Delay) -> "Claim":
        return cls(delay.id, delay.ti_id, delay.scheduled_at)


@transactional
def fire(tx: Transaction, claims: Collection[Claim], now: datetime) -> dict[int, Delay]:
    """Execute the rows that are due and still as claimed. Return every claimed row as it then is."""
    rows = tx.lock({claim.id for claim in claims})
    claimed = set(claims)
    due = [
        row
        for row in rows
        if row.is_waiting
        and Claim.of(row) in claimed
        and row.scheduled_at <= now
        and not (row.backfill_at and now - row.backfill_at < BACKFILL_HOLD)
    ]
    # A stamp outlives the firing: the try that the monitor's clear made may be pending, and must not arm.
    stamped = tx.close([row for row in due if row.backfill_at], Status.EXECUTED, now)
    fired = tx.close([row for row in due if not row.backfill_at], Status.EXECUTED, now, changed_at=None)
    return {row.id: row for row in rows + stamped + fired}


def changes(ledger: Ledger, also: Collection[int] = ()) -> dict[int, Delay]:
    """Return, in one query, the rows whose change their task has not seen, and those in ``also``."""
    query = SELECT_DELAYS.where(IS_CHANGED)
    rows = ledger.read_delays(query.union_all(SELECT_DELAYS.where(delays.c.id.in_(also))) if also else query)
    return {row.id: row for row in rows}


@transactional
def catch_up(tx: Transaction, attempt: Attempt) -> Delay | None:
    """Return the task's row, and note that the task has seen its changes."""
    rows = tx.lock_where(
        delays.c.workflow_id == attempt.workflow_id, delays.c.delay_node_id == attempt.node_id
    )
    # A stamped row stays marked, so that the monitor comes back to it.
    seen = [row for row in rows if row.ti_id == attempt.ti_id and row.changed_at and not row.backfill_at]
    return next(iter(tx.update(seen, changed_at=None) or rows), None)


@transactional
def postpone(tx: Transaction, claim: Claim, deadline: datetime, now: datetime, reason: str) -> None:
    """Move a late delay to the next opening of its window."""
    rows = [row for row in tx.lock([claim.id]) if row.is_waiting and Claim.of(row) == claim]
    moved = tx.update(rows, scheduled_at=deadline, lease_until=None)
    tx.record("moved", moved, "window", now, reason, before=rows)


@transactional
def settle(
    tx: Transaction, owners: Mapping[int, str], status: Status, now: datetime, actor: str, reason: str
) -> list[Delay]:
    """Close the rows of tasks that have ended or are gone. ``owners`` maps row ids to task instance ids."""
    rows = [row for row in tx.lock(owners) if row.ti_id == owners[row.id]]
    tx.update([row for row in rows if row.changed_at or row.backfill_at], changed_at=None, backfill_at=None)
    waiting = [row for row in rows if row.is_waiting]
    closed = tx.close(waiting, status, now, error_message=reason)
    tx.record("failed" if status == Status.ERROR else "cancelled", closed, actor, now, reason, before=waiting)
    return closed


@transactional
def stamp(tx: Transaction, delay: Delay, now: datetime) -> bool:
    """Mark a row for backfill, unless it has changed since it was read."""
    rows = [r for r in tx.lock([delay.id]) if Claim.of(r) == Claim.of(delay) and r.status == delay.status]
    return bool(tx.update(rows, backfill_at=now, changed_at=now))


@transactional
def unstamp(tx: Transaction, delay: Delay) -> None:
    """Take back the stamp of a backfill that did not happen."""
    tx.update([row for row in tx.lock([delay.id]) if row.ti_id == delay.ti_id], backfill_at=None)

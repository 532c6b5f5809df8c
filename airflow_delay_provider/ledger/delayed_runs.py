"""The life cycle of a delayed run: a row that starts a run of its target DAG."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from enum import StrEnum

import sqlalchemy as sa

from airflow_delay_provider.ledger.database import (
    BATCH_SIZE,
    SELECT_DELAYS,
    Ledger,
    Transaction,
    transactional,
)
from airflow_delay_provider.ledger.filters import IS_WAITING, from_queue
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.ledger.schema import delays

LEASE = timedelta(seconds=9)
PATIENCE = timedelta(days=1)
# Of a due row: its target is paused or busy, which is no fault.
IS_HELD_BACK = delays.c.error_message.is_not(None) & delays.c.failing_since.is_(None)

# Asked for as a range, with both columns in the order, so that every planner reads the queue's index.
_QUEUE_ORDER = (delays.c.target_dag_id, delays.c.scheduled_at)


class Phase(StrEnum):
    PENDING = "pending"
    # Leased. Even once the lease has expired the run may exist, so only a keeper can settle the row.
    STARTING = "starting"
    FAILED = "failed"
    ENDED = "ended"


ALLOWED = {
    Phase.PENDING: ("resume", "reschedule", "cancel"),
    Phase.STARTING: (),
    Phase.FAILED: ("resume", "cancel"),
    Phase.ENDED: (),
}


def phase(row: Delay) -> Phase:
    if row.is_waiting:
        return Phase.STARTING if row.lease_until else Phase.PENDING
    return Phase.FAILED if row.status == Status.ERROR else Phase.ENDED


def outlook(ledger: Ledger, now: datetime) -> tuple[bool, datetime | None]:
    """Return whether any delay is due, and the next deadline after ``now``."""
    first = sa.select(delays.c.scheduled_at).where(IS_WAITING).order_by(delays.c.scheduled_at).limit(1)
    coming = first.where(delays.c.scheduled_at > now)
    ((earliest, upcoming),) = ledger.read(sa.select(first.scalar_subquery(), coming.scalar_subquery()))
    return earliest is not None and earliest <= now, upcoming


def due_targets(ledger: Ledger, now: datetime) -> Iterator[tuple[datetime, str]]:
    """Yield each target that has a row due, after that row's deadline. It reads one entry for each target."""
    heads, target = from_queue(sa.select(*_QUEUE_ORDER)).order_by(*_QUEUE_ORDER).limit(1), ""
    while found := ledger.read(heads.where(delays.c.target_dag_id > target)):
        target, deadline = found[0]
        if deadline <= now:
            yield deadline, target


def due(ledger: Ledger, target: str, now: datetime, limit: int) -> list[Delay]:
    """Return the target's oldest rows that are due and pending."""
    query = from_queue(SELECT_DELAYS).where(delays.c.target_dag_id >= target, delays.c.lease_until.is_(None))
    rows = ledger.read_delays(query.order_by(*_QUEUE_ORDER).limit(limit))
    return [row for row in rows if row.target_dag_id == target and row.scheduled_at <= now]


def abandoned(ledger: Ledger, now: datetime) -> list[Delay]:
    """Return rows whose lease ran out before its holder said what came of it."""
    return ledger.read_delays(SELECT_DELAYS.where(delays.c.lease_until <= now).limit(BATCH_SIZE))


def _still_leased(tx: Transaction, rows: Sequence[Delay]) -> list[Delay]:
    leases = {row.id: (row.token, row.lease_until) for row in rows}
    return [row for row in tx.lock(leases) if (row.token, row.lease_until) == leases[row.id]]


@transactional
def complete(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Record that the runs of ``rows`` exist, whoever holds the lease by now."""
    tokens = {row.id: row.token for row in rows}
    started = [row for row in tx.lock(tokens) if row.is_waiting and row.token == tokens[row.id]]
    return tx.close(started, Status.EXECUTED, now, error_message=None, failing_since=None, superseded=None)


@transactional
def release(tx: Transaction, rows: Sequence[Delay], now: datetime, refusal: str | None = None) -> None:
    """Give back the leases of rows whose runs are known not to exist. With a ``refusal`` they fail."""
    leased = _still_leased(tx, rows)
    for row in leased:
        if row.superseded:
            withdrawn = {"error_message": row.superseded, "superseded": None, "requested_at": None}
            cancelled = tx.close([row], Status.CANCELLED, now, **withdrawn)
            tx.record("cancelled", cancelled, "keeper", now, row.superseded, before=[row])
    rest = [row for row in leased if not row.superseded]
    if refusal:
        _fail(tx, rest, now, refusal)
    else:
        tx.update(rest, lease_until=None)


def _fail(tx: Transaction, rows: Sequence[Delay], now: datetime, message: str) -> None:
    failed = tx.close(rows, Status.ERROR, now, error_message=message)
    tx.record("failed", failed, "keeper", now, message, before=rows)


def explain(
    ledger: Ledger, target: str, now: datetime, why: str, is_fault: bool, start: datetime | None = None
) -> tuple[datetime | None, bool]:
    """Write into one batch of the target's due rows why they wait. After a day of faults they fail.

    Return the ``start`` for the next batch, and whether there is more to do.
    """
    is_behind = sa.func.coalesce(delays.c.error_message, "") != why
    query = from_queue(sa.select(delays.c.id, delays.c.scheduled_at)).where(
        delays.c.target_dag_id == target,
        delays.c.scheduled_at.between(start, now) if start else delays.c.scheduled_at <= now,
        delays.c.lease_until.is_(None),
        is_behind | (delays.c.failing_since <= now - PATIENCE),
    )
    if not (found := ledger.read(query.order_by(delays.c.scheduled_at).limit(BATCH_SIZE))):
        return now, False
    _explain(ledger, [row.id for row in found], now, why, is_fault)
    return (found[-1].scheduled_at, True) if len(found) == BATCH_SIZE else (now, False)


@transactional
def _explain(tx: Transaction, ids: Collection[int], now: datetime, why: str, is_fault: bool) -> None:
    locked = tx.lock(ids, skip_locked=True)
    rows = [row for row in locked if phase(row) is Phase.PENDING and row.scheduled_at <= now]
    failing = {row: row.failing_since for row in rows if is_fault and row.failing_since}
    tx.update(
        [r for r in rows if r not in failing], error_message=why, failing_since=now if is_fault else None
    )
    tx.update(list(failing), error_message=why)
    _fail(tx, [row for row, since in failing.items() if now - since >= PATIENCE], now, why)

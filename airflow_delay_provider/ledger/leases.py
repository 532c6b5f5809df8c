"""Starting delayed runs. A leased row stays ``waiting``, but nobody else can change it."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa

from airflow_delay_provider.ledger.database import SELECT_DELAYS, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.ledger.queries import IS_WAITING
from airflow_delay_provider.ledger.schema import delays

LEASE = timedelta(seconds=30)
PATIENCE = timedelta(days=1)
_LONGEST_PAUSE = timedelta(minutes=10)


def _is_free(row: Delay, now: datetime) -> bool:
    return row.is_waiting and (row.lease_until is None or row.lease_until <= now)


def due(ledger: Ledger, by: datetime, limit: int, held: Collection[str] = ()) -> list[Delay]:
    """Return, oldest first, the delayed runs that can be started ``by`` then, but none for ``held`` DAGs."""
    query = SELECT_DELAYS.where(
        IS_WAITING,
        delays.c.scheduled_at <= by,
        delays.c.target_dag_id.is_not(None),
        sa.or_(delays.c.lease_until.is_(None), delays.c.lease_until <= by),
    )
    if held:
        query = query.where(delays.c.target_dag_id.not_in(held))
    return ledger.read_delays(query.order_by(delays.c.scheduled_at).limit(limit))


@transactional
def take(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Lease those of ``rows`` that are due and have not changed since they were read."""
    seen = set(rows)
    locked = tx.lock(row.id for row in rows)
    free = [row for row in locked if row in seen and _is_free(row, now) and row.scheduled_at <= now]
    return sorted(tx.update(free, lease_until=now + LEASE), key=lambda row: row.scheduled_at)


def _still_leased(tx: Transaction, rows: Sequence[Delay]) -> list[Delay]:
    leases = {row.id: (row.token, row.lease_until) for row in rows}
    return [
        row for row in tx.lock(leases) if row.is_waiting and (row.token, row.lease_until) == leases[row.id]
    ]


@transactional
def complete(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Record that the runs of ``rows`` exist, whoever holds the lease by now."""
    tokens = {row.id: row.token for row in rows}
    started = [row for row in tx.lock(tokens) if row.is_waiting and row.token == tokens[row.id]]
    return tx.close(started, Status.EXECUTED, now, error_message=None, failing_since=None)


@transactional
def release(tx: Transaction, rows: Sequence[Delay]) -> None:
    """Give back the leases of rows whose runs are known not to exist."""
    tx.update(_still_leased(tx, rows), lease_until=None)


def _fail(tx: Transaction, rows: Sequence[Delay], now: datetime, message: str) -> None:
    failed = tx.close(rows, Status.ERROR, now, error_message=message)
    tx.record("failed", failed, "dispatcher", now, message, before=rows)


@transactional
def refuse(tx: Transaction, row: Delay, now: datetime, message: str) -> None:
    _fail(tx, _still_leased(tx, [row]), now, message)


@transactional
def _note_failure(tx: Transaction, ids: Collection[int], now: datetime, message: str) -> None:
    rows = [row for row in tx.lock(ids) if row.is_waiting and row.scheduled_at <= now]
    tx.update([row for row in rows if not row.failing_since], failing_since=now, error_message=message)
    spent = [r for r in rows if r.failing_since and now - r.failing_since >= PATIENCE and not r.lease_until]
    _fail(tx, spent, now, message)


def note_missing_target(ledger: Ledger, target: str, now: datetime, message: str) -> None:
    """Say why the target's due rows wait, and give up on those that have been tried for a day."""
    query = sa.select(delays.c.id).where(
        IS_WAITING,
        delays.c.scheduled_at <= now,
        delays.c.target_dag_id == target,
        delays.c.lease_until.is_(None),
        sa.or_(delays.c.failing_since.is_(None), delays.c.failing_since <= now - PATIENCE),
    )
    # One batch a call, so that a large backlog does not hold up the other targets.
    ids = [row.id for row in ledger.read(query.order_by(delays.c.scheduled_at).limit(2000))]
    _note_failure(ledger, ids, now, message)


@transactional
def note_unknown_outcome(tx: Transaction, row: Delay, now: datetime, message: str) -> None:
    """Keep the lease of a row whose request got no clear answer, for longer each time, for a day."""
    rows, since = _still_leased(tx, [row]), row.failing_since or now
    if now - since >= PATIENCE:
        _fail(tx, rows, now, message)
    else:
        pause = min(max(now - since, LEASE), _LONGEST_PAUSE)
        tx.update(rows, lease_until=now + pause, failing_since=since, error_message=message)

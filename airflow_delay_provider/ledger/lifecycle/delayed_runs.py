"""The life cycle of a delayed run: a row that starts a run of its target DAG. For ``keeper.start_runs``.

The keeper takes a ``lease`` on a row, creates the run in Airflow, and then calls ``complete``, or ``release``
if it made no run. Even once the lease has expired the run may exist. So a leased row cannot be moved. It can
be cancelled, because the run's tasks obey that at the start check.
"""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause, Obstacle
from airflow_delay_provider.ledger.lifecycle import firing
from airflow_delay_provider.ledger.reading.filters import IS_WAITING, from_queue
from airflow_delay_provider.ledger.store.database import (
    BATCH_SIZE,
    SELECT_DELAYS,
    Ledger,
    Transaction,
    transactional,
)
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import delays

LEASE = timedelta(seconds=9)
# How long a due run waits for a broken target before it fails.
PATIENCE = timedelta(days=1)

# The queries below ask for `target_dag_id >= x` and sort by both columns, also where one target is wanted. In
# that form all three databases read the queues' index.
_QUEUE_ORDER = (delays.c.target_dag_id, delays.c.scheduled_at)


def deadlines_around(ledger: Ledger, now: datetime) -> tuple[bool, datetime | None]:
    """Return whether any delay is due, and the next deadline after ``now``."""
    first = sa.select(delays.c.scheduled_at).where(IS_WAITING).order_by(delays.c.scheduled_at).limit(1)
    coming = first.where(delays.c.scheduled_at > now)
    ((earliest, upcoming),) = ledger.read(sa.select(first.scalar_subquery(), coming.scalar_subquery()))
    return earliest is not None and earliest <= now, upcoming


def due_targets(ledger: Ledger, now: datetime) -> Iterator[tuple[datetime, str]]:
    """Yield the oldest deadline and the id of each target that has a row due.

    It jumps from target to target in the index, so it reads one entry for each, however long the queues are.
    """
    heads, target = from_queue(sa.select(*_QUEUE_ORDER)).order_by(*_QUEUE_ORDER).limit(1), ""
    while found := ledger.read(heads.where(delays.c.target_dag_id > target)):
        target, deadline = found[0]
        if deadline <= now:
            yield deadline, target


def due(ledger: Ledger, target: str, now: datetime, limit: int) -> list[Delay]:
    """Return the target's oldest rows that are due and not leased."""
    query = from_queue(SELECT_DELAYS).where(delays.c.target_dag_id >= target, delays.c.lease_until.is_(None))
    rows = ledger.read_delays(query.order_by(*_QUEUE_ORDER).limit(limit))
    return [row for row in rows if row.target_dag_id == target and row.scheduled_at <= now]


@transactional
def lease(
    tx: Transaction, rows: Sequence[Delay], now: datetime, grace: timedelta, most: int
) -> tuple[list[Delay], int]:
    """Lease at most ``most`` of these due rows, oldest first, so that the keeper can start their runs.

    Also return how many rows were dealt with: leased, or else set aside, moved or cancelled by a condition.
    """
    locked = firing.lock_due(tx, [firing.Claim.of(row) for row in rows], now)
    ready = sorted(firing.ready(tx, locked, now, grace), key=lambda row: row.scheduled_at)
    leased = tx.update(ready[:most], lease_until=now + LEASE)
    return leased, len(leased) + len(locked) - len(ready)


@transactional
def renew(tx: Transaction, row: Delay, now: datetime) -> Delay | None:
    """Extend a lease, even one that has run out, unless the row has been settled or cancelled."""
    for current in tx.lock([row.id]):
        if (current.token, current.lease_until) == (row.token, row.lease_until):
            return tx.update([current], lease_until=now + LEASE)[0]
    return None


def abandoned(ledger: Ledger, now: datetime) -> list[Delay]:
    """Return rows whose lease has run out, as after a keeper's crash. Their runs may or may not exist."""
    return ledger.read_delays(SELECT_DELAYS.where(delays.c.lease_until <= now).limit(BATCH_SIZE))


@transactional
def complete(tx: Transaction, rows: Sequence[Delay], now: datetime, skip_locked: bool = False) -> list[Delay]:
    """Record that the runs of ``rows`` exist, whoever holds the lease by now."""
    tokens = {row.id: row.token for row in rows}
    locked = tx.lock(tokens, skip_locked=skip_locked)
    started = [row for row in locked if row.is_waiting and row.token == tokens[row.id]]
    return firing.execute(tx, started, now)


@transactional
def release(tx: Transaction, rows: Sequence[Delay], now: datetime, refusal: str | None = None) -> None:
    """Give back the leases of rows whose runs are known not to exist. With a ``refusal`` they fail."""
    leases = {row.id: (row.token, row.lease_until) for row in rows}
    leased = [r for r in tx.lock(leases, skip_locked=True) if (r.token, r.lease_until) == leases[r.id]]
    # If the target's first tasks cannot ask the start check, `started_at` was set just before the run was to
    # be created. No run was created, so that is undone too.
    released = tx.update(leased, lease_until=None, started_at=None)
    if refusal:
        steering.fail(tx, released, now, "keeper", refusal)


def give_up(ledger: Ledger, target: str, obstacle: Obstacle, now: datetime) -> bool:
    """Fail a batch of the rows that a broken target has kept waiting for a day. Tell if there were any."""
    if obstacle.cause != Cause.BROKEN or obstacle.since > (day_ago := now - PATIENCE):
        return False
    query = from_queue(sa.select(delays.c.id)).where(
        delays.c.target_dag_id == target,
        delays.c.scheduled_at <= day_ago,
        delays.c.created_at <= day_ago,
        delays.c.resumed_at.is_(None) | (delays.c.resumed_at <= day_ago),
    )
    ids = [row.id for row in ledger.read(query.limit(BATCH_SIZE))]
    return bool(ids) and _give_up(ledger, ids, obstacle.reason, now)


@transactional
def _give_up(tx: Transaction, ids: Collection[int], reason: str, now: datetime) -> bool:
    locked = [row for row in tx.lock(ids, skip_locked=True) if row.is_waiting and not row.lease_until]
    old = [row for row in locked if max(row.scheduled_at, row.resumed_at or row.created_at) <= now - PATIENCE]
    # A held row would not start now even with a sound target, so it is set aside and does not fail.
    steering.fail(tx, holds.set_aside(tx, old, now), now, "keeper", reason)
    return bool(old)

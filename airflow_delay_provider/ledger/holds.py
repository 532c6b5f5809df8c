"""Holds, which keep matching delays from firing for a time.

Whoever is about to fire a row asks for the holds after locking it, and sets a held row aside, out of its
queue. Once the hold has ended, its rows are put back.
"""

from collections.abc import Collection, Sequence
from datetime import datetime

import sqlalchemy as sa

from airflow_delay_provider.ledger.database import BULK_SIZE, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.filters import IS_WAITING, Hold, from_queue
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.ledger.queries import Selection
from airflow_delay_provider.ledger.schema import delays, holds

_SELECT = sa.select(*(holds.c[name] for name in Hold._fields)).order_by(holds.c.id)


def active(source: Ledger | Transaction, now: datetime) -> tuple[Hold, ...]:
    query = _SELECT.where(holds.c.ends_at > now, holds.c.released_by.is_(None))
    return tuple(map(Hold._make, source.read(query)))


def every(ledger: Ledger, *, hold_id: int | None = None) -> list[Hold]:
    # No database takes a larger number, and no hold has this one.
    query = _SELECT if hold_id is None else _SELECT.where(holds.c.id == max(0, min(hold_id, 2**63 - 1)))
    return [Hold._make(row) for row in ledger.read(query)]


def holding(row: Delay, among: Collection[Hold]) -> Hold | None:
    """Return the hold that keeps a waiting row longest."""
    covering = [hold for hold in among if row.is_waiting and hold.covers(row)]
    return max(covering, key=lambda hold: hold.ends_at, default=None)


def set_aside(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Set aside the locked rows that are held, and return the others."""
    found = active(tx, now) if rows else ()
    held_by = {row.id: holding(row, found) for row in rows}
    for hold in found:
        held = [row for row in rows if held_by[row.id] is hold and row.hold_id != hold.id]
        tx.update(held, hold_id=hold.id, failing_since=None, error_message=None)
        tx.record("held", held, hold.actor, now, hold.reason, before=held)
    return [row for row in rows if held_by[row.id] is None]


@transactional
def _insert(tx: Transaction, hold: Hold) -> Hold:
    return hold._replace(id=tx.insert(holds, {name: getattr(hold, name) for name in Hold._fields[1:]}))


@transactional
def _catch(tx: Transaction, ids: Collection[int], now: datetime) -> list[int]:
    rows = [row for row in tx.lock(ids) if row.is_waiting]
    set_aside(tx, [row for row in rows if not row.lease_until], now)
    return [row.id for row in rows if row.lease_until]


def place(ledger: Ledger, hold: Hold) -> tuple[Hold, list[int]]:
    """Store a hold. Return it with its id, and the ids of matching rows whose runs are being started."""
    hold, now = _insert(ledger, hold), ledger.now()
    # Locking the rows that are due waits for each firing that began without seeing the hold.
    due = Selection.where(ledger, IS_WAITING, delays.c.scheduled_at <= now, hold.condition())
    return hold, [delay_id for ids in due.id_batches() for delay_id in _catch(ledger, ids, now)]


@transactional
def release(tx: Transaction, hold_id: int, now: datetime, actor: str) -> bool:
    """End a hold. Return false if it had ended."""
    is_active = (holds.c.id == hold_id) & (holds.c.ends_at > now) & holds.c.released_by.is_(None)
    return bool(
        tx.connection.execute(holds.update().where(is_active).values(ends_at=now, released_by=actor)).rowcount
    )


def put_back(ledger: Ledger, now: datetime) -> bool:
    """Return the oldest rows of each hold that has ended to their queues. Tell whether there were any."""
    first = sa.select(delays.c.hold_id).order_by(delays.c.hold_id).limit(1)
    hold_id, were_any = 0, False
    while found := ledger.read(from_queue(first, delays.c.hold_id > hold_id)):
        hold_id = found[0].hold_id
        if hold_id not in {hold.id for hold in active(ledger, now)}:
            oldest = from_queue(sa.select(delays.c.id), hold_id)
            rows = ledger.read(oldest.order_by(delays.c.scheduled_at).limit(BULK_SIZE))
            _put_back(ledger, [row.id for row in rows])
            were_any = True
    return were_any


@transactional
def _put_back(tx: Transaction, ids: Collection[int]) -> None:
    tx.update(tx.lock(ids, skip_locked=True), hold_id=0)

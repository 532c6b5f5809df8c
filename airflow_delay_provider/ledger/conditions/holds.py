"""Holds, which keep matching delays from firing, and their work from starting, for a time.

Whoever is about to fire a row or to start its work asks for the holds after locking it, and sets a held row
aside. Once the hold has ended, the keeper puts its rows back.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions.coverage import Coverage, CoverageIndex, any_covers
from airflow_delay_provider.ledger.reading.filters import IS_WAITING, Condition, from_queue
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import BULK_SIZE, Ledger, Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay, Status
from airflow_delay_provider.ledger.store.schema import delays, holds

# A transaction that read a hold just before its end can still set rows aside for it. This long after the end,
# each such transaction has committed or been cut off, so a hold with no rows will get no more.
_SETTLING = timedelta(seconds=45)


class Hold(NamedTuple):
    """Keeps the delays that match it from firing before ``ends_at``."""

    id: int
    client_id: int | None
    dag_id: str | None
    key_prefix: str | None
    scope: str | None
    actor: str
    reason: str | None
    created_at: datetime
    ends_at: datetime
    released_by: str | None = None
    key: str | None = None
    stop_clock: bool = False

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.client_id, self.dag_id, self.key_prefix, self.key, self.scope)


def _has_rows(status: Status) -> Condition:
    """Match the holds that have set aside a row with this status."""
    # A subquery with an order and a limit makes Postgres use the index. For EXISTS it expects an early match
    # and scans the table, all of it if no row is set aside.
    first = from_queue(sa.select(delays.c.id), holds.c.id, status).order_by(delays.c.target_dag_id).limit(1)
    return first.scalar_subquery().is_not(None)


# A hold sets aside waiting rows, and fired rows whose next task has met it at the start check.
_HELD_STATUSES = (Status.WAITING, Status.EXECUTED)
HAS_ROWS = sa.or_(*map(_has_rows, _HELD_STATUSES))
_SELECT = sa.select(*(holds.c[name] for name in Hold._fields)).order_by(holds.c.id)
# Matches the holds that stop clocks, and whose rows `stopped_clocks.restart` has not moved yet.
OWES_A_RESTART = holds.c.stop_clock & ~holds.c.clocks_restarted


def read(source: Source, condition: Condition, rows: Sequence[Delay] | None = None) -> list[Hold]:
    """Return the holds that meet a condition. With ``rows``, leave out those that name another key."""
    query = _SELECT.where(condition)
    if rows is not None:
        # There can be a hold for each of thousands of tickets.
        query = query.where(holds.c.key.is_(None) | among(holds.c.key, {row.key for row in rows if row.key}))
    return [Hold._make(row) for row in source.read(query)]


def _is_active(now: datetime) -> Condition:
    return (holds.c.ends_at > now) & holds.c.released_by.is_(None)


def active(source: Source, now: datetime, rows: Sequence[Delay] | None = None) -> list[Hold]:
    return read(source, _is_active(now), rows)


def placed_with(source: Source, values: Mapping[str, object], active_at: datetime | None) -> list[Hold]:
    """Return the holds whose columns have these values. Without ``active_at``, ended ones too."""
    has_values = [holds.c[name] == value for name, value in values.items()]
    return read(source, sa.and_(_is_active(active_at) if active_at else sa.true(), *has_values))


def every(source: Source, *, hold_id: int | None = None) -> list[Hold]:
    """Return all holds, ended ones too, or only the one with ``hold_id``."""
    return read(source, sa.true() if hold_id is None else holds.c.id == hold_id)


def holding(row: Delay, found: CoverageIndex[Hold]) -> Hold | None:
    """Return the hold that keeps a row longest. A "Resume now" overrides the holds before it."""
    if not row.is_to_come:
        return None
    covering = [
        hold for hold in found.covering(row) if not row.resumed_at or row.resumed_at < hold.created_at
    ]
    return max(covering, key=lambda hold: (hold.ends_at, hold.id), default=None)


def is_held(found: Collection[Hold], *, past_its_deadline: bool = False) -> Condition:
    """Match the waiting rows that one of these holds covers.

    :param past_its_deadline: Whether a hold counts only for the rows that are due before it ends.
    """
    if not found:
        return sa.false()
    is_reached = any_covers(((h.coverage, h.ends_at) for h in found), past_its_deadline=past_its_deadline)
    # Only a hold that is newer than a "Resume now" applies to the resumed row. No times need comparing: such
    # a row is due, so a newer hold has set it aside.
    return sa.case(
        (delays.c.resumed_at.is_(None), is_reached),
        else_=among(delays.c.set_aside_by, [hold.id for hold in found]),
    )


def set_aside(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Set aside the locked rows that are held, and return the others."""
    found = CoverageIndex(active(tx, now, rows) if rows else ())
    free, held = [], defaultdict(list)
    for row in rows:
        if (hold := holding(row, found)) is None:
            free.append(row)
        else:
            held[hold].append(row)
    for hold, caught in held.items():
        catch(tx, hold, caught, now)
    return free


def catch(tx: Transaction, hold: Hold, rows: Sequence[Delay], now: datetime) -> None:
    """Set locked rows aside for a hold, unless it has them already."""
    new = [row for row in rows if row.set_aside_by != hold.id]
    caught = tx.update(new, set_aside_by=hold.id, expected_at=hold.ends_at)
    tx.record("held", caught, hold.actor, now, hold.reason, before=new)


@transactional
def insert(tx: Transaction, hold: Hold) -> Hold:
    return hold._replace(id=tx.insert(holds, {name: getattr(hold, name) for name in Hold._fields[1:]}))


def catch_due(ledger: Ledger, hold: Hold) -> None:
    """Set aside the due rows that a new hold covers.

    Locking them waits for any firing that began before the hold existed. So once this returns, none of them
    fires.
    """
    now, matching = ledger.now(), hold.coverage.filter().conditions()
    for ids in Selection.where(ledger, IS_WAITING, delays.c.scheduled_at <= now, *matching).id_batches():
        _catch(ledger, ids, now)


@transactional
def _catch(tx: Transaction, ids: Collection[int], now: datetime) -> None:
    # The run of a leased row may exist already. Its first task meets the hold at the start check.
    set_aside(tx, [row for row in tx.lock(ids) if row.is_waiting and not row.lease_until], now)


@transactional
def release(tx: Transaction, hold_id: int, now: datetime, actor: str) -> bool:
    """End a hold. Return false if it had ended."""
    is_active = (holds.c.id == hold_id) & _is_active(now)
    return bool(tx.execute(holds.update().where(is_active).values(ends_at=now, released_by=actor)))


def put_back(ledger: Ledger, now: datetime) -> bool:
    """Return the oldest rows of each hold that has ended to their queues. Tell whether there were any."""
    ended = sa.select(holds.c.id, holds.c.ends_at, HAS_ROWS).where(
        holds.c.emptied_at.is_(None), holds.c.ends_at <= now, ~OWES_A_RESTART
    )
    found = ledger.read(ended)
    with_rows = [hold_id for hold_id, _, has_rows in found if has_rows]
    emptied = [hold_id for hold_id, end, has_rows in found if not has_rows and now - end > _SETTLING]
    for hold_id in with_rows:
        for status in _HELD_STATUSES:
            oldest = from_queue(sa.select(delays.c.id), hold_id, status).order_by(delays.c.scheduled_at)
            if ids := [row.id for row in ledger.read(oldest.limit(BULK_SIZE))]:
                _put_back(ledger, hold_id, ids, now)
    if emptied:
        with ledger.connect() as connection:
            connection.execute(holds.update().where(among(holds.c.id, emptied)).values(emptied_at=now))
    return bool(with_rows)


@transactional
def _put_back(tx: Transaction, hold_id: int, ids: Collection[int], now: datetime) -> None:
    rows = [row for row in tx.lock(ids, skip_locked=True) if row.set_aside_by == hold_id]
    tx.update([row for row in rows if not row.is_followed], set_aside_by=0, expected_at=now)
    steering.call_back(tx, [row for row in rows if row.is_followed], now)

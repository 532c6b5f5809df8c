"""Throttles: of the delays that name one, at most ``limit`` end within any span of ``per``.

A due row may fire if it is among the oldest due rows for which the throttle has room. Otherwise it is set
aside, as a held row is, and the keeper puts it back when its turn comes. Each ending leaves a receipt, which
no clear or purge takes away.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import obstacles, receipts, schema
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import BATCH_SIZE, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.filters import IS_PAUSE, IS_WAITING, is_set, unindexed
from airflow_delay_provider.ledger.model import THROTTLE, Delay
from airflow_delay_provider.ledger.options import Rate
from airflow_delay_provider.ledger.schema import delays, throttles

# How soon to look again when the rows whose turn it is have yet to take it.
_AGAIN = timedelta(seconds=0.25)
# How many throttles the keeper serves before it looks at other work.
_ROUND = 10


class Throttle(NamedTuple):
    name: str
    rate: Rate
    next_turn_at: datetime | None


_SELECT = sa.select(*(throttles.c[name] for name in Throttle._fields))


def _turns(name: str) -> str:
    return receipts.digest("throttle", name)


def _by_name(rows: Sequence[Delay]) -> list[tuple[str, list[Delay]]]:
    groups = defaultdict(list)
    for row in rows:
        if row.throttle:
            groups[row.throttle].append(row)
    # In order, so that two transactions lock throttles in the same order.
    return sorted(groups.items())


def named(source: Ledger | Transaction, names: set[str]) -> dict[str, Throttle]:
    found = source.read(_SELECT.where(among(throttles.c.name, names))) if names else []
    return {row.name: Throttle._make(row) for row in found}


def declare(tx: Transaction, rows: Sequence[Delay]) -> None:
    """Give each throttle the rate of the row that was armed last."""
    rates = {name: group[-1].options.rate for name, group in _by_name(rows)}
    known = named(tx, set(rates))
    for name, rate in rates.items():
        if name not in known:
            tx.insert(throttles, {"name": name, "rate": rate})
        elif known[name].rate != rate:
            _set(tx, name, rate=rate, next_turn_at=rows[-1].created_at)


def _set(tx: Transaction, name: str, **values: Any) -> None:
    tx.execute(throttles.update().where(throttles.c.name == name).values(values))


def _room(tx: Transaction, name: str, rate: Rate, now: datetime) -> tuple[int, datetime]:
    """Return how many more delays may end now, and when there is next room for one."""
    # Leases are read first: a run that is completed between the two reads then counts twice, and not never.
    leases = sa.select(sa.func.count()).where(
        is_set(delays.c.lease_until), unindexed(delays.c.throttle) == name
    )
    starting: int = tx.read(leases)[0][0]
    part = schema.receipts.c.part
    recent = sa.select(sa.func.count(), sa.func.min(part)).where(
        schema.receipts.c.name == _turns(name), part > receipts.part_for(now - rate.per)
    )
    ((ended, oldest),) = tx.read(recent)
    room = max(0, rate.limit - starting - ended)
    return (
        room,
        now + _AGAIN if room or not ended else receipts.EPOCH + oldest * receipts.MICROSECOND + rate.per,
    )


def _queue(name: str, now: datetime) -> sa.Select[Any]:
    """Select the throttle's due rows that are not held, oldest first."""
    query = sa.select(delays.c.id, delays.c.set_aside_by).where(
        delays.c.throttle == name, IS_WAITING, delays.c.scheduled_at <= now, delays.c.set_aside_by + 0 <= 0
    )
    query = query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_by_throttle)", "mysql")
    return query.order_by(delays.c.scheduled_at, delays.c.id)


def places(ledger: Ledger, name: str, now: datetime, most: int) -> dict[int, int]:
    """Return the places, counted from 1, of the first rows in the throttle's queue, by their ids."""
    return {row.id: place for place, row in enumerate(ledger.read(_queue(name, now).limit(most)), 1)}


def _heads(tx: Transaction, name: str, now: datetime, room: int) -> dict[int, int]:
    """Return the rows whose turn it is, with what has set each aside. No blocked target holds up the rest."""
    if not room:
        return {}
    query = _queue(name, now).where(delays.c.lease_until.is_(None)).limit(room)
    if blocked := obstacles.current(tx):
        query = query.where(IS_PAUSE | sa.not_(among(delays.c.target_dag_id, blocked)))
    return dict(tx.read(query))


def _lock(tx: Transaction, name: str) -> Throttle | None:
    return next(map(Throttle._make, tx.read(_SELECT.where(throttles.c.name == name).with_for_update())), None)


def let_through(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Set aside the locked, due rows whose turn has not come, and return the others."""
    waiting: list[Delay] = []
    for name, group in _by_name(rows):
        if (throttle := _lock(tx, name)) is None:
            # A purge took it as this row was armed.
            declare(tx, group)
            return let_through(tx, rows, now)
        room, next_turn = _room(tx, name, throttle.rate, now)
        heads = _heads(tx, name, now, max(0, room - sum(bool(row.resumed_at) for row in group)))
        if behind := [row for row in group if not row.resumed_at and row.id not in heads]:
            waiting += behind
            if not throttle.next_turn_at or next_turn < throttle.next_turn_at:
                _set(tx, name, next_turn_at=next_turn)
    tx.update([row for row in waiting if row.set_aside_by != THROTTLE], set_aside_by=THROTTLE)
    left = {row.id for row in waiting}
    return [row for row in rows if row.id not in left]


def count_endings(tx: Transaction, rows: Sequence[Delay], now: datetime) -> None:
    for name, group in _by_name(rows):
        first = max(receipts.part_for(now), receipts.next_part(tx, _turns(name)))
        life = max(row.options.rate.per for row in group if row.options.rate) + receipts.LIFE
        receipts.write(tx, [(_turns(name), first + n, row.id) for n, row in enumerate(group)], life)


def put_back(ledger: Ledger, now: datetime) -> datetime | None:
    """Return the rows whose turn has come to their queues. Return when the next turn comes."""
    soonest = _SELECT.where(is_set(throttles.c.next_turn_at)).order_by(throttles.c.next_turn_at)
    found = ledger.read(soonest.limit(_ROUND))
    turns = [_put_back(ledger, name, now) if at <= now else at for name, _, at in found]
    has_more = len(found) == _ROUND and found[-1].next_turn_at <= now
    return now if has_more else min(filter(None, turns), default=None)


@transactional
def _put_back(tx: Transaction, name: str, now: datetime) -> datetime | None:
    throttle = _lock(tx, name)
    if throttle is None or throttle.next_turn_at is None or throttle.next_turn_at > now:
        return throttle and throttle.next_turn_at
    room, next_turn = _room(tx, name, throttle.rate, now)
    heads = _heads(tx, name, now, min(room, BATCH_SIZE))
    aside = _queue(name, now).where(delays.c.set_aside_by + 0 == THROTTLE)
    # With room and no row to take it, those that are aside have blocked targets, and wait for those instead.
    ids = (
        [each for each, by in heads.items() if by]
        if heads or not room
        else dict(tx.read(aside.limit(BATCH_SIZE)))
    )
    tx.update([row for row in tx.lock(ids, skip_locked=True) if row.set_aside_by == THROTTLE], set_aside_by=0)
    turn = next_turn if tx.read(aside.limit(1)) else None
    _set(tx, name, next_turn_at=turn)
    return turn

"""A throttle's row, and its two logs of turns: one of firings, and one of starts.

``throttles`` decides who fires, and ``start_turns`` decides whose work starts. Both lock the throttle's row
here and count in the same way. A turn is a receipt, so no clear and no purge makes room in a throttle.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.store import receipts, schema
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Source, Transaction
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.ledger.store.schema import throttles

# A delay keeps its place in line for this long after it was expected to take its turn. After that the others
# pass it, so a delay that cannot go does not block the throttle.
PATIENCE = timedelta(seconds=5)
# How soon the keeper looks again when the delays whose turn it is have yet to take it.
SOON = timedelta(seconds=0.25)


class ThrottleRow(NamedTuple):
    name: str
    rate: Rate
    next_turn_at: datetime | None


SELECT_THROTTLES = sa.select(*(throttles.c[name] for name in ThrottleRow._fields))


def by_throttle(rows: Sequence[Delay]) -> list[tuple[str, list[Delay]]]:
    """Group the rows that name a throttle. The names are sorted, so that two lockers cannot deadlock."""
    groups = defaultdict(list)
    for row in rows:
        if row.throttle:
            groups[row.throttle].append(row)
    return sorted(groups.items())


def named(source: Source, names: set[str]) -> dict[str, ThrottleRow]:
    found = source.read(SELECT_THROTTLES.where(among(throttles.c.name, names))) if names else []
    return {row.name: ThrottleRow._make(row) for row in found}


def declare(tx: Transaction, rows: Sequence[Delay]) -> None:
    """Create the throttles of rows that were just armed. A throttle takes the rate of its newest row."""
    rates = {name: group[-1].options.rate for name, group in by_throttle(rows)}
    known = named(tx, set(rates))
    for name, rate in rates.items():
        if name not in known:
            tx.insert(throttles, {"name": name, "rate": rate})
        elif known[name].rate != rate:
            change(tx, name, rate=rate, next_turn_at=rows[-1].created_at)


def change(tx: Transaction, name: str, **values: Any) -> None:
    tx.execute(throttles.update().where(throttles.c.name == name).values(values))


def lock(tx: Transaction, name: str) -> ThrottleRow | None:
    query = SELECT_THROTTLES.where(throttles.c.name == name).with_for_update()
    return next(map(ThrottleRow._make, tx.read(query)), None)


def lock_for(tx: Transaction, name: str, rows: Sequence[Delay]) -> ThrottleRow:
    """Lock the throttle of these rows. If a purge took it just as they were armed, it is made again."""
    while (throttle := lock(tx, name)) is None:
        declare(tx, rows)
    return throttle


def call_keeper(tx: Transaction, throttle: ThrottleRow, at: datetime) -> None:
    """Have the keeper look at a locked throttle no later than ``at``."""
    if throttle.next_turn_at is None or at < throttle.next_turn_at:
        change(tx, throttle.name, next_turn_at=at)


class Log(NamedTuple):
    """The moments at which turns were taken. Each is a receipt of ``name``, with the moment as its part."""

    name: str

    def _after(self, moment: datetime) -> sa.ColumnElement[bool]:
        return (schema.receipts.c.name == self.name) & (schema.receipts.c.part > receipts.part_for(moment))

    def count_since(self, source: Source, moment: datetime) -> int:
        return int(source.read(sa.select(sa.func.count()).where(self._after(moment)))[0][0])

    def nth_since(self, source: Source, moment: datetime, position: int) -> datetime:
        """Return when one of the turns since ``moment`` was taken. The oldest has the position 0."""
        part = schema.receipts.c.part
        query = sa.select(part).where(self._after(moment)).order_by(part).offset(position).limit(1)
        microseconds: int = source.read(query)[0][0]
        return receipts.EPOCH + microseconds * receipts.MICROSECOND

    def add(self, tx: Transaction, rows: Sequence[Delay], now: datetime) -> None:
        """Record a turn for each row. Parts must differ, so turns of one moment are a microsecond apart."""
        first = max(receipts.part_for(now), receipts.next_part(tx, self.name))
        life = max(row.options.rate.per for row in rows if row.options.rate) + receipts.LIFE
        receipts.write(tx, [(self.name, first + n, row.id) for n, row in enumerate(rows)], life)


def firings(throttle_name: str) -> Log:
    return Log(receipts.digest("throttle", throttle_name))


def starts(throttle_name: str) -> Log:
    return Log(receipts.digest("throttle starts", throttle_name))

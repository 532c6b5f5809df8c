"""Reading the ledger."""

import sqlite3
import weakref
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from itertools import chain
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.errors import DelayNotFound
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import (
    BATCH_SIZE,
    BULK_SIZE,
    SELECT_DELAYS,
    Ledger,
    atomic,
    batched,
)
from airflow_delay_provider.ledger.filters import EVERYTHING, Condition, Filter, Scope, is_held, unindexed
from airflow_delay_provider.ledger.model import Delay, Event, Status
from airflow_delay_provider.ledger.schema import delays, history

# Each order is that of an index, and ends in the id, so that pages neither overlap nor skip.
_ORDERS = {
    "scheduled_at": ("scheduled_at", "id"),
    "id": ("id",),
    "dag_id": ("dag_id", "status", "scheduled_at", "id"),
    "key": ("key", "status", "scheduled_at", "id"),
    "status": ("status", "scheduled_at", "id"),
}
SORT_COLUMNS = tuple(_ORDERS)
_IDS = range(1, 2**63)


def not_found(delay_id: int) -> DelayNotFound:
    return DelayNotFound(f"there is no delay {delay_id}. Look its id up in the list of delays.")


def get_many(ledger: Ledger, ids: Sequence[int], *conditions: Condition) -> list[Delay]:
    """Return those of a batch of delays that exist and match, in the order of ``ids``."""
    found = ledger.read_delays(SELECT_DELAYS.where(among(delays.c.id, ids), *conditions)) if ids else []
    rows = {row.id: row for row in found}
    return [rows[delay_id] for delay_id in ids if delay_id in rows]


def within(ledger: Ledger, ids: Sequence[int], scope: Scope) -> Sequence[int]:
    """Return those of a batch of ids whose delays are in ``scope``."""
    if scope == EVERYTHING:
        return ids
    query = sa.select(delays.c.id).where(*Filter(ids=tuple(ids), scope=scope).conditions())
    return [row.id for row in ledger.read(query)]


def get(ledger: Ledger, delay_id: int) -> Delay:
    rows = get_many(ledger, [delay_id] if delay_id in _IDS else [])
    if not rows:
        raise not_found(delay_id)
    return rows[0]


def data_of(ledger: Ledger, ids: Collection[int]) -> dict[int, str]:
    """Return the stored JSON text of each delay."""
    query = sa.select(delays.c.id, delays.c.continuation_data).where(among(delays.c.id, ids))
    return {row.id: row.continuation_data for row in ledger.read(query)}


def signal_of(ledger: Ledger, delay: Delay) -> str | None:
    """Return the stored JSON text of the signal that the delay got."""
    query = sa.select(delays.c.signal_data).where(delays.c.id == delay.id)
    return ledger.read(query)[0][0] if delay.signalled_at else None


def history_of(ledger: Ledger, delay_id: int) -> list[Event]:
    """Return the stored lines. The row itself tells of its present arming's firing."""
    query = sa.select(*(history.c[name] for name in Event._fields)).where(history.c.delay_id == delay_id)
    return [Event._make(row) for row in ledger.read(query.order_by(history.c.id))]


def search(
    ledger: Ledger,
    where: Filter,
    *,
    order_by: str = "scheduled_at",
    limit: int | None = None,
    offset: int = 0,
) -> list[Delay]:
    """Return a page of delays. ``order_by`` is one of ``SORT_COLUMNS``, with a minus for descending."""
    direction = sa.desc if order_by.startswith("-") else sa.asc
    names = _ORDERS[order_by.removeprefix("-")]

    def ordered(query: sa.Select[Any], source: sa.FromClause = delays) -> sa.Select[Any]:
        return query.order_by(*(direction(source.c[name]) for name in names))

    if limit is None:
        return ledger.read_delays(ordered(SELECT_DELAYS.where(*where.conditions())).offset(offset))
    # The page is picked from indexes alone, by merging the heads of sorted lists. Only its rows are read.
    filters = where.by_status() if names[0] == "scheduled_at" else [where]
    entries = ordered(sa.select(*(delays.c[name] for name in names))).limit(offset + limit)
    if names[0] == "key" and where.status and not (where.due_from or where.due_before or where.held):
        # Planners would read every row of the status for its key, where the keys' index has the status too.
        entries = entries.where(unindexed(delays.c.status) == where.status)
        filters = [replace(where, status=None)]
    heads = (entries.where(*part).subquery().select() for each in filters for part in each.parts())
    merged = sa.union_all(*heads).subquery()
    page = ordered(merged.select(), merged).limit(limit).offset(offset).subquery()
    query = SELECT_DELAYS.join_from(delays, page, page.c.id == delays.c.id)
    return ledger.read_delays(ordered(query, page))


class Selection(Sequence[Delay]):
    """Any number of delays in constant memory. Their ids lie in a temporary file; rows are read on use."""

    def __init__(self, ledger: Ledger, ids: Iterable[int] = ()) -> None:
        self._ledger = ledger
        self._file = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._file.close)
        self._file.execute("CREATE TABLE chosen (id INTEGER UNIQUE)")
        self._size = 0
        self.add(ids)

    @classmethod
    def where(cls, ledger: Ledger, *conditions: Condition) -> "Selection":
        """Select what matches at this moment, earliest deadline first."""
        query = sa.select(delays.c.id).where(*conditions).order_by(delays.c.scheduled_at, delays.c.id)
        # The ids are first only copied, which is quick, because a read keeps SQLite's writers waiting.
        with TemporaryFile() as copy:
            # Postgres streams only inside a transaction. SQLite would take its write lock for one.
            with ledger.connect() as live, atomic(live) if ledger.kind == "postgresql" else nullcontext():
                for ids in live.scalars(query.execution_options(yield_per=10_000)).partitions():
                    copy.write(array("q", ids))
            copy.seek(0)
            return cls(ledger, chain.from_iterable(iter(lambda: array("q", copy.read(80_000)), array("q"))))

    def add(self, ids: Iterable[int]) -> None:
        self._size += self._file.executemany("INSERT OR IGNORE INTO chosen VALUES (?)", zip(ids)).rowcount

    def __len__(self) -> int:
        return self._size

    def has(self, delay_id: int) -> bool:
        return self._file.execute("SELECT 1 FROM chosen WHERE id = ?", [delay_id]).fetchone() is not None

    def __getitem__(self, index: Any) -> Any:
        positions = range(1, self._size + 1)[index]
        if isinstance(positions, range):
            return [self[position - 1] for position in positions]
        return get(
            self._ledger,
            self._file.execute("SELECT id FROM chosen WHERE rowid = ?", [positions]).fetchone()[0],
        )

    def id_batches(self, size: int | None = None) -> Iterator[list[int]]:
        """Without a ``size``, only a long job gets large batches, so that a short one shows its progress."""
        size = size or min(max(BATCH_SIZE, self._size // 20), BULK_SIZE)
        yield from batched(
            (row[0] for row in self._file.execute("SELECT id FROM chosen ORDER BY rowid")), size
        )

    def batches(self) -> Iterator[list[Delay]]:
        return (get_many(self._ledger, ids) for ids in self.id_batches(BATCH_SIZE))

    def __iter__(self) -> Iterator[Delay]:
        return (row for batch in self.batches() for row in batch)

    def __repr__(self) -> str:
        return f"<{len(self):,} delays>"


def _tallies(
    where: Filter, group: str | sa.ColumnElement[Any], *conditions: Condition
) -> list[sa.Select[Any]]:
    """Count under one name, or by the values of an expression, which takes twice as long."""
    if isinstance(group, str):
        query = sa.select(sa.literal(str(group)), sa.func.count())
    else:
        query = sa.select(group.label("tally"), sa.func.count()).group_by(sa.text("tally"))
    return [query.select_from(delays).where(*part, *conditions) for part in where.parts()]


def _add_up(ledger: Ledger, tallies: Sequence[sa.Select[Any]]) -> Counter[Any]:
    found = Counter[Any]()
    # One statement, so that the numbers are of one moment.
    for group, number in ledger.read(sa.union_all(*tallies)):
        found[group] += number
    return found


def count(ledger: Ledger, where: Filter, *conditions: Condition) -> int:
    return _add_up(ledger, _tallies(where, "all", *conditions)).total()


class Counts(NamedTuple):
    """``waiting`` includes ``overdue`` and ``held``."""

    waiting: int
    overdue: int
    held: int
    executed: int
    cancelled: int
    error: int


def counts(ledger: Ledger, where: Filter, overdue_before: datetime) -> Counts:
    tallies = [
        tally for each in where.by_status() for tally in _tallies(each, each.status or delays.c.status)
    ]
    if where.status in (None, Status.WAITING):
        waiting, held = replace(where, status=Status.WAITING.value), is_held(where.holds)
        tallies += _tallies(waiting, "overdue", delays.c.scheduled_at < overdue_before, ~held)
        tallies += _tallies(waiting, "held", held) if where.holds else []
    found = _add_up(ledger, tallies)
    return Counts._make(found[name] for name in Counts._fields)


def falling_due(ledger: Ledger, where: Filter, edges: Sequence[datetime]) -> list[int]:
    """Count the waiting delays that are due from each edge up to, but not at, the next."""
    due = delays.c.scheduled_at

    def bucket(first: int, end: int) -> sa.ColumnElement[int]:
        # A binary search, which needs no date arithmetic of any one database.
        if (middle := (first + end) // 2) == first:
            return sa.literal_column(str(first))
        return sa.case((due < edges[middle], bucket(first, middle)), else_=bucket(middle, end))

    buckets = range(len(edges) - 1)
    if where.status not in (None, Status.WAITING):
        return [0 for _ in buckets]
    waiting = replace(where, status=Status.WAITING.value)
    found = _add_up(ledger, _tallies(waiting, bucket(0, len(buckets)), due >= edges[0], due < edges[-1]))
    return [found[position] for position in buckets]

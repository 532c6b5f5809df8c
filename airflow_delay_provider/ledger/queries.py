"""Reading the ledger."""

import sqlite3
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.errors import DelayNotFound
from airflow_delay_provider.ledger.database import BATCH_SIZE, SELECT_DELAYS, Ledger, atomic, batched
from airflow_delay_provider.ledger.filters import IS_WAITING, Condition, Filter, is_held
from airflow_delay_provider.ledger.model import Delay, Event, Status
from airflow_delay_provider.ledger.schema import delays, history

# Each order is that of an index, and ends in the id, so that pages neither overlap nor skip.
_ORDERS = {
    "scheduled_at": ("scheduled_at", "id"),
    "id": ("id",),
    "dag_id": ("dag_id", "status", "scheduled_at", "id"),
    "key": ("key", "id"),
    "status": ("status", "scheduled_at", "id"),
}
SORT_COLUMNS = tuple(_ORDERS)
_IDS = range(1, 2**63)


def not_found(delay_id: int) -> DelayNotFound:
    return DelayNotFound(f"there is no delay {delay_id}. Look its id up in the list of delays.")


def get_many(ledger: Ledger, ids: Sequence[int]) -> list[Delay]:
    """Return those of a batch of delays that exist, in the order of ``ids``."""
    found = ledger.read_delays(SELECT_DELAYS.where(delays.c.id.in_(ids))) if ids else []
    rows = {row.id: row for row in found}
    return [rows[delay_id] for delay_id in ids if delay_id in rows]


def get(ledger: Ledger, delay_id: int) -> Delay:
    rows = get_many(ledger, [delay_id] if delay_id in _IDS else [])
    if not rows:
        raise not_found(delay_id)
    return rows[0]


def data_of(ledger: Ledger, ids: Collection[int]) -> dict[int, str]:
    """Return the stored JSON text of each delay."""
    query = sa.select(delays.c.id, delays.c.continuation_data).where(delays.c.id.in_(ids))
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

    if limit is None or where.is_narrow:
        return ledger.read_delays(
            ordered(SELECT_DELAYS.where(*where.conditions())).limit(limit).offset(offset)
        )
    # The page is picked from an index alone, and only its rows are read.
    entries = sa.select(*(delays.c[name] for name in names)).where(*where.conditions())
    if where.status is None and names[0] == "scheduled_at":
        # Deadlines are indexed within each status, so the heads of those lists are merged.
        heads = (ordered(entries.filter_by(status=each.value)).limit(offset + limit) for each in Status)
        merged = sa.union_all(*(head.subquery().select() for head in heads)).subquery()
        entries = ordered(merged.select(), merged)
    else:
        entries = ordered(entries)
    page = entries.limit(limit).offset(offset).subquery()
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
        # Postgres streams only inside a transaction. SQLite would take its write lock for one.
        with ledger.connect() as live, atomic(live) if ledger.kind == "postgresql" else nullcontext():
            return cls(ledger, live.scalars(query.execution_options(yield_per=10_000)))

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

    def id_batches(self, size: int = BATCH_SIZE) -> Iterator[list[int]]:
        yield from batched(
            (row[0] for row in self._file.execute("SELECT id FROM chosen ORDER BY rowid")), size
        )

    def batches(self) -> Iterator[list[Delay]]:
        return (get_many(self._ledger, ids) for ids in self.id_batches())

    def __iter__(self) -> Iterator[Delay]:
        return (row for batch in self.batches() for row in batch)

    def __repr__(self) -> str:
        return f"<{len(self):,} delays>"


def _number_of(where: Filter, *conditions: Condition) -> sa.Select[int]:
    return sa.select(sa.func.count()).select_from(delays).where(*where.conditions(), *conditions)


def count(ledger: Ledger, where: Filter, *conditions: Condition) -> int:
    return int(ledger.read(_number_of(where, *conditions))[0][0])


class Counts(NamedTuple):
    """``waiting`` includes ``overdue`` and ``held``."""

    waiting: int
    overdue: int
    held: int
    executed: int
    cancelled: int
    error: int


def counts(ledger: Ledger, where: Filter, overdue_before: datetime) -> Counts:
    held = is_held(where.holds)
    parts = {"overdue": _number_of(where, IS_WAITING, delays.c.scheduled_at < overdue_before, ~held)}
    if where.holds:
        parts["held"] = _number_of(where, IS_WAITING, held)
    by_status = _number_of(where).add_columns(delays.c.status).group_by(delays.c.status)
    # One statement, so that the numbers are of one moment.
    query = by_status.union_all(*(part.add_columns(sa.literal_column(f"'{n}'")) for n, part in parts.items()))
    found = {name: number for number, name in ledger.read(query)}
    return Counts._make(found.get(name, 0) for name in Counts._fields)


def falling_due(ledger: Ledger, where: Filter, edges: Sequence[datetime]) -> list[int]:
    """Count the waiting delays that are due from each edge up to, but not at, the next."""
    due = delays.c.scheduled_at

    def bucket(first: int, end: int) -> sa.ColumnElement[int]:
        # A binary search, which needs no date arithmetic of any one database.
        if (middle := (first + end) // 2) == first:
            return sa.literal_column(str(first))
        return sa.case((due < edges[middle], bucket(first, middle)), else_=bucket(middle, end))

    query = _number_of(where, IS_WAITING, due >= edges[0], due < edges[-1])
    query = query.add_columns(bucket(0, len(edges) - 1).label("bucket")).group_by(sa.text("bucket"))
    found = {position: number for number, position in ledger.read(query)}
    return [found.get(position, 0) for position in range(len(edges) - 1)]

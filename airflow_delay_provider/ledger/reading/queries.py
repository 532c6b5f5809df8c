"""The reads that every interface shares: delays by id, pages, selections of any size, and counts.

Each takes a ``Filter``, and is shaped so that all three databases answer it from an index.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.errors import DelayNotFound
from airflow_delay_provider.ledger.reading.filters import Condition, Filter, unindexed
from airflow_delay_provider.ledger.store import item_lists
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import (
    BATCH_SIZE,
    BULK_SIZE,
    SELECT_DELAYS,
    Ledger,
    Source,
    atomic,
    batched,
)
from airflow_delay_provider.ledger.store.model import Delay, Event, Status
from airflow_delay_provider.ledger.store.schema import delays, history

# Each order is that of an index, and ends in the id, so that pages neither overlap nor skip.
_ORDERS = {
    "scheduled_at": ("scheduled_at", "id"),
    "id": ("id",),
    "dag_id": ("dag_id", "status", "scheduled_at", "id"),
    "key": ("key", "status", "scheduled_at", "id"),
    "status": ("status", "scheduled_at", "id"),
}
SORT_COLUMNS = tuple(_ORDERS)
# The fields of a filter for which another index serves better than the index of keys.
_RANGES = {"dag_id", "target_dag_id", "due_from", "due_before", "fires_from", "fires_before", "state"}
# A prefix that matches more rows than this is "wide".
_MANY_KEYS = 100_000
# What the column can hold. A driver would raise on a larger number, which is simply no delay's id.
_IDS = range(1, 2**63)


def not_found(delay_id: int) -> DelayNotFound:
    return DelayNotFound(f"there is no delay {delay_id}. Look its id up in the list of delays.")


def get_many(source: Source, ids: Sequence[int], *conditions: Condition) -> list[Delay]:
    """Return those of a batch of delays that exist and match, in the order of ``ids``."""
    found = source.read(SELECT_DELAYS.where(among(delays.c.id, ids), *conditions)) if ids else []
    rows = {row.id: row for row in map(Delay._make, found)}
    return [rows[delay_id] for delay_id in ids if delay_id in rows]


def get(ledger: Ledger, delay_id: int) -> Delay:
    rows = get_many(ledger, [delay_id] if delay_id in _IDS else [])
    if not rows:
        raise not_found(delay_id)
    return rows[0]


class _InstantAsText(sa.TypeDecorator[datetime]):
    impl = sa.String
    cache_ok = True

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], datetime | None]:
        return lambda text: text and datetime.fromisoformat(f"{text}+00:00")


def quick_to_read(ledger: Ledger, moment: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Select a time from very many rows. MySQL's driver parses times in Python, so it is handed text."""
    return sa.type_coerce(sa.cast(moment, sa.String), _InstantAsText) if ledger.kind == "mysql" else moment


def data_of(ledger: Ledger, ids: Collection[int]) -> dict[int, str]:
    """Return the stored JSON text of each delay."""
    query = sa.select(delays.c.id, delays.c.continuation_data).where(among(delays.c.id, ids))
    return {row.id: row.continuation_data for row in ledger.read(query)}


def output_of(ledger: Ledger, delay: Delay, data: str | None = None) -> dict[str, Any]:
    """Return what the next task or run receives. ``data`` saves reading the delay's own."""
    return delay.output(data or data_of(ledger, [delay.id])[delay.id], *item_lists.of(ledger, delay))


def history_of(ledger: Ledger, delay_id: int) -> list[Event]:
    """Return the stored lines. The latest firing is not among them: ``Delay.firing`` gives that line."""
    return histories_of(ledger, [delay_id])[delay_id]


def histories_of(ledger: Ledger, ids: Collection[int]) -> dict[int, list[Event]]:
    """Return the stored lines of a batch of delays, by their ids."""
    lines: dict[int, list[Event]] = {delay_id: [] for delay_id in ids}
    query = sa.select(history.c.delay_id, *(history.c[name] for name in Event._fields))
    if ids:
        for row in ledger.read(query.where(among(history.c.delay_id, ids)).order_by(history.c.id + 0)):
            lines[row.delay_id].append(Event._make(row[1:]))
    return lines


def widened(ledger: Ledger, where: Filter) -> Filter:
    """Return the filter with ``prefix_is_wide`` set, if so many keys match that their index is no help."""
    if where.key_prefix is None:
        return where
    keys = sa.select(delays.c.key).where(*Filter(key_prefix=where.key_prefix).conditions())
    return replace(where, prefix_is_wide=bool(ledger.read(keys.offset(_MANY_KEYS).limit(1))))


def search(
    ledger: Ledger,
    where: Filter,
    *conditions: Condition,
    order_by: str = "scheduled_at",
    limit: int | None = None,
    offset: int = 0,
) -> list[Delay]:
    """Return a page of delays. ``order_by`` is one of ``SORT_COLUMNS``, with a minus for descending."""
    is_reversed, names = order_by.startswith("-"), _ORDERS[order_by.removeprefix("-")]
    direction = sa.desc if is_reversed else sa.asc

    def ordered(query: sa.Select[Any], source: sa.FromClause = delays) -> sa.Select[Any]:
        order: list[Any] = [direction(source.c[name]) for name in names]
        if names[0] == "key" and ledger.kind == "postgresql":
            # The other databases sort an empty key first.
            order[0] = order[0].nulls_last() if is_reversed else order[0].nulls_first()
        return query.order_by(*order)

    if limit is None:
        return ledger.read_delays(
            ordered(SELECT_DELAYS.where(*where.conditions(), *conditions)).offset(offset)
        )
    # The page's ids are found in indexes alone, and only then are its rows read. No one index has all the
    # matches in order, so the filter is split into parts that each have one. The first `offset + limit`
    # entries of each part are merged, and the page is cut from those.
    where = widened(ledger, where)
    filters = where.by_status() if names[0] == "scheduled_at" else [where]
    entries = ordered(sa.select(*(delays.c[name] for name in names)).where(*conditions))
    if names[0] == "key" and where.status and not where.named & _RANGES:
        # Given a plain test of the status, planners choose the index of statuses, and then read each row to
        # get its key. The index of keys has both, so the status is hidden from them.
        entries = entries.where(unindexed(delays.c.status) == where.status)
        filters = [replace(where, status=None)]
    parts = [part for each in filters for part in each.parts(entries, offset + limit)]
    merged = sa.union_all(*(part.subquery().select() for part in parts)).subquery()
    page = ordered(merged.select(), merged).limit(limit).offset(offset).subquery()
    query = SELECT_DELAYS.join_from(delays, page, page.c.id == delays.c.id)
    return ledger.read_delays(ordered(query, page))


class Selection(Sequence[Delay]):
    """The delays that matched a query, however many. It keeps only their ids, and reads rows on use."""

    def __init__(self, ledger: Ledger, ids: Iterable[int] = ()) -> None:
        self._ledger, self.ids = ledger, array("q", ids)

    @classmethod
    def where(cls, ledger: Ledger, *conditions: Condition) -> "Selection":
        """Select what matches at this moment, earliest deadline first."""
        return cls._of(
            ledger, sa.select(delays.c.id).where(*conditions).order_by(delays.c.scheduled_at, delays.c.id)
        )

    @classmethod
    def matching(cls, ledger: Ledger, where: Filter) -> "Selection":
        """Select what a filter matches at this moment, earliest deadline first."""
        found = sa.union_all(*where.parts(sa.select(delays.c.id, delays.c.scheduled_at))).subquery()
        return cls._of(ledger, sa.select(found.c.id).order_by(found.c.scheduled_at, found.c.id))

    @classmethod
    def in_order_of_ids(cls, ledger: Ledger, *queries: sa.Select[Any]) -> "Selection":
        """Select the delays whose ids these queries return."""
        ids = sa.union_all(*queries).subquery().c.id
        # Without "+ 0", a planner may read the whole table by its primary key, to save the sorting.
        return cls._of(ledger, sa.select(ids).order_by(ids + 0))

    @classmethod
    def _of(cls, ledger: Ledger, query: sa.Select[Any]) -> "Selection":
        found = cls(ledger)
        # Postgres streams only inside a transaction. SQLite would take its write lock for one.
        with ledger.connect() as live, atomic(live) if ledger.kind == "postgresql" else nullcontext():
            for ids in live.scalars(query.execution_options(yield_per=10_000)).partitions():
                found.ids.extend(ids)
        return found

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(Selection(self._ledger, self.ids[index]))
        return get(self._ledger, self.ids[index])

    @property
    def batch_size(self) -> int:
        """Only a long job gets large batches, so that a short one shows its progress."""
        return min(max(BATCH_SIZE, len(self) // 20), BULK_SIZE)

    def id_batches(self) -> Iterator[list[int]]:
        return batched(self.ids, self.batch_size)

    def batches(self) -> Iterator[list[Delay]]:
        return (get_many(self._ledger, ids) for ids in batched(self.ids))

    def __iter__(self) -> Iterator[Delay]:
        return (row for batch in self.batches() for row in batch)


def _tallies(
    where: Filter, group: str | sa.ColumnElement[Any], *conditions: Condition
) -> list[sa.Select[Any]]:
    """Return queries whose rows are a group and its count, for ``_add_up``.

    :param group: A text, to count all matches under that name. Or an expression to group by, which takes
        twice as long.
    """
    if isinstance(group, str):
        query = sa.select(sa.literal(str(group)), sa.func.count())
    else:
        query = sa.select(group.label("tally"), sa.func.count()).group_by(sa.text("tally"))
    return where.parts(query.select_from(delays).where(*conditions))


def read_by_index(ledger: Ledger, queries: Sequence[sa.Select[Any]]) -> Sequence[Any]:
    """Read queries of statuses and deadlines in one statement, so that the answers are of one moment."""
    if ledger.kind != "postgresql":
        return ledger.read(sa.union_all(*queries))
    with ledger.connect() as live, atomic(live):
        # Postgres estimates status and deadline apart. Most deadlines in the table have passed, so it expects
        # most waiting rows to be due, and would scan the table where an index finds the few that are.
        live.exec_driver_sql("SET LOCAL enable_seqscan = off; SET LOCAL jit = off")
        return live.execute(sa.union_all(*queries)).all()


def _add_up(ledger: Ledger, tallies: Sequence[sa.Select[Any]]) -> Counter[Any]:
    found = Counter[Any]()
    for group, number in read_by_index(ledger, tallies):
        found[group] += number
    return found


def count(ledger: Ledger, where: Filter, *conditions: Condition) -> int:
    parts = where.by_status() if where.state else [where]
    return _add_up(ledger, [tally for part in parts for tally in _tallies(part, "all", *conditions)]).total()


def counts(ledger: Ledger, where: Filter, states: Mapping[str, Sequence[Filter]]) -> dict[str, int]:
    """Count by status, and under each name in ``states`` the sum of what its filters match."""
    statuses = [status.value for status in Status]
    names = [*statuses, *states]

    def tallies(part: Filter, numbers: Mapping[str, Any]) -> list[sa.Select[Any]]:
        """Return queries that have one column for each name: its count in ``numbers``, or else 0."""
        columns = (numbers.get(name, sa.literal_column("0")).label(name) for name in names)
        return part.parts(sa.select(*columns).select_from(delays))

    count_per_status = {each: sa.func.count(sa.case((delays.c.status == each, 1))) for each in statuses}
    queries: list[sa.Select[Any]] = []
    for part in where.by_status():
        # A narrow filter is not split by status, and is read once for all. GROUP BY would take twice as long.
        queries += tallies(part, {part.status: sa.func.count()} if part.status else count_per_status)
    for name, filters in states.items():
        for part in filters:
            queries += tallies(part, {name: sa.func.count()})
    rows = read_by_index(ledger, queries)
    totals = [sum(column) for column in zip(*rows, strict=True)]
    return dict(zip(names, totals, strict=True))


def count_by_throttle(ledger: Ledger, where: Filter) -> Counter[str]:
    return _add_up(ledger, [each for part in where.by_status() for each in _tallies(part, delays.c.throttle)])


def falling_due(ledger: Ledger, where: Filter, edges: Sequence[datetime]) -> list[int]:
    """Count the waiting delays whose deadlines lie from each edge up to, but not at, the next."""
    due, buckets = delays.c.scheduled_at, range(len(edges) - 1)
    if where.status not in (None, Status.WAITING):
        return [0 for _ in buckets]
    waiting = widened(ledger, replace(where, status=Status.WAITING.value))
    if waiting.is_narrow or waiting.state or waiting.scope.dags:
        # These filters are too costly to repeat for each bucket. A scope, for one, can list 2,000 DAGs.
        tallies = _tallies(waiting, _bucket(edges, buckets), due >= edges[0], due < edges[-1])
    else:
        # To count each bucket's range of the index is two to four times as fast as to group the rows.
        tallies = []
        for position, (start, end) in enumerate(pairwise(edges)):
            tallies += _tallies(waiting, str(position), due >= start, due < end)
    found = _add_up(ledger, tallies)
    return [found[str(position)] for position in buckets]


def _bucket(edges: Sequence[datetime], buckets: range) -> sa.ColumnElement[str]:
    """Name a deadline's bucket by binary search. Date arithmetic would differ in each database."""
    if len(buckets) == 1:
        return sa.literal_column(f"'{buckets[0]}'")
    earlier, later = buckets[: len(buckets) // 2], buckets[len(buckets) // 2 :]
    is_earlier = delays.c.scheduled_at < edges[later[0]]
    return sa.case((is_earlier, _bucket(edges, earlier)), else_=_bucket(edges, later))

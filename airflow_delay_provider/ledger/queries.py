"""Reading the ledger."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.errors import DelayNotFound
from airflow_delay_provider.ledger.database import BATCH_SIZE, SELECT_DELAYS, Ledger
from airflow_delay_provider.ledger.model import Delay, Event, Status
from airflow_delay_provider.ledger.schema import delays, history

IS_WAITING = delays.c.status == Status.WAITING.value
# A range, not IS NOT NULL, so that every planner uses the index.
IS_CHANGED = delays.c.changed_at.between(datetime(2000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC))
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


@dataclass(frozen=True)
class Filter:
    """Which delays a read covers. ``None`` does not narrow; ``visible_dags`` is what the reader may see."""

    status: str | None = None
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
    key: str | None = None
    client_id: int | None = None
    due_from: datetime | None = None
    due_before: datetime | None = None
    visible_dags: Collection[str] | None = None

    def conditions(self) -> list[sa.ColumnElement[bool]]:
        exact = ("status", "dag_id", "run_id", "task_id", "map_index", "key", "client_id")
        found = [delays.c[name] == value for name in exact if (value := getattr(self, name)) is not None]
        if self.dag_id is not None and self.run_id is not None:
            found.append(delays.c.workflow_id == f"{self.dag_id}/{self.run_id}")
        if self.due_from is not None:
            found.append(delays.c.scheduled_at >= self.due_from)
        if self.due_before is not None:
            found.append(delays.c.scheduled_at < self.due_before)
        if self.visible_dags is not None:
            found.append(delays.c.dag_id.in_(self.visible_dags))
        return found


def not_found(delay_id: int) -> DelayNotFound:
    return DelayNotFound(f"there is no delay {delay_id}. Look its id up in the list of delays.")


def get(ledger: Ledger, delay_id: int) -> Delay:
    rows = ledger.read_delays(SELECT_DELAYS.where(delays.c.id == delay_id)) if delay_id in _IDS else []
    if not rows:
        raise not_found(delay_id)
    return rows[0]


def data_of(ledger: Ledger, ids: Collection[int]) -> dict[int, str]:
    """Return the stored JSON text of each delay."""
    query = sa.select(delays.c.id, delays.c.continuation_data).where(delays.c.id.in_(ids))
    return {row.id: row.continuation_data for row in ledger.read(query)}


def history_of(ledger: Ledger, delay_id: int) -> list[Event]:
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

    if limit is None or where.key is not None or where.run_id is not None:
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


def count(ledger: Ledger, where: Filter) -> int:
    return int(ledger.read(sa.select(sa.func.count()).select_from(delays).where(*where.conditions()))[0][0])


def unsettled(ledger: Ledger) -> Iterator[list[Delay]]:
    """Yield pages, oldest deadline first, of the delays that may still hold a task."""
    for condition in (IS_WAITING & delays.c.target_dag_id.is_(None), IS_CHANGED & ~IS_WAITING):
        query = SELECT_DELAYS.where(condition).order_by(delays.c.scheduled_at, delays.c.id).limit(BATCH_SIZE)
        page = ledger.read_delays(query)
        while page:
            yield page
            last = page[-1]
            later = (delays.c.scheduled_at > last.scheduled_at) | (delays.c.id > last.id)
            page = ledger.read_delays(query.where(delays.c.scheduled_at >= last.scheduled_at, later))

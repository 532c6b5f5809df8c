"""Deleting closed delays with their history, and the notices and holds that are as old."""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import locks, queries
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import BULK_SIZE, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.filters import Condition, Filter, starts_with
from airflow_delay_provider.ledger.schema import delays, history, holds, notices
from airflow_delay_provider.ledger.series import purge_mark


class Purged(NamedTuple):
    delays: int
    notices: int
    holds: int


def _closed(where: Filter, now: datetime, before: datetime | None) -> list[Condition]:
    # A task that has yet to follow its row still needs it.
    found = [*where.conditions(), delays.c.closed_at <= (before or now), delays.c.changed_at.is_(None)]
    if before:
        # A reminder that was cancelled for a time still to come would be armed again.
        found.append(delays.c.requested_at.is_(None) | (delays.c.requested_at <= now))
    return found


def _addressed_to(table: sa.Table, where: Filter) -> list[Condition]:
    """Match the notices or holds that name all that the filter names."""
    if replace(where, dag_id=None, client_id=None, key=None, key_prefix=None, holds=()) != Filter():
        return [sa.false()]
    key = table.c.key if table is notices else table.c.key_prefix
    named = [(table.c.dag_id, where.dag_id), (table.c.client_id, where.client_id), (key, where.key)]
    found = [column == value for column, value in named if value is not None]
    return [*found, starts_with(key, where.key_prefix)] if where.key_prefix else found


def purge(
    ledger: Ledger,
    where: Filter,
    now: datetime,
    before: datetime | None = None,
    *,
    dry_run: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Purged:
    """Delete what matches and ended ``before`` a moment. Without one, all that matches and has ended."""
    closed = _closed(where, now, before)
    old_notices = [*_addressed_to(notices, where), *([notices.c.created_at <= before] if before else [])]
    old_holds = [*_addressed_to(holds, where), holds.c.ends_at <= (before or now)]
    others = [(notices, old_notices), (holds, old_holds)]
    if dry_run:
        counted = (sa.select(sa.func.count()).select_from(table).where(*old) for table, old in others)
        return Purged(
            queries.count(ledger, Filter(), *closed), *(ledger.read(query)[0][0] for query in counted)
        )
    chosen, deleted, notices_of_rows = queries.Selection.where(ledger, *closed), 0, 0
    # Erasing some keys must not make the past times of all the others doubtful.
    by_key = before is None and bool(where.key or where.key_prefix)
    for ids in chosen.id_batches():
        rows, their_notices = _delete_delays(ledger, ids, now, before, by_key)
        deleted, notices_of_rows = deleted + rows, notices_of_rows + their_notices
        if progress:
            progress(deleted, len(chosen))
    named_notices, ended_holds = (_delete_all(ledger, table, old) for table, old in others)
    return Purged(deleted, notices_of_rows + named_notices, ended_holds)


@transactional
def _delete_delays(
    tx: Transaction, ids: Collection[int], now: datetime, before: datetime | None, by_key: bool
) -> tuple[int, int]:
    rows = [
        row
        for row in tx.lock(ids)
        if row.closed_at and row.closed_at <= (before or now) and not row.changed_at
    ]
    latest: dict[str, datetime] = {}
    for row in rows:
        if row.requested_at and row.requested_at <= now:
            name = purge_mark(row, row.client_id, row.key if by_key else None)
            latest[name] = max(row.requested_at, latest.get(name, row.requested_at))
    for name, at in sorted(latest.items()):
        locks.write(tx, name, locks.Lock(None, max(at, locks.take(tx, name).ends_at or at)))
    ids = [row.id for row in rows]
    tx.connection.execute(history.delete().where(among(history.c.delay_id, ids)))
    tx.connection.execute(delays.delete().where(among(delays.c.id, ids)))
    if before:
        return len(ids), 0
    # A notice need not name the tenant whose key it bears. It stays while another delay has that key.
    is_unused = ~sa.exists().where(delays.c.key == notices.c.key)
    is_theirs = among(notices.c.key, {row.key for row in rows if row.key}) & notices.c.client_id.is_(None)
    return len(ids), tx.connection.execute(notices.delete().where(is_theirs, is_unused)).rowcount


def _delete_all(ledger: Ledger, table: sa.Table, conditions: list[Condition]) -> int:
    query = sa.select(table.c.id).where(*conditions).order_by(table.c.id).limit(BULK_SIZE)
    deleted = last_id = 0
    while ids := [row.id for row in ledger.read(query.where(table.c.id > last_id))]:
        _delete(ledger, table, ids)
        deleted, last_id = deleted + len(ids), ids[-1]
    return deleted


@transactional
def _delete(tx: Transaction, table: sa.Table, ids: Collection[int]) -> None:
    tx.connection.execute(table.delete().where(among(table.c.id, ids)))

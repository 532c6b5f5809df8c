"""Deleting closed delays with their history, and the notices, holds and receipts that are as old."""

from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import booking, queries
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import BULK_SIZE, Ledger, Transaction, batched, transactional
from airflow_delay_provider.ledger.filters import LONG_AGO, Condition, Filter, starts_with
from airflow_delay_provider.ledger.holds import HAS_ROWS
from airflow_delay_provider.ledger.items import signals_list
from airflow_delay_provider.ledger.notices import uses_of
from airflow_delay_provider.ledger.receipts import part_for
from airflow_delay_provider.ledger.schema import delays, history, holds, items, notices, receipts, throttles


class Purged(NamedTuple):
    """:param spared: The notices that match, and stay because a run could still meet them."""

    delays: int
    notices: int
    holds: int
    spared: int


def _addressed_to(table: sa.Table, where: Filter) -> Condition:
    """Match the notices or holds that name all that the filter names."""
    if where.named - {"dag_id", "client_id", "key", "key_prefix"}:
        return sa.false()
    key = sa.func.coalesce(table.c.key_prefix, table.c.key) if table is notices else table.c.key_prefix
    named = [(table.c.dag_id, where.dag_id), (table.c.client_id, where.client_id), (key, where.key)]
    found = [column == value for column, value in named if value is not None]
    return sa.and_(sa.true(), *found, *([starts_with(key, where.key_prefix)] if where.key_prefix else []))


def _longest_lookback(ledger: Ledger) -> timedelta:
    looking_back = queries.Selection.where(
        ledger, sa.type_coerce(delays.c.options, sa.Text).like('%"lookback"%')
    )
    return max((row.options.lookback for row in looking_back), default=timedelta())


def _implied(closed: Condition) -> Condition:
    """A notice need not name the tenant whose key it bears. It is the tenant's if all delays with it are."""
    with_key = sa.exists().where(delays.c.key == notices.c.key)
    is_theirs = with_key.where(closed) & ~with_key.where(sa.case((closed, 0), else_=1) == 1)
    return notices.c.client_id.is_(None) & is_theirs


def purge(
    ledger: Ledger,
    where: Filter,
    now: datetime,
    before: datetime | None = None,
    *,
    oldest_live_run: datetime | None = None,
    dry_run: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Purged:
    """Delete what matches and ended ``before`` a moment. Without one, all that matches and has ended.

    :param oldest_live_run: When the oldest run that has not ended was triggered.
    """
    # The keeper, or a task that has yet to see its row, still needs it.
    is_over = (
        delays.c.closed_at <= (before or now),
        delays.c.unseen_since.is_(None),
        delays.c.review_at.is_(None),
    )
    closed = sa.and_(*where.conditions(), *is_over)
    implied = _implied(closed) if where.named == {"client_id"} and before is None else sa.false()
    matching = (_addressed_to(notices, where) | implied) & (notices.c.created_at < (before or now))
    # A run that is live, or one still to come that looks back, could meet a later one.
    in_reach = notices.c.created_at >= min(oldest_live_run or now, now) - _longest_lookback(ledger)
    old_notices, spared = (_ids(ledger, notices, matching & each) for each in (~in_reach, in_reach))
    old_holds = _ids(
        ledger, holds, _addressed_to(holds, where) & (holds.c.ends_at <= (before or now)) & ~HAS_ROWS
    )
    if dry_run:
        return Purged(queries.count(ledger, Filter(), closed), len(old_notices), len(old_holds), len(spared))
    # With the delays gone, the next purge could not tell whose these are.
    for ids in batched(_ids(ledger, notices, implied & in_reach), BULK_SIZE):
        _address(ledger, ids, where.client_id)
    chosen, deleted = queries.Selection.where(ledger, closed), 0
    for ids in chosen.id_batches():
        deleted += _delete_delays(ledger, ids, before or now)
        if progress:
            progress(deleted, len(chosen))
    for table, old in [(notices, old_notices), (holds, old_holds)]:
        for ids in batched(old, BULK_SIZE):
            _delete_orders(ledger, table, ids)
    if before:
        _delete_old_receipts(ledger, now)
    return Purged(deleted, len(old_notices), len(old_holds), len(spared))


def _ids(ledger: Ledger, table: sa.Table, condition: Condition) -> list[int]:
    return [each for (each,) in ledger.read(sa.select(table.c.id).where(condition))]


@transactional
def _address(tx: Transaction, ids: Collection[int], client_id: int | None) -> None:
    tx.execute(notices.update().where(among(notices.c.id, ids)).values(client_id=client_id))


@transactional
def _delete_delays(tx: Transaction, ids: Collection[int], before: datetime) -> int:
    locked = tx.lock(ids)
    rows = [
        r for r in locked if r.closed_at and r.closed_at <= before and not (r.unseen_since or r.review_at)
    ]
    booking.leave_receipts(tx, rows)
    ids = [row.id for row in rows]
    lists = [
        *(signals_list(row) for row in rows if row.on_signal),
        *(row.digest for row in rows if row.digest),
    ]
    tx.execute(items.delete().where(among(items.c.list_name, lists)))
    tx.execute(history.delete().where(among(history.c.delay_id, ids)))
    tx.execute(delays.delete().where(among(delays.c.id, ids)))
    # A throttle's name can identify a tenant, so it goes with its last row. Its turns stay as receipts.
    is_unused = ~sa.exists().where(delays.c.throttle == throttles.c.name)
    tx.execute(
        throttles.delete().where(among(throttles.c.name, {r.throttle for r in rows if r.throttle}), is_unused)
    )
    return len(ids)


@transactional
def _delete_orders(tx: Transaction, table: sa.Table, ids: Collection[int]) -> None:
    tx.execute(table.delete().where(among(table.c.id, ids)))
    if table is notices:
        tx.execute(receipts.delete().where(among(receipts.c.name, [uses_of(each) for each in ids])))


def _delete_old_receipts(ledger: Ledger, now: datetime) -> None:
    """The steps of a request go together, once the last has expired. A throttle's turns go one by one."""
    is_old, name = receipts.c.kept_until < now, receipts.c.name
    is_whole = (sa.func.max(receipts.c.kept_until) < now) | (
        sa.func.min(receipts.c.part) > part_for(LONG_AGO)
    )
    query = sa.select(name).where(receipts.c.kept_until.is_not(None)).group_by(name).order_by(name)
    query, last = query.having(is_whole, sa.func.min(receipts.c.kept_until) < now).limit(BULK_SIZE), ""
    while names := [each for (each,) in ledger.read(query.where(name > last))]:
        transactional(Transaction.execute)(ledger, receipts.delete().where(among(name, names), is_old))
        last = names[-1]

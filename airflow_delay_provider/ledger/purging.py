"""Deleting closed delays."""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from airflow_delay_provider.ledger.database import BATCH_SIZE, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.queries import IS_WAITING
from airflow_delay_provider.ledger.schema import delays, history


def _purgeable(before: datetime) -> sa.ColumnElement[bool]:
    # A task that has not yet seen its cancellation still needs the row.
    return ~IS_WAITING & (delays.c.closed_at < before) & delays.c.changed_at.is_(None)


def count_purgeable(ledger: Ledger, before: datetime) -> int:
    return int(ledger.read(sa.select(sa.func.count()).where(_purgeable(before)))[0][0])


def purge(ledger: Ledger, before: datetime) -> int:
    """Delete, with their history, the delays that closed before a moment. Return how many."""
    query = sa.select(delays.c.id).where(_purgeable(before)).order_by(delays.c.id).limit(BATCH_SIZE)
    deleted = last_id = 0
    while ids := [row.id for row in ledger.read(query.where(delays.c.id > last_id))]:
        deleted += _delete(ledger, ids, before)
        last_id = ids[-1]
    return deleted


@transactional
def _delete(tx: Transaction, ids: Collection[int], before: datetime) -> int:
    ids = [row.id for row in tx.lock_where(delays.c.id.in_(ids), _purgeable(before))]
    tx.connection.execute(history.delete().where(history.c.delay_id.in_(ids)))
    tx.connection.execute(delays.delete().where(delays.c.id.in_(ids)))
    return len(ids)

"""Finding the waiting delays that a new request competes with, for ``arming`` and ``runs_by_key``.

The cost does not grow with the past of a key, and requests for other keys do not wait for this one.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any
from zlib import crc32

import sqlalchemy as sa

from airflow_delay_provider.ledger.reading.filters import Condition, unindexed
from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.schema import delays

# A caller's keys share this many locks. With one for each key, the table of locks would grow without end.
_LOCKS_PER_CALLER = 64


def take_turn(tx: Transaction, dag_id: str, task_id: str, keys: Collection[str | None]) -> None:
    """Keep this caller's other requests for these keys waiting until the transaction ends."""
    numbers = {crc32(str(key).encode()) % _LOCKS_PER_CALLER for key in keys}
    locks.take_from_family(tx, f"series/{dag_id}/{task_id}", numbers, _LOCKS_PER_CALLER)


def select_waiting(dag_id: str, task_id: str, keys: Collection[str | None], *columns: Any) -> sa.Select[Any]:
    """Select columns of a caller's waiting delays with these keys."""
    has_a_key = among(delays.c.key, keys)
    if len(keys) == 1:
        # A subquery hides the key from Postgres's planner. If it sees a key with a long past, it expects many
        # of those rows to wait, and reads the whole table.
        (key,) = keys
        has_a_key = delays.c.key == sa.select(sa.literal(key, delays.c.key.type)).scalar_subquery()
    # `closed_at` and not `status`, because planners would take an index of all waiting rows for that.
    query = sa.select(*columns).where(has_a_key, delays.c.closed_at.is_(None))
    query = query.where(unindexed(delays.c.dag_id) == dag_id, delays.c.task_id == task_id)
    return query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_waiting_key)", "mysql")


def open_ids(
    tx: Transaction, dag_id: str, task_id: str, keys: Collection[str | None], now: datetime, *more: Condition
) -> list[int]:
    """Return the ids of a caller's waiting delays with these keys, without the bursts that have come due.

    Whoever fires passes over a locked row. If each request locked a due burst only to find it closed, steady
    senders would keep it from firing.
    """
    options_if_due = sa.case((delays.c.scheduled_at <= now, delays.c.options))
    found = tx.read(select_waiting(dag_id, task_id, keys, delays.c.id, options_if_due).where(*more))
    return [delay_id for delay_id, options in found if not (options and options.burst)]

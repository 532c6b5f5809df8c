"""The life cycle of a pause: a delay that holds a deferred task.

The keeper and the trigger find here the pauses that are due or have changed. The worker calls ``catch_up``,
and whoever sees that a task has ended calls ``settle``.

A row with ``unseen_since`` is *marked*: it has changed, and its task has yet to react. A worker clears the
mark when it has seen a move or a cancel. An executed row keeps it until its task has ended, so that a task
which fails after the firing is noticed.
"""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.ledger.lifecycle import arming
from airflow_delay_provider.ledger.reading.filters import (
    IS_PAUSE,
    IS_UNSEEN,
    IS_WAITING,
    from_queue,
    unindexed,
)
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import (
    BATCH_SIZE,
    SELECT_DELAYS,
    Ledger,
    Transaction,
    transactional,
)
from airflow_delay_provider.ledger.store.model import Attempt, Delay, Status
from airflow_delay_provider.ledger.store.retry_or_clear import Try
from airflow_delay_provider.ledger.store.schema import delays


def _oldest_first(ledger: Ledger, query: sa.Select[Any]) -> sa.Select[Any]:
    # A pause's `target_dag_id` is NULL. Postgres uses the index's order only if ORDER BY names that column
    # too.
    order = [delays.c.target_dag_id] if ledger.kind == "postgresql" else []
    return from_queue(query).where(IS_PAUSE).order_by(*order, delays.c.scheduled_at)


def due(ledger: Ledger, by: datetime) -> list[Delay]:
    """Return the oldest pauses that are due ``by`` then, and are neither marked nor set aside."""
    # Inside a CASE, the test cannot use an index, so the planner keeps to that of the queues.
    is_unmarked = sa.case((delays.c.unseen_since.is_(None), 1)) == 1
    query = _oldest_first(ledger, SELECT_DELAYS.where(delays.c.scheduled_at <= by, is_unmarked))
    return ledger.read_delays(query.limit(BATCH_SIZE))


def next_deadline(ledger: Ledger) -> datetime | None:
    query = _oldest_first(ledger, sa.select(delays.c.scheduled_at))
    return next((at for (at,) in ledger.read(query.limit(1))), None)


def unsettled(ledger: Ledger) -> Selection:
    """Select the delays that may still hold a task."""
    return Selection.where(ledger, (IS_WAITING & IS_PAUSE) | IS_UNSEEN)


def changed(ledger: Ledger, since: datetime | None = None) -> list[int]:
    """Return the ids of the marked rows, of delayed runs too."""
    query = sa.select(delays.c.id).where(IS_UNSEEN, *([delays.c.unseen_since >= since] if since else []))
    return [row.id for row in ledger.read(query.order_by(delays.c.unseen_since).limit(20 * BATCH_SIZE))]


def steered(ledger: Ledger, also: Collection[int] = ()) -> dict[int, Delay]:
    """Return the pauses whose tasks have yet to see a move or a cancel, and the delays in ``also``."""
    is_pause = unindexed(delays.c.target_dag_id).is_(None)
    query = SELECT_DELAYS.where(IS_UNSEEN, is_pause, unindexed(delays.c.status) != Status.EXECUTED.value)
    with_others = query.union_all(SELECT_DELAYS.where(among(delays.c.id, also))) if also else query
    return {row.id: row for row in ledger.read_delays(with_others)}


@transactional
def catch_up(tx: Transaction, attempt: Attempt) -> Delay | None:
    """Return the task's row, and note that the task has seen its changes."""
    if (own := arming.lock_own(tx, attempt)) is None:
        return None
    row, kind = own
    if kind is Try.OWNER and row.unseen_since and row.status != Status.EXECUTED:
        return tx.update([row], unseen_since=None)[0]
    return row


@transactional
def settle(
    tx: Transaction,
    owners: Mapping[int, str],
    now: datetime,
    actor: str,
    ending: tuple[Status, str],
    has_failed: bool,
) -> list[Delay]:
    """Note that tasks have ended or are gone, and return the rows that this closes.

    :param owners: Maps row ids to the ids of the task instances that ended.
    :param ending: The status and the reason for a row that still waits.
    :param has_failed: Whether the tasks are known to have ended without success. Then no work follows a row
        that has fired, and it becomes an error.
    """
    # A row that somebody else has locked is skipped. It stays marked or waiting, so a later call settles it.
    rows = [row for row in tx.lock(owners, skip_locked=True) if row.ti_id == owners[row.id]]
    rows = tx.update(rows, unseen_since=None, task_ended_at=now)
    # A delayed run outlives its task.
    pauses = [row for row in rows if row.is_pause]
    waiting = [row for row in pauses if row.is_waiting]
    in_vain = [row for row in pauses if has_failed and row.status == Status.EXECUTED]
    nothing_followed = f"Nothing followed this delay, although it fired. {ending[1]}"
    closed = []
    for group, (status, reason) in [(waiting, ending), (in_vain, (Status.ERROR, nothing_followed))]:
        ended = tx.close(group, status, now, error_message=reason)
        tx.record("failed" if status == Status.ERROR else "cancelled", ended, actor, now, reason, group)
        closed += ended
    return closed

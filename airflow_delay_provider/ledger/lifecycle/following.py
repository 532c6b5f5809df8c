"""Which fired delays the keeper still has to look at in Airflow, and what it found there.

A delay is not over until its work has started. Until then ``review_at`` says when the keeper's follower next
looks at the row: to let it expire, to say why its work is stalled, or to wake a task that the start check has
put off. The start check clears ``review_at``, so most rows never get a look.
``keeper.follow_fired_delays`` is the follower.
"""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import expiry, stopped_clocks
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_FOLLOWED, LONG_AGO, is_set
from airflow_delay_provider.ledger.store.database import (
    BATCH_SIZE,
    SELECT_DELAYS,
    Ledger,
    Transaction,
    transactional,
)
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import delays

# How long after its firing a row gets its first look. Most work has started by then, and needs none.
FIRST_LOOK = timedelta(seconds=4)
_USUAL_GAP = timedelta(seconds=5)
_LOOKS_A_SECOND = 50
_FIRST_REVIEW = sa.select(delays.c.review_at).where(is_set(delays.c.review_at)).order_by("review_at").limit(1)


class Look(NamedTuple):
    """When to look at a row again, and why its work is stalled if it is."""

    at: datetime
    cause: str | None = None


def before_expiry(row: Delay, at: datetime) -> datetime:
    """Return the time for a look at a row: ``at``, or its expiry if that comes first."""
    return min(at, row.expires_at or at)


def after_backoff(since: datetime, now: datetime, crowd: int) -> datetime:
    """Return the time of a row's next look. The gap equals the time ``since``, so it doubles each time.

    The gap is at most 5 seconds, or more if many rows are followed. With a ``crowd`` of 1,000 it is at most
    20 seconds, which makes 50 looks a second.
    """
    longest_gap = max(_USUAL_GAP, timedelta(seconds=crowd / _LOOKS_A_SECOND))
    at = now + min(abs(now - since), longest_gap)
    # Rounded up to a whole second, so that many rows come due together and are read in one batch.
    return at.replace(microsecond=0) + timedelta(seconds=1)


def next_look(ledger: Ledger) -> datetime | None:
    return next((at for (at,) in ledger.read(_FIRST_REVIEW)), None)


def count(ledger: Ledger) -> int:
    """Count the rows that have fired, and whose work is still to start."""
    return int(ledger.read(sa.select(sa.func.count()).where(IS_FOLLOWED))[0][0])


def due(ledger: Ledger, now: datetime) -> tuple[list[Delay], bool]:
    """Cancel the rows that have expired. Return a batch of fired rows to look at, and if there are more."""
    query = SELECT_DELAYS.where(delays.c.review_at.between(LONG_AGO, now)).order_by(delays.c.review_at)
    rows = ledger.read_delays(query.limit(BATCH_SIZE))
    has_more = len(rows) == BATCH_SIZE
    can_expire = (row for row in rows if "cancel" in row.actions)
    if expired := [row.id for row in can_expire if row.expires_at and row.expires_at <= now]:
        _expire(ledger, expired, now)
        rows = queries.get_many(ledger, [row.id for row in rows])
    return [row for row in rows if row.executed_at and row.review_at], has_more


@transactional
def _expire(tx: Transaction, ids: Collection[int], now: datetime) -> None:
    expiry.expire(tx, stopped_clocks.catch_up(tx, tx.lock(ids, skip_locked=True), now), now)


def _lock_unchanged(tx: Transaction, rows: Collection[Delay]) -> list[Delay]:
    """Lock the rows that are still as the keeper read them.

    After a start, an action or a clear, what the keeper found out about a row no longer applies.
    """

    def state(row: Delay) -> tuple[Any, ...]:
        return row.status, row.executed_at, row.review_at, row.expected_at

    as_read = {row.id: state(row) for row in rows}
    return [row for row in tx.lock(as_read, skip_locked=True) if state(row) == as_read[row.id]]


@transactional
def finish(tx: Transaction, rows: Collection[Delay]) -> None:
    """Record that no task is left that could start for these rows."""
    unchanged = _lock_unchanged(tx, rows)
    over: dict[str, Any] = {"review_at": None, "expected_at": None, "set_aside_by": 0}
    # In a followed row `error_message` says why its work is stalled, which is now over. In a cancelled row it
    # is the reason for the cancel, which stays.
    tx.update([row for row in unchanged if row.is_followed], **over, error_message=None)
    tx.update([row for row in unchanged if not row.is_followed], **over)


@transactional
def go_on(tx: Transaction, looks: Mapping[Delay, Look]) -> None:
    """Record that tasks are still to come for these rows."""
    by_id = {row.id: look for row, look in looks.items()}
    followed, cancelled = [], []
    for row in _lock_unchanged(tx, looks):
        at, cause = by_id[row.id]
        if row.is_followed:
            # Work that is stalled no longer waits for the hold, window or throttle that once put it off.
            stall = {"error_message": cause, "set_aside_by": 0 if cause else row.set_aside_by}
            followed.append((row, {"review_at": before_expiry(row, at), **stall}))
        else:
            cancelled.append((row, {"review_at": at}))
    tx.update_each(followed)
    tx.update_each(cancelled)

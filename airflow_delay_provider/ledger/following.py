"""A delay is not over until the work after it has started. Until then it can be cancelled, expire or stall.

``review_at`` says when the keeper next looks at a row. Only the keeper can see and stop the work in Airflow,
so a cancel or an expiry that comes after the firing is written into the row, and the keeper settles it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import queries, steering
from airflow_delay_provider.ledger.database import (
    BATCH_SIZE,
    SELECT_DELAYS,
    Ledger,
    Transaction,
    transactional,
)
from airflow_delay_provider.ledger.filters import LONG_AGO, is_set, unindexed
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.ledger.schema import delays
from airflow_delay_provider.timing.amounts import describe

# Most work has started by then, so most delays take one look.
FIRST_LOOK = timedelta(seconds=4)
_USUAL_GAP = timedelta(seconds=5)
_LOOKS_A_SECOND = 50
_FIRST_REVIEW = sa.select(delays.c.review_at).where(is_set(delays.c.review_at)).order_by("review_at").limit(1)


class Look(NamedTuple):
    """When to look at a row again, and why its work is stalled if it is."""

    at: datetime
    cause: str | None = None


def expire(tx: Transaction, rows: Sequence[Delay], now: datetime, by: datetime | None = None) -> list[Delay]:
    """Cancel the locked rows that are past their expiry, now or ``by`` a later moment. Return the others."""
    expired, others = defaultdict(list), []
    for row in rows:
        if (limit := row.options.expires_after) and row.scheduled_at + limit <= (by or now):
            expired[limit].append(row)
        else:
            others.append(row)
    for limit, group in expired.items():
        reason = f"It expired: its work had not started {describe(limit)} after the deadline."
        steering.cancel(tx, group, now, "expiry", reason)
    return others


def _no_later(row: Delay, at: datetime) -> datetime:
    return LONG_AGO if row.late_cancel else min(at, row.expires_at or at)


def look_again(tx: Transaction, rows: Sequence[Delay], at: datetime) -> list[Delay]:
    """Set the next look: ``at``, or sooner for a late cancel or an expiry. Return the rows that changed."""
    times = {row: _no_later(row, at) for row in rows}
    return tx.update_each(
        [(row, {"review_at": time}) for row, time in times.items() if time != row.review_at]
    )


def after_backoff(fired_at: datetime, now: datetime, crowd: int) -> datetime:
    """Double a row's gap between looks, up to one at which a ``crowd`` of followed rows costs little."""
    at = now + min(abs(now - fired_at), max(_USUAL_GAP, timedelta(seconds=crowd / _LOOKS_A_SECOND)))
    # Up to the whole second, so that rows come in batches.
    return at.replace(microsecond=0) + timedelta(seconds=1)


def next_look(ledger: Ledger) -> datetime | None:
    return next((at for (at,) in ledger.read(_FIRST_REVIEW)), None)


def count(ledger: Ledger) -> int:
    """Count the rows that are followed."""
    is_followed = is_set(delays.c.review_at), unindexed(delays.c.status) == "executed"
    return int(ledger.read(sa.select(sa.func.count()).where(*is_followed))[0][0])


def due(ledger: Ledger, now: datetime) -> tuple[list[Delay], bool]:
    """Apply expiries. Return a batch of fired rows to look at, late cancels first, and if there are more."""
    query = SELECT_DELAYS.where(delays.c.review_at.between(LONG_AGO, now)).order_by(delays.c.review_at)
    rows = ledger.read_delays(query.limit(BATCH_SIZE))
    has_more = len(rows) == BATCH_SIZE
    if expired := [
        row.id for row in rows if row.expires_at and row.expires_at <= now and not row.late_cancel
    ]:
        _expire(ledger, expired, now)
        rows = queries.get_many(ledger, [row.id for row in rows])
    return [row for row in rows if row.is_followed], has_more


@transactional
def _expire(tx: Transaction, ids: Collection[int], now: datetime) -> None:
    expire(tx, tx.lock(ids, skip_locked=True), now)


def _as_they_fired(tx: Transaction, rows: Collection[Delay]) -> list[Delay]:
    """Lock the rows that are still followed for the same firing."""
    fired = {row.id: row.executed_at for row in rows}
    return [r for r in tx.lock(fired, skip_locked=True) if r.is_followed and r.executed_at == fired[r.id]]


@transactional
def finish(tx: Transaction, rows: Collection[Delay]) -> None:
    """Record that the rows' work has started, or that none is left to start. A late cancel has lost."""
    tx.update(_as_they_fired(tx, rows), review_at=None, late_cancel=None, error_message=None)


@transactional
def stopped(tx: Transaction, rows: Collection[Delay], now: datetime) -> None:
    """Record that the rows' work has been stopped before it started. Their late cancels have won."""
    close_late(tx, _as_they_fired(tx, rows), now)


def close_late(tx: Transaction, rows: Sequence[Delay], now: datetime) -> None:
    """Cancel the locked rows that have a late cancel, in the name of whoever sent it."""
    by_cancel = defaultdict(list)
    for row in rows:
        if row.late_cancel:
            by_cancel[row.late_cancel].append(row)
    for cancel, group in by_cancel.items():
        steering.close_cancelled(tx, group, now, cancel.actor, cancel.reason)
        tx.update(group if cancel.supersedes else [], stated_at=None)


@transactional
def go_on(tx: Transaction, looks: Mapping[Delay, Look]) -> None:
    """Record that the rows' work has not started."""
    by_id = {row.id: look for row, look in looks.items()}
    tx.update_each(
        [
            (row, {"review_at": _no_later(row, by_id[row.id].at), "error_message": by_id[row.id].cause})
            for row in _as_they_fired(tx, looks)
        ]
    )

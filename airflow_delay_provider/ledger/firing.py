"""What stands between a due row and its firing, for both kinds of delay and for everyone who fires.

A row that somebody else has locked is passed over, so that it holds up no other.
"""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.ledger import following, holds, notices, queries, steering, throttles
from airflow_delay_provider.ledger.database import Transaction, transactional
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.timing.deadline import reopening


class Claim(NamedTuple):
    """A row as its task last saw it."""

    id: int
    ti_id: str
    scheduled_at: datetime

    @classmethod
    def of(cls, delay: Delay) -> "Claim":
        return cls(delay.id, delay.ti_id, delay.scheduled_at)


def _is_in_its_window(tx: Transaction, row: Delay, now: datetime, grace: timedelta) -> bool:
    """Move a row that is over the grace late, with its window closed, to the next opening."""
    if not row.options.time_window or now - row.scheduled_at <= grace:
        return True
    try:
        opening = reopening(row.options.time_window, now)
    except InvalidWindow as error:
        steering.fail(tx, [row], now, "window", str(error), unseen_since=now)
        return False
    if opening and following.expire(tx, [row], now, by=opening[0]):
        reason = "; ".join(["It came to fire late, with its window closed", *opening[1]])
        moved = steering.move(tx, [(row, opening[0])], now, keep_window=True)
        tx.record("moved", moved, "window", now, reason, before=[row])
    return opening is None


def lock_due(tx: Transaction, claims: Collection[Claim], now: datetime) -> list[Delay]:
    claimed, locked = set(claims), tx.lock({claim.id for claim in claims}, skip_locked=True)
    free = [row for row in locked if row.is_waiting and not row.lease_until]
    return [row for row in free if row.scheduled_at <= now and Claim.of(row) in claimed]


def ready(tx: Transaction, due: Sequence[Delay], now: datetime, grace: timedelta) -> list[Delay]:
    """Return the rows that no notice, expiry, hold, window or throttle stops."""
    wanted = following.expire(tx, [row for row in notices.apply(tx, due, now) if row.is_waiting], now)
    free = [row for row in holds.set_aside(tx, wanted, now) if _is_in_its_window(tx, row, now, grace)]
    return throttles.let_through(tx, free, now)


def execute(tx: Transaction, rows: Sequence[Delay], now: datetime, **values: Any) -> list[Delay]:
    """Record that locked rows have fired. The keeper follows them from here on."""
    throttles.count_endings(tx, rows, now)
    fired = tx.close(
        rows,
        Status.EXECUTED,
        now,
        executed_at=now,
        set_aside_by=0,
        review_at=now + following.FIRST_LOOK,
        **values,
    )
    sooner = {row.id: row for row in following.look_again(tx, fired, now + following.FIRST_LOOK)}
    return [sooner.get(row.id, row) for row in fired]


@transactional
def fire(tx: Transaction, claims: Collection[Claim], now: datetime, grace: timedelta) -> dict[int, Delay]:
    """Execute a batch of pauses. Return every claimed row as it then is."""
    fired = execute(tx, ready(tx, lock_due(tx, claims, now), now, grace), now, unseen_since=now)
    others = {claim.id for claim in claims} - {row.id for row in fired}
    return {row.id: row for row in [*fired, *queries.get_many(tx, list(others))]}

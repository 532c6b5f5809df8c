"""Firing a due row of either kind. The trigger, the keeper, the watchdog and the monitor all do it here.

A row that somebody else has locked is passed over, so that it holds up no other.
"""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from airflow_delay_provider.ledger.conditions import gate, throttles
from airflow_delay_provider.ledger.lifecycle import following
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay, Status


class Claim(NamedTuple):
    """A row as the caller last saw it. If it has been moved or has a new owner since, it does not fire."""

    id: int
    ti_id: str
    scheduled_at: datetime

    @classmethod
    def of(cls, delay: Delay) -> "Claim":
        return cls(delay.id, delay.ti_id, delay.scheduled_at)


def lock_due(tx: Transaction, claims: Collection[Claim], now: datetime) -> list[Delay]:
    """Lock the claimed rows. Return those that still wait, are due, are not leased and are as claimed."""
    claimed, locked = set(claims), tx.lock({claim.id for claim in claims}, skip_locked=True)
    free = [row for row in locked if row.is_waiting and not row.lease_until]
    return [row for row in free if row.scheduled_at <= now and Claim.of(row) in claimed]


def ready(tx: Transaction, due: Sequence[Delay], now: datetime, grace: timedelta) -> list[Delay]:
    """Return the locked, due rows that may fire now."""
    return throttles.let_through(tx, gate.passing(tx, due, now, grace), now)


def execute(tx: Transaction, rows: Sequence[Delay], now: datetime, **values: Any) -> list[Delay]:
    """Record that locked rows have fired. The keeper follows them until their work starts."""
    throttles.count_firings(tx, rows, now)
    first_look = now + following.FIRST_LOOK
    values |= {"executed_at": now, "set_aside_by": 0, "expected_at": None, "review_at": first_look}
    fired = {row.id: row for row in tx.close(rows, Status.EXECUTED, now, **values)}
    # Most rows keep that first look. One whose work has started needs none, and one may expire before it.
    other_looks = []
    for row in fired.values():
        look = None if row.started_at else following.before_expiry(row, first_look)
        if look != first_look:
            other_looks.append((row, {"review_at": look}))
    for row in tx.update_each(other_looks):
        fired[row.id] = row
    return list(fired.values())


@transactional
def fire(tx: Transaction, claims: Collection[Claim], now: datetime, grace: timedelta) -> dict[int, Delay]:
    """Execute a batch of pauses. Return every claimed row as it then is."""
    due = lock_due(tx, claims, now)
    fired = execute(tx, ready(tx, due, now, grace), now, unseen_since=now)
    others = {claim.id for claim in claims} - {row.id for row in fired}
    return {row.id: row for row in [*fired, *queries.get_many(tx, list(others))]}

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
    """A row as its task last saw it."""

    id: int
    ti_id: str
    scheduled_at: datetime

    @classmethod
    def of(cls, delay: Delay) -> "Claim":
        return cls(delay.id, delay.ti_id, delay.scheduled_at)


def lock_due(tx: Transaction, claims: Collection[Claim], now: datetime) -> list[Delay]:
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
    looks = {
        row: None if row.started_at else following.before_expiry(row, first_look) for row in fired.values()
    }
    exceptions = tx.update_each([(row, {"review_at": at}) for row, at in looks.items() if at != first_look])
    return list((fired | {row.id: row for row in exceptions}).values())


@transactional
def fire(tx: Transaction, claims: Collection[Claim], now: datetime, grace: timedelta) -> dict[int, Delay]:
    """Execute a batch of pauses. Return every claimed row as it then is."""
    fired = execute(tx, ready(tx, lock_due(tx, claims, now), now, grace), now, unseen_since=now)
    others = {claim.id for claim in claims} - {row.id for row in fired}
    return {row.id: row for row in [*fired, *queries.get_many(tx, list(others))]}

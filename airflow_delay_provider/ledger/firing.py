"""What stands between a due row and its firing, for both kinds of delay and for everyone who fires.

A row that somebody else has locked is passed over, so that it holds up no other.
"""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.ledger import delayed_runs, holds, notices
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import SELECT_DELAYS, Transaction, transactional
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.ledger.schema import delays
from airflow_delay_provider.ledger.steering import REQUEUED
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
    if not row.time_window or now - row.scheduled_at <= grace:
        return True
    try:
        opening = reopening(row.time_window, now)
    except InvalidWindow as error:
        failed = tx.close([row], Status.ERROR, now, error_message=str(error), changed_at=now)
        tx.record("failed", failed, "window", now, str(error), before=[row])
        return False
    if opening:
        reason = "; ".join(["It came to fire late, with its window closed", *opening[1]])
        moved = tx.update([row], scheduled_at=opening[0], **REQUEUED)
        tx.record("moved", moved, "window", now, reason, before=[row])
    return opening is None


def _lock_due(tx: Transaction, claims: Collection[Claim], now: datetime) -> list[Delay]:
    claimed, locked = set(claims), tx.lock({claim.id for claim in claims}, skip_locked=True)
    free = [row for row in locked if row.is_waiting and not row.lease_until]
    return [row for row in free if row.scheduled_at <= now and Claim.of(row) in claimed]


def _ready(tx: Transaction, due: Sequence[Delay], now: datetime, grace: timedelta) -> list[Delay]:
    """Return the rows that no notice, hold or window stops."""
    wanted = [row for row in notices.apply(tx, due, now) if row.is_waiting]
    return [row for row in holds.set_aside(tx, wanted, now) if _is_in_its_window(tx, row, now, grace)]


@transactional
def fire(tx: Transaction, claims: Collection[Claim], now: datetime, grace: timedelta) -> dict[int, Delay]:
    """Execute a batch of pauses. Return every claimed row as it then is."""
    fired = tx.close(_ready(tx, _lock_due(tx, claims, now), now, grace), Status.EXECUTED, now, changed_at=now)
    rows = {row.id: row for row in fired}
    if others := {claim.id for claim in claims} - rows.keys():
        rows |= {row.id: Delay._make(row) for row in tx.read(SELECT_DELAYS.where(among(delays.c.id, others)))}
    return rows


@transactional
def lease(
    tx: Transaction, rows: Sequence[Delay], now: datetime, grace: timedelta, most: int
) -> tuple[list[Delay], int]:
    """Take the oldest delayed runs in order to start them. Also return how many have left their queue."""
    due = _lock_due(tx, [Claim.of(row) for row in rows], now)
    ready = sorted(_ready(tx, due, now, grace), key=lambda row: row.scheduled_at)
    leased = tx.update(ready[:most], lease_until=now + delayed_runs.LEASE)
    return leased, len(leased) + len(due) - len(ready)

"""``expires_after``: cancelling a delay whose work has not started in time.

``gate`` applies it when a row comes to fire or to start. The keeper applies it to the rows that do neither.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.conditions.blocked_targets import Obstacle
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay
from airflow_delay_provider.timing.amounts import describe


def expire(tx: Transaction, rows: Sequence[Delay], now: datetime, by: datetime | None = None) -> list[Delay]:
    """Cancel the locked rows that are past their expiry, now or ``by`` a later moment. Return the others."""
    expired, others = defaultdict(list), []
    for row in rows:
        if (limit := row.options.expires_after) and row.scheduled_at + limit <= (by or now):
            expired[limit].append(row)
        else:
            others.append(row)
    obstacles = blocked_targets.current(tx) if expired else {}
    by_reason = defaultdict(list)
    for limit, group in expired.items():
        reason = f"It expired: its work had not started {describe(limit)} after the deadline."
        for row in group:
            cause = _cause_that_a_cancel_erases(row, obstacles)
            by_reason[f"{reason} {cause}" if cause else reason].append(row)
    for reason, group in by_reason.items():
        steering.cancel(tx, group, now, "expiry", reason)
    return others


def _cause_that_a_cancel_erases(row: Delay, obstacles: Mapping[str, Obstacle]) -> str | None:
    """Say what kept the work from starting, unless the cancelled row will still show that."""
    if row.is_waiting:
        obstacle = None if row.set_aside_by > 0 else obstacles.get(row.target_dag_id or "")
        return obstacle.reason if obstacle else None
    if row.set_aside_by > 0:
        return f"Its work was held by hold {row.set_aside_by}."
    if row.set_aside_by == THROTTLE:
        return f"Its work waited for its turn in the throttle {row.throttle}."
    return row.error_message

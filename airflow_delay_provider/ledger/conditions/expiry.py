"""``expires_after``: cancelling a delay whose work has not started in time.

``gate`` applies it when a row comes to fire or to start. The keeper applies it to the rows that do neither.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.timing.amounts import describe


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

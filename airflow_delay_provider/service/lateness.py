"""When a delay is late, and keeping it inside its window then."""

from datetime import datetime

from airflow_delay_provider import settings
from airflow_delay_provider.ledger import firing
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.timing.deadline import reopening


def overdue_before() -> datetime:
    return utcnow() - settings.grace()


def postpone_if_closed(ledger: Ledger, delay: Delay, now: datetime) -> bool:
    """Move a delay that is over the grace late, with its window closed, to the next opening."""
    if not delay.time_window or now - delay.scheduled_at <= settings.grace():
        return False
    opening = reopening(delay.time_window, now)
    if opening is None:
        return False
    deadline, notes = opening
    reason = "; ".join(["It came to fire late, with its window closed", *notes])
    firing.postpone(ledger, firing.Claim.of(delay), deadline, now, reason)
    return True

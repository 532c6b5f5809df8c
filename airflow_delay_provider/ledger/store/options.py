"""The values that rows keep as JSON, in the columns ``owner``, ``options`` and a throttle's ``rate``.

Ledgers hold them for years: add fields, and never change one.
"""

from datetime import datetime, timedelta

from airflow_delay_provider.ledger.store.burst_state import Burst
from airflow_delay_provider.ledger.store.stored import Stored


class Owner(Stored):
    """The try of the task that armed a delay. ``retry_or_clear`` tells a retry from a clear by these.

    :param triggered_at: When its run was triggered, or else when the task was last cleared.
    """

    ti_id: str
    try_number: int
    max_tries: int
    clear_number: int
    run_after: datetime
    run_started_at: datetime | None
    triggered_at: datetime


class Rate(Stored):
    limit: int
    per: timedelta


class Options(Stored):
    """The settings of a delay that no query filters or sorts by, and that therefore need no column.

    :param delay_amount: Empty if the wait is the seconds from the arming to the stated time.
    :param time_window: Its window, as the text that ``timing.deadline.reopening`` reads.
    :param signals_passed_on: How many of its oldest signals a later wait of its run has taken over.
    :param asked_by: With ``asked_at``, who scheduled a delay that has no owner, and when by Airflow's clock.
    """

    delay_amount: float | None = None
    delay_unit: str = "seconds"
    time_window: str | None = None
    on_signal: str | None = None
    signals: int = 1
    signals_passed_on: int = 0
    expires_after: timedelta | None = None
    lookback: timedelta = timedelta()
    rate: Rate | None = None
    burst: Burst | None = None
    asked_by: str | None = None
    asked_at: datetime | None = None

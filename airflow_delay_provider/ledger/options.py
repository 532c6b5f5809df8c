"""The typed JSON values of a row. Ledgers hold them for years: add fields, and never change one."""

from datetime import datetime, timedelta
from typing import Self

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def dump(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class Owner(Stored):
    """The try of the task that armed a delay. ``tries`` tells a retry from a clear by these.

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


class Burst(Stored):
    """The delays of one key that have replaced each other. Only the last of them has this value.

    :param digest: Names the list of their data in ``items``, if they collect it.
    :param size: The bytes of that list, as JSON.
    :param is_closed: Whether it takes no more delays.
    """

    began_at: datetime
    digest: str | None = None
    size: int = 1
    is_closed: bool = False


class Options(Stored):
    """What no query needs.

    :param delay_amount: Empty if the wait is the seconds from the arming to the stated time.
    :param time_window: What ``timing.deadline.reopening`` reads.
    :param declined: The latest times that ``if_waiting="keep"`` passed over for this delay.
    :param asked_by: With ``asked_at``, who scheduled a delay that has no owner, and when by Airflow's clock.
    """

    delay_amount: float | None = None
    delay_unit: str = "seconds"
    time_window: str | None = None
    on_signal: str | None = None
    signals: int = 1
    expires_after: timedelta | None = None
    lookback: timedelta = timedelta()
    rate: Rate | None = None
    burst: Burst | None = None
    declined: tuple[datetime, ...] = ()
    asked_by: str | None = None
    asked_at: datetime | None = None


class LateCancel(Stored):
    """A cancel that came while the delay's work was about to start. The keeper finds out which was first.

    :param supersedes: Whether it comes from a newer delay of the series. It then stops no run that exists.
    """

    actor: str
    reason: str | None = None
    supersedes: bool = False

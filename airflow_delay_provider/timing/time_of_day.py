"""``time_of_day``: a time on the wall clock, and the instants at which the clock shows it."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import count

from airflow_delay_provider.errors import InvalidExecutionTime, InvalidWindow
from airflow_delay_provider.timing.moments import CLOCK, ZONE, from_wall_clock, may_be_range, read_clock
from airflow_delay_provider.timing.schedule import Schedule
from airflow_delay_provider.timing.text import quote, tidy
from airflow_delay_provider.timing.week import DAY
from airflow_delay_provider.timing.zones import parse_zone

_FIX = "Give one time, such as '09:00', '9am Europe/Madrid' or '09:00 -05:00'."


@dataclass(frozen=True)
class TimeOfDay:
    since_midnight: timedelta
    zone: tzinfo

    def __str__(self) -> str:
        clock = (datetime.combine(date.min, time()) + self.since_midnight).time()
        return f"{clock.isoformat().removesuffix(':00')} ({self.zone})"

    def on(self, day: date) -> datetime:
        """Its one instant on ``day``, also if the clocks skip or repeat it."""
        return from_wall_clock(datetime.combine(day, time()) + self.since_midnight, self.zone)

    def days_after(self, moment: datetime, days: int) -> datetime:
        return self.on(moment.astimezone(self.zone).date() + days * DAY)

    def first_from(self, moment: datetime) -> datetime:
        # Yesterday's can fall on today: 24:00 does, and so does a 23:30 that the clocks skip.
        return next(at for days in count(-1) if (at := self.days_after(moment, days)) >= moment)

    def first_open(self, moment: datetime, schedule: Schedule) -> datetime:
        """``moment`` if the window is open then, else the first such time at which it is."""
        limit = moment + schedule.longest_closure
        while (opening := schedule.next_open(moment)) != moment:
            if opening > limit:
                raise InvalidWindow(
                    f"The window is never open at the time_of_day, {self}. "
                    "Give a time inside its hours, or leave the hours out."
                )
            moment = self.first_from(opening)
        return moment


def parse_time_of_day(value: object) -> tuple[timedelta, tzinfo | None]:
    """The time since midnight, and the zone if it names one. It is written as in a moment, after the date."""
    problem = f"time_of_day is {quote(value)}"
    text = value.replace(tzinfo=None).isoformat() if isinstance(value, time) else tidy(value)
    match = re.fullmatch(CLOCK + ZONE, text)
    if match is None:
        raise InvalidExecutionTime(f"{problem}, which is no time on a clock. {_FIX}")
    offset, name = match["offset"], match["zone"]
    if may_be_range(match, value):
        raise InvalidExecutionTime(f"{problem}, where the dash may mark a range or an offset. {_FIX}")
    if name and "/" not in name and name not in ("utc", "gmt"):
        raise InvalidExecutionTime(f"{problem}, but {name.upper()} names no single zone. {_FIX}")
    if name and offset:
        raise InvalidExecutionTime(f"{problem}, which has both an offset and a zone. Leave one out.")
    zone = value.tzinfo if isinstance(value, time) else offset or name
    try:
        return read_clock(match), None if zone is None else parse_zone(zone)
    except ValueError as error:
        raise InvalidExecutionTime(f"{problem}: {error}. {_FIX}") from None
    except InvalidWindow as error:
        raise InvalidExecutionTime(f"{problem}: {error.detail}") from None

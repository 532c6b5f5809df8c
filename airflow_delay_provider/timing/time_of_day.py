"""``time_of_day``: a time on the wall clock, and the instants at which the clock shows it.

``deadline`` reads one with ``parse_time_of_day``, and moves the end of a wait on to it.
"""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import count

from airflow_delay_provider.errors import InvalidExecutionTime, InvalidWindow
from airflow_delay_provider.timing.amounts import MICROSECOND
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
        """Its instant so many days on the calendar after the date of ``moment``."""
        return self.on(self._date_of(moment) + days * DAY)

    def first_from(self, moment: datetime) -> datetime:
        """Its first instant at or after ``moment``."""
        # The search starts yesterday, whose instant can fall on today's date. That is so for 24:00, and for a
        # 23:30 that the clocks skip.
        return next(at for days in count(-1) if (at := self.days_after(moment, days)) >= moment)

    def first_from_date(self, moment: datetime) -> datetime:
        """As ``first_from``, but a midnight stands for its date, and gets that date's own instant."""
        # The first days of the calendar have no day before them, and have passed in any case.
        if moment.year == 1:
            return moment
        # If the clocks skipped Saturday's 23:30, it comes on Sunday at 00:30. But "Sunday at 23:30" still
        # means Sunday's own 23:30.
        begins_a_date = self._date_of(moment - MICROSECOND) != self._date_of(moment)
        if begins_a_date and self.within_its_day(moment) != moment:
            return self.days_after(moment, 0)
        return self.first_from(moment)

    def within_its_day(self, moment: datetime) -> datetime:
        """Return ``moment``, or the end of the day before if a clock change has made that day run over.

        In Nuuk the clocks go from Saturday 23:00 to Sunday 00:00, so Saturday's 23:30 comes on Sunday at
        00:30. A wait of one day that begins then must end on Sunday at 23:30, and not on Monday.
        """
        yesterdays = self.days_after(moment, -1)
        # Where a whole day was skipped, as in Samoa in 2011, yesterday's time is today's, and nothing ran
        # over.
        falls_on_today = self._date_of(yesterdays) == self._date_of(moment)
        has_run_over = falls_on_today and yesterdays < self.days_after(moment, 0)
        if has_run_over and moment < yesterdays + (DAY - self.since_midnight):
            return from_wall_clock(datetime.combine(self._date_of(moment), time()), self.zone) - MICROSECOND
        return moment

    def _date_of(self, moment: datetime) -> date:
        return moment.astimezone(self.zone).date()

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
    return _parse_text(value) if type(value) is str else _parse(value)


def _parse(value: object) -> tuple[timedelta, tzinfo | None]:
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


# A long list of runs repeats the same text, so it is cached. `time` objects are not, because Python takes
# 09:00 in Madrid and 09:00 in Tokyo to be equal.
_parse_text = lru_cache(maxsize=256)(_parse)

"""A window once it is read, and its arithmetic: when it next opens, and what time counts as business time.

``deadline`` is its caller. Every instant here is a plain ``datetime`` in UTC. All the arithmetic walks
through ``_stretches``, which alone deals with clock changes.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from airflow_delay_provider.errors import InvalidDelayAmount, InvalidWindow
from airflow_delay_provider.timing.amounts import MAX_SPAN, MICROSECOND
from airflow_delay_provider.timing.days_off import DaysOff, parse_holidays
from airflow_delay_provider.timing.moments import DAY_NAMES, SHORT_NAMES, from_wall_clock
from airflow_delay_provider.timing.week import DAY, Hours, parse_week
from airflow_delay_provider.timing.window import Window
from airflow_delay_provider.timing.zones import find_zone, parse_zone

MAX_REASONS = 5
_TOO_LONG = "Counted in the window's open time, the delay is over 100 years. Give less, or open it longer."


class _Stretch(NamedTuple):
    """A time in which the window neither opens nor closes, and the clocks do not change."""

    start: datetime
    end: datetime
    day: date
    """The day on which its range began; outside the hours, the day on the calendar."""
    in_hours: bool
    is_open: bool


@dataclass(frozen=True)
class Schedule:
    """Open whenever the zone's wall clock shows a time inside the hours of an open day."""

    days: frozenset[int]
    hours: tuple[Hours, ...]
    """For each weekday."""
    zone: tzinfo
    days_off: DaysOff

    @classmethod
    def parse(cls, window: Window, default_zone: tzinfo) -> "Schedule":
        """Read a window as its user wrote it."""
        # A long list of runs repeats one window, so it is parsed once. Only a window whose fields are all
        # text is cached, because a list or a dict can change and cannot be hashed.
        is_all_text = all(value is None or type(value) is str for value in vars(window).values())
        zone = find_zone(default_zone) if window.timezone is None else None
        return _parse_cached(window, zone) if is_all_text else _parse(window, zone)

    @classmethod
    def restore(cls, stored: Window) -> "Schedule":
        """Read ``as_fields`` back. A waiting delay keeps a zone or a calendar that new input may not name."""
        week = parse_week(stored.days, stored.hours)
        return cls(*week, find_zone(stored.timezone), parse_holidays(stored.holidays))

    def as_fields(self) -> dict[str, object]:
        """The fields of an equal ``Window``, spelled one way and fit for JSON."""
        hours = {SHORT_NAMES[day]: self._hours_on(day) for day in sorted(self.days)}
        return {
            "days": ",".join(hours),
            "hours": self._hours_on(0) if len(set(self.hours)) == 1 else hours,
            "timezone": str(self.zone),
            "holidays": self.days_off.as_list(),
        }

    @property
    def longest_closure(self) -> timedelta:
        """How far to search for an opening before concluding that the window never opens.

        A listed date closes the window for a week at most, and other holidays come round within a year.
        """
        return DAY * (400 + 7 * len(self.days_off.dates))

    def next_open(self, moment: datetime) -> datetime:
        """``moment`` if the window is open then, else its next opening."""
        for stretch in self._stretches(moment, moment + self.longest_closure):
            if stretch.is_open:
                return stretch.start
        raise InvalidWindow("The window never opens: each of its days is a holiday. Give it more days.")

    def open_for(self, moment: datetime, most: timedelta) -> timedelta:
        """How long the window stays open from ``moment``, up to ``most``."""
        closings = (each.start for each in self._stretches(moment, moment + most) if not each.is_open)
        return next(closings, moment + most) - moment

    def open_time_between(self, start: datetime, end: datetime) -> timedelta:
        stretches = (each for each in self._stretches(start, end) if each.is_open)
        return sum((min(each.end, end) - each.start for each in stretches), timedelta())

    def add_open_time(self, moment: datetime, days: timedelta, clock: timedelta) -> datetime:
        """Count ``days`` in open days and then ``clock`` in open time, from the first open moment."""
        limit = moment + MAX_SPAN
        whole_days, part_of_day = divmod(days, DAY)
        moment = self.next_open(moment)
        day = next(self._stretches(moment, limit)).day
        if whole_days:
            # Whole days keep the time on the wall clock: from Friday 15:00, one day is Monday 15:00.
            first, day = day, self._add_open_days(day, whole_days, limit.date())
            moment = from_wall_clock(self._wall_clock(moment) + (day - first), self.zone)
        return self._after_open_time(moment, clock + self._share_of_hours(day, part_of_day), limit)

    def _share_of_hours(self, day: date, part_of_day: timedelta) -> timedelta:
        """Return the same part of that day's open hours, rounded up: half a day of 09:00-17:00 is 4 hours."""
        open_microseconds = sum((end - start) // MICROSECOND for start, end in self.hours[day.weekday()])
        part = Fraction(part_of_day // MICROSECOND, DAY // MICROSECOND)
        return math.ceil(part * open_microseconds) * MICROSECOND

    def _after_open_time(self, moment: datetime, left: timedelta, limit: datetime) -> datetime:
        for stretch in self._stretches(moment, limit):
            if stretch.is_open:
                if left < stretch.end - stretch.start:
                    return stretch.start + left
                left -= stretch.end - stretch.start
        raise InvalidDelayAmount(_TOO_LONG)

    def opening_after(self, moment: datetime, days: int) -> datetime:
        """When the day opens that is so many open days after the first open moment."""
        limit = moment + MAX_SPAN
        first = next(self._stretches(self.next_open(moment), limit)).day
        day = self._add_open_days(first, days, limit.date())
        return from_wall_clock(datetime.combine(day, time()) + self.hours[day.weekday()][0].start, self.zone)

    def reasons(self, start: datetime, end: datetime) -> list[str]:
        """Why the window is closed between two instants, in a few sentences."""
        found: list[str] = []
        for stretch in self._stretches(start, end):
            reason = self._reason_for(stretch, is_first=stretch.start == start)
            if reason and reason not in found:
                found.append(reason)
            if len(found) > MAX_REASONS:
                found[MAX_REASONS:] = ["More days are closed"]
                break
        return [*found, *self.days_off.gaps(self._wall_clock(end).year)]

    def _reason_for(self, stretch: _Stretch, is_first: bool) -> str | None:
        """Name a closed day. Every night is outside the hours, so that is said only of the first stretch."""
        hours = self._hours_on(stretch.day.weekday())
        if (stretch.in_hours or not hours) and (reason := self._why_closed(stretch.day)):
            return reason
        if is_first and not stretch.in_hours:
            return f"{self._wall_clock(stretch.start):%H:%M} is outside the hours {hours} ({self.zone})"
        return None

    def _hours_on(self, weekday: int) -> str:
        return ", ".join(map(str, self.hours[weekday]))

    def _add_open_days(self, day: date, count: int, limit: date) -> date:
        while count:
            day += DAY
            if day > limit:
                raise InvalidDelayAmount(_TOO_LONG)
            if not self._why_closed(day):
                count -= 1
        return day

    def _why_closed(self, day: date) -> str | None:
        weekday = DAY_NAMES[day.weekday()]
        if day.weekday() not in self.days:
            return f"{weekday} is not an open day"
        holiday = self.days_off.name_of(day)
        return holiday and f"{weekday} is {holiday}"

    def _wall_clock(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone).replace(tzinfo=None)

    def _stretches(self, start: datetime, limit: datetime) -> Iterator[_Stretch]:
        """Consecutive stretches from ``start``, for as long as they begin before ``limit``."""
        while start < limit:
            wall = self._wall_clock(start)
            day, in_hours, left = self._locate(wall.date(), wall - datetime.combine(wall, time()))
            end = self._stop_at_clock_change(start, start + left)
            yield _Stretch(start, end, day, in_hours, in_hours and not self._why_closed(day))
            start = end

    def _locate(self, today: date, clock: timedelta) -> tuple[date, bool, timedelta]:
        """The day that a time belongs to, whether it is in that day's hours, and how long that stays so."""
        # At 05:00 the range 22:00-06:00 of yesterday is still running, so yesterday is looked at first.
        for day, elapsed in ((today - DAY, clock + DAY), (today, clock)):
            for start, end in self.hours[day.weekday()]:
                if elapsed < end:
                    has_begun = start <= elapsed
                    return day, has_begun, (end if has_begun else start) - elapsed
        return today, False, DAY - clock

    def _stop_at_clock_change(self, start: datetime, end: datetime) -> datetime:
        """Return ``end``, or the instant before it at which the zone changes its offset."""
        offset = start.astimezone(self.zone).utcoffset()

        def has_changed(microseconds: int) -> bool:
            return (start + microseconds * MICROSECOND).astimezone(self.zone).utcoffset() != offset

        if end.astimezone(self.zone).utcoffset() == offset:
            return end
        # zoneinfo does not list its transitions, so a binary search finds the microsecond.
        return start + bisect_left(range((end - start) // MICROSECOND), True, key=has_changed) * MICROSECOND


def _parse(window: Window, default_zone: tzinfo | None) -> Schedule:
    zone = default_zone or parse_zone(window.timezone)
    days_off = parse_holidays(window.holidays)
    days_off.refuse_misleading()
    return Schedule(*parse_week(window.days, window.hours), zone, days_off)


_parse_cached = lru_cache(maxsize=256)(_parse)

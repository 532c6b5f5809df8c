"""The window's arithmetic against a search that looks at the clock once a minute."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import count, islice
from random import Random
from zoneinfo import ZoneInfo

import pytest

from airflow_delay_provider.timing.deadline import TimeRules, plan, reopening
from airflow_delay_provider.timing.window import Window

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)
NAMES = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
CASES = 25
# Past clock changes, which no new law can move.
# Lord Howe moves by half an hour; Santiago and Havana move at midnight.
CHANGES = {
    "America/New_York": ("2025-03-09 07:00", "2025-11-02 06:00"),
    "Europe/Madrid": ("2025-03-30 01:00", "2025-10-26 01:00"),
    "America/St_Johns": ("2025-03-09 05:30", "2025-11-02 04:30"),
    "Australia/Adelaide": ("2025-04-05 16:30", "2025-10-04 16:30"),
    "Australia/Lord_Howe": ("2025-04-05 15:00", "2025-10-04 15:30"),
    "America/Santiago": ("2025-04-06 03:00", "2025-09-07 04:00"),
    "America/Havana": ("2025-03-09 05:00", "2025-11-02 05:00"),
}
PLACES = [(zone, moment) for zone, moments in CHANGES.items() for moment in moments]
PLACES += [("Asia/Kolkata", "2027-12-31 18:30"), ("Asia/Kathmandu", "2028-02-29 00:00")]


@dataclass
class Case:
    zone: ZoneInfo
    days: list[int]
    opens: int
    closes: int
    holidays: list[date]
    now: datetime
    random: Random

    def plan(self, **rules):
        hours = "-".join(f"{minutes // 60:02}:{minutes % 60:02}" for minutes in (self.opens, self.closes))
        window = Window([NAMES[day] for day in self.days], hours, self.zone.key, self.holidays)
        return plan(TimeRules(window=window, **rules), now=self.now, zone=UTC, seed=str(self.now))

    def works_on(self, day):
        return day.weekday() in self.days and day not in self.holidays

    def shift_at(self, moment):
        """The day whose hours hold this moment, if any does."""
        clock = moment.astimezone(self.zone)
        minute = clock.hour * 60 + clock.minute
        if self.opens < self.closes:
            return clock.date() if self.opens <= minute < self.closes else None
        if minute >= self.opens:
            return clock.date()
        return clock.date() - DAY if minute < self.closes else None

    def is_open(self, moment):
        day = self.shift_at(moment)
        return day is not None and self.works_on(day)

    def open_minutes(self, start):
        return filter(self.is_open, (start + step * MINUTE for step in count()))


@pytest.fixture(params=PLACES, ids=" ".join)
def cases(request):
    zone, change = ZoneInfo(request.param[0]), datetime.fromisoformat(request.param[1] + "Z")
    random = Random(str(request.param))
    clock = change.astimezone(zone)

    def edge():
        # Most mistakes hide where the hours start or end beside the clock change.
        if random.random() < 0.6:
            return (clock.hour * 60 + clock.minute + 15 * random.randint(-6, 6)) % 1440
        return random.randrange(1440)

    def case():
        opens, closes = edge(), edge()
        if opens == closes:
            opens, closes = 0, 1440
        days = random.sample(range(7), random.choice([3, 5, 7, 7]))
        holidays = [clock.date() + random.randint(-2, 5) * DAY for _ in range(random.randint(0, 2))]
        now = change - random.randint(-60, random.choice([180, 3000])) * MINUTE
        return Case(zone, days, opens, closes, holidays, now, random)

    return [case() for _ in range(CASES)]


@pytest.mark.parametrize(("zone", "moment"), PLACES[:-2])
def test_the_cases_lie_around_real_clock_changes(zone, moment):
    change = datetime.fromisoformat(moment + "Z")
    before, after = (each.astimezone(ZoneInfo(zone)).utcoffset() for each in (change - MINUTE, change))
    assert before != after


def test_a_deadline_is_the_first_open_minute(cases):
    for case in cases:
        wait = case.random.randint(1, 240) * MINUTE
        assert case.plan(duration=wait).at == next(case.open_minutes(case.now + wait)), case


def test_business_minutes_are_counted_one_by_one(cases):
    for case in cases:
        minutes = case.random.randint(1, min(2000, 3 * ((case.closes - case.opens) % 1440 or 1440)))
        deadline = case.plan(delay_amount=minutes, delay_unit="minutes", business_time=True)
        assert deadline.at == next(islice(case.open_minutes(case.now), minutes, None)), case


def test_business_days_end_at_the_same_time_of_day(cases):
    for case in cases:
        days = case.random.randint(1, 3)
        start = next(case.open_minutes(case.now))
        first = case.shift_at(start)
        last = [step for step in range(1, 30) if case.works_on(first + step * DAY)][days - 1]
        wanted = start.astimezone(case.zone).replace(tzinfo=None) + last * DAY
        nearby = [start + last * DAY + step * MINUTE for step in range(-120, 121)]
        readings = [each for each in nearby if each.astimezone(case.zone).replace(tzinfo=None) == wanted]
        # A time that the clocks skip is read on the clock as it was before.
        due = readings[-1] if readings else start + last * DAY
        deadline = case.plan(delay_amount=days, delay_unit="days", business_time=True)
        assert deadline.at == next(case.open_minutes(due)), case


def test_jitter_stays_within_its_limit_and_crosses_no_closed_minute(cases):
    for case in cases:
        jitter = case.random.randint(1, 2000) * MINUTE
        opening = next(case.open_minutes(case.now + MINUTE))
        added = case.plan(duration=MINUTE, jitter=jitter).at - opening
        assert timedelta() <= added < jitter, case
        assert all(case.is_open(opening + step * MINUTE) for step in range(added // MINUTE + 1)), case


def test_a_stored_window_reopens_at_the_first_open_minute(cases):
    for case in cases:
        moved = reopening(case.plan(duration=MINUTE).window, case.now)
        assert (moved is None) == case.is_open(case.now), case
        if moved:
            at, notes = moved
            assert at == next(case.open_minutes(case.now)), case
            assert notes, case

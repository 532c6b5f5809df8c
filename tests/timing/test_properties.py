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
CASES = 40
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
    hours: list[list[tuple[int, int]]]
    """For each weekday, the minutes at which its ranges open and close."""
    by_day: bool
    holidays: list[date]
    now: datetime
    random: Random

    def plan(self, **rules):
        def written(day):
            return ", ".join(
                "-".join(f"{at // 60:02}:{at % 60:02}" for at in pair) for pair in self.hours[day]
            )

        if self.by_day:
            window = Window(
                None, {NAMES[day]: written(day) for day in self.days}, self.zone.key, self.holidays
            )
        else:
            window = Window([NAMES[day] for day in self.days], written(0), self.zone.key, self.holidays)
        return plan(TimeRules(window=window, **rules), now=self.now, zone=UTC, seed=str(self.now))

    def works_on(self, day):
        return day.weekday() in self.days and day not in self.holidays

    def shift_at(self, moment):
        """The day whose hours hold this moment, if any does."""
        clock = moment.astimezone(self.zone)
        minute, weekday = clock.hour * 60 + clock.minute, clock.weekday()
        for opens, closes in self.hours[weekday]:
            if opens <= minute and (minute < closes or closes < opens):
                return clock.date()
        for opens, closes in self.hours[weekday - 1]:
            if minute < closes < opens:
                return clock.date() - DAY
        return None

    def shortest_day(self):
        return min(
            sum((closes - opens) % 1440 or 1440 for opens, closes in self.hours[day]) for day in self.days
        )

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

    def ranges(earliest=0):
        """Up to three, of which the last may run into the next day."""
        edges = sorted({at for at in (edge() for _ in range(random.choice([2, 2, 4, 6]))) if at >= earliest})
        if len(edges) < 2:
            return [(earliest, 1440)]
        edges = edges[: len(edges) // 2 * 2]
        if random.random() < 0.5:
            edges = [*edges[1:], edges[0]]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def week():
        """Each day starts after the night before it. Sunday's is short, so that Monday may start early."""
        hours = [ranges()]
        while len(hours) < 7:
            opens, closes = hours[-1][-1]
            hours.append(ranges(closes if closes < opens else 0))
        opens, closes = hours[6][-1]
        if closes < opens:
            hours[6][-1] = (opens, min(closes, hours[0][0][0]))
        return hours

    def case():
        by_day = random.random() < 0.4
        hours = week() if by_day else [ranges()] * 7
        days = random.sample(range(7), random.choice([3, 5, 7, 7]))
        holidays = [clock.date() + random.randint(-2, 5) * DAY for _ in range(random.randint(0, 2))]
        now = change - random.randint(-60, random.choice([180, 3000])) * MINUTE
        return Case(zone, days, hours, by_day, holidays, now, random)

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
        minutes = case.random.randint(1, min(2000, 3 * case.shortest_day()))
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

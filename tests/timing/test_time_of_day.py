import json
from datetime import UTC, date, datetime, time, timedelta
from itertools import count
from random import Random
from zoneinfo import ZoneInfo

import pendulum
import pytest

from airflow_delay_provider.errors import InvalidInput
from airflow_delay_provider.timing.deadline import TimeRules, check, plan, reopening
from airflow_delay_provider.timing.window import Window
from tests.timing.test_deadline import NIGHTS, OFFICE, SHORT_FRIDAY, is_literal, local, planned
from tests.timing.test_properties import DAY, MINUTE, PLACES

WEEKDAYS = Window(days="mon-fri")
# The DAG is in New York, whose clocks go forward on Sunday the 14th.
FRIDAY = "2027-03-12 15:00"
at = datetime.fromisoformat


@pytest.mark.parametrize(
    "value",
    [
        *("09:00", "9:00", "9", "0900", "09:00:00", " 9 A.M. ", time(9), pendulum.time(9)),
        *("3pm Europe/Madrid", "15:00[Europe/Madrid]", "14:00 UTC", "14:00Z", "19:30+05:30", "06:00 -08:00"),
        time(15, tzinfo=ZoneInfo("Europe/Madrid")),
    ],
)
def test_every_spelling_gives_the_same_time(value):
    assert planned(FRIDAY, time_of_day=value).at == local("2027-03-13 09:00")


@pytest.mark.parametrize(
    ("now", "rules", "expected"),
    [
        ("12 08:59", {}, "12 09:00"),
        ("12 09:00", {}, "13 09:00"),
        ("12 15:00", {"time_of_day": "24:00"}, "13 00:00"),
        ("14 03:10", {"time_of_day": "02:30"}, "14 03:30"),
        ("12 15:00", {"duration": "2d"}, "14 09:00"),
        ("12 08:00", {"duration": timedelta(days=2)}, "14 09:00"),
        ("12 23:00", {"delay_amount": 1, "delay_unit": "days"}, "13 09:00"),
        ("12 15:00", {"duration": "1w"}, "19 09:00"),
        ("12 15:00", {"duration": "48h"}, "15 09:00"),
        ("12 15:00", {"duration": "1.5d"}, "14 09:00"),
        ("12 08:00", {"duration": "1h"}, "12 09:00"),
        ("12 15:00", {"until": date(2027, 3, 20)}, "20 09:00"),
        ("12 15:00", {"until": "2027-03-20 09:01"}, "21 09:00"),
        ("12 15:00", {"until": "2027-03-20", "time_of_day": "9am Asia/Tokyo"}, "19 20:00"),
        ("12 08:00", {"until": "2027-03-12"}, "12 09:00"),
        ("12 09:05", {"until": "2027-03-12", "if_past": "continue"}, "12 09:05"),
        ("12 09:05", {"until": "0001-01-01T00:00Z", "if_past": "continue"}, "12 09:05"),
        ("12 15:00", {"window": WEEKDAYS}, "15 09:00"),
        ("12 15:00", {"window": Window(days="mon-fri", holidays="2027-03-15")}, "16 09:00"),
        ("12 15:00", {"window": OFFICE, "duration": "1d", "time_of_day": "11:00"}, "15 11:00"),
        ("12 15:00", {"window": SHORT_FRIDAY, "time_of_day": "16:00"}, "15 16:00"),
        ("12 15:00", {"window": Window(timezone="Europe/Madrid")}, "13 03:00"),
        # It is Saturday in Tokyo by then.
        ("12 15:00", {"window": WEEKDAYS, "time_of_day": "9am Asia/Tokyo"}, "14 20:00"),
        ("12 15:00", {"window": OFFICE, "business_time": True, "duration": "3d"}, "17 09:00"),
        ("13 15:00", {"window": OFFICE, "business_time": True, "duration": "1d"}, "16 09:00"),
        ("12 15:00", {"window": OFFICE, "business_time": True, "duration": "4h"}, "16 09:00"),
        ("11 16:00", {"window": SHORT_FRIDAY, "business_time": True, "duration": "1d"}, "12 09:00"),
        (
            "09 03:00",
            {"window": NIGHTS, "business_time": True, "duration": "1d", "time_of_day": "02:00"},
            "10 02:00",
        ),
    ],
)
def test_it_combines_with_each_other_rule(now, rules, expected):
    rules = {"time_of_day": "09:00"} | rules
    check(TimeRules(**rules), is_literal)
    assert planned(f"2027-03-{now}", **rules).at == local(f"2027-03-{expected}")


def test_a_date_whose_time_of_day_has_passed_fails():
    with pytest.raises(InvalidInput, match="has passed"):
        planned(FRIDAY, until="2027-03-12", time_of_day="09:00")


def test_the_wait_and_the_reason_are_recorded():
    alone, after = planned(FRIDAY, time_of_day="9am"), planned(FRIDAY, time_of_day="9am", duration="2d")
    assert (alone.amount, alone.unit, after.amount, after.unit) == (18, "hours", 2, "days")
    assert after.notes == ("The time of day is 09:00 (America/New_York)",)


def test_the_jitter_comes_after_it_and_stays_in_the_window():
    found = {planned(FRIDAY, str(n), time_of_day="16:50", jitter="1h", window=OFFICE).at for n in range(20)}
    assert len(found) == 20
    assert all(local("2027-03-12 16:50") <= each < local("2027-03-12 17:00") for each in found)


def test_a_delay_that_missed_its_window_keeps_its_time_of_day():
    stored = planned(FRIDAY, time_of_day="16:00", window=WEEKDAYS).window
    assert json.loads(stored)["time_of_day"] == {"seconds": 57600, "timezone": "America/New_York"}
    assert reopening(stored, local("2027-03-12 18:00")) is None
    assert reopening(stored, local("2027-03-13 01:00"))[0] == local("2027-03-15 16:00")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        *(
            ({"time_of_day": value}, "INVALID_EXECUTION_TIME: .*no time on a clock. Give one time")
            for value in ("", "noon", "9:60", "2031-03-04 09:00", 540, timedelta(hours=9), ["09:00"])
        ),
        *(({"time_of_day": value}, "hour is out of range") for value in ("25:00", "13pm")),
        ({"time_of_day": "09:00-11:00"}, "range or an offset"),
        ({"time_of_day": "9am EST"}, "EST names no single zone"),
        ({"time_of_day": "9am Europe/Madird"}, "INVALID_EXECUTION_TIME: .*Did you mean 'Europe/Madrid'"),
        ({"time_of_day": "09:00 -300"}, "may count minutes"),
        ({"time_of_day": "09:00+01:00 Europe/Madrid"}, "both an offset and a zone"),
        (
            {"time_of_day": "17:00", "window": OFFICE},
            "INVALID_WINDOW: .*never open at the time_of_day, 17:00",
        ),
        (
            {"time_of_day": "9am Asia/Tokyo", "window": Window(hours="09:00-17:00", timezone="UTC")},
            "never open",
        ),
        ({"time_of_day": "09:00", "window": OFFICE, "business_time": True}, "counts a length of time"),
        ({"time_of_day": "09:00", "delay_unit": "days"}, "not with time_of_day"),
        ({"time_of_day": "09:00", "duration": "1d", "until": "2031-03-04"}, "exactly one"),
    ],
)
def test_a_mistake_is_refused_when_parsed_and_when_planned(rules, message):
    with pytest.raises(InvalidInput, match=message):
        check(TimeRules(**rules), is_literal)
    with pytest.raises(InvalidInput, match=message):
        planned(**rules)


@pytest.mark.parametrize(
    ("time_of_day", "window"),
    [
        ("{{ params.at }}", OFFICE),
        ("9am {{ params.zone }}", None),
        ("08:00", Window(hours="{{ params.hours }}")),
        ("08:00 Europe/London", Window(hours="09:00-17:00", timezone="{{ params.zone }}")),
    ],
)
def test_a_template_is_not_judged_before_it_is_rendered(time_of_day, window):
    check(TimeRules(time_of_day=time_of_day, window=window), is_literal)


def shown_at(day, clock, zone):
    """The last instant at which the zone's clocks show a time, found by looking at them in steps."""
    wall = datetime.combine(day, clock)
    instants = [wall.replace(tzinfo=UTC) + quarter * 15 * MINUTE for quarter in range(-60, 60)]
    shown = [each for each in instants if each.astimezone(zone).replace(tzinfo=None) == wall]
    # A skipped time comes when it would have come without the change.
    return shown[-1] if shown else wall.replace(tzinfo=UTC) - instants[0].astimezone(zone).utcoffset()


# Nuuk skips the hour before midnight.
@pytest.mark.parametrize(("name", "change"), [*PLACES, ("America/Nuuk", "2025-03-30 01:00")])
def test_it_agrees_with_zoneinfo_across_a_clock_change(name, change):
    random, zone, change = Random(name + change), ZoneInfo(name), at(f"{change}Z")
    for _ in range(150):
        # Most times lie in or beside the hour that is skipped or repeated.
        near = change.astimezone(zone) + random.randint(-90, 90) * MINUTE
        clock = near.time() if random.random() < 0.8 else time(random.randrange(24), random.randrange(60))
        days, minutes = random.choice([(0, 0), (random.randint(1, 3), 0), (0, random.randint(1, 3000))])
        now = change - days * DAY + (random.randint(-1500, 200) - minutes) * MINUTE
        today = now.astimezone(zone).date()
        instants = (shown_at(today + step * DAY, clock, zone) for step in count(days or -1))
        expected = next(each for each in instants if each > now and each >= now + minutes * MINUTE)
        duration = f"{days}d" if days else f"{minutes}min" if minutes else None
        for text, dag_zone in (
            (f"{clock:%H:%M} {name}", UTC),
            (f"{clock:%I:%M %p}", pendulum.timezone(name)),
        ):
            rules = TimeRules(duration=duration, time_of_day=text)
            assert plan(rules, now=now, zone=dag_zone, seed="").at == expected, (now, rules)


NUUK = ZoneInfo("America/Nuuk")


@pytest.mark.parametrize("more", [{}, {"window": Window(), "business_time": True}])
def test_a_daily_loop_keeps_every_day_when_the_clocks_skip_its_time_into_the_next_day(more):
    rules, now = (
        TimeRules(duration="1d", time_of_day="23:30", **more),
        at("2031-03-27 23:30").replace(tzinfo=NUUK),
    )
    ends = []
    for _ in range(4):
        now = plan(rules, now=now + MINUTE, zone=NUUK, seed="").at
        ends.append(f"{now.astimezone(NUUK):%d %H:%M}")
    assert ends == ["28 23:30", "30 00:30", "30 23:30", "31 23:30"]


@pytest.mark.parametrize(("day", "end"), [(29, "30 00:30"), (30, "30 23:30")])
def test_a_date_means_its_own_time_of_day_also_after_one_that_was_skipped(day, end):
    rules = TimeRules(until=date(2031, 3, day), time_of_day="23:30")
    deadline = plan(rules, now=at("2031-03-01 00:00Z"), zone=NUUK, seed="").at
    assert f"{deadline.astimezone(NUUK):%d %H:%M}" == end

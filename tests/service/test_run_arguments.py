"""Which time an entry of ``schedule_runs`` states."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from airflow_delay_provider import (
    DelayedRun,
    Window,
)
from airflow_delay_provider.service.run_arguments import ListReader
from tests.support import DAY, HOUR

at = datetime.fromisoformat
FRIDAY = at("2031-02-28 15:00Z")
OFFICE = {"days": "mon-fri", "hours": "09:00-17:00"}
MAIL = {"name": "mail", "limit": 5, "per": "1m"}
AN_HOUR, A_DAY = {"duration": "1h"}, {"duration": "1d"}


def read(now, if_waiting="replace", key="k", **arguments):
    return ListReader(UTC, if_waiting).read(DelayedRun(dag_id="target", key=key, **arguments), now)


@pytest.mark.parametrize(
    ("arguments", "stated"),
    [
        ({}, "2031-03-01 00:00Z"),
        ({"jitter": "1h"}, "2031-03-01 00:00Z"),
        ({"window": Window(**OFFICE), "jitter": "1h"}, "2031-03-01 00:00Z"),
        ({"window": OFFICE, "expires_after": "1d"}, "2031-03-01 00:00Z"),
        ({"time_of_day": "18:00 America/Los_Angeles"}, "2031-03-01 18:00-08:00"),
        ({"time_of_day": time(8, tzinfo=ZoneInfo("Asia/Tokyo"))}, "2031-03-01 08:00+09:00"),
        ({"time_of_day": "10:00", "window": OFFICE, "jitter": "1h"}, "2031-03-01 10:00Z"),
    ],
)
def test_a_list_states_the_same_time_every_night_before_and_after_it(arguments, stated):
    nights = [FRIDAY + days * DAY for days in (-300, -2, -1, 0, 1, 2, 3, 4, 300)]
    entries = [read(now, at=date(2031, 3, 1), **arguments) for now in nights]
    assert {(request.stated_at, rule.is_stated) for request, rule in entries} == {(at(stated), True)}
    # While the time is ahead, neither the deadline nor the options change.
    assert len({(request.scheduled_at, request.options) for request, _ in entries[:4]}) == 1


def test_a_time_that_has_passed_stays_the_deadline_unless_a_window_is_closed():
    saturday, long_ago = FRIDAY + DAY, FRIDAY - 100 * DAY
    assert read(saturday, at=long_ago)[0].scheduled_at == long_ago
    assert read(saturday, at=long_ago, throttle=MAIL)[0].scheduled_at == long_ago
    assert read(saturday, at=long_ago, window=OFFICE)[0].scheduled_at == at("2031-03-03 09:00Z")


def test_jitter_spreads_the_keys_of_a_list():
    deadlines = {read(FRIDAY, key=key, at=FRIDAY + DAY, jitter="1h")[0].scheduled_at for key in range(20)}
    assert len(deadlines) == 20
    assert all(FRIDAY + DAY <= each < FRIDAY + DAY + HOUR for each in deadlines)


def test_the_lists_of_a_weekend_all_state_mondays_time_of_day():
    entries = [read(FRIDAY + days * DAY, time_of_day="09:00", window=OFFICE) for days in range(3)]
    assert {(request.stated_at, rule.is_stated) for request, rule in entries} == {
        (at("2031-03-03 09:00Z"), True)
    }


def test_a_list_states_todays_time_of_day_until_its_jitter_has_passed():
    def request_at(now):
        return read(now, time_of_day="09:00", jitter="2h")[0]

    first, second = request_at(FRIDAY), timedelta(seconds=1)
    assert first.stated_at == at("2031-03-01 09:00Z") < first.scheduled_at - second
    assert request_at(first.scheduled_at - second).stated_at == first.stated_at
    assert request_at(first.scheduled_at).stated_at == first.stated_at + DAY


@pytest.mark.parametrize(
    "arguments",
    [
        AN_HOUR,
        A_DAY | {"time_of_day": "09:00"},
        {"window": OFFICE},
        {"throttle": MAIL},
        {"time_of_day": "09:00", "if_waiting": "add"},
    ],
)
def test_these_state_no_time(arguments):
    assert not read(FRIDAY, **arguments)[1].is_stated


@pytest.mark.parametrize(
    "moment", [FRIDAY - DAY, FRIDAY, FRIDAY + DAY, date(2031, 3, 4), "2031-03-04 9am", 1930377600]
)
def test_the_shortcut_for_a_plain_run_reads_it_as_the_long_way_does(moment):
    assert read(FRIDAY, at=moment) == read(FRIDAY, at=moment, if_past="continue")

import subprocess
import sys
from datetime import UTC, date, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import holidays
import pendulum
import pytest

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.days_off import MAX_DATES
from airflow_delay_provider.timing.schedule import Schedule
from airflow_delay_provider.timing.window import Window

CHRISTMAS = [date(2027, 12, 24), date(2027, 12, 25)]
SPELLINGS = [
    (
        "days",
        "mon,tue,wed,thu,fri",
        ["mon-fri", " Monday \u2013 FRIDAY ", "mo to fr", "weekdays", "Mon.-Fri."],
    ),
    ("days", "mon,fri,sat,sun", ["fri-mon", "weekends, mon, fri", ["Fri-Sun", "mon"], "['fri-sun', 'mon']"]),
    ("days", "tue,thu", ["Tues, Thurs", "tuesdays and thursdays", "tue thu", "tue/thu", {"thu", "tue"}]),
    ("days", "mon,tue,wed,thu,fri,sat,sun", [None, "daily", "sun-sat"]),
    (
        "hours",
        "09:00-17:00",
        ["9-17", "9:00 \u2013 17:00", "9am to 5 PM", "0900-1700", "9h-17h", "9.00-17.00"],
    ),
    ("hours", "22:00-06:30", ["22-6:30", "10pm-6:30am", "22:00:00-06:30:00"]),
    ("hours", "09:00-05:00", ["09:00-05:00", "9am-5am"]),
    ("hours", "12:00-10:30", ["12pm-10:30am"]),
    ("hours", "18:00-24:00", ["18:00-00:00", "18-24", "6pm-12am"]),
    ("hours", "00:00-24:00", [None, "0-24"]),
    ("timezone", "America/New_York", [" america/new york ", ZoneInfo("America/New_York")]),
    ("timezone", "Europe/Madrid", ["EUROPE/MADRID", pendulum.timezone("Europe/Madrid")]),
    ("timezone", "UTC+05:30", ["+05:30", "utc+5:30", "+0530", pendulum.FixedTimezone(19800)]),
    ("timezone", "UTC-03:00", ["GMT-3", timezone(timedelta(hours=-3), "Home")]),
    ("timezone", "UTC", [None, "utc", "Z", pendulum.UTC]),
    ("holidays", ["ES"], ["ES", " es ", "Spain", "ESP", ["es"]]),
    ("holidays", ["US-CA"], ["us-ca", "US_CA", "US CA", "USA-California", "United States - CA"]),
    ("holidays", ["GB", "2027-12-24"], [["uk", date(2027, 12, 24)], "2027-12-24, GB"]),
    ("holidays", [], [None, [], "", "[]"]),
    (
        "holidays",
        ["2027-12-24", "2027-12-25"],
        [
            CHRISTMAS,
            str(CHRISTMAS),
            [pendulum.datetime(2027, 12, 25), "2027-12-24"],
            str([pendulum.date(2027, 12, 24), "2027-12-25"]),
            '["2027-12-24", "2027-12-25"]',
            "2027-12-25, 2027-12-24,",
            "2027-12-24\n2027-12-25",
            "2027-12-24 2027-12-25",
        ],
    ),
]


def parse(**fields):
    return Schedule.parse(Window(**fields), UTC)


@pytest.mark.parametrize(
    ("field", "value", "clean"),
    [(field, value, clean) for field, clean, values in SPELLINGS for value in values],
)
def test_a_field_is_read_as_people_write_it_and_reads_back(field, value, clean):
    schedule = parse(**{field: value})
    assert schedule.as_fields()[field] == clean
    assert parse(**schedule.as_fields()) == schedule


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("days", "mon-fir", "'fir'.*Did you mean 'fri'"),
        ("days", "1-5", "not the name of a day"),
        ("days", "t", "not the name of a day"),
        ("days", "mon-", "not the name of a day"),
        ("days", [0, 1], "names no day"),
        ("days", "", "names no day"),
        ("days", [], "never opens"),
        ("hours", "09:00-09:00", "never opens"),
        ("hours", "9-5", "ambiguous"),
        ("hours", "9:00-5:30", "ambiguous"),
        ("hours", "1-5pm", "ambiguous"),
        ("hours", "09:00-25:00", "out of range"),
        ("hours", "09:60-17:00", "one range"),
        ("hours", "09:00-13:00,14:00-18:00", "one range"),
        ("hours", "", "one range"),
        ("hours", 9, "one range"),
        ("timezone", "Europe/Madird", "Did you mean 'Europe/Madrid'"),
        ("timezone", "Madrid", "Did you mean 'Europe/Madrid'"),
        ("timezone", "Europe", "unknown"),
        ("timezone", "localtime", "unknown"),
        ("timezone", "+25:00", "unknown"),
        ("timezone", "", "unknown"),
        ("holidays", "Spian", "Did you mean 'ES'"),
        ("holidays", "US-Californa", "Did you mean 'US-CA'"),
        ("holidays", "ES-P", "no subdivision 'P'"),
        ("holidays", "XX", "No holidays are known for 'xx'"),
        ("holidays", "03/04/2031", "year first"),
        ("holidays", ["2031-02-30"], "not on the calendar"),
        ("holidays", True, "no country"),
        ("holidays", holidays.country_holidays("US"), "no country"),
        ("holidays", [date(2030, 1, 1) + timedelta(days) for days in range(MAX_DATES + 1)], "at most 3000"),
        pytest.param("holidays", "2031-01-01," * 10**5, "at most 3000", id="long-text"),
    ],
)
def test_a_bad_field_is_refused_with_the_cause(field, value, message):
    with pytest.raises(InvalidWindow, match=message):
        parse(**{field: value})


def test_a_window_prints_the_same_in_every_process():
    window = Window(days={"wed", "mon", "fri", "tue"}, timezone="{{ params.zone }}")
    assert repr(window) == "Window(days=['fri', 'mon', 'tue', 'wed'], timezone='{{ params.zone }}')"


def test_checking_a_window_without_a_country_imports_neither_holidays_nor_airflow():
    program = (
        "import sys; from airflow_delay_provider.timing.deadline import TimeRules, check;"
        "check(TimeRules(duration='P1D', window={'holidays': ['2031-01-01']}), lambda value: True);"
        "print({'holidays', 'airflow'} & set(sys.modules))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True
    )
    assert output.strip() == "set()"

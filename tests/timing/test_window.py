import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import holidays
import numpy as np
import pandas as pd
import pendulum
import pytest
import pytz
from dateutil import tz

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.days_off import MAX_DATES
from airflow_delay_provider.timing.schedule import Schedule
from airflow_delay_provider.timing.window import Window
from tests.support import ROOT

CHRISTMAS = [date(2027, 12, 24), date(2027, 12, 25)]
BY_DAY = {"Thursday": "9-17", "fri": ["9-12", "13-15"]}


class Company(holidays.HolidayBase):
    def _populate(self, year):
        self[date(year, 3, 4)] = "Founders' Day"


def changed(calendar, change, day):
    getattr(calendar, change)(day)
    return calendar


SPELLINGS = [
    (
        "days",
        "mon,tue,wed,thu,fri",
        ["mon-fri", " Monday \u2013 FRIDAY ", "mo to fr", "weekdays", "Mon.-Fri.", "M-F"],
    ),
    ("days", "mon,fri,sat,sun", ["fri-mon", "weekends, mon, fri", ["Fri-Sun", "mon"], "['fri-sun', 'mon']"]),
    ("days", "tue,thu", ["Tues, Thurs", "tuesdays and thursdays", "tue thu", "tue/thu", {"thu", "tue"}]),
    ("days", "mon,tue,wed,thu,fri,sat,sun", [None, "daily", "sun-sat"]),
    (
        "hours",
        "09:00-17:00",
        ["9-17", "9:00 \u2013 17:00", "9am to 5 PM", "0900-1700", "9h-17h", "9.00-17.00", "9 a.m. - 5 p.m."],
    ),
    ("hours", "22:00-06:30", ["22-6:30", "10pm-6:30am", "22:00:00-06:30:00"]),
    ("hours", "09:00-05:00", ["09:00-05:00", "9am-5am"]),
    ("hours", "12:00-10:30", ["12pm-10:30am"]),
    ("hours", "18:00-24:00", ["18:00-00:00", "18-24", "6pm-12am"]),
    ("hours", "00:00-24:00", [None, "0-24"]),
    (
        "hours",
        "09:00-13:00, 14:00-18:00",
        [
            "09:00-13:00, 14:00-18:00",
            "14-18; 9-13",
            "9am-1pm and 2pm-6pm",
            ["9-13", "14-18"],
            "['9-13', '14-18']",
        ],
    ),
    ("hours", {"thu": "09:00-17:00", "fri": "09:00-12:00, 13:00-15:00"}, [BY_DAY, str(BY_DAY)]),
    ("timezone", "America/New_York", [" america/new york ", ZoneInfo("America/New_York")]),
    (
        "timezone",
        "Europe/Madrid",
        [
            "EUROPE/MADRID",
            pendulum.timezone("Europe/Madrid"),
            tz.gettz("Europe/Madrid"),
            pytz.timezone("Europe/Madrid"),
        ],
    ),
    ("timezone", "UTC+05:30", ["+05:30", "utc+5:30", "+0530", pendulum.FixedTimezone(19800)]),
    ("timezone", "UTC-03:00", ["GMT-3", timezone(timedelta(hours=-3), "Home"), tz.tzoffset(None, -10800)]),
    ("timezone", "UTC", [None, "utc", "Z", pendulum.UTC, tz.UTC]),
    ("timezone", "CET", ["cet"]),
    ("holidays", ["ES"], ["ES", " es ", "Spain", "ESP", ["es"]]),
    ("holidays", ["US-CA"], ["us-ca", "US_CA", "US CA", "USA-California", "United States - CA"]),
    ("holidays", ["GB-ENG", "2027-12-24"], [["uk-england", date(2027, 12, 24)], "2027-12-24, GB-ENG"]),
    ("holidays", ["US-CA"], [holidays.US(subdiv="CA"), holidays.US(subdiv="California", years=2031)]),
    ("holidays", ["US-NY"], ["US-NY"]),
    ("holidays", ["NYSE"], ["nyse", holidays.NYSE(), [holidays.NYSE()]]),
    ("holidays", ["XLON"], [holidays.financial_holidays("XLON")]),
    ("holidays", ["ES", "NYSE"], [holidays.ES() + holidays.NYSE()]),
    ("holidays", ["ES", "2027-12-24"], [changed(holidays.ES(), "append", "2027-12-24")]),
    (
        "holidays",
        ["2027-12-31", "2028-01-01", "2028-01-02"],
        [
            *(f"2027-12-31{to}2028-01-02" for to in ("..", " to ", "/", " \u2013 ")),
            pd.date_range("2027-12-31", "2028-01-02"),
            pd.date_range("2027-12-31", "2028-01-02").to_numpy(),
        ],
    ),
    ("holidays", [], [None, [], "", "[]"]),
    (
        "holidays",
        ["2027-12-24", "2027-12-25"],
        [
            CHRISTMAS,
            str(CHRISTMAS),
            changed(holidays.HolidayBase(), "append", CHRISTMAS),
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
        *(
            ("hours", value, "Write ranges")
            for value in ("09:60-17:00", "", 9, {}, {"mon": None}, ["9-13", 14])
        ),
        ("hours", [], "0 ranges"),
        ("hours", "9-12, 1-5", "ambiguous"),
        ("hours", "9-13, 12-18", "overlap"),
        ("hours", {"sun": "22:00-10:00", "mon": "9-17"}, "overlap"),
        ("hours", {"mon-fri": "9-17", "fri": "9-15"}, "a day twice"),
        *(
            ("timezone", value, "give 'America/New_York'")
            for value in ("EST", "edt", "Eastern Standard Time", ZoneInfo("EST"))
        ),
        ("timezone", "PST", "give 'America/Los_Angeles'"),
        ("timezone", "MST", "give 'America/Denver'"),
        *(
            ("timezone", value, r"unknown\. Give")
            for value in ("IST", "America/Boston", "China Standard Time")
        ),
        ("timezone", "-17:00", "no zone has"),
        *(("timezone", minutes, "may count minutes") for minutes in ("-300", "-330", "+600", "UTC-120")),
        *(("holidays", value, "GB-ENG, GB-SCT, GB-WLS, GB-NIR") for value in ("UK", "GB", holidays.UK())),
        ("holidays", "England", "Did you mean 'GB-ENG'"),
        ("holidays", "Holland", r"'holland'\. Give"),
        ("holidays", "UA", "has no holidays"),
        ("holidays", holidays.HolidayBase(), "is empty"),
        *(
            ("holidays", calendar, r"give list\(calendar\)")
            for calendar in (
                Company(),
                holidays.US(observed=False),
                holidays.US(categories="government"),
                changed(holidays.US(), "pop", "2031-07-04"),
            )
        ),
        ("holidays", {}, "give a calendar to Window"),
        ("holidays", [pd.NaT], "NaT is no country"),
        ("holidays", [np.datetime64("NaT")], "No holidays are known"),
        ("holidays", "2031-12-31..2031-12-24", "end before they start"),
        ("holidays", "2031-01-01..9999-01-01", "at most 3000"),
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
        ("holidays", 2031, "no country"),
        ("holidays", [date(2030, 1, 1) + timedelta(days) for days in range(MAX_DATES + 1)], "at most 3000"),
        pytest.param("holidays", "2031-01-01," * 10**5, "at most 3000", id="long-text"),
    ],
)
def test_a_bad_field_is_refused_with_the_cause(field, value, message):
    with pytest.raises(InvalidWindow, match=message):
        parse(**{field: value})


def test_hours_by_day_set_the_days_and_may_not_contradict_them():
    assert parse(hours=BY_DAY).days == parse(hours=BY_DAY, days="thu-fri").days == {3, 4}
    with pytest.raises(InvalidWindow, match="different days"):
        parse(hours=BY_DAY, days="mon-fri")


def test_a_dag_may_run_in_a_zone_that_a_window_may_not_name():
    assert Schedule.parse(Window(), ZoneInfo("EST")).zone.utcoffset(
        datetime(2031, 7, 1, tzinfo=UTC)
    ) == timedelta(hours=-5)


def test_a_window_holds_a_calendar_by_its_name():
    # Airflow renders any dict to a plain one, and prints the window into the serialized DAG.
    assert repr(Window(holidays=holidays.NYSE(years=2031))) == "Window(holidays=['NYSE'])"


def test_a_window_prints_the_same_in_every_process():
    window = Window(days={"wed", "mon", "fri", "tue"}, timezone="{{ params.zone }}")
    assert repr(window) == "Window(days=['fri', 'mon', 'tue', 'wed'], timezone='{{ params.zone }}')"


def test_checking_a_window_without_a_country_imports_no_library():
    program = (
        "import sys; from airflow_delay_provider.timing.deadline import TimeRules, check;"
        "check(TimeRules(duration='P1D', window={'holidays': ['2031-01-01']}), lambda value: True);"
        "import airflow_delay_provider.values;"
        "print({'holidays', 'airflow', 'numpy', 'pandas', 'pendulum', 'pydantic_core'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output.strip() == "set()"

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pendulum
import pytest
import pytz
from dateutil import tz

from airflow_delay_provider.errors import InvalidExecutionTime
from airflow_delay_provider.timing.amounts import MAX_SPAN
from airflow_delay_provider.timing.moments import check_horizon, parse_moment

MADRID = pendulum.timezone("Europe/Madrid")
at = datetime.fromisoformat


@pytest.mark.parametrize(
    "value",
    [
        at("2031-03-04T08:00Z"),
        at("2031-03-04T09:00"),
        at("2031-03-04T13:30+05:30"),
        pendulum.datetime(2031, 3, 4, 3, tz="America/New_York"),
        pendulum.datetime(2031, 3, 4, 8),
        pendulum.naive(2031, 3, 4, 9),
        "2031-03-04T09:00:00",
        "2031-03-04T09",
        " 2031-03-04\u00a0 09:00\n",
        "2031-3-4 9:00",
        "2031/03/04 9 AM",
        "2031\u201103\u201104 09:00",
        "2031-03-04t08:00z",
        "2031-03-04 08:00:00 UTC",
        "2031-03-04 08:00:00.000000+00:00",
        "2031-03-04 13:30 +0530",
        *("2031-03-04 03:00 -05", "2031-03-04T03:00-05", "2031-03-04T03-05", "2031-03-04 03:00:00-05"),
        *("20310304 030000-0500", "2031-03-04 3am -05:00", "2031-03-04 09:00+01:00", "2031-03-04 3:00 GMT-5"),
        "2031-03-04 1:00 pm GMT+5",
        "Mon 2031-03-03 24:00 -08:00",
        "20310304T080000Z",
        "Tue, 04 Mar 2031 08:00:00 GMT",
        "Tuesday, 04-Mar-31 08:00:00 GMT",
        "Tue Mar  4 09:00:00 2031",
        "Tue, 04 Mar 2031 08:00:00 -0000",
        "Mon, 03 Mar 2031 22:00:00 -1000",
        "tue, 4 mar 2031 10:00 +0200",
        *(1930377600, "1930377600", 1930377600.0, 1930377600000, "1930377600000", np.int64(1930377600)),
        "2031-03-04T09:00+01:00[Europe/Berlin]",
        "2031-03-04T08:00Z[Asia/Tokyo]",
        "2031-03-04T08:00Z[UTC]",
        "2031-03-04T17:00[Asia/Tokyo]",
        "2031-03-04 03:00 America/New_York",
        "2031-03-04 5am America/Argentina/Buenos_Aires",
        "2031-03-04 08:00:00 +0000 UTC",
        "2031-03-04 05:00:00 -0300 -03",
        "2031-03-04 13:30:00 +0530 IST m=+0.000012",
        "2031-03-04 08:00:00 +00:00 UTC",
        "2031-03-04T03:00:00\u201305:00",
        "Tue Mar 04 2031 10:00:00 GMT+0200 (Eastern European Standard Time)",
        "Tue Mar 04 2031 05:00:00 GMT-0300 (GMT-03:00)",
        "Tue Mar 04 08:00:00 UTC 2031",
        "March 4, 2031 9:00 AM",
        "Tuesday, March 4th, 2031 at 9:00\u202fa.m.",
        "4 Mar 2031 09:00",
        "04-MAR-2031 09:00",
        np.datetime64("2031-03-04T09:00"),
        np.datetime64("2031-03-04T09:00", "ns"),
        pd.Timestamp("2031-03-04 03:00", tz="America/New_York"),
        at("2031-03-04T03:00").replace(tzinfo=tz.gettz("America/New_York")),
        at("2031-03-04T03:00").replace(tzinfo=pytz.timezone("America/New_York")),
        pytz.timezone("America/New_York").localize(at("2031-03-04T03:00")),
        at("2031-03-04T08:00").replace(tzinfo=pytz.utc),
    ],
)
def test_every_spelling_of_a_moment_gives_the_same_plain_utc_datetime(value):
    assert repr(parse_moment(value, MADRID)) == repr(datetime(2031, 3, 4, 8, tzinfo=UTC))


@pytest.mark.parametrize(
    "value",
    [
        date(2031, 3, 4),
        pendulum.date(2031, 3, 4),
        "2031-03-04",
        "20310304",
        20310304,
        "March 4, 2031",
        np.datetime64("2031-03-04"),
    ],
)
@pytest.mark.parametrize("zone", [MADRID, pendulum.FixedTimezone(3600)])
def test_a_date_is_its_midnight_in_the_zone(value, zone):
    assert parse_moment(value, zone) == at("2031-03-03T23:00Z")


@pytest.mark.parametrize("make_zone", [pendulum.timezone, ZoneInfo])
@pytest.mark.parametrize(
    ("text", "zone", "expected"),
    [
        ("2025-03-09 02:30", "America/New_York", "2025-03-09T03:30-04:00"),
        ("2025-11-02 01:30", "America/New_York", "2025-11-02T01:30-05:00"),
        ("2025-04-06 01:45", "Australia/Lord_Howe", "2025-04-06T01:45+10:30"),
        ("2025-03-09", "America/Havana", "2025-03-09T01:00-04:00"),
    ],
)
def test_a_skipped_or_repeated_local_time_takes_the_later_reading(text, zone, expected, make_zone):
    assert parse_moment(text, make_zone(zone)) == at(expected)


@pytest.mark.parametrize(("fold", "expected"), [(0, "2025-11-02T05:30Z"), (1, "2025-11-02T06:30Z")])
def test_an_aware_time_in_the_repeated_hour_keeps_its_instant(fold, expected):
    moment = datetime(2025, 11, 2, 1, 30, fold=fold, tzinfo=ZoneInfo("America/New_York"))
    assert parse_moment(moment, MADRID) == at(expected)


@pytest.mark.parametrize("is_dst", [True, False])
def test_a_localized_pytz_time_keeps_its_instant(is_dst):
    moment = pytz.timezone("America/New_York").localize(at("2025-11-02T01:30"), is_dst=is_dst)
    assert parse_moment(moment, MADRID) == at("2025-11-02T05:30Z" if is_dst else "2025-11-02T06:30Z")


@pytest.mark.parametrize("value", [1930377600.25, "1930377600.25", 1930377600250, "1930377600250.0"])
def test_a_unix_time_keeps_its_fraction(value):
    assert parse_moment(value, MADRID) == at("2031-03-04T08:00:00.25Z")


@pytest.mark.parametrize("value", [2031030409, "2031030409.0", "2031130409", "1901011200", "2001030409"])
def test_a_unix_time_is_read_unless_it_is_text_that_spells_a_coming_hour(value):
    assert parse_moment(value, MADRID).timestamp() == float(value)


def test_nanoseconds_round_up():
    assert parse_moment("2031-03-04T08:00:00.000000001Z", UTC).microsecond == 1


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((value, "ambiguous") for value in ("03/04/2031", "3.4.2031 09:00", "03-04-31")),
        *(
            (value, "not a full date")
            for value in ("09:00", time(9), "2031", "2031-03", "", None, "tomorrow")
        ),
        *((value, "not a full date") for value in ("2031-03-04+02:00", True, "March 2031", "March 4")),
        *((value, "not a full date") for value in ("203103040900", "1930 377600", np.datetime64("2031-03"))),
        *((f"2031-03-04 09:00 {name}", "ambiguous") for name in ("IST", "CST", "EST", "CET")),
        *((f"2031-03-04 09:00{end}", "no zone has") for end in (" -17:00", "+15:00", ":00-04:56")),
        *(
            (f"{day} {hours}", "range or an offset")
            for day in ("2031-03-04", "20310304", "March 4, 2031", "Tue, 04 Mar 2031")
            for hours in (
                *("09:00-11:00", "9-11", "0900-1100", "09:00-09:30", "09:00-17:00", "9am-11", "9 a.m.-11"),
                *("09:00\u201311:00", "09:00 \u201311:00", "09:00-11:00 UTC", "9-11 Pacific/Niue"),
            )
        ),
        *((value, "Write 2031-03-04 09:00 for the date") for value in ("2031030409", " 3103040900")),
        *(
            (value, "2031-03-04 is a Tuesday")
            for value in (
                *("Wed, 04 Mar 2031 08:00:00 GMT", "Wed Mar  4 09:00:00 2031", "Wednesday, March 4, 2031"),
                *("Wed 2031-03-04 24:00", "Wed Mar 04 2031 10:00:00 GMT+0200"),
            )
        ),
        ("2031-03-04 09:00 -300", "may count minutes"),
        ("2031-03-04T09:00+05:00[Europe/Berlin]", "Europe/Berlin has not"),
        ("2031-03-04 09:00 Europe/Madird", "Did you mean 'Europe/Madrid'"),
        ("4 M\u00e4rz 2031", "not a full date"),
        ("4 mars 2031", "no month in English"),
        (pd.NaT, "not on the calendar"),
        *((value, "use delay_amount") for value in (120, "120")),
        *((value, "not on the calendar") for value in ("2031-02-30", "2031-03-04 25:00", "2031-03-04 13pm")),
        *((value, "not on the calendar") for value in ("9999-12-31 24:00", "Tue, 04 Foo 2031 08:00:00 GMT")),
    ],
)
def test_what_is_no_clear_moment_is_refused_with_the_cause(value, cause):
    with pytest.raises(InvalidExecutionTime, match=cause):
        parse_moment(value, MADRID)


def test_the_horizon_is_100_years():
    now = at("2027-01-01T00:00Z")
    check_horizon(now + MAX_SPAN, now)
    with pytest.raises(InvalidExecutionTime, match="100 years"):
        check_horizon(now + MAX_SPAN + timedelta(seconds=1), now)

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pendulum
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_delay_provider.errors import InvalidDelayAmount, InvalidDelayUnit
from airflow_delay_provider.timing.amounts import MAX_SPAN, UNITS, describe, parse_amount, parse_unit, span
from airflow_delay_provider.timing.durations import parse_duration


@pytest.mark.parametrize(
    ("value", "amount"),
    [
        (30, 30),
        (30.0, 30),
        ("30", 30),
        (" 30 ", 30),
        ("\u00a030\u202f\n", 30),
        ("\ufeff30", 30),
        ("\uff13\uff10", 30),
        ("+30", 30),
        ("1e3", 1000),
        ("1E-05", 0.00001),
        (1.5, 1.5),
        ("1,5", 1.5),
        ("1.500", 1.5),
        ("0,500", 0.5),
        (".5", 0.5),
        (Decimal("1.50"), 1.5),
        (Decimal("1E+2"), 100),
        (np.int64(30), 30),
    ],
)
def test_an_amount_is_read_as_it_was_meant(value, amount):
    assert repr(parse_amount(value)) == repr(amount)


@pytest.mark.parametrize(
    "value",
    [
        *(0, -1, "0", "-0.5", "\u22121", True, False, "True", None, "None", "", " ", [1], b"1"),
        *(float("nan"), float("inf"), "nan", "inf", Decimal("NaN"), Decimal("sNaN"), Decimal("Infinity")),
        *("soon", "30 minutes", "1 500", "1\u00a0500", "1,500.5", "1.500.000", "2\u00b2", timedelta(1)),
        *("1e999", "1e999999999", 1e300),
        pytest.param(10**5000, id="huge"),
        pytest.param(-(10**5000), id="huge-negative"),
        pytest.param("9" * 10**6, id="long-text"),
    ],
)
def test_a_bad_amount_is_refused_in_a_short_message(value):
    with pytest.raises(InvalidDelayAmount) as raised:
        parse_amount(value)
    assert len(str(raised.value)) < 250


def test_a_comma_before_three_digits_is_refused_with_both_readings():
    with pytest.raises(InvalidDelayAmount, match=r"'1,500', which is ambiguous. Write 1500 or 1\.5\."):
        parse_amount("1,500")


def test_a_payload_given_as_the_amount_is_not_quoted():
    with pytest.raises(InvalidDelayAmount, match="delay_amount is a dict,"):
        parse_amount({"password": "secret"})


@pytest.mark.parametrize(
    ("value", "unit"),
    [
        ("Minutes", "minutes"),
        ("minute", "minutes"),
        (" DAY\u00a0", "days"),
        ("hrs", "hours"),
        ("s", "seconds"),
    ],
)
def test_a_unit_is_read_in_any_spelling(value, unit):
    assert parse_unit(value) == unit


@pytest.mark.parametrize("value", [None, "", "weeks", "months", "m", "ms", 60, ["days"]])
def test_any_other_unit_is_refused_with_the_four(value):
    with pytest.raises(InvalidDelayUnit, match="seconds, minutes, hours or days"):
        parse_unit(value)


@pytest.mark.parametrize(
    ("amount", "unit", "length"),
    [
        (0.5, "minutes", timedelta(seconds=30)),
        (0.1, "seconds", timedelta(milliseconds=100)),
        ("1,5", "Day", timedelta(hours=36)),
        (1.1e-6, "seconds", timedelta(microseconds=2)),
        (9e-7, "seconds", timedelta()),
        (36525, "days", MAX_SPAN),
    ],
)
def test_a_span_is_the_amount_times_the_unit(amount, unit, length):
    assert span(amount, unit) == length


@pytest.mark.parametrize(
    ("amount", "unit"), [(36525.001, "days"), (876601, "hours"), (3155760001, "seconds")]
)
def test_a_span_over_100_years_is_refused(amount, unit):
    with pytest.raises(InvalidDelayAmount, match="100 years"):
        span(amount, unit)


@pytest.mark.parametrize("amount", [1930377600, "1798761600.5", 1500000000])
def test_an_amount_near_todays_unix_time_is_refused(amount):
    with pytest.raises(InvalidDelayAmount, match=r"Unix time\. Give it as until"):
        span(amount, "seconds", now=datetime(2027, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize(("amount", "unit"), [(1400000000, "seconds"), (22342, "days")])
def test_other_long_amounts_are_taken(amount, unit):
    assert span(amount, unit, now=datetime(2027, 1, 1, tzinfo=UTC)) == timedelta(**{unit: amount})


@settings(derandomize=True, deadline=None, database=None)
@given(st.decimals("0.000001", 36525, places=9), st.sampled_from(UNITS))
def test_a_span_is_never_shorter_than_asked_nor_a_microsecond_longer(amount, unit):
    microsecond = timedelta(microseconds=1)
    asked = Fraction(amount) * (timedelta(**{unit: 1}) // microsecond)
    assert 0 <= span(amount, unit) // microsecond - asked < 1


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (93600, "1 day 2 hours"),
        (0.5, "0.5 seconds"),
        (1, "1 second"),
        (10, "10 seconds"),
        (0.000001, "0.000001 seconds"),
        (61, "1 minute 1 second"),
        (3599.9, "1 hour"),
        (0, "0 seconds"),
        (-5, "0 seconds"),
    ],
)
def test_a_length_is_described_in_words(seconds, text):
    assert describe(timedelta(seconds=seconds)) == text


@pytest.mark.parametrize(
    ("value", "length"),
    [
        ("PT90M", timedelta(minutes=90)),
        (" p2d t3h ", timedelta(days=2, hours=3)),
        ("P1W", timedelta(days=7)),
        ("PT0,5S", timedelta(milliseconds=500)),
        ("P1.5D", timedelta(hours=36)),
        (timedelta(days=2, microseconds=1), timedelta(days=2, microseconds=1)),
        (pendulum.duration(weeks=1, days=2, hours=3), timedelta(days=9, hours=3)),
        (pendulum.datetime(2027, 3, 1) - pendulum.datetime(2027, 1, 1), timedelta(days=59)),
        ("0:05:00", timedelta(minutes=5)),
        ("30s", timedelta(seconds=30)),
        ("5m", timedelta(minutes=5)),
        ("7d", timedelta(days=7)),
        ("500ms", timedelta(milliseconds=500)),
        *((value, timedelta(hours=2)) for value in ("2h", "2H", "2 hrs", np.timedelta64(2, "h"))),
        *(
            (value, timedelta(minutes=90))
            for value in ("1h30m", "1H30M", "1h30m0s", "90 minutes", "1,5h", "1h,30m", "1 hour and 30 mins")
        ),
        *(
            (value, timedelta(days=3))
            for value in ("3 days", "P0Y0M3DT0H0M0S", "0 years 0 mons 3 days 0 hours 0 mins 0.0 secs")
        ),
        *(
            (value, timedelta(hours=26))
            for value in (
                *("1 02:00:00", "1 day 02:00:00", "@ 1 day 2 hours", "26:00:00", pd.Timedelta(hours=26)),
                *(str(pd.Timedelta(hours=26)), str(pendulum.duration(hours=26))),
                np.timedelta64(26 * 3600 * 10**9, "ns"),
            )
        ),
        (str(pendulum.duration(days=9)), timedelta(days=9)),
        (str(pendulum.datetime(2027, 3, 1) - pendulum.datetime(2027, 1, 1)), timedelta(days=59)),
        ("1 day, 2:00:00.250000", timedelta(days=1, hours=2, milliseconds=250)),
    ],
)
def test_a_duration_is_a_timedelta_or_its_text(value, length):
    assert parse_duration(value, "duration", InvalidDelayAmount).total == length


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((value, "months and years") for value in ("P1M", "P1Y", "P1Y2DT3H", pendulum.duration(months=1))),
        *((value, "negative") for value in ("-PT1H", timedelta(seconds=-1))),
        *((value, "100 years") for value in ("P36526D", timedelta.max, "PT" + "9" * 150 + "S")),
        *((value, "PT90M") for value in (30, "30", "", "P", "PT", "P1DT", "1:30", "soon", True)),
        *(
            (value, "months and years")
            for value in ("1 month", "2y", "1 mon 02:00:00", np.timedelta64(1, "M"))
        ),
        *((value, "negative") for value in ("-5m", "1 day -02:00:00", "PT-5M", "@ 1 day ago")),
        *((value, "does not say its units") for value in (300, "300", "1:30", "1 02:00")),
        *((value, "ambiguous. Write 1500 or 1.5") for value in ("PT1,500S", "1,500 s")),
        ("6M", "M may be months"),
        *((value, "PT90M") for value in ("1 500s", "PT1 500S", "1h30", "1m2d", "1h 1h", "1 hr.30 min", "@")),
        *((value, "PT90M") for value in (pd.NaT, np.timedelta64("NaT"), np.timedelta64(5))),
    ],
)
def test_a_bad_duration_is_refused_with_the_cause(value, cause):
    with pytest.raises(InvalidDelayAmount, match=cause):
        parse_duration(value, "duration", InvalidDelayAmount)

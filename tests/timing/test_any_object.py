"""The readers of times and values against objects that nobody meant."""

from collections import deque
from contextlib import suppress
from dataclasses import fields
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import partial, reduce

import numpy as np
import pandas as pd
import pytest

from airflow_delay_provider import values
from airflow_delay_provider.errors import InvalidInput
from airflow_delay_provider.timing.deadline import TimeRules, check, plan
from airflow_delay_provider.timing.window import Window

HUGE = 10**5000
NOW = datetime(2031, 3, 4, tzinfo=UTC)


class NeedsADate(tzinfo):
    def utcoffset(self, moment):
        return timedelta(hours=moment.month % 2)


def holding_itself():
    items = []
    items += [items, items]
    return items


ODD = {
    "huge integer": HUGE,
    "huge negative integer": -HUGE,
    "huge fraction": Fraction(HUGE, 3),
    "huge decimal": Decimal("1e999999"),
    "huge range": range(HUGE),
    "signalling NaN": Decimal("sNaN"),
    "infinity": float("inf"),
    "complex": 1j,
    "bytes": b"\xff",
    "object": object(),
    "class": datetime,
    "iterator": iter(()),
    "deque of a huge integer": deque([HUGE]),
    "frozenset of a huge integer": frozenset([HUGE]),
    "deep list": reduce(lambda inner, _: [inner], range(5000), []),
    "list that holds itself": holding_itself(),
    "bare tzinfo": tzinfo(),
    "tzinfo that needs a date": NeedsADate(),
    "offset of a microsecond": timezone(timedelta(microseconds=1)),
    "datetime with a bare tzinfo": datetime(2032, 1, 1, tzinfo=tzinfo()),
    "time with a bare tzinfo": time(9, tzinfo=tzinfo()),
    "first datetime": datetime.min.replace(tzinfo=timezone.max),
    "last datetime": datetime.max.replace(tzinfo=timezone.min),
    "last date": date.max,
    "longest timedelta": timedelta.max,
    "array of no dimensions": np.array("2031-12-24"),
    "array of two dimensions": np.zeros((2, 2)),
    "array of a huge integer": np.array([HUGE]),
    "masked": np.ma.masked,
    "far datetime64": np.datetime64(2**62, "D"),
    "long timedelta64": np.timedelta64(2**62, "D"),
    "timedelta64 of months": np.timedelta64(1, "M"),
    "NaT": pd.NaT,
    "NA": pd.NA,
    "series": pd.Series([1, 2]),
    "frame": pd.DataFrame({"a": [1]}),
}


def timed(name, in_window=False):
    def read(value):
        given = {"window": Window(**{name: value})} if in_window else {name: value}
        usual = {"delay_amount": 1, "delay_unit": "days"} if name not in ("duration", "until") else {}
        rules = TimeRules(**usual | given)
        with suppress(InvalidInput):
            check(rules, lambda _: True)
        plan(rules, now=NOW, zone=UTC, seed="")

    return read


READERS = {
    **{field.name: timed(field.name) for field in fields(TimeRules)},
    **{field.name: timed(field.name, in_window=True) for field in fields(Window)},
    **{name: read for name, read in vars(values).items() if name.startswith(("parse_", "encode_"))},
    **{name: partial(getattr(values, name), "name") for name in ("parse_name", "parse_text")},
}


@pytest.mark.parametrize("reader", READERS)
def test_any_object_gives_a_value_or_a_coded_error(reader):
    raw = {}
    for name, odd in ODD.items():
        for place, value in {"alone": odd, "in a list": [odd], "in a dict": {"mon": odd}}.items():
            try:
                with suppress(InvalidInput):
                    READERS[reader](value)
            except Exception as error:
                raw[name, place] = repr(error)[:80]
    assert not raw, raw.items()


@pytest.mark.parametrize(
    ("reader", "name", "message"),
    [
        ("holidays", "array of no dimensions", "INVALID_WINDOW: .*no dimensions"),
        ("timezone", "bare tzinfo", "INVALID_WINDOW: .*is unknown"),
        ("until", "datetime with a bare tzinfo", "INVALID_EXECUTION_TIME: .*gives no offset"),
        ("parse_key", "huge integer", "INVALID_ARGUMENT: .*over 255 digits"),
        ("parse_client_id", "huge integer", "INVALID_ARGUMENT: .*64-bit"),
    ],
)
def test_the_error_names_the_cause(reader, name, message):
    with pytest.raises(InvalidInput, match=message):
        READERS[reader](ODD[name])

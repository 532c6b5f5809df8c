"""The edges of the chart's buckets."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from airflow_delay_provider.web.chart import Span, edges

HOUR = timedelta(hours=1)
NEW_YORK = ZoneInfo("America/New_York")


@pytest.mark.parametrize(
    ("span", "zone", "second", "length"),
    [
        (Span.HOUR, "UTC", "14:08", HOUR),
        (Span.DAY, "Asia/Kolkata", "20:00", 24 * HOUR),
        (Span.WEEK, "America/New_York", "12:00", 7 * 24 * HOUR),
        (Span.MONTH, "America/New_York", "00:00", 30 * 24 * HOUR),
    ],
)
def test_buckets_meet_on_round_local_times_and_cover_just_the_span(span, zone, second, length):
    now = datetime(2027, 3, 13, 14, 7, 30, tzinfo=UTC)
    found = edges(span, now, ZoneInfo(zone))
    assert f"{found[1].astimezone(ZoneInfo(zone)):%H:%M}" == second
    assert (found[0], found[-1]) == (now, now + length)
    assert found == sorted(set(found))


def lengths(span, now):
    return [(end - start) / HOUR for start, end in pairwise(edges(span, now, NEW_YORK))]


def test_the_day_on_which_the_clocks_go_forward_is_a_bucket_of_23_hours():
    assert lengths(Span.MONTH, datetime(2027, 3, 13, 5, tzinfo=UTC))[:3] == [24, 23, 24]


def test_the_hour_that_comes_twice_is_two_buckets_of_a_day_of_24_hours():
    assert lengths(Span.DAY, datetime(2027, 11, 7, 0, tzinfo=UTC)) == [1] * 24

"""The chart's buckets, which begin on the round minutes, hours or days of the reader's time zone."""

from datetime import UTC, datetime, time, timedelta, tzinfo
from enum import StrEnum

from airflow_delay_provider.timing.moments import from_wall_clock


class Span(StrEnum):
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


# The length of each span, and the width of its buckets.
_SIZES = {
    Span.HOUR: (timedelta(hours=1), timedelta(minutes=2)),
    Span.DAY: (timedelta(days=1), timedelta(hours=1)),
    Span.WEEK: (timedelta(days=7), timedelta(hours=6)),
    Span.MONTH: (timedelta(days=30), timedelta(days=1)),
}


def edges(span: Span, start: datetime, zone: tzinfo) -> list[datetime]:
    """The first and the last bucket are cut short, so that the buckets add up to just the span."""
    (length, width), start = _SIZES[span], start.astimezone(UTC)
    wall = start.astimezone(zone).replace(tzinfo=None)
    begun = (wall - datetime.combine(wall.date(), time())) % width
    steps = [step * width - begun for step in range(length // width + 2)]
    # Wide buckets go by the wall clock, so that a day is still a day after the clocks change.
    is_wide = width > timedelta(hours=1)
    marks = (from_wall_clock(wall + step, zone) if is_wide else start + step for step in steps)
    return [start, *(mark for mark in marks if start < mark < start + length), start + length]

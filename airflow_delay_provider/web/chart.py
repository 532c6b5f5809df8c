"""The chart's buckets, which begin on the round minutes, hours or days of the reader's time zone."""

from datetime import UTC, datetime, time, timedelta, tzinfo
from enum import StrEnum

from airflow_delay_provider.timing.moments import from_wall_clock


class Span(StrEnum):
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


# The width of a bucket, and enough of them to cover the span although the first has begun.
_BUCKETS = {
    Span.HOUR: (timedelta(minutes=2), 31),
    Span.DAY: (timedelta(hours=1), 25),
    Span.WEEK: (timedelta(hours=6), 29),
    Span.MONTH: (timedelta(days=1), 31),
}


def edges(span: Span, now: datetime, zone: tzinfo) -> list[datetime]:
    width, number = _BUCKETS[span]
    wall = now.astimezone(zone).replace(tzinfo=None)
    begun = (wall - datetime.combine(wall.date(), time())) % width
    if width <= timedelta(hours=1):
        return [now.astimezone(UTC) - begun + step * width for step in range(number + 1)]
    # By the wall clock, so that a day is still a day after the clocks change.
    return [from_wall_clock(wall - begun + step * width, zone) for step in range(number + 1)]

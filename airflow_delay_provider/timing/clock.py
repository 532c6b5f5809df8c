"""Measuring a waiting delay's time: on the wall clock, or under business time in its window's open time.

The ledger calls this for an extension, for a hold that has stopped the clock, and for ``remaining``. Each
function takes the delay's window as the ledger stores it, or ``None``.
"""

from datetime import datetime, timedelta
from typing import Self

from airflow_delay_provider.timing.amounts import describe
from airflow_delay_provider.timing.deadline import refuse_ambiguous_business_time, restore_window
from airflow_delay_provider.timing.durations import Duration
from airflow_delay_provider.timing.schedule import Schedule


class WrittenLength(timedelta):
    """A length of time that remembers how it was written, since in business time 1d is not 24h."""

    parts: Duration

    @classmethod
    def of(cls, parts: Duration) -> Self:
        length = cls(microseconds=parts.total // timedelta(microseconds=1))
        length.parts = parts
        return length


def _open_time(window: str | None) -> Schedule | None:
    """Return the window in whose open time the delay is measured, if it is a business-time delay."""
    stored = restore_window(window) if window else None
    return stored.schedule if stored and stored.business_time else None


def between(window: str | None, start: datetime, end: datetime) -> timedelta:
    """Return how much of the delay's time lies between two moments."""
    if end <= start:
        return timedelta()
    schedule = _open_time(window)
    return schedule.open_time_between(start, end) if schedule else end - start


def after(window: str | None, start: datetime, length: timedelta) -> datetime:
    """Return the moment at which ``length`` of the delay's time has passed since ``start``."""
    if (schedule := _open_time(window)) is None:
        return start + length
    if isinstance(length, WrittenLength):
        refuse_ambiguous_business_time(length.parts, f"the extension is {describe(length)}")
        return schedule.add_open_time(start, length.parts.days, length.parts.clock)
    return schedule.add_open_time(start, timedelta(), length)

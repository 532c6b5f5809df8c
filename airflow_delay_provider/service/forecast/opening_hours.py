"""A stored window, in a form that ``simulation`` can ask 50,000 times in a row."""

import json
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import NamedTuple

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.deadline import DRAWS, first_open, restore_window

# How far ahead one look at the calendar goes. A window that is open for longer is looked at again then.
_LOOK_AHEAD = timedelta(days=1)


class Opening(NamedTuple):
    """When a window opens, and the span after that over which jitter spreads its delays."""

    at: datetime
    spread: timedelta

    def deadline_for(self, draw: int) -> datetime:
        return self.at + self.spread * (draw / DRAWS)


class OpeningHours:
    """One window. It remembers its last answer, because the calendar is slow and the questions are close."""

    def __init__(self, stored: str) -> None:
        self._schedule, self._time_of_day, self._jitter, *_ = restore_window(stored)
        self._open: tuple[datetime, datetime] | None = None
        self._closed: tuple[datetime, Opening] | None = None

    def next_opening(self, moment: datetime) -> Opening | None:
        """Return when the window opens again, or ``None`` if it is open at ``moment``."""
        if self._open and self._open[0] <= moment < self._open[1]:
            return None
        if self._closed and self._closed[0] <= moment < self._closed[1].at:
            return self._closed[1]
        try:
            opens_at = first_open(moment, self._schedule, self._time_of_day)
        except InvalidWindow:
            # It never opens again. The delay ends at this moment all the same, with an error that says so.
            return None
        if opens_at > moment:
            self._closed = moment, Opening(opens_at, self._schedule.open_for(opens_at, self._jitter))
            return self._closed[1]
        if not self._time_of_day:
            self._open = moment, moment + self._schedule.open_for(moment, _LOOK_AHEAD)
        return None


class Windows:
    """Gives one ``OpeningHours`` to all the delays whose windows differ only in their draw of jitter."""

    def __init__(self) -> None:
        self._shared = cache(self._load)
        # Delays that were scheduled together have the same options.
        self.in_options = lru_cache(256)(lambda options: self.read(json.loads(options).get("time_window")))

    def read(self, stored: str | None) -> tuple[OpeningHours | None, int]:
        """Return the window of a delay, if it has one, and the delay's own draw."""
        if stored is None:
            return None, 0
        try:
            fields = json.loads(stored)
            draw, fields["draw"] = int(fields["draw"]), 0
        except (ValueError, KeyError, TypeError):
            # A damaged window must not keep the list from showing its delay, or any other.
            return None, 0
        return self._shared(json.dumps(fields)), draw

    @staticmethod
    def _load(stored: str) -> OpeningHours | None:
        try:
            return OpeningHours(stored)
        except InvalidWindow:
            return None

"""Reads a window's ``days`` and ``hours`` into the hours of each weekday, for ``schedule``."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import NamedTuple

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.moments import DAY_NAMES, HALF, SHORT_NAMES, since_midnight
from airflow_delay_provider.timing.text import quote, split_list, suggest, tidy

DAY = timedelta(days=1)
# This limit keeps a stored window small enough for a TEXT column.
MAX_RANGES = 24

# Every beginning of two letters or more, from "mo" to "mondays", and the single letters that are clear.
_DAY_NUMBERS = {
    f"{name.lower()}s"[:size]: number
    for number, name in enumerate(DAY_NAMES)
    for size in range(2, len(name) + 2)
} | {"m": 0, "w": 2, "f": 4}
_GROUPS = {"weekdays": "mon-fri", "weekends": "sat-sun", "weekend": "sat-sun", "daily": "mon-sun"}
_TO = re.compile(r" ?- ?| (?:to|through) ")
# "9", "9h", "0930", "9.30", "09:30:00" or "9 pm". The groups are the hour, the minute, and am or pm.
_TIME = re.compile(rf"(\d\d??)(?:[:.h]?([0-5]\d)(?::00)?|h)? ?({HALF})?")
_FIX = (
    "Write ranges on the 24-hour clock, such as '09:00-17:00', '22:00-06:00' or '09:00-13:00, 14:00-18:00'."
)


class Range(NamedTuple):
    """Times since the midnight of the day on which the range starts. It belongs to that day."""

    start: timedelta
    end: timedelta

    def __str__(self) -> str:
        end = self.end - DAY if self.end > DAY else self.end
        minutes = (edge // timedelta(minutes=1) for edge in (self.start, end))
        return "-".join(f"{count // 60:02}:{count % 60:02}" for count in minutes)


Hours = tuple[Range, ...]
"""One day's ranges, in order."""


def parse_week(days: object, hours: object) -> tuple[frozenset[int], tuple[Hours, ...]]:
    """The open weekdays, and the hours of all seven. No two ranges overlap."""
    open_days = parse_days(days)
    if (text := tidy(hours, 2000)).startswith("{"):
        # How Jinja renders a dict.
        with suppress(ValueError, RecursionError):
            hours = json.loads(text.replace("'", '"'))
    if isinstance(hours, Mapping) and hours:
        by_day = _parse_hours_by_day(hours)
        if days is not None and open_days != set(by_day):
            raise InvalidWindow("days and hours name different days. Leave days out: hours sets them.")
        open_days, week = frozenset(by_day), tuple(by_day.get(day, ()) for day in range(7))
    else:
        each_day = (Range(timedelta(), DAY),) if hours is None else _parse_hours(hours)
        week = (each_day,) * 7
    _check_overlaps(week)
    return open_days, week


def _parse_hours_by_day(hours: Mapping[object, object]) -> dict[int, Hours]:
    by_day: dict[int, Hours] = {}
    for names, ranges in hours.items():
        for day in parse_days(names):
            if day in by_day:
                raise InvalidWindow("hours names a day twice. Give each day's ranges together.")
            by_day[day] = _parse_hours(ranges)
    return by_day


def _check_overlaps(week: tuple[Hours, ...]) -> None:
    """A range can cross midnight, so each day is checked with the next, and Sunday with Monday."""
    for today, tomorrow in pairwise((*week, week[0])):
        # Each range is paired with the offset of its day from today's midnight, so that all can be compared.
        ranges = [*((each, timedelta()) for each in today), *((each, DAY) for each in tomorrow)]
        for (first, first_midnight), (second, second_midnight) in pairwise(ranges):
            if first_midnight + first.end > second_midnight + second.start:
                raise InvalidWindow(f"hours has {first} and {second}, which overlap. Give each time once.")


def parse_days(value: object) -> frozenset[int]:
    """The open weekdays; Monday is 0."""
    if value is None:
        return frozenset(range(7))
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    days: set[int] = set()
    for item in items:
        text = re.sub(r" and |[&/ ]", ",", _TO.sub("-", tidy(item)))
        if not text:
            raise InvalidWindow(f"days has {quote(item)}, which names no day. Write days such as 'mon-fri'.")
        for part in split_list(text):
            start, dash, end = _GROUPS.get(part, part).partition("-")
            first, last = _day_number(start), _day_number(end if dash else start)
            # A range may wrap round the week, as "fri-mon" does.
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    if not days:
        raise InvalidWindow("days is empty, so the window never opens. Write days such as 'mon-fri'.")
    return frozenset(days)


def _day_number(word: str) -> int:
    number = _DAY_NUMBERS.get(word.removesuffix("."))
    if number is None:
        names = {spelling: SHORT_NAMES[day] for spelling, day in _DAY_NUMBERS.items()}
        raise InvalidWindow(
            f"days has {quote(word)}, which is not the name of a day.{suggest(word, names)} "
            "Write days such as 'mon-fri' or 'mon,wed,sat'."
        )
    return number


def _parse_hours(value: object) -> Hours:
    items = value if isinstance(value, list | tuple) else [value]
    texts: list[str] = []
    for item in items:
        # An item that is no text becomes an empty one, which `_parse_range` refuses.
        texts += split_list(re.sub(" and |&", ",", tidy(item, 500))) or [""]
    if not 0 < len(texts) <= MAX_RANGES:
        raise InvalidWindow(f"hours has {len(texts)} ranges for a day. Give from 1 to {MAX_RANGES}.")
    ranges: list[Range] = []
    for text in texts:
        problem = f"hours has {quote(text)}" if text else f"hours is {quote(value)}"
        ranges.append(_parse_range(text, ranges[-1].start if ranges else timedelta(), problem))
    return tuple(sorted(ranges))


def _parse_range(text: str, previous: timedelta, problem: str) -> Range:
    """Read one range. ``previous`` is the start of the range that was written before it."""
    edges = [_TIME.fullmatch(part) for part in _TO.split(text)]
    if len(edges) != 2 or edges[0] is None or edges[1] is None:
        raise InvalidWindow(f"{problem}. {_FIX}")
    first, last = edges[0], edges[1]
    try:
        start, end = (since_midnight(int(edge[1]), int(edge[2] or 0), edge[3]) for edge in (first, last))
    except ValueError as error:
        raise InvalidWindow(f"{problem}: {error}. {_FIX}") from None
    # Read on the 24-hour clock, "9-5" would last twenty hours, and "1-5pm" or the second range of "9-12, 1-5"
    # would start at night. Nobody means that, so these are refused.
    has_one_half = bool(first[3]) != bool(last[3])
    if has_one_half or _may_be_afternoon(first, start, previous) or _may_be_afternoon(last, end, start):
        raise InvalidWindow(f"{problem}, which is ambiguous: a time may be am or pm. {_FIX}")
    length = DAY if end - start == DAY else (end - start) % DAY
    if not length:
        raise InvalidWindow(f"{problem}, so the window never opens. To open all day, leave hours out.")
    return Range(start % DAY, start % DAY + length)


def _may_be_afternoon(edge: re.Match[str], time: timedelta, time_before: timedelta) -> bool:
    """Tell whether a bare hour, such as the 5 of "9-5", is probably meant as pm.

    That is so if it has one digit and no am or pm, and is earlier than the time written before it, which is
    itself before 13:00.
    """
    return not edge[3] and len(edge[1]) == 1 and time < time_before < timedelta(hours=13)

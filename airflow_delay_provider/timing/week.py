"""A window's ``days`` and ``hours``."""

import re
from dataclasses import dataclass
from datetime import timedelta

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.moments import time_of_day
from airflow_delay_provider.timing.text import quote, split_list, suggest, tidy

DAY = timedelta(days=1)
# Not the standard library's names, which follow the locale.
DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_DAY_NUMBERS = {
    f"{name.lower()}s"[:size]: number
    for number, name in enumerate(DAY_NAMES)
    for size in range(2, len(name) + 2)
}
_GROUPS = {"weekdays": "mon-fri", "weekends": "sat-sun", "weekend": "sat-sun", "daily": "mon-sun"}
_TO = re.compile(r" ?- ?| (?:to|through) ")
_TIME = re.compile(r"(\d\d??)(?:[:.h]?([0-5]\d)(?::00)?|h)? ?([ap]m)?")


@dataclass(frozen=True)
class Hours:
    """The daily stretch. It belongs to the day on which it starts, even when it crosses midnight."""

    start: timedelta = timedelta()
    length: timedelta = DAY

    def __str__(self) -> str:
        end = self.start + self.length
        minutes = (edge // timedelta(minutes=1) for edge in (self.start, end - DAY if end > DAY else end))
        return "-".join(f"{count // 60:02}:{count % 60:02}" for count in minutes)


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
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    if not days:
        raise InvalidWindow("days is empty, so the window never opens. Write days such as 'mon-fri'.")
    return frozenset(days)


def _day_number(word: str) -> int:
    number = _DAY_NUMBERS.get(word.removesuffix("."))
    if number is None:
        names = {spelling: DAY_NAMES[day][:3].lower() for spelling, day in _DAY_NUMBERS.items()}
        raise InvalidWindow(
            f"days has {quote(word)}, which is not the name of a day.{suggest(word, names)} "
            "Write days such as 'mon-fri' or 'mon,wed,sat'."
        )
    return number


def parse_hours(value: object) -> Hours:
    if value is None:
        return Hours()
    problem = f"hours is {quote(value)}"
    fix = "Write one range on the 24-hour clock, such as '09:00-17:00' or '22:00-06:00'."
    edges = [_TIME.fullmatch(part) for part in _TO.split(tidy(value))]
    if len(edges) != 2 or edges[0] is None or edges[1] is None:
        raise InvalidWindow(f"{problem}. {fix}")
    first, last = edges[0], edges[1]
    try:
        start, end = (time_of_day(int(edge[1]), int(edge[2] or 0), edge[3]) for edge in (first, last))
    except ValueError as error:
        raise InvalidWindow(f"{problem}: {error}. {fix}") from None
    # "9-5" hardly means twenty hours, and "1-5pm" hardly starts at night.
    afternoon = not last[3] and end < start < timedelta(hours=13) and len(last[1]) == 1
    if afternoon or bool(first[3]) != bool(last[3]):
        raise InvalidWindow(f"{problem}, which is ambiguous: a time may be am or pm. {fix}")
    length = DAY if end - start == DAY else (end - start) % DAY
    if not length:
        raise InvalidWindow(f"{problem}, so the window never opens. To open all day, leave hours out.")
    return Hours(start % DAY, length)

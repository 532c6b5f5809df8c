"""Reads time zones, by name or by offset.

``parse_zone`` is for what a person gives. ``find_zone`` also takes the zones that it refuses as misleading,
because a DAG or a stored window may already have one.
"""

import re
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.text import quote, suggest, tidy

OFFSET = r"z|utc|gmt|(?:utc|gmt)? ?[+-](?:[01]?\d|2[0-3])(?::?[0-5]\d)?"

_US = {"eastern": "New_York", "central": "Chicago", "mountain": "Denver", "pacific": "Los_Angeles"}
_FIX = "Give a time zone such as 'Europe/Madrid', or an offset such as '+05:30'."


def parse_zone(value: object) -> tzinfo:
    """A zone that a person gave. Some that exist are refused, as they are hardly what was meant."""
    text = tidy(_name_of(value))
    # The tz database has EST and MST, without the summer time that people mean by them.
    for word, city in _US.items():
        if re.fullmatch(rf"{word[0]}[sd]?t|{word}( standard| daylight)?( time)?", text):
            raise InvalidWindow(
                f"The time zone {quote(value)} is ambiguous. For US {word.title()} Time, with its "
                f"daylight saving, give 'America/{city}'. {_FIX}"
            )
    zone = find_zone(value)
    if isinstance(zone, timezone) and not is_in_use(zone.utcoffset(None)):
        raise InvalidWindow(f"The time zone {quote(value)} is an offset that no zone has. {_FIX}")
    return zone


def find_zone(value: object) -> tzinfo:
    """A zone whose ``str()`` reads back as the same zone, so that it can be stored."""
    try:
        offset = value.utcoffset(None) if isinstance(value, tzinfo) else None
    except (NotImplementedError, AttributeError, TypeError, ValueError):
        # A bare tzinfo has no offset, and a class of the user's may fail without a date.
        offset = None
    text = tidy(_name_of(value) if offset is None else str(timezone(offset)))
    if re.fullmatch(OFFSET, text):
        return fixed_zone(text)
    names = _names()
    spelling = text.replace(" / ", "/").replace(" ", "_")
    if spelling in names:
        return ZoneInfo(names[spelling])
    # By the city alone: with "America/" before them, any two cities look alike.
    cities = {key.rpartition("/")[2]: name for key, name in names.items() if "/" in key}
    nearest = suggest(spelling.rpartition("/")[2], cities)
    raise InvalidWindow(f"The time zone {quote(value)} is unknown.{nearest} {_FIX}")


def fixed_zone(offset: str) -> timezone:
    """The zone of tidy text that matches ``OFFSET``."""
    match = re.search(r"([+-])(\d\d??):?(\d\d)?$", offset)
    if match is None:
        return UTC
    if re.search(r"[+-]\d{3}$", offset):
        raise InvalidWindow(
            f"The offset {match[0]} is ambiguous: it may count minutes, as a browser's does. {_FIX}"
        )
    length = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return timezone(-length if match[1] == "-" else length)


def is_in_use(offset: timedelta) -> bool:
    """Today's zones lie between -12:00 and +14:00, on quarters of an hour."""
    return timedelta(hours=-12) <= offset <= timedelta(hours=14) and not offset % timedelta(minutes=15)


def _name_of(value: object) -> object:
    if not isinstance(value, tzinfo):
        return value
    # A dateutil zone knows only the file that it came from.
    return str(getattr(value, "_filename", value)).rpartition("zoneinfo/")[2]


@cache
def _names() -> dict[str, str]:
    # "localtime" would be a different zone on each machine.
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}

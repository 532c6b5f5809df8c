"""Time zones by name or by offset."""

import re
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.text import quote, suggest, tidy

OFFSET = r"z|utc|gmt|(?:utc|gmt)? ?[+-](?:[01]?\d|2[0-3])(?::?[0-5]\d)?"


def fixed_zone(offset: str) -> timezone:
    """The zone of tidy text that matches ``OFFSET``."""
    match = re.search(r"([+-])(\d\d??):?(\d\d)?$", offset)
    if match is None:
        return UTC
    length = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return timezone(-length if match[1] == "-" else length)


def parse_zone(value: object) -> tzinfo:
    """A zone whose ``str()`` reads back as the same zone, so that it can be stored."""
    if isinstance(value, tzinfo):
        offset = value.utcoffset(None)
        value = str(value if offset is None else timezone(offset))
    text = tidy(value)
    if re.fullmatch(OFFSET, text):
        return fixed_zone(text)
    names = _names()
    spelling = text.replace(" / ", "/").replace(" ", "_")
    if spelling in names:
        return ZoneInfo(names[spelling])
    cities = {key.rpartition("/")[2]: name for key, name in names.items()}
    raise InvalidWindow(
        f"The time zone {quote(value)} is unknown.{suggest(spelling, cities | names)} "
        "Give the window a timezone such as 'Europe/Madrid', or an offset such as '+05:30'."
    )


@cache
def _names() -> dict[str, str]:
    # "localtime" would be a different zone on each machine.
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}

"""Points in time, as ``until`` takes them."""

import math
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from email.utils import parsedate_to_datetime
from fractions import Fraction

from airflow_delay_provider.errors import InvalidExecutionTime
from airflow_delay_provider.timing.amounts import MAX_SPAN
from airflow_delay_provider.timing.text import quote, tidy
from airflow_delay_provider.timing.zones import OFFSET, fixed_zone

# Library parsers guess: they take a time or a year alone, or read 2031-03-04+02:00 as two o'clock.
_ISO = re.compile(
    r"(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|\d{8})"
    r"(?:(?: ?t ?|,? )(?P<hour>\d\d?(?!\d)|\d\d)"
    r"(?::?(?P<minute>[0-5]\d)(?::?(?P<second>[0-5]\d(?:[.,]\d+)?))?)?"
    rf" ?(?P<half>[ap]m)? ?(?P<offset>{OFFSET})?)?"
)
_HTTP = re.compile(
    r"(?:[a-z]{3,9},? )?\d\d?[ -][a-z]{3}[ -](?:\d\d){1,2} \d\d:\d\d(?::\d\d)? (?:gmt|utc|[+-]\d{4})"
    r"|[a-z]{3} [a-z]{3} \d\d? \d\d:\d\d:\d\d \d{4}"
)
_YEAR_LAST = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b.*")
_FIX = "Write it as 2031-03-04, 2031-03-04 09:00 or 2031-03-04T09:00:00+01:00."


def parse_moment(value: object, zone: tzinfo) -> datetime:
    """A plain ``datetime`` in UTC. A value without an offset is in ``zone``; a date is its midnight."""
    if type(value) is datetime and value.tzinfo is UTC:
        return value
    try:
        moment = value if isinstance(value, datetime) else _read(value)
        # Built anew, to shed subclasses such as pendulum's, whose arithmetic differs.
        wall = datetime.combine(moment.date(), moment.time())
        offset = moment.utcoffset()
        return from_wall_clock(wall, zone) if offset is None else (wall - offset).replace(tzinfo=UTC, fold=0)
    except (ValueError, OverflowError) as error:
        raise InvalidExecutionTime(f"{quote(value)} is not on the calendar: {error}. {_FIX}") from None


def from_wall_clock(wall: datetime, zone: tzinfo) -> datetime:
    """The instant of a naive time. Of the two readings at a clock change it is the later: never early."""
    first, second = (wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    return max(first, second)


def check_horizon(moment: datetime, now: datetime) -> None:
    if moment - now > MAX_SPAN:
        raise InvalidExecutionTime(f"{moment.isoformat()} is over 100 years ahead. Give an earlier time.")


def _read(value: object) -> datetime:
    if isinstance(value, date):
        return datetime.combine(value, time())
    text = tidy(value)
    if match := _ISO.fullmatch(text):
        return _read_iso(match)
    if _HTTP.fullmatch(text):
        moment = parsedate_to_datetime(text)
        # An HTTP date is in GMT even where it does not say so.
        return moment.replace(tzinfo=moment.tzinfo or UTC)
    if _YEAR_LAST.fullmatch(text):
        raise InvalidExecutionTime(f"{quote(value)} is ambiguous: the day or the month may be first. {_FIX}")
    hint = " For a number of seconds, use delay_amount." if text.isdigit() or type(value) is int else ""
    raise InvalidExecutionTime(f"{quote(value)} is not a full date. {_FIX}{hint}")


def _read_iso(match: re.Match[str]) -> datetime:
    text = match["date"]
    year, month, day = (text[:4], text[4:6], text[6:]) if text.isdigit() else re.split(r"\D", text)
    seconds = Fraction((match["second"] or "0").replace(",", "."))
    since_midnight = time_of_day(int(match["hour"] or 0), int(match["minute"] or 0), match["half"])
    zone = fixed_zone(match["offset"]) if match["offset"] else None
    midnight = datetime(int(year), int(month), int(day), tzinfo=zone)
    return midnight + since_midnight + timedelta(microseconds=math.ceil(seconds * 1_000_000))


def time_of_day(hour: int, minute: int, half: str | None) -> timedelta:
    """The time since midnight, up to 24:00. ``half`` is "am", "pm" or None."""
    if not (1 <= hour <= 12 if half else (hour, minute) <= (24, 0)):
        raise ValueError("the hour is out of range")
    if half:
        hour = hour % 12 + (12 if half == "pm" else 0)
    return timedelta(hours=hour, minutes=minute)

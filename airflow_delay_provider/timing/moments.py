"""Reads points in time: ``until``, a run's ``at``, and the times in filters and commands.

``parse_moment`` takes a Unix time, a date as HTTP writes it, or a date as people and programs write it. It
refuses whatever has two readings. ``time_of_day`` and ``week`` share its patterns for a time on the clock.
"""

import math
import re
import sys
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from email.utils import parsedate_to_datetime
from fractions import Fraction

from airflow_delay_provider.errors import InvalidExecutionTime, InvalidWindow
from airflow_delay_provider.timing.amounts import MAX_SPAN
from airflow_delay_provider.timing.text import printed, quote
from airflow_delay_provider.timing.zones import OFFSET, find_zone, fixed_zone, is_in_use

# All patterns match text that `tidy` has put in lower case. This one is am or pm.
HALF = r"[ap]\.? ?m\.?"
# "9", "9:30 pm", "093000.5" or "09:30:00+01:00".
CLOCK = (
    r"(?P<hour>\d\d?(?!\d)|\d\d)(?::?(?P<minute>[0-5]\d)(?::?(?P<second>[0-5]\d(?:[.,]\d+)?))?)?"
    rf" ?(?P<half>{HALF})? ?(?:(?P<offset>{OFFSET})"
    # Go and JavaScript follow the offset with the zone's local name, which adds nothing to it.
    r"(?:(?<=\d{4}) (?:(?![ap]m)[a-z]{3,5}|[+-]\d+|\(.+\))(?: m=[+-][\d.]+)?)?)?"
)
# " europe/madrid", "[europe/madrid]" or " utc". It also matches " ist", so that the refusal can say why.
ZONE = r"(?:(?: | ?\[!?)(?P<zone>[a-z]+/[\w/+-]+|[a-z]+(?=\])|[a-z]{3,5})\]?)?"

# Not the standard library's names, which follow the locale.
DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
SHORT_NAMES = tuple(name[:3].lower() for name in DAY_NAMES)

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
# Library parsers guess: they take a time or a year alone, read 2031-03-04+02:00 as two o'clock,
# and turn JavaScript's GMT+0100 into -01:00.
_WRITTEN = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    r"(?:(?P<date>\d{4}[-/.]\d\d?[-/.]\d\d?|\d{8})"
    r"|(?P<words>(?:[a-z]{3,9}\.? \d\d?(?:st|nd|rd|th)?|\d\d?(?:st|nd|rd|th)?[ -][a-z]{3,9}\.?),?[ -]\d{4}))"
    rf"(?:(?:(?P<t> ?t ?)|,? (?:at )?){CLOCK})?{ZONE}"
)
# "tue, 04 mar 2031 08:00:00 gmt" and "tue mar 4 09:00:00 2031", which the standard library reads.
_HTTP = (
    r"(?:[a-z]{3,9},? )?\d\d?[ -][a-z]{3}[ -](?:\d\d){1,2} \d\d:\d\d(?::\d\d)? (?:gmt|utc|[+-]\d{4})"
    r"|[a-z]{3} [a-z]{3} \d\d? \d\d:\d\d:\d\d (?:gmt |utc )?\d{4}"
)
# Seconds or milliseconds, from 2001 to 2286. A shorter number is more likely a length of time.
_UNIX = r"([1-9]\d{9})(\d{3})?(?:\.(\d+))?"
# Ten digits that are a date in these years are hardly meant as a Unix time. The years are fixed,
# so that a text does not change its meaning once its date has passed.
_COMING_YEARS = range(2026, 2200)
_FIX = "Write it as 2031-03-04, 2031-03-04 09:00 Europe/Madrid or 2031-03-04T09:00:00+01:00."


def parse_moment(value: object, zone: tzinfo) -> datetime:
    """A plain ``datetime`` in UTC. A value without an offset is in ``zone``; a date is its midnight."""
    if type(value) is datetime and value.tzinfo is UTC:
        return value
    try:
        moment = value if isinstance(value, datetime) else _read(value)
        # Built anew, to shed subclasses such as pendulum's, whose arithmetic differs.
        wall = datetime.combine(moment.date(), moment.time())
        offset = moment.utcoffset()
        if name := _unlocalized(moment.tzinfo):
            zone, offset = find_zone(name), None
        return from_wall_clock(wall, zone) if offset is None else (wall - offset).replace(tzinfo=UTC, fold=0)
    except NotImplementedError:
        raise InvalidExecutionTime(f"{quote(value)} has a tzinfo that gives no offset. {_FIX}") from None
    except (ValueError, OverflowError) as error:
        raise InvalidExecutionTime(f"{quote(value)} is not on the calendar: {error}. {_FIX}") from None
    except InvalidWindow as error:
        raise InvalidExecutionTime(f"{quote(value)}: {error.detail}") from None


def from_wall_clock(wall: datetime, zone: tzinfo) -> datetime:
    """Return the instant of a naive time. If a clock change gives it two, the later one is never early."""
    first, second = (wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    return max(first, second)


def check_horizon(moment: datetime, now: datetime) -> None:
    if moment - now > MAX_SPAN:
        raise InvalidExecutionTime(f"{moment.isoformat()} is over 100 years ahead. Give an earlier time.")


def _unlocalized(zone: tzinfo | None) -> str | None:
    """The name of a pytz zone that was attached without ``localize()``, and so has its offset of 1880."""
    name: str | None = getattr(zone, "zone", None)
    return name if name and "pytz" in sys.modules and sys.modules["pytz"].timezone(name) is zone else None


def _read(value: object) -> datetime:
    """Read anything but a datetime. The result is naive if the value names no zone."""
    if isinstance(value, date):
        return datetime.combine(value, time())
    text, problem = printed(value), quote(value)
    if unix := re.fullmatch(_UNIX, text):
        return _read_unix_time(unix, value)
    if re.fullmatch(_HTTP, text):
        moment = parsedate_to_datetime(text)
        # The library reads -0000 as no zone.
        moment = moment.replace(tzinfo=UTC) if text.endswith("-0000") else moment
        _check_offset_and_weekday(moment, moment.date(), value)
        return moment
    if match := re.fullmatch(_WRITTEN, text):
        return _read_written(match, value)
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b", text):
        raise InvalidExecutionTime(f"{problem} is ambiguous: the day or the month may be first. {_FIX}")
    hint = " For a number of seconds, use delay_amount." if re.fullmatch(r"\d{1,9}", text) else ""
    raise InvalidExecutionTime(f"{problem} is not a full date, nor a Unix time. {_FIX}{hint}")


def _read_unix_time(match: re.Match[str], value: object) -> datetime:
    if isinstance(value, str) and (wall := _as_date_and_hour(match[0])):
        raise InvalidExecutionTime(
            f"{quote(value)} is ambiguous: it may be a date or a Unix time. "
            f"Write {wall:%Y-%m-%d %H:%M} for the date, or {match[0]}.0 for the Unix time."
        )
    whole_seconds, milliseconds, decimals = match.groups("")
    seconds = Fraction(f"{whole_seconds}.{milliseconds}{decimals or 0}")
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=math.ceil(seconds * 1_000_000))


def _read_written(match: re.Match[str], value: object) -> datetime:
    if may_be_range(match, value):
        raise InvalidExecutionTime(
            f"{quote(value)} is ambiguous: the dash may mark a range or an offset. "
            "Give one time, and put a space before an offset: 2031-03-04 09:00 -05:00."
        )
    day = _read_date(match)
    zone = fixed_zone(match["offset"]) if match["offset"] else None
    moment = datetime.combine(day, time(), zone) + read_clock(match)
    _check_offset_and_weekday(moment, day, value)
    return _in_named_zone(moment, match["zone"], quote(value)) if match["zone"] else moment


def _check_offset_and_weekday(moment: datetime, day: date, value: object) -> None:
    """``day`` is the date as it was written, which at 24:00 is the day before that of ``moment``."""
    problem, offset, weekday = quote(value), moment.utcoffset(), printed(value)[:3]
    if offset and not is_in_use(offset):
        raise InvalidExecutionTime(f"{problem} ends in the offset {moment:%z}, which no zone has. {_FIX}")
    if weekday in SHORT_NAMES and weekday != SHORT_NAMES[day.weekday()]:
        raise InvalidExecutionTime(
            f"{problem} has the wrong weekday: {day} is a {DAY_NAMES[day.weekday()]}. "
            "Correct the date or the weekday."
        )


def _as_date_and_hour(digits: str) -> datetime | None:
    """Read ten digits as YYYYMMDDHH or as YYMMDDHHMM, if that gives a time in ``_COMING_YEARS``."""
    for text in (f"{digits}00", f"20{digits}"):
        with suppress(ValueError):
            wall = datetime.fromisoformat(f"{text[:8]}T{text[8:]}")
            if len(digits) == 10 and wall.year in _COMING_YEARS:
                return wall
    return None


def may_be_range(match: re.Match[str], value: object) -> bool:
    """Tell whether the "-11:00" of "09:00-11:00" may be the end of a range, and not an offset.

    Programs write an offset after a T, after seconds, or after a space and with a plain dash.
    """
    is_from_a_program = match.groupdict().get("t") or (match["second"] and not match["half"])
    if is_from_a_program or not (match["offset"] or "").startswith("-"):
        return False
    follows_a_space = match.string[match.start("offset") - 1] == " "
    has_a_long_dash = re.search(r"\s[\u2013\u2014]", str(value)) is not None
    return has_a_long_dash or not follows_a_space


def _read_date(match: re.Match[str]) -> date:
    if words := match["words"]:
        (day, year), word = re.findall(r"\d+", words), re.findall(r"[a-z]{3,}", words)[0]
        month = next((str(number) for number, name in enumerate(_MONTHS, 1) if name.startswith(word)), "")
        if not month:
            raise ValueError(f"{word!r} is no month in English")
    else:
        text = match["date"]
        year, month, day = (text[:4], text[4:6], text[6:]) if text.isdigit() else re.split(r"\D", text)
    return date(int(year), int(month), int(day))


def read_clock(match: re.Match[str]) -> timedelta:
    """The time since midnight in a match of ``CLOCK``."""
    seconds = Fraction((match["second"] or "0").replace(",", "."))
    whole_minutes = since_midnight(int(match["hour"] or 0), int(match["minute"] or 0), match["half"])
    return whole_minutes + timedelta(microseconds=math.ceil(seconds * 1_000_000))


def _in_named_zone(moment: datetime, name: str, problem: str) -> datetime:
    if "/" not in name and name not in ("utc", "gmt"):
        raise InvalidExecutionTime(f"{problem} is ambiguous: {name.upper()} names no single zone. {_FIX}")
    zone = find_zone(name)
    if moment.tzinfo is None:
        return from_wall_clock(moment, zone)
    # "08:00Z[Europe/Berlin]" is an instant to be shown in Berlin, so only another offset can contradict.
    if moment.utcoffset() and moment.astimezone(zone).utcoffset() != moment.utcoffset():
        raise InvalidExecutionTime(
            f"{problem} has an offset that {zone} has not at that time. Give only one."
        )
    return moment


def since_midnight(hour: int, minute: int, half: str | None) -> timedelta:
    """The time since midnight, up to 24:00. ``half`` is text that matches ``HALF``, or None."""
    if not (1 <= hour <= 12 if half else (hour, minute) <= (24, 0)):
        raise ValueError("the hour is out of range")
    if half:
        hour = hour % 12 + (12 if half[0] == "p" else 0)
    return timedelta(hours=hour, minutes=minute)

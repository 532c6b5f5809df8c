"""The one reader of lengths of time, such as ``duration``, ``jitter`` and a throttle's ``per``.

An object is first turned into its text, so that it reads the same after Jinja has rendered it.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, timedelta
from fractions import Fraction
from functools import lru_cache

from airflow_delay_provider.errors import InvalidExecutionTime, InvalidInput
from airflow_delay_provider.timing.amounts import MAX_SPAN, MICROSECOND, check_comma, round_up
from airflow_delay_provider.timing.moments import parse_moment
from airflow_delay_provider.timing.text import printed, quote

# No library parser is used. They turn 48 hours into two days, which differ in business time, and a month into
# 30 days. Each pattern below has one group for each number, in the order of these units.
_UNITS = (
    *("y|yrs?|years?", "mos?|mons?|months?", "w|wks?|weeks?", "d|days?", "h|hrs?|hours?"),
    *("m|mins?|minutes?", "s|secs?|seconds?", "ms|milliseconds?", "[u\u00b5\u03bc]s|microseconds?"),
    "ns|nanoseconds?",
)
# The lengths of the units from hours down.
_NANOSECONDS = (3600 * 10**9, 60 * 10**9, 10**9, 10**6, 1000, 1)
_NUMBER = r"(\d+(?:[.,]\d+)?|^\.\d+)"
_TERMS = [rf"(?:{_NUMBER} ?(?:{names})(?![a-z]),? ?(?:and )?)?" for names in _UNITS]
# "1h30m" or "1 week, 2 days". Postgres may put an @ before it.
_WORDS = "(?:@ )?" + "".join(_TERMS)
# ISO 8601: "P2DT3H".
_ISO = "p ?{}{}{}{}(?:t ?(?=.){}{}{})?".format(*(rf"(?:{_NUMBER} ?{unit} ?)?" for unit in "ymwdhms"))
# How Python, pandas, Postgres and Django print one: "1 day, 2:00:00".
_CLOCK = "".join(_TERMS[:3]) + r"(?:(\d+)(?: ?days? ?,? ?| ))?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)"
_DAY = timedelta(days=1) // MICROSECOND
_FIX = "Give a timedelta, or text with units such as 90s, 1h30m, '3 days' or PT90M."


@dataclass(frozen=True)
class Duration:
    """A length of time, with the part that was given in days kept apart for business time."""

    days: timedelta
    clock: timedelta
    weeks: bool = False
    """Some of ``days`` was written as weeks."""
    normalized: bool = False
    """It came as a ``timedelta`` or its text, which forgets whether it was given days or hours."""

    @property
    def total(self) -> timedelta:
        return self.days + self.clock


def parse_duration(value: object, name: str, error: type[InvalidInput]) -> Duration:
    """From zero to 100 years. ``name`` is the argument, and ``error`` what a mistake in it raises."""
    # A long list of runs repeats the same lengths, so they are cached. Subclasses are not: pendulum's "1
    # month" equals 30 days, and must still be refused.
    is_plain = type(value) is str or type(value) is timedelta
    return _parse_cached(value, name, error) if is_plain else _parse(value, name, error)


def _parse(value: object, name: str, error: type[InvalidInput]) -> Duration:
    problem, text = f"{name} is {quote(value)}", _as_text(value)
    years, months, weeks, days, *clock = _numbers(value, text, problem, error)
    if years or months:
        raise error(f"{problem}, but months and years vary in length. Write days (30d) or minutes (PT30M).")
    # Both parts are counted in microseconds.
    in_days = (weeks * 7 + days) * _DAY
    on_clock = Fraction(sum(count * size for count, size in zip(clock, _NANOSECONDS, strict=False)), 1000)
    if in_days + on_clock > MAX_SPAN // MICROSECOND:
        raise error(f"{problem}, which is over 100 years. Give less.")
    return Duration(round_up(in_days), round_up(on_clock), weeks=bool(weeks), normalized=":" in text)


_parse_cached: Callable[..., Duration] = lru_cache(maxsize=256)(_parse)


def _numbers(value: object, text: str, problem: str, error: type[InvalidInput]) -> list[Fraction]:
    """Return how many of each unit the text has, from years down."""
    if re.search(r"(?:^|[ pt])-\d|^-| ago$", text):
        raise error(f"{problem}, which is negative. Give a positive length of time.")
    match = re.fullmatch(_WORDS, text) or re.fullmatch(_ISO, text) or re.fullmatch(_CLOCK, text)
    if not match or not any(match.groups()):
        unclear = ", which does not say its units" if re.fullmatch(r"[\d:., ]+", text) else ""
        raise error(f"{problem}{unclear}. {_FIX}")
    if isinstance(value, str) and "M" in value and re.fullmatch(r"[^a-z]+m", text):
        raise error(f"{problem}, which is ambiguous: M may be months. Write minutes (5min) or days (30d).")
    numbers = match.groups("0")
    for number in numbers:
        check_comma(number, problem, error)
    return [Fraction(number.replace(",", ".")) for number in numbers]


def _as_text(value: object) -> str:
    text = printed(value)
    # How Jinja renders the difference of two of Airflow's dates.
    if ends := re.fullmatch(r"<interval \[(.+) -> (.+)\]>", text):
        with suppress(InvalidExecutionTime):
            value = parse_moment(ends[2], UTC) - parse_moment(ends[1], UTC)
    if not isinstance(value, timedelta):
        return text
    # A pendulum Duration would silently count a month as 30 days, so return a text that the parser refuses.
    # An Interval has a start and an end, so its length is exact.
    if not hasattr(value, "start") and any(getattr(value, unit, 0) for unit in ("years", "months")):
        return "1 month"
    # The base class's own method, as subclasses redefine the fields and the arithmetic.
    return timedelta.__str__(value)

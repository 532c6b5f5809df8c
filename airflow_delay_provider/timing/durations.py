"""``duration`` and ``jitter``: a ``timedelta`` or its text."""

import re
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction

import pendulum

from airflow_delay_provider.errors import InvalidInput
from airflow_delay_provider.timing.amounts import MAX_SPAN, MICROSECOND, round_up
from airflow_delay_provider.timing.text import quote, tidy

_NUMBER = r"(\d+(?:[.,]\d+)?)"
# pendulum's parser turns PT48H into two days, and business time has to tell them apart.
_ISO = re.compile(
    rf"p(?=.)(?:{_NUMBER}w)?(?:{_NUMBER}d)?(?:t(?=.)(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?"
)
_MONTHS_OR_YEARS = re.compile(r"p[^t]*\d[ym].*")
# How Jinja renders a timedelta.
_PRINTED = re.compile(r"(?:(\d+)days?,)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_DAY = timedelta(days=1) // MICROSECOND


@dataclass(frozen=True)
class Duration:
    """A length of time, with the part that was given in days kept apart for business time."""

    days: timedelta
    clock: timedelta
    weeks: bool = False
    """Some of ``days`` was written as weeks."""
    normalized: bool = False
    """It came as a ``timedelta``, which forgets whether it was given days or hours."""

    @property
    def total(self) -> timedelta:
        return self.days + self.clock


def parse_duration(value: object, name: str, error: type[InvalidInput]) -> Duration:
    """From zero to 100 years. ``name`` is the argument, and ``error`` what a mistake in it raises."""
    problem = f"{name} is {quote(value)}"
    text = tidy(value).replace(" ", "")
    if _MONTHS_OR_YEARS.fullmatch(text) or (
        type(value) is pendulum.Duration and (value.years or value.months)
    ):
        raise error(f"{problem}, but months and years vary in length. Write days (P30D) or minutes (PT30M).")
    if isinstance(value, timedelta):
        # The base class's own method, as pendulum's subclasses redefine the fields and the arithmetic.
        text = timedelta.__str__(value).replace(" ", "")
    if text.startswith("-"):
        raise error(f"{problem}, which is negative. Give a positive length of time.")

    if iso := _ISO.fullmatch(text):
        parts = iso.groups()
    elif printed := _PRINTED.fullmatch(text):
        parts = (None, *printed.groups())
    else:
        raise error(f"{problem}. Give a timedelta, or ISO 8601 text such as PT90M or P2DT3H.")
    weeks, days, hours, minutes, seconds = (Fraction((part or "0").replace(",", ".")) for part in parts)
    in_days = (weeks * 7 + days) * _DAY
    on_clock = (hours * 3600 + minutes * 60 + seconds) * 1_000_000
    if in_days + on_clock > MAX_SPAN // MICROSECOND:
        raise error(f"{problem}, which is over 100 years. Give less.")
    return Duration(round_up(in_days), round_up(on_clock), weeks=bool(weeks), normalized=not iso)

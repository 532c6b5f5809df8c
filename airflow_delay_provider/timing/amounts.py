"""Reads ``delay_amount`` and ``delay_unit``, and turns a length of time back into an amount or into words.

``deadline`` and ``commands`` read amounts here. Logs and messages use ``describe``.
"""

import math
import re
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction

from airflow_delay_provider.errors import InvalidDelayAmount, InvalidDelayUnit, InvalidInput
from airflow_delay_provider.timing.text import printed, quote, tidy

UNITS = ("seconds", "minutes", "hours", "days")
MAX_SPAN = timedelta(days=36_525)  # 100 years
MICROSECOND = timedelta(microseconds=1)

_LENGTHS = {unit: timedelta(**{unit: 1}) for unit in UNITS}
# No "m": it stands for months as often as for minutes.
_SPELLINGS = {
    **dict.fromkeys(("seconds", "second", "secs", "sec", "s"), "seconds"),
    **dict.fromkeys(("minutes", "minute", "mins", "min"), "minutes"),
    **dict.fromkeys(("hours", "hour", "hrs", "hr", "h"), "hours"),
    **dict.fromkeys(("days", "day", "d"), "days"),
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?")
_THOUSANDS_OR_DECIMALS = re.compile(r"\+?[1-9]\d{0,2},\d{3}")
_LESS = "Give less, or give a Unix time as until."


def parse_amount(value: object) -> int | float:
    """A positive number, as an ``int`` when it is whole."""
    number = _read_number(value)
    if number <= 0:
        raise InvalidDelayAmount(f"delay_amount is {quote(value)}. Give a number greater than zero.")
    if number > MAX_SPAN.total_seconds():
        raise InvalidDelayAmount(f"delay_amount is {quote(value)}, over 100 years in any unit. {_LESS}")
    # 1e-400 would become 0.0. It stays positive, so that it is refused as too short and not as zero.
    amount = max(float(number), math.ulp(0))
    return int(amount) if amount.is_integer() else amount


def _read_number(value: object) -> int | Decimal:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    text = printed(value)
    check_comma(text, f"delay_amount is {quote(value)}", InvalidDelayAmount)
    if not _NUMBER.fullmatch(text):
        raise InvalidDelayAmount(
            f"delay_amount is {quote(value)}, which is not a plain number. "
            "Give one such as 30 or 1.5, without a unit or thousands separators."
        )
    return Decimal(text.replace(",", "."))


def check_comma(number: str, problem: str, error: type[InvalidInput]) -> None:
    """Refuse a number such as 1,500, whose comma may mark thousands or decimals."""
    if _THOUSANDS_OR_DECIMALS.fullmatch(number):
        whole, decimal = number.replace(",", ""), float(number.replace(",", "."))
        raise error(f"{problem}, which is ambiguous. Write {whole} or {decimal:g}.")


def parse_unit(value: object) -> str:
    """One of ``UNITS``."""
    unit = _SPELLINGS.get(tidy(value))
    if unit is None:
        given = "missing" if value is None else quote(value)
        raise InvalidDelayUnit(f"delay_unit is {given}. Use seconds, minutes, hours or days.")
    return unit


def span(amount: object, unit: object, *, now: datetime | None = None) -> timedelta:
    """The length of a delay, rounded up to a microsecond; zero if it is under one.

    With ``now``, an amount within ten years of that Unix time is refused.
    """
    number, name = parse_amount(amount), parse_unit(unit)
    if now and abs(number - now.timestamp()) <= MAX_SPAN.total_seconds() / 10:
        raise InvalidDelayAmount(f"delay_amount is {number}, which looks like a Unix time. Give it as until.")
    # The fraction is made from the number's text, so that 0.1 is exactly a tenth. The float is slightly
    # larger.
    microseconds = Fraction(str(number)) * (_LENGTHS[name] // MICROSECOND)
    if microseconds > MAX_SPAN // MICROSECOND:
        raise InvalidDelayAmount(f"A delay of {number} {name} is over 100 years. {_LESS}")
    return round_up(microseconds)


def round_up(microseconds: Fraction) -> timedelta:
    """Round up, so that a wait is never short. Under a microsecond is zero, which callers refuse."""
    return timedelta(microseconds=math.ceil(microseconds) if microseconds >= 1 else 0)


def as_amount(length: timedelta, units: tuple[str, ...] = UNITS) -> tuple[int | float, str]:
    """``length`` in the largest of ``units`` that divides it, else in seconds."""
    for unit in reversed(units):
        count, rest = divmod(length, _LENGTHS[unit])
        if count and not rest:
            return count, unit
    # Zero is 0 and not 0.0, as the other whole amounts are.
    return length.total_seconds() or 0, "seconds"


def describe(length: timedelta) -> str:
    """For people: "1 day 2 hours", "0.5 seconds". From a minute up, it is rounded to a second."""
    seconds = max(length.total_seconds(), 0)
    if seconds < 60:
        return _count(f"{seconds:f}".rstrip("0").rstrip("."), "seconds")
    rest, parts = timedelta(seconds=round(seconds)), []
    for unit in reversed(UNITS):
        count, rest = divmod(rest, _LENGTHS[unit])
        if count:
            parts.append(_count(str(count), unit))
    return " ".join(parts)


def _count(number: str, unit: str) -> str:
    return f"{number} {unit.removesuffix('s') if number == '1' else unit}"

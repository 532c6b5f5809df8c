"""A window's holidays. The ``holidays`` package is slow to import, so it loads only for a country."""

import re
from dataclasses import dataclass
from datetime import date
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.text import quote, split_list, suggest, tidy

if TYPE_CHECKING:
    from holidays import HolidayBase

# With these, a stored window fits a TEXT column.
MAX_DATES = 3000
MAX_REGIONS = 20

_LONGEST_TEXT = MAX_DATES * 40
_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[t ]00:00(?::00)?)?")
# How Jinja renders a date inside a list.
_PRINTED_DATE = re.compile(r"(?:datetime\.)?date\((\d+), (\d+), (\d+)\)")
_FIX = "Give a country ('ES'), a subdivision ('US-CA') or a list of dates ('2031-12-24')."


@dataclass(frozen=True)
class DaysOff:
    regions: tuple[str, ...] = ()
    dates: frozenset[date] = frozenset()

    def name_of(self, day: date) -> str | None:
        """What makes ``day`` a holiday; None if nothing does."""
        for region in self.regions:
            if name := _holidays_of(region, day.year).get(day):
                return name
        return f"a listed holiday ({day})" if day in self.dates else None

    def gaps(self, year: int) -> list[str]:
        """A sentence for each region whose calendar ends before ``year``."""
        ends = {region: _calendar(region).end_year for region in self.regions}
        return [f"The holidays of {name} are known only to {end}" for name, end in ends.items() if end < year]

    def as_list(self) -> list[str]:
        return [*self.regions, *sorted(day.isoformat() for day in self.dates)]


def parse_holidays(value: object) -> DaysOff:
    if value is None:
        return DaysOff()
    too_many = f"holidays is too long. Give at most {MAX_DATES} dates and {MAX_REGIONS} regions."
    if isinstance(value, str):
        if len(value) > _LONGEST_TEXT:
            raise InvalidWindow(too_many)
        text = tidy(value.replace("\n", ","), _LONGEST_TEXT)
        value = split_list(re.sub(r"(?<=\d) (?=\d{4})", ",", _PRINTED_DATE.sub(r"\1-\2-\3", text)))
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if len(items) > MAX_DATES + MAX_REGIONS:
        raise InvalidWindow(too_many)
    parsed = {_parse_item(item) for item in items}
    regions = tuple(sorted(item for item in parsed if isinstance(item, str)))
    dates = frozenset(item for item in parsed if isinstance(item, date))
    if len(regions) > MAX_REGIONS or len(dates) > MAX_DATES:
        raise InvalidWindow(too_many)
    return DaysOff(regions, dates)


def _parse_item(item: object) -> date | str:
    if isinstance(item, date):
        return date(item.year, item.month, item.day)
    text = tidy(item)
    if text[:1].isalpha():
        return _parse_region(text)
    match = _DATE.fullmatch(text)
    if match is None:
        raise InvalidWindow(
            f"The holiday {quote(item)} is no country, nor a date with its year first. {_FIX}"
        )
    try:
        return date(*map(int, match.groups()))
    except ValueError as error:
        raise InvalidWindow(f"The holiday {quote(item)} is not on the calendar: {error}. {_FIX}") from None


@lru_cache(maxsize=256)
def _parse_region(text: str) -> str:
    countries = _countries()
    if _letters(text) in countries and not re.fullmatch(r"\w\w[-_/ ]\w", text):
        return countries[_letters(text)]
    first, *rest = (_letters(part) for part in re.split(r"[-_/]|(?<=^..) ", text, maxsplit=1))
    if first not in countries:
        raise InvalidWindow(f"No holidays are known for {quote(text)}.{suggest(first, countries)} {_FIX}")
    country, wanted = countries[first], "".join(rest)
    calendar = _calendar(country)
    codes = {code: code for code in calendar.subdivisions} | dict(calendar.subdivisions_aliases)
    regions = {_letters(name): f"{country}-{code}" for name, code in codes.items()}
    if wanted not in regions:
        raise InvalidWindow(
            f"{country} has no subdivision {quote(wanted.upper())}.{suggest(wanted, regions)} "
            f"Give {country!r} alone, or with one of: {', '.join(calendar.subdivisions) or 'none is known'}."
        )
    return regions[wanted]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


@cache
def _countries() -> dict[str, str]:
    """Every name and code of a country, with its two-letter code."""
    # The registry names the countries without importing each one's rules.
    from holidays.registry import COUNTRIES

    return {_letters(name): names[1] for names in COUNTRIES.values() for name in names}


def _calendar(region: str, year: int | None = None) -> "HolidayBase":
    from holidays import country_holidays

    country, _, subdivision = region.partition("-")
    return country_holidays(country, subdiv=subdivision or None, years=year, language="en_US")


@lru_cache(maxsize=1024)
def _holidays_of(region: str, year: int) -> dict[date, str]:
    # A plain dict, because a calendar fills itself while it is read, and threads share this cache.
    return dict(_calendar(region, year).items())

"""A window's holidays: the calendars of countries, subdivisions and markets, and listed dates.

``schedule`` reads them with ``parse_holidays``. ``Window`` calls ``without_calendars``, because only names
and dates can be stored. The ``holidays`` package is slow to import, so it loads only when a region is named.
"""

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.timing.text import printed, quote, split_list, suggest, tidy

if TYPE_CHECKING:
    from holidays import HolidayBase

# These limits keep a stored window small enough for a TEXT column.
MAX_DATES = 3000
MAX_REGIONS = 20

_LONGEST_TEXT = MAX_DATES * 40
_DATE = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[t ]00:00(?::00(?:\.0+)?)?)?"
_DATES = rf"{_DATE}(?: ?(?:\.\.|[-/]|to|through) ?{_DATE})?"
# How Jinja renders a date inside a list.
_PRINTED_DATE = re.compile(r"(?:datetime\.)?date\((\d+), (\d+), (\d+)\)")
# The package's tables of lunar feasts end in these years, though it says that each calendar goes on.
_COMPLETE_TO = {"NP": 2032, "NZ": 2052, "XNZE": 2052}
_COMPLETE_TO |= dict.fromkeys(("BT", "FJ", "GY", "IN", "MU", "SR", "XBOM", "XNSE"), 2035)
_NATIONS = {"england": "GB-ENG", "scotland": "GB-SCT", "wales": "GB-WLS", "northernireland": "GB-NIR"}
_FIX = "Give a country ('ES'), a subdivision ('US-CA'), a market ('NYSE') or a list of dates ('2031-12-24')."
_OWN_RULES = (
    "The calendar in holidays has options or rules of its own, which a delay cannot store. "
    "Build it with years=range(...), and give list(calendar)."
)
_TOO_MANY = f"holidays is too long. Give at most {MAX_DATES} dates and {MAX_REGIONS} regions."


@dataclass(frozen=True)
class DaysOff:
    """Holidays once they are read. A region is a code such as ``ES``, ``US-CA`` or ``NYSE``."""

    regions: tuple[str, ...] = ()
    dates: frozenset[date] = frozenset()

    def name_of(self, day: date) -> str | None:
        """What makes ``day`` a holiday; None if nothing does."""
        for region in self.regions:
            if name := _holidays_of(region, day.year).get(day):
                return name
        return f"a listed holiday ({day})" if day in self.dates else None

    def refuse_misleading(self) -> None:
        """Raise for a calendar that lacks what anyone who names it expects."""
        for region in self.regions:
            if region == "GB":
                raise InvalidWindow(
                    "The holidays of the whole UK lack Easter Monday and the August bank holiday, "
                    f"which differ by nation. Give one of: {', '.join(_NATIONS.values())}."
                )
            if not _holidays_of(region, _last_year(region)):
                raise InvalidWindow(f"The calendar of {region} has no holidays. List the dates yourself.")

    def refuse_unknown_year(self, year: int) -> None:
        """Raise if a calendar does not know all the holidays of that year."""
        for region in self.regions:
            if year > _last_year(region):
                raise InvalidWindow(
                    f"The holidays of {region} are known only to {_last_year(region)}, and the deadline is "
                    f"in {year}. List the dates yourself, in place of {region!r}."
                )

    def gaps(self, year: int) -> list[str]:
        """A sentence for each thing that the calendars leave out, up to ``year``."""
        notes = []
        for region in self.regions:
            if year > _last_year(region):
                notes.append(f"The holidays of {region} are known only to {_last_year(region)}")
            if _has_subdivisions(region):
                notes.append(f"Only the nationwide holidays of {region} are counted")
        return notes

    def as_list(self) -> list[str]:
        return [*self.regions, *sorted(day.isoformat() for day in self.dates)]


def parse_holidays(value: object) -> DaysOff:
    if value is None:
        return DaysOff()
    if isinstance(value, str):
        value = _split(value)
    regions: set[str] = set()
    dates: set[date] = set()
    for item in _items(value):
        if (text := printed(item))[:1].isalpha():
            regions.add(_parse_region(text))
        else:
            dates.update(_parse_dates(item))
        if len(regions) > MAX_REGIONS or len(dates) > MAX_DATES:
            raise InvalidWindow(_TOO_MANY)
    return DaysOff(tuple(sorted(regions)), frozenset(dates))


def _split(text: str) -> list[str]:
    """Return the items of a text, which may be one to a line, or a list as Jinja renders it."""
    if len(text) > _LONGEST_TEXT:
        raise InvalidWindow(_TOO_MANY)
    text = tidy(text.replace("\n", ","), _LONGEST_TEXT)
    text = _PRINTED_DATE.sub(r"\1-\2-\3", text)
    # A space separates two dates, as in "2031-12-24 2031-12-31", but not the words of "united states".
    return split_list(re.sub(r"(?<=\d) (?=\d{4})", ",", text))


def without_calendars(value: object) -> object:
    """``value``, with each calendar of the ``holidays`` package as its name and the dates added to it."""
    # If the package has not been imported, nothing can be one of its calendars.
    kind = getattr(sys.modules.get("holidays"), "HolidayBase", ())
    if not any(isinstance(item, kind) for item in _items(value)):
        return value
    plain: list[object] = []
    for item in _items(value):
        plain += _unpack(item) if isinstance(item, kind) else [item]
    return plain


def _unpack(calendar: Any) -> list[object]:
    """Return the regions that a calendar is made of, and the dates that were added to it."""
    # A sum of calendars, such as `holidays.ES() + holidays.NYSE()`, lists its parts as `holidays`.
    names = [name for part in getattr(calendar, "holidays", [calendar]) for name in _stock_name(part)]
    own_days = set(calendar)
    stock_days = {day for name in names for year in calendar.years for day in _holidays_of(name, year)}
    # A day that was taken out of the calendar would come back if only its name were stored.
    if any(day.year in calendar.years for day in stock_days - own_days):
        raise InvalidWindow(_OWN_RULES)
    if not names and not own_days:
        raise InvalidWindow(f"The calendar in holidays is empty. {_FIX}")
    return [*names, *sorted(own_days - stock_days)]


def _stock_name(calendar: Any) -> list[str]:
    """Return the code of the calendar's region in a list, which is empty for a bare ``HolidayBase``.

    Raise if the calendar differs from the package's own for that region, since only the code is stored.
    """
    kind = type(calendar)
    if not kind.__module__.startswith("holidays."):
        raise InvalidWindow(_OWN_RULES)
    if kind.__name__ == "HolidayBase":
        return []
    is_market = hasattr(calendar, "market")
    name = _parse_region(tidy(kind.__name__ if is_market else f"{calendar.country} {calendar.subdiv or ''}"))
    options = ["observed", "categories", "subdiv"] if is_market else ["observed", "categories"]
    if any(getattr(calendar, option) != getattr(_calendar(name), option) for option in options):
        raise InvalidWindow(_OWN_RULES)
    return [name]


def _items(value: object) -> Collection[object]:
    """Return the items of any list or array, or else the one value in a list."""
    if getattr(value, "ndim", None) == 0 and isinstance(value, Collection):
        raise InvalidWindow(f"holidays is an array with no dimensions. {_FIX}")
    is_list = isinstance(value, Collection) and not isinstance(value, str | bytes | range | Mapping)
    return value if is_list else [value]  # type: ignore[return-value]


def _parse_dates(item: object) -> list[date]:
    """One date, or a range with both of its ends."""
    if isinstance(item, Mapping):
        raise InvalidWindow(
            "holidays has a dict. Give list(dates) for its dates, and give a calendar to Window(), "
            "as Airflow renders one inside a dict to a plain dict."
        )
    # A date goes through its text too, so that pandas' NaT, which is a datetime, is refused.
    day = item.replace(tzinfo=None) if isinstance(item, datetime) else item
    match = re.fullmatch(_DATES, day.isoformat()[:10] if isinstance(day, date) else printed(day))
    if match is None:
        raise InvalidWindow(
            f"The holiday {quote(item)} is no country, nor a date with its year first. {_FIX}"
        )
    numbers = [int(number) for number in match.groups() if number]
    try:
        first, last = date(*numbers[:3]), date(*numbers[-3:])
    except ValueError as error:
        raise InvalidWindow(f"The holiday {quote(item)} is not on the calendar: {error}. {_FIX}") from None
    if last < first:
        raise InvalidWindow(f"The holidays {quote(item)} end before they start. Put the first day first.")
    return [first + timedelta(days) for days in range(min((last - first).days, MAX_DATES) + 1)]


@lru_cache(maxsize=256)
def _parse_region(text: str) -> str:
    """Return the code of a country, a subdivision or a market, however it was written."""
    countries = _countries()
    # Without its dash, a subdivision such as "ar-e" would spell a country: ARE is the Emirates.
    is_subdivision = re.fullmatch(r"\w\w[-_/ ]\w", text)
    if _letters(text) in countries and not is_subdivision:
        return countries[_letters(text)]
    if text in _markets():
        return _markets()[text]
    # A space splits "us ca", but not "new zealand-auk".
    first, *rest = (_letters(part) for part in re.split(r"[-_/]|(?<=^..) ", text, maxsplit=1))
    if first not in countries:
        nearest = suggest(first, countries | _markets() | _NATIONS)
        raise InvalidWindow(f"No holidays are known for {quote(text)}.{nearest} {_FIX}")
    return _subdivision(countries[first], "".join(rest))


def _subdivision(country: str, wanted: str) -> str:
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


@cache
def _markets() -> dict[str, str]:
    """Every name and code of a market. Each keeps its own code, since Euronext's differ by city."""
    from holidays.registry import FINANCIAL

    return {name.lower(): name for names in FINANCIAL.values() for name in names}


@cache
def _has_subdivisions(region: str) -> bool:
    return region in _countries().values() and bool(_calendar(region).subdivisions)


@cache
def _last_year(region: str) -> int:
    calendar = _calendar(region)
    return _COMPLETE_TO.get(getattr(calendar, "market", None) or calendar.country, calendar.end_year)


def _calendar(region: str, year: int | None = None) -> "HolidayBase":
    from holidays import country_holidays, financial_holidays

    code, _, subdivision = region.partition("-")
    build = financial_holidays if code.lower() in _markets() else country_holidays
    return build(code, subdiv=subdivision or None, years=year, language="en_US")


@lru_cache(maxsize=1024)
def _holidays_of(region: str, year: int) -> dict[date, str]:
    # A plain dict, because a calendar fills itself while it is read, and threads share this cache.
    return dict(_calendar(region, year).items())

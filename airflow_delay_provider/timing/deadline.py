"""From the time rules of a wait to its deadline.

``plan`` applies the rules in a fixed order: the wait, the time of day, the window, and then the jitter.
Every interface arms its delays through it. The operators also call ``check`` while a DAG is parsed, and the
ledger calls ``reopening`` when a delay is late and its window may have closed.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from airflow_delay_provider.errors import (
    InvalidArgument,
    InvalidDelayAmount,
    InvalidExecutionTime,
    InvalidWindow,
)
from airflow_delay_provider.timing.amounts import (
    MAX_SPAN,
    MICROSECOND,
    UNITS,
    as_amount,
    describe,
    parse_amount,
    parse_unit,
    span,
)
from airflow_delay_provider.timing.durations import Duration, parse_duration
from airflow_delay_provider.timing.moments import check_horizon, parse_moment
from airflow_delay_provider.timing.schedule import Schedule
from airflow_delay_provider.timing.text import quote, suggest, tidy
from airflow_delay_provider.timing.time_of_day import TimeOfDay, parse_time_of_day
from airflow_delay_provider.timing.week import DAY
from airflow_delay_provider.timing.window import Window
from airflow_delay_provider.timing.zones import find_zone

_WINDOW_FIELDS = tuple(field.name for field in fields(Window))
_ZERO = timedelta()
DRAWS = 2**32
# Where `check`, which may not look at the clock, begins its search for an open day.
_ANY_DAY = datetime(2026, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class TimeRules:
    """The time rules as they were given. ``wait.Wait`` explains them."""

    delay_amount: object = None
    delay_unit: object = None
    duration: object = None
    until: object = None
    if_past: object = "fail"
    window: object = None
    business_time: object = False
    jitter: object = None
    time_of_day: object = None
    throttle: object = None
    """Only whether there is one matters here: the wait may then be left out."""
    expires_after: object = None
    """Only whether there is one matters here: a passed ``until`` then stays the deadline."""


@dataclass(frozen=True)
class Deadline:
    at: datetime
    asked: datetime
    """The end of the wait, before the window and the jitter. It may have passed."""
    opening: datetime
    """The end of the wait after the window, and before the jitter."""
    amount: int | float
    """With ``unit``, the length of the wait that was asked for."""
    unit: str
    notes: tuple[str, ...] = ()
    """Why the deadline moved, and what its calendars leave out."""
    window: str | None = None
    """What ``reopening`` reads. Ledgers hold this text for years: add keys, and never change one."""
    has_a_clock: bool = False
    """Whether it waits for a length of time, and not for a stated time or a time of day."""


class StoredWindow(NamedTuple):
    """``Deadline.window``, once it is read back."""

    schedule: Schedule
    daily: TimeOfDay | None
    jitter: timedelta
    draw: int
    business_time: bool


class _End(NamedTuple):
    """Where the wait and the time of day lead. The fields are those of ``Deadline``."""

    asked: datetime
    amount: int | float
    unit: str
    notes: list[str]


def check(rules: TimeRules, is_known: Callable[[object], bool]) -> None:
    """Raise for each mistake that shows without a clock, passing over the values that are not known yet."""

    def known(value: object, levels: int = 3) -> bool:
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            items = value.values() if isinstance(value, Mapping) else value
            # No valid argument is nested over three levels deep. A deeper one counts as known, so that its
            # parser refuses it.
            return not levels or all(known(item, levels - 1) for item in items)
        return is_known(value)

    _check_combination(rules)
    if rules.delay_amount is not None:
        _check_amount(rules, known)
    if rules.duration is not None and known(rules.duration):
        _read_duration(rules)
    if rules.until is not None and known(rules.until):
        parse_moment(rules.until, UTC)
    if known(rules.if_past):
        _continues_if_past(rules.if_past)
    if known(rules.jitter):
        read_jitter(rules.jitter)
    _check_calendar(rules, known)


def _check_amount(rules: TimeRules, known: Callable[[object], bool]) -> None:
    if known(rules.delay_amount):
        parse_amount(rules.delay_amount)
    if rules.delay_unit is None or known(rules.delay_unit):
        parse_unit(rules.delay_unit)
        if known(rules.delay_amount):
            span(rules.delay_amount, rules.delay_unit)


def _check_calendar(rules: TimeRules, known: Callable[[object], bool]) -> None:
    """Check the time of day, the known fields of the window, and that it is ever open at that time."""
    time_of_day = rules.time_of_day if known(rules.time_of_day) else None
    own_zone = None if time_of_day is None else parse_time_of_day(time_of_day)[1]
    if rules.window is None or not (isinstance(rules.window, Window | Mapping) or known(rules.window)):
        return
    given = vars(_as_window(rules.window))
    window = Window(**{name: value for name, value in given.items() if known(value)})
    schedule, daily = _read_calendar(window, time_of_day, UTC)
    # Whether 09:00 in Tokyo is inside the hours depends on the window's zone, which may be a template.
    if schedule and daily and (own_zone is None or known(given["timezone"])):
        daily.first_open(daily.first_from(_ANY_DAY), schedule)


def plan(rules: TimeRules, *, now: datetime, zone: tzinfo, seed: str) -> Deadline:
    """Return the deadline of a wait that starts at ``now``.

    :param zone: That of the times which name none, such as the DAG's.
    :param seed: Decides the jitter, so that a retry gets the same deadline.
    """
    _check_combination(rules)
    now = parse_moment(now, UTC)
    continues, jitter = _continues_if_past(rules.if_past), read_jitter(rules.jitter)
    schedule, daily = _read_calendar(rules.window, rules.time_of_day, zone)

    is_a_length = rules.duration is not None or rules.delay_amount is not None
    if is_a_length:
        end = _after_length(rules, now, schedule, daily)
    elif rules.until is not None:
        # A date without a zone is the date where the time of day is kept, or else where the window is.
        calendar = daily or schedule
        stated = stated_moment(rules.until, now, calendar.zone if calendar else zone)
        end = _at_moment(daily.first_from_date(stated) if daily else stated, now, continues)
    elif daily:
        end = _at_moment(daily.first_from(now + MICROSECOND), now, continues)
    else:
        # There is only a window or a throttle, so the wait itself has no length.
        end = _End(now, 0, "seconds", [])

    # A time that has passed makes the delay due now. With `expires_after` the passed time stays the deadline,
    # because the expiry counts from it: an `until` of last week must not get a fresh hour to start in.
    due = end.asked if rules.expires_after is not None else max(end.asked, now)
    opening = first_open(due, schedule, daily) if schedule else due
    closures = schedule.reasons(due, opening) if schedule and not rules.business_time else []
    draw = _draw(seed) if jitter else 0
    at, jitter_notes = _spread(opening, schedule, jitter, draw)
    stored_window = None
    if schedule:
        schedule.days_off.refuse_unknown_year(at.astimezone(schedule.zone).year)
        stored_window = _store(StoredWindow(schedule, daily, jitter, draw, bool(rules.business_time)))
    return Deadline(
        at=at,
        asked=end.asked,
        opening=opening,
        amount=end.amount,
        unit=end.unit,
        notes=(*end.notes, *closures, *jitter_notes),
        window=stored_window,
        has_a_clock=is_a_length and daily is None,
    )


def stated_moment(value: object, now: datetime, zone: tzinfo) -> datetime:
    """Read the moment at which a wait is to end."""
    moment = parse_moment(value, zone)
    check_horizon(moment, now)
    return moment


def _at_moment(moment: datetime, now: datetime, continues_if_past: bool) -> _End:
    if moment > now:
        whole_seconds = timedelta(seconds=math.ceil((moment - now).total_seconds()))
        return _End(moment, *as_amount(whole_seconds), [])
    if not continues_if_past:
        raise InvalidExecutionTime(
            f"until is {moment.isoformat()}, which has passed. Give a later time, or if_past='continue'."
        )
    return _End(moment, 0, "seconds", [f"{moment.isoformat()} has already passed"])


def _after_length(
    rules: TimeRules, now: datetime, schedule: Schedule | None, daily: TimeOfDay | None
) -> _End:
    length, amount, unit = _read_length(rules, now)
    open_time = schedule if rules.business_time else None
    at = _end_of(length, now, open_time, daily)
    notes = ["Only the window's open time counts", *open_time.reasons(now, at)] if open_time else []
    if daily:
        notes.append(f"The time of day is {daily}")
    return _End(at, amount, unit, notes)


def _end_of(length: Duration, now: datetime, open_time: Schedule | None, daily: TimeOfDay | None) -> datetime:
    """Return when a wait from ``now`` ends. With ``open_time``, only that window's open time counts."""
    days, part_of_day = divmod(length.days, DAY)
    if daily and not part_of_day and not length.clock:
        # Whole days to a time of day are days on the calendar: "1d" to 09:00 is ten hours from 23:00.
        start = daily.within_its_day(now)
        if open_time:
            return daily.first_from_date(open_time.opening_after(start, days))
        return daily.days_after(start, days)
    at = open_time.add_open_time(now, length.days, length.clock) if open_time else now + length.total
    return daily.first_from(at) if daily else at


def reopening(window: str, now: datetime) -> tuple[datetime, tuple[str, ...]] | None:
    """Return None if the stored ``window`` is open at ``now``, and else when to fire instead, and why."""
    now = parse_moment(now, UTC)
    schedule, daily, jitter, draw, _ = restore_window(window)
    opening = first_open(now, schedule, daily)
    if opening == now:
        return None
    at, jitter_notes = _spread(opening, schedule, jitter, draw)
    return at, (*schedule.reasons(now, opening), *jitter_notes)


def _read_calendar(
    window: object, time_of_day: object, zone: tzinfo
) -> tuple[Schedule | None, TimeOfDay | None]:
    """Read the window and the time of day. One that names no zone takes the other's, or else ``zone``."""
    clock, own_zone = (None, None) if time_of_day is None else parse_time_of_day(time_of_day)
    schedule = None if window is None else Schedule.parse(_as_window(window), own_zone or zone)
    zone = own_zone or (schedule.zone if schedule else zone)
    return schedule, None if clock is None else TimeOfDay(clock, zone)


def first_open(moment: datetime, schedule: Schedule, daily: TimeOfDay | None) -> datetime:
    return daily.first_open(moment, schedule) if daily else schedule.next_open(moment)


def _store(window: StoredWindow) -> str:
    """Return all that it takes to find the next opening later, without the DAG."""
    schedule, daily, jitter, draw, business_time = window
    stored = schedule.as_fields() | {"jitter": jitter.total_seconds(), "draw": draw}
    if business_time:
        stored["business_time"] = True
    if daily:
        stored["time_of_day"] = {"seconds": daily.since_midnight.total_seconds(), "timezone": str(daily.zone)}
    return json.dumps(stored, separators=(",", ":"))


@lru_cache(maxsize=256)
def restore_window(window: str) -> StoredWindow:
    """Read back what ``_store`` has written."""
    try:
        stored = json.loads(window)
        given = Window(**{name: stored[name] for name in _WINDOW_FIELDS})
        jitter, draw = timedelta(seconds=stored["jitter"]), int(stored["draw"])
        if not (_ZERO <= jitter <= MAX_SPAN and 0 <= draw < DRAWS):
            raise ValueError("the jitter is out of range")
        daily = None
        if kept := stored.get("time_of_day"):
            daily = TimeOfDay(timedelta(seconds=kept["seconds"]) % DAY, find_zone(kept["timezone"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidWindow(f"The stored window {quote(window)} is damaged. Reschedule the delay.") from error
    return StoredWindow(Schedule.restore(given), daily, jitter, draw, bool(stored.get("business_time")))


def _draw(seed: str) -> int:
    """Return a number below ``DRAWS`` that looks random, and is always the same for one seed."""
    return int.from_bytes(sha256(seed.encode(errors="backslashreplace")).digest()[:4])


def _spread(
    at: datetime, schedule: Schedule | None, jitter: timedelta, draw: int
) -> tuple[datetime, list[str]]:
    """Add the share ``draw / DRAWS`` of the jitter, or of the time until the window closes, if less."""
    room = schedule.open_for(at, jitter) if schedule else jitter
    added = room // MICROSECOND * draw // DRAWS * MICROSECOND
    return at + added, [f"Jitter adds {describe(added)}"] if added else []


def _check_combination(rules: TimeRules) -> None:
    """Raise unless the rules give exactly one wait, with only the arguments that go with it."""
    given = [name for name in ("delay_amount", "duration", "until") if getattr(rules, name) is not None]
    if len(given) > 1:
        raise InvalidDelayAmount(
            f"Give exactly one of delay_amount, duration and until; got {' and '.join(given)}."
        )
    given = given or [
        name for name in ("time_of_day", "window", "throttle") if getattr(rules, name) is not None
    ]
    if not given:
        raise InvalidDelayAmount(
            "there is no time. Give exactly one of delay_amount, duration and until, or a run's at. "
            "A time_of_day, a window or a throttle may also stand alone."
        )
    if rules.delay_unit is not None and rules.delay_amount is None:
        raise InvalidDelayAmount(f"delay_unit goes with delay_amount, not with {given[0]}. Leave it out.")
    if not isinstance(rules.business_time, bool):
        raise InvalidArgument(f"business_time is {quote(rules.business_time)}. Give True or False.")
    if rules.business_time and rules.window is None:
        raise InvalidArgument("business_time counts a window's open time. Give a window too.")
    if rules.business_time and given[0] not in ("delay_amount", "duration"):
        raise InvalidArgument(
            f"business_time counts a length of time, and {given[0]} is none. Leave one out."
        )


def _read_length(rules: TimeRules, now: datetime) -> tuple[Duration, int | float, str]:
    """The wait of ``duration`` or ``delay_amount``, with its amount and unit."""
    if rules.duration is not None:
        length = _read_duration(rules)
        # 48 open hours are not two open days, so they are not reported as days.
        amount, unit = as_amount(length.total, UNITS[:-1] if rules.business_time and length.clock else UNITS)
    else:
        amount, unit = parse_amount(rules.delay_amount), parse_unit(rules.delay_unit)
        total = span(amount, unit, now=now)
        length = Duration(total, _ZERO) if unit == "days" else Duration(_ZERO, total)
    if not length.total:
        raise InvalidExecutionTime(
            f"{amount} {unit} is under a microsecond, so the deadline is not after now. Give a longer delay."
        )
    return length, amount, unit


def _read_duration(rules: TimeRules) -> Duration:
    length = parse_duration(rules.duration, "duration", InvalidDelayAmount)
    problem = f"duration is {quote(rules.duration)}"
    if not length.total:
        raise InvalidDelayAmount(f"{problem}. Give at least a microsecond.")
    if rules.business_time:
        refuse_ambiguous_business_time(length, problem)
    return length


def refuse_ambiguous_business_time(length: Duration, problem: str) -> None:
    """Raise for a length that has no one meaning in open time. ``problem`` begins the message."""
    if length.weeks:
        raise InvalidDelayAmount(f"{problem}, but a week of business time is ambiguous. Write days: P5D.")
    if length.normalized and length.days and length.clock:
        raise InvalidDelayAmount(
            f"{problem}, which is ambiguous in business time: a timedelta turns 24 hours into a day. "
            "Write PT36H for open hours, or P1DT12H for open days and hours."
        )


def read_jitter(value: object) -> timedelta:
    return _ZERO if value is None else parse_duration(value, "jitter", InvalidArgument).total


def _continues_if_past(value: object) -> bool:
    if tidy(value) not in ("fail", "continue"):
        raise InvalidArgument(f"if_past is {quote(value)}. Use 'fail' or 'continue'.")
    return tidy(value) == "continue"


def _as_window(value: object) -> Window:
    if isinstance(value, Window):
        return value
    if not isinstance(value, Mapping):
        raise InvalidWindow(
            f"window is {quote(value)}. Give Window(days=..., hours=...) or a dict of its fields. "
            "Each field may be a template."
        )
    for key in value:
        if key not in _WINDOW_FIELDS:
            nearest = suggest(tidy(key), {name: name for name in _WINDOW_FIELDS})
            raise InvalidWindow(f"A window has no {quote(key)}.{nearest} Use {', '.join(_WINDOW_FIELDS)}.")
    return Window(**value)

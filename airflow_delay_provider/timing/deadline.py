"""From an operator's time arguments to a deadline."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta, tzinfo
from hashlib import sha256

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
_ANY_DAY = datetime(2026, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class TimeRules:
    """The time arguments as they were given."""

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
    """Likewise: an ``until`` that has passed then stays the deadline, so that its lateness counts."""


@dataclass(frozen=True)
class Deadline:
    at: datetime
    amount: int | float
    """With ``unit``, the wait that was asked for, before the window and the jitter."""
    unit: str
    notes: tuple[str, ...] = ()
    """Why the deadline moved, and what its calendars leave out."""
    window: str | None = None
    """What ``reopening`` reads. Ledgers hold this text for years: add keys, and never change one."""


def check(rules: TimeRules, is_known: Callable[[object], bool]) -> None:
    """Raise for each mistake that shows without a clock, passing over the values that are not known yet."""

    def known(value: object, levels: int = 3) -> bool:
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            items = value.values() if isinstance(value, Mapping) else value
            # No argument is nested deeper, so its parser refuses it whatever it holds.
            return not levels or all(known(item, levels - 1) for item in items)
        return is_known(value)

    _check_combination(rules)
    if rules.delay_amount is not None:
        if known(rules.delay_amount):
            parse_amount(rules.delay_amount)
        if rules.delay_unit is None or known(rules.delay_unit):
            parse_unit(rules.delay_unit)
            if known(rules.delay_amount):
                span(rules.delay_amount, rules.delay_unit)
    if rules.duration is not None and known(rules.duration):
        _duration(rules)
    if rules.until is not None and known(rules.until):
        parse_moment(rules.until, UTC)
    if known(rules.if_past):
        _continues_if_past(rules.if_past)
    if known(rules.jitter):
        _jitter(rules.jitter)
    time_of_day = rules.time_of_day if known(rules.time_of_day) else None
    own_zone = None if time_of_day is None else parse_time_of_day(time_of_day)[1]
    if rules.window is not None and (isinstance(rules.window, Window | Mapping) or known(rules.window)):
        given = vars(_window(rules.window))
        window = Window(**{name: value for name, value in given.items() if known(value)})
        schedule, daily = _calendar(window, time_of_day, UTC)
        if schedule and daily and (own_zone is None or known(given["timezone"])):
            daily.first_open(daily.first_from(_ANY_DAY), schedule)


def plan(rules: TimeRules, *, now: datetime, zone: tzinfo, seed: str) -> Deadline:
    """The deadline of a delay that starts at ``now``, in a DAG whose timetable's zone is ``zone``."""
    _check_combination(rules)
    now = parse_moment(now, UTC)
    continues, jitter = _continues_if_past(rules.if_past), _jitter(rules.jitter)
    schedule, daily = _calendar(rules.window, rules.time_of_day, zone)
    notes: list[str] = []

    if rules.duration is not None or rules.delay_amount is not None:
        length, amount, unit = _length(rules, now)
        at = _end_of(length, now, schedule if rules.business_time else None, daily)
        if schedule and rules.business_time:
            notes += ["Only the window's open time counts", *schedule.reasons(now, at)]
        if daily:
            notes.append(f"The time of day is {daily}")
    elif rules.until is None and not daily:
        at, amount, unit = now, 0, "seconds"
    else:
        if daily and rules.until is None:
            at = daily.first_from(now + MICROSECOND)
        else:
            at = _stated(rules.until, now, schedule.zone if schedule else zone, daily)
        if at <= now:
            if not continues:
                raise InvalidExecutionTime(
                    f"until is {at.isoformat()}, which has passed. Give a later time, or if_past='continue'."
                )
            notes.append(f"{at.isoformat()} has already passed")
            at = now if rules.expires_after is None else at
        amount, unit = as_amount(timedelta(seconds=max(0, math.ceil((at - now).total_seconds()))))

    if schedule:
        due, at = at, _first_open(at, schedule, daily)
        if not rules.business_time:
            notes += schedule.reasons(due, at)
    draw = int.from_bytes(sha256(seed.encode(errors="backslashreplace")).digest()[:4])
    at, jitter_notes = _spread(at, schedule, jitter, draw)
    stored = _store(schedule, daily, jitter, draw) if schedule else None
    return Deadline(at, amount, unit, (*notes, *jitter_notes), stored)


def reopening(window: str, now: datetime) -> tuple[datetime, tuple[str, ...]] | None:
    """None if the stored ``window`` is open at ``now``; else when to fire instead, and why."""
    now = parse_moment(now, UTC)
    try:
        stored = json.loads(window)
        given = Window(**{name: stored[name] for name in _WINDOW_FIELDS})
        jitter, draw = timedelta(seconds=stored["jitter"]), int(stored["draw"])
        if not (_ZERO <= jitter <= MAX_SPAN and 0 <= draw < 2**32):
            raise ValueError("the jitter is out of range")
        daily = None
        if kept := stored.get("time_of_day"):
            daily = TimeOfDay(timedelta(seconds=kept["seconds"]) % DAY, find_zone(kept["timezone"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidWindow(f"The stored window {quote(window)} is damaged. Reschedule the delay.") from error
    schedule = Schedule.restore(given)
    opening = _first_open(now, schedule, daily)
    if opening == now:
        return None
    at, jitter_notes = _spread(opening, schedule, jitter, draw)
    return at, (*schedule.reasons(now, opening), *jitter_notes)


def _calendar(window: object, time_of_day: object, zone: tzinfo) -> tuple[Schedule | None, TimeOfDay | None]:
    """The window and the time of day. One that names no zone takes the other's, and else ``zone``."""
    clock, own_zone = (None, None) if time_of_day is None else parse_time_of_day(time_of_day)
    schedule = None if window is None else Schedule.parse(_window(window), own_zone or zone)
    zone = own_zone or (schedule.zone if schedule else zone)
    return schedule, None if clock is None else TimeOfDay(clock, zone)


def _stated(until: object, now: datetime, zone: tzinfo, daily: TimeOfDay | None) -> datetime:
    """The moment ``until``, or the first time of day from it."""
    at = parse_moment(until, daily.zone if daily else zone)
    check_horizon(at, now)
    # The first days of the calendar have no day before them, and have passed in any case.
    return daily.first_from(at) if daily and at.year > 1 else at


def _end_of(length: Duration, now: datetime, open_time: Schedule | None, daily: TimeOfDay | None) -> datetime:
    """When a wait from ``now`` ends. With ``open_time``, only that window's open time counts."""
    days, part_of_day = divmod(length.days, DAY)
    if daily and not part_of_day and not length.clock:
        return (
            daily.first_from(open_time.opening_after(now, days)) if open_time else daily.days_after(now, days)
        )
    at = open_time.add_open_time(now, length.days, length.clock) if open_time else now + length.total
    return daily.first_from(at) if daily else at


def _first_open(moment: datetime, schedule: Schedule, daily: TimeOfDay | None) -> datetime:
    return daily.first_open(moment, schedule) if daily else schedule.next_open(moment)


def _store(schedule: Schedule, daily: TimeOfDay | None, jitter: timedelta, draw: int) -> str:
    stored = schedule.as_fields() | {"jitter": jitter.total_seconds(), "draw": draw}
    if daily:
        stored["time_of_day"] = {"seconds": daily.since_midnight.total_seconds(), "timezone": str(daily.zone)}
    return json.dumps(stored, separators=(",", ":"))


def _spread(
    at: datetime, schedule: Schedule | None, jitter: timedelta, draw: int
) -> tuple[datetime, list[str]]:
    """Add ``draw`` / 2**32 of the jitter, or of the time to the window's closing if that is less."""
    room = schedule.open_for(at, jitter) if schedule else jitter
    added = room // MICROSECOND * draw // 2**32 * MICROSECOND
    return at + added, [f"Jitter adds {describe(added)}"] if added else []


def _check_combination(rules: TimeRules) -> None:
    given = [name for name in ("delay_amount", "duration", "until") if getattr(rules, name) is not None]
    given = given or [name for name in ("time_of_day", "throttle") if getattr(rules, name) is not None][:1]
    if len(given) != 1:
        raise InvalidDelayAmount(
            f"Give exactly one of delay_amount, duration and until; got {' and '.join(given) or 'none'}."
            + ("" if given else " A time_of_day or a throttle may also stand alone.")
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


def _length(rules: TimeRules, now: datetime) -> tuple[Duration, int | float, str]:
    """The wait of ``duration`` or ``delay_amount``, with its amount and unit."""
    if rules.duration is not None:
        length = _duration(rules)
        # 48 open hours are not two open days.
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


def _duration(rules: TimeRules) -> Duration:
    length = parse_duration(rules.duration, "duration", InvalidDelayAmount)
    problem = f"duration is {quote(rules.duration)}"
    if not length.total:
        raise InvalidDelayAmount(f"{problem}. Give at least a microsecond.")
    if rules.business_time and length.weeks:
        raise InvalidDelayAmount(f"{problem}, but a week of business time is ambiguous. Write days: P5D.")
    if rules.business_time and length.normalized and length.days and length.clock:
        raise InvalidDelayAmount(
            f"{problem}, which is ambiguous in business time: a timedelta turns 24 hours into a day. "
            "Write PT36H for open hours, or P1DT12H for open days and hours."
        )
    return length


def _jitter(value: object) -> timedelta:
    return _ZERO if value is None else parse_duration(value, "jitter", InvalidArgument).total


def _continues_if_past(value: object) -> bool:
    if tidy(value) not in ("fail", "continue"):
        raise InvalidArgument(f"if_past is {quote(value)}. Use 'fail' or 'continue'.")
    return tidy(value) == "continue"


def _window(value: object) -> Window:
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

"""The filter and each command, declared once. The hook, REST and the command line only translate into these.

A command is a ``TypedDict``. A field's annotation gives its type for the hook's callers, and its ``Takes``
explains and reads it. ``web.inputs`` makes the bodies of REST from these, and ``cli.definition`` the flags.
Every ``airflow`` command loads this module, so it imports little.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta, tzinfo
from functools import cache
from typing import Annotated, Any, NamedTuple, Required, TypedDict, cast, get_args, get_origin, get_type_hints

from airflow_delay_provider import flow
from airflow_delay_provider.errors import InvalidArgument, InvalidDelayAmount, InvalidWindow
from airflow_delay_provider.flow import read_flag, read_length
from airflow_delay_provider.timing.amounts import parse_unit, span
from airflow_delay_provider.timing.clock import WrittenLength
from airflow_delay_provider.timing.durations import Duration, parse_duration
from airflow_delay_provider.timing.moments import check_horizon, parse_moment
from airflow_delay_provider.timing.text import printed, quote, tidy
from airflow_delay_provider.timing.zones import parse_zone
from airflow_delay_provider.values import (
    Moment,
    encode_data,
    parse_client_id,
    parse_dag_id,
    parse_key,
    parse_key_prefix,
    parse_name,
    parse_reason,
    parse_text,
)
from airflow_delay_provider.wait import Wait

MAX_IDS = 500
# Overdue, held and throttled are parts of waiting. Stalled is a part of waiting and of executed.
STATUSES = ("all", "waiting", "overdue", "held", "throttled", "stalled", "executed", "cancelled", "error")
# A command with its values read, and without the fields that were not given.
Given = dict[str, Any]


class Takes(NamedTuple):
    """How a field is explained and read.

    :param read: Takes the field's name and value. Without one, the value is a moment in the command's zone.
    :param is_list: Whether it is a list of such moments.
    """

    help: str
    read: Callable[[str, Any], Any] | None = None
    is_list: bool = False


def read_id(value: object, of: str = "delay") -> int:
    text = printed(value)
    if not text.isdecimal() or len(text) > 100:
        raise InvalidArgument(f"{quote(value)} is no {of} id. Pass a number, or a key as key=.")
    # A number beyond 64 bits would make the database fail. Capped, it is an id that is simply not found.
    return min(int(text), 2**63 - 1)


def _listed(values: Any) -> Iterable[Any]:
    """Take one value in place of a list of them."""
    return values if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _ids(name: str, values: Any) -> tuple[int, ...]:
    ids = tuple(dict.fromkeys(map(read_id, _listed(values))))
    if len(ids) > MAX_IDS:
        raise InvalidArgument(f"there are {len(ids):,} ids. Give at most {MAX_IDS}, or a filter with all.")
    return ids


def _status(name: str, value: object) -> str | None:
    if (status := tidy(value).replace("canceled", "cancelled")) not in STATUSES:
        raise InvalidArgument(f"status {quote(value)} is none of {', '.join(STATUSES)}.")
    return None if status == "all" else status


def _not_empty(parse: Callable[[Any], str | None]) -> Callable[[str, Any], str]:
    def read(name: str, value: object) -> str:
        # A variable that was left empty must not widen a filter.
        if (text := parse(value)) is None:
            raise InvalidArgument(f"{name} is empty. Give it a value, or leave it out.")
        return text

    return read


def _text(name: str, value: object) -> str:
    return _not_empty(lambda value: parse_text(name, value))(name, value)


def _written_length(name: str, value: object) -> timedelta:
    read_length(name, value)
    return WrittenLength.of(parse_duration(value, name, InvalidDelayAmount))


def _as_given(name: str, value: object) -> object:
    return value


def _zone(name: str, value: object) -> tzinfo:
    try:
        return parse_zone(value)
    except InvalidWindow as error:
        raise InvalidArgument(error.detail) from None


def _by(parse: Callable[[Any], Any]) -> Callable[[str, Any], Any]:
    """Adapt a parser that takes only a value to ``Takes.read``, which also passes the field's name."""
    return lambda _, value: parse(value)


_key, _dag, _client = _not_empty(parse_key), _by(parse_dag_id), _by(parse_client_id)
Ids = Annotated[Iterable[int | str] | None, Takes(f"Only these delays, up to {MAX_IDS}", _ids)]
Data = Annotated[Any, Takes("JSON of up to 1 MiB", _by(encode_data))]


class Zoned(TypedDict, total=False):
    timezone: Annotated[
        str | None, Takes("Of times without an offset. Default: [core] default_timezone", _zone)
    ]


class Repeatable(TypedDict, total=False):
    request_id: Annotated[
        str | None, Takes("Up to 255 characters. A repeat with the same id does nothing", _text)
    ]


class Change(Repeatable, total=False):
    reason: Annotated[str | None, Takes("Why, for the history", _by(parse_reason))]


class Whose(TypedDict, total=False):
    dag_id: Annotated[str | None, Takes("Only the delays that this DAG armed, or that start it", _dag)]
    client_id: Annotated[int | str | None, Takes("Only this tenant's delays", _client)]


class WhoseAndKeys(Whose, total=False):
    """The fields of the filter that a hold can have."""

    key: Annotated[str | int | None, Takes("Only the delays with this key", _key)]
    key_prefix: Annotated[
        str | int | None, Takes("Only keys that begin with this", _not_empty(parse_key_prefix))
    ]


class Where(WhoseAndKeys, Zoned, total=False):
    """The filter. ``None`` does not narrow."""

    status: Annotated[str | None, Takes(f"One of {', '.join(STATUSES)}", _status)]
    ids: Ids
    target_dag_id: Annotated[str | None, Takes("Only the delayed runs that start this DAG", _dag)]
    run_id: Annotated[str | None, Takes("Only the delays that this run armed", _text)]
    task_id: Annotated[str | None, Takes("Only the delays that this task armed", _text)]
    map_index: Annotated[
        int | str | None,
        Takes("Only those of this item of a mapped task", lambda *given: flow.read_whole(*given, -1)),
    ]
    throttle: Annotated[str | int | None, Takes("Only the delays that name this throttle", _key)]
    due_from: Annotated[Moment | None, Takes("Only deadlines from this time on")]
    due_before: Annotated[Moment | None, Takes("Only deadlines before this time")]
    fires_from: Annotated[Moment | None, Takes("As due_from, but by fires_at, the forecast")]
    fires_before: Annotated[Moment | None, Takes("As due_before, but by fires_at, the forecast")]
    armed_before: Annotated[Moment | None, Takes("Only the delays that were armed before this time")]


class Previewed(TypedDict, total=False):
    dry_run: Annotated[bool, Takes("Say what would change, and change nothing", read_flag)]
    preview: Annotated[
        str | None, Takes("The id that a dry run gave. Change no more than that dry run would have", _text)
    ]


class OnOne(Change, Previewed, total=False):
    """What every action takes."""


class Action(OnOne, Where, total=False):
    """Resume or cancel. Give ``ids``, or a ``key``, or any filter with ``all``."""

    all: Annotated[bool, Takes("Act on every match of the filter", read_flag)]


class Length(Zoned, total=False):
    duration: Annotated[
        timedelta | str | None, Takes("This long from now, such as 90s or '3 days'", _written_length)
    ]
    delay_amount: Annotated[float | str | None, Takes("This many of delay_unit from now", _as_given)]
    delay_unit: Annotated[str | None, Takes("seconds, minutes, hours or days", _as_given)]


class RescheduleOne(OnOne, Length, total=False):
    """Give ``until``, or ``duration``, or ``delay_amount`` with ``delay_unit``."""

    until: Annotated[Moment | None, Takes("The new deadline, such as '2031-03-04 09:00'")]
    extend: Annotated[bool, Takes("Count the length from the present deadline, and not from now", read_flag)]
    if_due_at: Annotated[
        Iterable[Moment] | Moment | None,
        Takes("The present deadline of each id, in order. A delay that has another is left", is_list=True),
    ]


class Reschedule(RescheduleOne, Action, total=False):
    """Give the new deadline, and ``ids``, or a ``key``, or any filter with ``all``."""


class Answering(TypedDict, total=False):
    data: Data
    by: Annotated[str | int | None, Takes("The sender. Each counts once toward a wait's signals", parse_name)]


class SignalOne(OnOne, Answering, total=False):
    """Answer one delay."""


class SignalLink(Answering, total=False):
    key: Required[Annotated[str | int, Takes("The key that the run waits on", _key)]]
    label: Annotated[str | None, Takes("What the link's page and its button say. Default: Confirm", _text)]
    valid_for: Annotated[timedelta | str | None, Takes("How long it lasts. Default: 30 days", read_length)]


class Signal(SignalOne, Whose, total=False):
    """Give a ``key``, or ``ids``. A signal with ``ids`` reaches no other delay, and is not remembered."""

    key: Annotated[str | int | None, Takes("The key that the delays wait on", _key)]
    ids: Ids


class PlaceHold(Change, WhoseAndKeys, Length, total=False):
    """Give ``duration`` or ``until``, and a ``key``, a ``key_prefix``, a ``client_id`` or a ``dag_id``."""

    stop_clock: Annotated[bool, Takes("Time in the hold does not count toward the delays", read_flag)]
    until: Annotated[Moment | None, Takes("When the hold ends, such as '2031-03-04 09:00'")]


class WhichHolds(TypedDict, total=False):
    """Chooses the holds that were placed with these very values, and not wider ones that also apply."""

    key: Annotated[str | int | None, Takes("Only the holds that were placed with this key", _key)]
    dag_id: Annotated[str | None, Takes("Only the holds that were placed with this DAG", _dag)]
    client_id: Annotated[int | str | None, Takes("Only the holds that were placed with this tenant", _client)]


class Release(Repeatable, WhichHolds, total=False):
    """Give a hold's id, or a ``key``, which ``dag_id`` and ``client_id`` narrow."""


class ScheduleRun(Repeatable, Previewed, Zoned, total=False):
    """Give ``at`` or a length of time, unless there is a ``time_of_day``, a ``window`` or a ``throttle``."""

    # `fields_of` adds the arguments of `wait.Wait`.
    target_dag_id: Required[Annotated[str, Takes("The DAG to run", _dag)]]
    key: Required[Annotated[str | int, Takes("Names the run among those of its target and client", _key)]]
    at: Annotated[Moment | None, Takes("When to start it. As until, but at once if it has passed", _as_given)]
    data: Data
    client_id: Annotated[int | str | None, Takes("The tenant. Default: [delay] client_id", _client)]


class Field(NamedTuple):
    annotation: Any
    takes: Takes
    is_required: bool


@cache
def fields_of(command: Any) -> dict[str, Field]:
    """Return a command's fields by name, with those that it inherits."""
    found = {}
    for name, hint in get_type_hints(command, include_extras=True).items():
        is_required = get_origin(hint) is Required
        annotation, takes = get_args(get_args(hint)[0] if is_required else hint)
        found[name] = Field(annotation, takes, is_required)
    if command is ScheduleRun:
        found |= _fields_of_a_wait()
    return found


def _fields_of_a_wait() -> dict[str, Field]:
    """Return the arguments of ``Wait`` as fields that are passed on unread.

    Each one's meaning depends on the others, so ``wait.read`` reads them together.
    """
    found = {}
    for name, hint in get_type_hints(Wait, include_extras=True).items():
        annotation, help_text = get_args(hint)
        found[name] = Field(annotation, Takes(help_text, _as_given), is_required=False)
    return found


def _read_field(name: str, value: Any, takes: Takes, zone: tzinfo) -> Any:
    if takes.read:
        return takes.read(name, value)
    if takes.is_list:
        return [parse_moment(each, zone) for each in _listed(value)]
    return parse_moment(value, zone)


def read(command: Any, given: Mapping[str, Any], zone: tzinfo) -> Given:
    """Check and read a command's fields. ``zone`` is for times without an offset, unless one is given."""
    known = fields_of(command)
    if unknown := given.keys() - known.keys():
        raise InvalidArgument(f"there is no field {quote(min(unknown))}. Use {', '.join(known)}.")
    if missing := [name for name, field in known.items() if field.is_required and given.get(name) is None]:
        raise InvalidArgument(f"{missing[0]} is missing. Give it a value.")
    present = {name: value for name, value in given.items() if value is not None}
    zone = _zone("timezone", present["timezone"]) if "timezone" in present else zone
    values = {name: _read_field(name, value, known[name].takes, zone) for name, value in present.items()}
    # A flag that is off counts as not given, and so does the status "all", which is read as None.
    return {name: value for name, value in values.items() if value is not None and value is not False}


def by_id(given: Mapping[str, Any], delay_id: int | None) -> Given:
    """Narrow an action to one delay, if there is an id."""
    if delay_id is not None and given.keys() & {"all", *fields_of(Where)} - {"timezone"}:
        raise InvalidArgument("give either a delay's id, or a key or filter, but not both.")
    return dict(given) if delay_id is None else {**given, "ids": (delay_id,)}


def deadline(given: Given, now: datetime) -> datetime | timedelta:
    """Return a reschedule's new deadline or a hold's end, or with ``extend`` the length of time to add."""
    ways = given.keys() & {"until", "duration", "delay_amount"}
    is_extension = "extend" in given
    has_stray_unit = "delay_unit" in given and "delay_amount" not in given
    if len(ways) != 1 or has_stray_unit:
        raise InvalidDelayAmount("give one of until, duration, or delay_amount with delay_unit.")
    if "until" in ways and is_extension:
        raise InvalidDelayAmount("until cannot extend a delay. Give a duration, or leave out extend.")
    if moment := given.get("until"):
        check_horizon(moment, now)
        return cast(datetime, moment)
    length = given.get("duration") or _amount_as_length(given["delay_amount"], given.get("delay_unit"), now)
    return length if is_extension else now + length


def _amount_as_length(amount: object, unit: object, now: datetime) -> timedelta:
    total, nothing = span(amount, unit, now=now), timedelta()
    return WrittenLength.of(
        Duration(total, nothing) if parse_unit(unit) == "days" else Duration(nothing, total)
    )

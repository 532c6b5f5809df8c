"""Flow control: ``Throttle``, ``Debounce``, and the reading of the arguments that say when a delay may go.

``wait.read`` calls ``read`` for every interface. The readers of single values also serve ``commands``.
DAG files load this module, so it imports little.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_delay_provider.errors import InvalidArgument, InvalidData, InvalidDelayAmount
from airflow_delay_provider.timing.durations import parse_duration
from airflow_delay_provider.timing.text import printed, quote, tidy
from airflow_delay_provider.values import parse_name

if TYPE_CHECKING:
    from airflow.sdk import XComArg

MAX_LIMIT = 100_000
MAX_SIGNALS = 100
MAX_ITEMS = 100_000


@dataclass(frozen=True)
class Throttle:
    """Of all delays that name this throttle, at most ``limit`` end within any span of ``per``.

    :param name: Any text of up to 255 characters, such as ``mail/{{ params.tenant }}``.
    :param limit: From 1 to 100,000.
    :param per: A ``timedelta``, or text such as ``1m``.
    """

    name: "str | XComArg"
    limit: "int | str | XComArg"
    per: "timedelta | str | XComArg"


@dataclass(frozen=True, kw_only=True)
class Debounce:
    """Of the waiting delays with one key, only the newest goes on.

    :param max_wait: Caps the wait, counted from the first delay of the burst.
    :param collect: Whether the output's ``collected`` lists the data of every delay of the burst.
    :param max_items: The burst is due once it has this many delays, from 1 to 100,000.
    """

    max_wait: "timedelta | str | XComArg | None" = None
    collect: "bool | str | XComArg" = False
    max_items: "int | str | XComArg | None" = None


class Flow(NamedTuple):
    """The arguments once they are read, with ``Debounce`` and ``Throttle`` taken apart.

    ``debounce`` has become ``if_waiting="replace"``, and ``throttle`` is the throttle's name. Each field goes
    to the field of the same name in the ledger's ``Options``, ``Rate``, ``Rule`` or ``Request``.
    """

    if_waiting: str
    max_wait: timedelta | None = None
    collect: bool = False
    throttle: str | None = None
    limit: int = 0
    per: timedelta = timedelta()
    expires_after: timedelta | None = None
    lookback: timedelta = timedelta()
    signals: int = 1
    max_items: int | None = None


def read_length(name: str, value: object) -> timedelta:
    if not (length := parse_duration(value, name, InvalidDelayAmount).total):
        raise InvalidDelayAmount(f"{name} is {quote(value)}. Give a length of time greater than zero.")
    return length


def read_whole(name: str, value: object, least: int = 0, most: int = 2**31 - 1) -> int:
    # pandas turns a column of whole numbers with a gap into floats, so 5.0 is taken too.
    whole = re.fullmatch(r"([+-]?[0-9]{1,10})(\.0)?", printed(value))
    if not whole or not least <= int(whole[1]) <= most:
        raise InvalidArgument(f"{name} is {quote(value)}. Give a whole number from {least} to {most}.")
    return int(whole[1])


def read_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} is {quote(value)}. Pass True or False.")
    return value


def _rendered_flag(value: object) -> object:
    """Turn the text "True" or "False", which is what a template gives, into a boolean."""
    return {"true": True, "false": False}.get(tidy(value), value) if isinstance(value, str) else value


def read_if_waiting(name: str, value: object) -> str:
    if tidy(value) not in ("replace", "keep", "add"):
        raise InvalidArgument(f"{name} is {quote(value)}. Use 'replace', 'keep' or 'add'.")
    return tidy(value)


class _Option(NamedTuple):
    """How one value is read into a field of ``Flow``. Messages call it by its ``label``."""

    field: str
    label: str
    read: Callable[[str, Any], object]


def _count_up_to(most: int) -> Callable[[str, object], int]:
    return lambda name, value: read_whole(name, value, 1, most)


# By the name of the argument, or of the field of `Debounce` or `Throttle`.
_PLAIN = {
    "if_waiting": _Option("if_waiting", "if_waiting", read_if_waiting),
    "expires_after": _Option("expires_after", "expires_after", read_length),
    "lookback": _Option("lookback", "lookback", read_length),
    "signals": _Option("signals", "signals", _count_up_to(MAX_SIGNALS)),
}
_OF_DEBOUNCE = {
    "max_wait": _Option("max_wait", "the debounce's max_wait", read_length),
    "collect": _Option(
        "collect", "the debounce's collect", lambda name, value: read_flag(name, _rendered_flag(value))
    ),
    "max_items": _Option("max_items", "the debounce's max_items", _count_up_to(MAX_ITEMS)),
}
_OF_THROTTLE = {
    "name": _Option("throttle", "the throttle's name", parse_name),
    "limit": _Option("limit", "the throttle's limit", _count_up_to(MAX_LIMIT)),
    "per": _Option("per", "the throttle's per", read_length),
}
ARGUMENTS = (*_PLAIN, "debounce", "throttle")
IsKnown = Callable[[object], bool]


def read(given: Mapping[str, Any], default: str, is_known: IsKnown = lambda _: True) -> Flow:
    """Read the arguments of flow control among ``given``.

    :param default: What ``if_waiting`` is if neither it nor ``debounce`` is given.
    :param is_known: Tells the values to check. While a DAG is parsed, templates are passed over.
    """
    found = _read_options(_PLAIN, given, is_known)
    debounce, throttle = _rendered_flag(given.get("debounce")), given.get("throttle")
    if debounce is not False and _can_be_taken_apart(debounce, Debounce, is_known):
        if found.setdefault("if_waiting", "replace") != "replace":
            raise InvalidArgument(
                f"debounce means if_waiting='replace', not {found['if_waiting']!r}. Give one."
            )
        found |= _read_options(_OF_DEBOUNCE, _parts_of_debounce(debounce), is_known)
    if _can_be_taken_apart(throttle, Throttle, is_known):
        found |= _read_options(_OF_THROTTLE, _parts_of_throttle(throttle), is_known)
    return Flow(**{"if_waiting": default, **found})


def _read_options(
    options: Mapping[str, _Option], given: Mapping[str, Any], is_known: IsKnown
) -> dict[str, Any]:
    found = {}
    for name, option in options.items():
        value = given.get(name)
        if value is not None and is_known(value):
            found[option.field] = option.read(option.label, value)
    return found


def _can_be_taken_apart(value: object, kind: type, is_known: IsKnown) -> bool:
    """A ``Throttle`` whose name is a template has other fields to check. An XCom in its place has none."""
    return value is not None and (isinstance(value, (kind, Mapping)) or is_known(value))


def _parts_of_debounce(value: object) -> Mapping[str, Any]:
    example = "True, False or Debounce(max_wait='10m', collect=True)"
    return {} if value is True else _parts(Debounce, value, example)


def _parts_of_throttle(value: object) -> Mapping[str, Any]:
    example = "Throttle('mail', limit=5, per='1m')"
    parts = _parts(Throttle, value, example)
    for name in _OF_THROTTLE:
        if parts.get(name) is None:
            raise InvalidArgument(f"throttle has no {name}. Pass {example}.")
    return parts


def _parts(kind: type, value: object, example: str) -> Mapping[str, Any]:
    """Take an instance of ``kind``, or a mapping of its fields, which is what JSON and XComs can carry."""
    if isinstance(value, kind):
        return vars(value)
    name, known = kind.__name__.lower(), [field.name for field in fields(kind)]
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{name} is {quote(value)}. Pass {example}.")
    if unknown := [each for each in value if each not in known]:
        raise InvalidArgument(f"{name} has no field {quote(unknown[0])}. Use {', '.join(known)}.")
    return value


def check_data(data: str, flow: Flow, has_on_signal: bool) -> None:
    """Raise if the delay's output would overwrite a field of its data, which is given as JSON."""
    added = {
        "signal": has_on_signal,
        "signal_senders": has_on_signal,
        "signals": flow.signals > 1,
        "collected": flow.collect,
    }
    for name, is_added in added.items():
        if is_added and name in json.loads(data):
            raise InvalidData(
                f"data has a field {name!r}, which the delay's output would overwrite. Rename it."
            )

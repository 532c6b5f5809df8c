"""The arguments of flow control, and their checks. DAG files load this, so it imports little."""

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
    """The arguments, once they are read. ``debounce`` has become ``if_waiting="replace"``."""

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


ARGUMENTS = ("if_waiting", "debounce", "throttle", "expires_after", "lookback", "signals")


def read_length(name: str, value: object) -> timedelta:
    if not (length := parse_duration(value, name, InvalidDelayAmount).total):
        raise InvalidDelayAmount(f"{name} is {quote(value)}. Give a length of time greater than zero.")
    return length


def read_whole(name: str, value: object, least: int = 0, most: int = 2**31 - 1) -> int:
    if (
        not (whole := re.fullmatch(r"([+-]?[0-9]{1,10})(\.0)?", printed(value)))
        or not least <= int(whole[1]) <= most
    ):
        raise InvalidArgument(f"{name} is {quote(value)}. Give a whole number from {least} to {most}.")
    return int(whole[1])


def read_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} is {quote(value)}. Pass True or False.")
    return value


def _rendered_flag(value: object) -> object:
    """A template gives text."""
    return {"true": True, "false": False}.get(tidy(value), value) if isinstance(value, str) else value


def read_if_waiting(name: str, value: object) -> str:
    if tidy(value) not in ("replace", "keep", "add"):
        raise InvalidArgument(f"{name} is {quote(value)}. Use 'replace', 'keep' or 'add'.")
    return tidy(value)


def _as_mapping(kind: type, value: object, example: str) -> dict[str, Any]:
    """Take the class or a mapping of its fields, which is what JSON and XComs can carry."""
    name, known = kind.__name__.lower(), [field.name for field in fields(kind)]
    given = vars(value) if isinstance(value, kind) else value
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{name} is {quote(value)}. Pass {example}.")
    if unknown := [each for each in given if each not in known]:
        raise InvalidArgument(f"{name} has no field {quote(unknown[0])}. Use {', '.join(known)}.")
    return {each: given.get(each) for each in known}


def read(given: Mapping[str, Any], default: str, is_known: Callable[[object], bool] = lambda _: True) -> Flow:
    """Read the arguments of flow control among ``given``.

    :param default: What ``if_waiting`` is if neither it nor ``debounce`` is given.
    :param is_known: Tells the values to check. At parse time, templates are passed over.
    """
    found: dict[str, Any] = {}

    def take(field: str, name: str, value: object, reader: Callable[[str, object], object]) -> None:
        if value is not None and is_known(value):
            found[field] = reader(name, value)

    take("if_waiting", "if_waiting", given.get("if_waiting"), read_if_waiting)
    take("expires_after", "expires_after", given.get("expires_after"), read_length)
    take("lookback", "lookback", given.get("lookback"), read_length)
    take(
        "signals",
        "signals",
        given.get("signals"),
        lambda name, value: read_whole(name, value, 1, MAX_SIGNALS),
    )
    debounce, throttle = _rendered_flag(given.get("debounce")), given.get("throttle")
    if isinstance(debounce, Debounce | Mapping) or (
        debounce is not False and debounce is not None and is_known(debounce)
    ):
        if found.setdefault("if_waiting", "replace") != "replace":
            raise InvalidArgument(
                f"debounce means if_waiting='replace', not {found['if_waiting']!r}. Give one."
            )
        example = "True, False or Debounce(max_wait='10m', collect=True)"
        parts = _as_mapping(Debounce, {} if debounce is True else debounce, example)
        take("max_wait", "the debounce's max_wait", parts["max_wait"], read_length)
        take("collect", "the debounce's collect", _rendered_flag(parts["collect"]), read_flag)
        take(
            "max_items",
            "the debounce's max_items",
            parts["max_items"],
            lambda name, value: read_whole(name, value, 1, MAX_ITEMS),
        )
    if isinstance(throttle, Throttle | Mapping) or (throttle is not None and is_known(throttle)):
        example = "Throttle('mail', limit=5, per='1m')"
        parts = _as_mapping(Throttle, throttle, example)
        if missing := [name for name, value in parts.items() if value is None]:
            raise InvalidArgument(f"throttle has no {missing[0]}. Pass {example}.")
        take("throttle", "the throttle's name", parts["name"], parse_name)
        take(
            "limit",
            "the throttle's limit",
            parts["limit"],
            lambda name, value: read_whole(name, value, 1, MAX_LIMIT),
        )
        take("per", "the throttle's per", parts["per"], read_length)
    return Flow(default)._replace(**found)


def check_data(data: str, flow: Flow, has_on_signal: bool) -> None:
    """Raise if the delay's output would overwrite a field of its data, which is given as JSON."""
    added = {"signal": has_on_signal, "signals": flow.signals > 1, "collected": flow.collect}
    for name in (name for name, is_added in added.items() if is_added and name in json.loads(data)):
        raise InvalidData(f"data has a field {name!r}, which the delay's output would overwrite. Rename it.")

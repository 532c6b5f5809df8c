"""Reading the moments, lengths of time and filters that people give to the hook, REST and the CLI."""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from typing import TypedDict, Unpack

import pendulum
from airflow.sdk.configuration import conf

from airflow_delay_provider import settings
from airflow_delay_provider.errors import InvalidArgument, InvalidDelayAmount
from airflow_delay_provider.ledger import holds
from airflow_delay_provider.ledger.database import BATCH_SIZE, Ledger
from airflow_delay_provider.ledger.filters import EVERYTHING, Filter, Scope
from airflow_delay_provider.ledger.model import Status
from airflow_delay_provider.timing.amounts import span
from airflow_delay_provider.timing.durations import parse_duration
from airflow_delay_provider.timing.moments import check_horizon, parse_moment
from airflow_delay_provider.timing.text import quote, tidy
from airflow_delay_provider.values import Moment, parse_client_id, parse_dag_id, parse_key

# Overdue and held are parts of waiting.
STATUSES = ("all", "waiting", "overdue", "held", "executed", "cancelled", "error")


class Where(TypedDict, total=False):
    """The filter as people give it. ``None`` does not narrow."""

    status: str | None
    ids: Iterable[int | str] | None
    dag_id: str | None
    target_dag_id: str | None
    run_id: str | None
    task_id: str | None
    map_index: int | None
    key: str | int | None
    key_prefix: str | None
    client_id: int | str | None
    due_from: Moment | None
    due_before: Moment | None


def default_zone() -> tzinfo:
    name = str(conf.get("core", "default_timezone"))
    return pendulum.tz.local_timezone() if name == "system" else pendulum.timezone(name)


def read_moment(value: object, zone: tzinfo | None = None) -> datetime:
    """Without an offset or a ``zone``, a moment is in ``[core] default_timezone``."""
    return parse_moment(value, zone or default_zone())


def read_length(value: object, name: str = "duration") -> timedelta:
    if not (length := parse_duration(value, name, InvalidDelayAmount).total):
        raise InvalidDelayAmount(f"{name} is {quote(value)}. Give a length of time greater than zero.")
    return length


def read_deadline(
    now: datetime,
    *,
    until: object = None,
    duration: object = None,
    delay_amount: object = None,
    delay_unit: object = None,
    extend: bool = False,
    zone: tzinfo | None = None,
) -> datetime | timedelta:
    """Return a moment, or with ``extend`` the length of time to add."""
    given = [value for value in (until, duration, delay_amount) if value is not None]
    if len(given) != 1 or (until is not None and extend) or (delay_unit and delay_amount is None):
        raise InvalidDelayAmount(
            "give one of a time, a duration, or delay_amount with delay_unit. A time cannot extend."
        )
    if until is not None:
        check_horizon(moment := read_moment(until, zone), now)
        return moment
    length = span(delay_amount, delay_unit, now=now) if duration is None else read_length(duration)
    return length if extend else now + length


def read_id(value: object, of: str = "delay") -> int:
    text = str(value).strip()
    if not text.isdecimal() or len(text) > 100:
        raise InvalidArgument(f"{quote(value)} is no {of} id. Pass a number, or a key as key=.")
    # The largest that a database takes, and that no row has.
    return min(int(text), 2**63 - 1)


def read_whole(name: str, value: object, least: int = 0) -> int | None:
    if value is None:
        return None
    if not re.fullmatch(r"-?[0-9]{1,10}", text := str(value).strip()) or not least <= int(text) < 2**31:
        raise InvalidArgument(f"{name} is {quote(value)}. Give a whole number from {least} to {2**31 - 1:,}.")
    return int(text)


def read_request_id(value: object) -> str | None:
    text = read_text("request_id", value)
    if text and len(text) > 64:
        raise InvalidArgument(f"request_id has {len(text)} characters. Shorten it to 64.")
    return text


def read_text(name: str, value: object) -> str | None:
    """An empty text is refused, because a variable that was left empty must not widen a filter."""
    if value is not None and parse_key(value) is None:
        raise InvalidArgument(f"{name} is empty. Give it a value, or leave it out.")
    return parse_key(value)


def _read_ids(values: Iterable[int | str] | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    ids = tuple(dict.fromkeys(map(read_id, [values] if isinstance(values, str) else values)))
    if len(ids) > BATCH_SIZE:
        raise InvalidArgument(f"there are {len(ids):,} ids. Give at most {BATCH_SIZE}, or a filter with all.")
    return ids


def read_filter(
    ledger: Ledger,
    now: datetime,
    scope: Scope = EVERYTHING,
    zone: tzinfo | None = None,
    /,
    **given: Unpack[Where],
) -> Filter:
    if unknown := given.keys() - Where.__annotations__.keys():
        raise InvalidArgument(f"there is no filter {min(unknown)!r}. Use {', '.join(Where.__annotations__)}.")
    status = "all" if given.get("status") is None else tidy(given["status"]).replace("canceled", "cancelled")
    if status not in STATUSES:
        raise InvalidArgument(f"status {quote(given['status'])} is none of {', '.join(STATUSES)}.")
    dag_id, target = (
        None if (v := given.get(n)) is None else parse_dag_id(v) for n in ("dag_id", "target_dag_id")
    )
    start, end = (
        None if (v := given.get(n)) is None else read_moment(v, zone) for n in ("due_from", "due_before")
    )
    where = Filter(
        status=None if status == "all" else status,
        ids=_read_ids(given.get("ids")),
        dag_id=dag_id,
        target_dag_id=target,
        run_id=read_text("run_id", given.get("run_id")),
        task_id=read_text("task_id", given.get("task_id")),
        map_index=read_whole("map_index", given.get("map_index"), least=-1),
        key=read_text("key", given.get("key")),
        key_prefix=read_text("key_prefix", given.get("key_prefix")),
        client_id=None if (client := given.get("client_id")) is None else parse_client_id(client),
        due_from=start,
        due_before=end,
        scope=scope,
    )
    if status not in ("overdue", "held"):
        return where
    if status == "overdue":
        where = replace(where, due_before=min(overdue_before(now), end or now))
    return replace(where, status=Status.WAITING.value, held=status == "held", holds=holds.active(ledger, now))


def overdue_before(now: datetime) -> datetime:
    return now - settings.grace()

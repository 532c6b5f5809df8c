"""Reads the arguments of a delayed run by key, for ``scheduling``. Nothing here touches the ledger.

A request's ``stated_at`` is the time that the caller named. Its ``scheduled_at`` is the deadline, which a
window or jitter can put later.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any, Literal, NamedTuple, cast

from airflow_delay_provider import commands, flow, settings
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import InvalidArgument, InvalidDelayAmount
from airflow_delay_provider.flow import Debounce, Flow, Throttle
from airflow_delay_provider.ledger.model import Request, utcnow
from airflow_delay_provider.ledger.options import Options
from airflow_delay_provider.ledger.series import Rule
from airflow_delay_provider.service.filtering import default_zone
from airflow_delay_provider.service.planning import options_of, rule_of
from airflow_delay_provider.timing.deadline import TimeRules, plan
from airflow_delay_provider.timing.moments import check_horizon, parse_moment
from airflow_delay_provider.values import (
    Moment,
    encode_data,
    parse_client_id,
    parse_dag_id,
    parse_key,
    parse_shared_key,
)


@dataclass(frozen=True, kw_only=True)
class DelayedRun:
    """A run to start later. The arguments from ``time_of_day`` on are those of the operators.

    :param dag_id: The DAG to run.
    :param key: Names the run among those that the calling task schedules for that DAG and client.
    :param at: When to start it. Without an offset, in the calling DAG's zone. If it has passed, at once. With
        a ``time_of_day`` or a ``throttle`` it may be left out.
    :param data: The run's ``conf``, to which ``delayInfo`` is added.
    :param client_id: The tenant. Default: ``[delay] client_id``.
    :param if_waiting: Default: that of the call.
    """

    dag_id: str
    key: str | int
    at: Moment | None = None
    data: Any = None
    client_id: int | str | None = None
    time_of_day: str | None = None
    if_waiting: Literal["replace", "keep", "add"] | None = None
    debounce: Debounce | bool | None = None
    throttle: Throttle | None = None
    expires_after: timedelta | str | None = None
    lookback: timedelta | str | None = None


def _deadline(
    at: datetime | None, rules: dict[str, Any], flow: Flow, now: datetime, zone: tzinfo
) -> datetime:
    """Return the time of a run that is scheduled ``at`` a moment, or by a length or a time of day."""
    if at:
        check_horizon(at, now)
        if rules and rules.keys() != {"time_of_day"}:
            raise InvalidDelayAmount("give one of at, a duration, or delay_amount with delay_unit.")
    if "time_of_day" in rules:
        # Counted from the stated time even once that has passed, so that it is the same every night.
        start = min(now, at - timedelta(days=1)) if at else now
        return plan(TimeRules(until=at, **rules), now=start, zone=zone, seed="").at
    if rules:
        return cast(datetime, commands.deadline(rules, now))
    if not (at or flow.throttle):
        raise InvalidDelayAmount("there is no time. Give at, a duration, a time_of_day or a throttle.")
    return at or now


@lru_cache(maxsize=256)
def _shared(wanted: Flow, is_stated: bool) -> tuple[Options, Rule]:
    """The runs of a list mostly have the same options, which are then built and stored once."""
    return options_of(wanted), rule_of(wanted, syncs=True, is_stated=is_stated)


class ListReader:
    """Reads the runs of one call of ``schedule_runs``.

    :param zone: That of times without an offset.
    :param if_waiting: The default of the runs that give none.
    """

    def __init__(self, zone: tzinfo, if_waiting: str) -> None:
        self._zone = zone
        self._usual = flow.read({"if_waiting": if_waiting}, "replace")
        self._client_id = parse_client_id(settings.client_id())

    def read(self, run: DelayedRun, now: datetime) -> tuple[Request, Rule]:
        usual, client_id, zone = self._usual, self._client_id, self._zone
        target, key, data = parse_dag_id(run.dag_id), parse_key(run.key), encode_data(run.data)
        if key is None:
            raise InvalidArgument("key is empty. Give each run a key, which keeps a repeat from doubling it.")
        wanted = usual
        if (run.if_waiting, run.debounce, run.throttle, run.expires_after, run.lookback) != (None,) * 5:
            flow.check_data(data, wanted := flow.read(vars(run), usual.if_waiting), False)
            key = parse_shared_key(key) if run.debounce else key
        rules = {} if run.time_of_day is None else {"time_of_day": run.time_of_day}
        at = _deadline(None if run.at is None else parse_moment(run.at, zone), rules, wanted, now, zone)
        client_id = client_id if run.client_id is None else parse_client_id(run.client_id)
        # A list that is sent again before its time of day comes names the same time.
        options, rule = _shared(wanted, run.at is not None or (bool(rules) and wanted.if_waiting != "add"))
        return Request(now, at, data, client_id, options, key, "", target, wanted.throttle, at), rule


class SingleRun(NamedTuple):
    """A run from REST or the command line.

    :param content: What it asks for, by which a repeat of its ``request_id`` is compared.
    """

    request: Request
    rule: Rule
    content: Given


def read_single(given: Given, actor: str, now: datetime) -> SingleRun:
    """Read the command ``Schedule``, which ``actor`` has sent."""
    wanted, target = flow.read(given, "replace"), given["target_dag_id"]
    rules: dict[str, Any] = {
        name: given[name]
        for name in ("duration", "delay_amount", "delay_unit", "time_of_day")
        if name in given
    }
    at = _deadline(given.get("at"), rules, wanted, now, given.get("timezone") or default_zone())
    client_id, data = given.get("client_id", parse_client_id(settings.client_id())), given.get("data", "{}")
    flow.check_data(data, wanted, False)
    if given.get("debounce"):
        parse_shared_key(given["key"])
    options = options_of(wanted, asked_by=actor, asked_at=utcnow())
    request = Request(now, at, data, client_id, options, given["key"], "", target, wanted.throttle, at)
    content = {name: value for name, value in given.items() if name not in flow.ARGUMENTS} | wanted._asdict()
    if wanted.max_items is None:
        # Stored receipts hold a digest of the content, and those of 0.3.0 were made without this field.
        del content["max_items"]
    return SingleRun(request, rule_of(wanted, is_stated="at" in given), content)

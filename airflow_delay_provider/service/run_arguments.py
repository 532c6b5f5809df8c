"""Turns the arguments of a delayed run by key into a request for the ledger. ``scheduling`` calls it.

A request has two times. ``scheduled_at`` is its deadline. ``stated_at`` is the time that the caller named,
which with the key identifies the run. A list that is sent every night has to name the same time every night:

| The run has | It states |
|---|---|
| ``at`` or ``until`` | That time, at its ``time_of_day``. A window and jitter move only the deadline. |
| Only a ``time_of_day``, in a list | The next such time at which its window is open |
| A length of time, or only a window or a throttle | No time, so ``Rule.is_stated`` is false |
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from airflow_delay_provider import flow, settings, wait
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import InvalidArgument, InvalidDelayAmount
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.store.model import DelayRequest, utcnow
from airflow_delay_provider.ledger.store.options import Options
from airflow_delay_provider.service.filtering import default_zone
from airflow_delay_provider.service.operator_arming import options_of, rule_of
from airflow_delay_provider.timing.deadline import Deadline, TimeRules, plan, read_jitter, stated_moment
from airflow_delay_provider.timing.moments import parse_moment
from airflow_delay_provider.values import (
    Moment,
    encode_data,
    parse_client_id,
    parse_dag_id,
    parse_key,
    parse_shared_key,
)
from airflow_delay_provider.wait import Wait


@dataclass(kw_only=True, unsafe_hash=True)
class DelayedRun(Wait):
    """A run to start later. It also takes the time rules and the flow control of the operators.

    :param dag_id: The DAG to run.
    :param key: Names the run among those that the calling task schedules for that DAG and client.
    :param at: When to start it. This is ``until``, except that a time which has passed is due at once.
    :param data: The run's ``conf``, to which ``delayInfo`` is added.
    :param client_id: The tenant. Default: ``[delay] client_id``.
    :param if_waiting: Default: that of the call.
    """

    dag_id: str
    key: str | int
    at: Moment | None = None
    data: Any = None
    client_id: int | str | None = None


class _Times(NamedTuple):
    """When a run is to start. ``window`` is the text that the ledger stores of its window."""

    scheduled_at: datetime
    stated_at: datetime
    is_stated: bool
    window: str | None = None
    clock_since: datetime | None = None


def _wait_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that were given, with ``at`` spelled as the operators would spell it."""
    arguments = {name: value for name, value in given.items() if value is not None}
    if "at" not in arguments:
        return arguments
    for other in ("until", "duration", "delay_amount"):
        if other in arguments:
            raise InvalidDelayAmount(f"give one of at and {other}, since each says when the run starts.")
    return {"until": arguments["at"], "if_past": "continue", **arguments}


def _seed(target: str, client_id: int, key: str) -> str:
    """Return what decides a run's jitter. It is the same every night, so the deadline does not wander."""
    return f"{target}/{client_id}/{key}"


def _times(rules: TimeRules, now: datetime, zone: tzinfo, seed: str) -> _Times:
    deadline = plan(rules, now=now, zone=zone, seed=seed)
    # A time that has passed stays the deadline unless something moves it, so late runs start oldest first.
    scheduled_at = deadline.asked if deadline.at == now else deadline.at
    clock_since = now if deadline.has_a_clock else None
    return _Times(scheduled_at, deadline.asked, rules.until is not None, deadline.window, clock_since)


def _daily_times(rules: TimeRules, now: datetime, zone: tzinfo, seed: str) -> _Times:
    """Return the times of a listed run that has only a time of day.

    Say jitter has put today's 09:00 at 09:20, and the list is sent at 09:05 every day. If the list then named
    tomorrow's 09:00, it would replace the run every day. So it names today's until that deadline has come.
    """

    def first_after(moment: datetime) -> Deadline:
        return plan(rules, now=moment, zone=zone, seed=seed)

    deadline = first_after(now - read_jitter(rules.jitter))
    while deadline.at <= now:
        deadline = first_after(deadline.opening)
    # The lists of Friday, Saturday and Sunday night all mean Monday 09:00, if the window shuts at weekends.
    return _Times(deadline.at, deadline.opening, True, deadline.window)


def _has_only_a_time_of_day(rules: TimeRules) -> bool:
    waits = (rules.until, rules.duration, rules.delay_amount)
    return rules.time_of_day is not None and all(each is None for each in waits)


def _check_key_and_data(key: str, data: str, wanted: Flow, is_debounced: object) -> None:
    flow.check_data(data, wanted, has_on_signal=False)
    if is_debounced:
        parse_shared_key(key)


def _refuse_endless_postponing(run: DelayedRun, wanted: Flow) -> None:
    """Raise for an entry of a whole list whose run could never start.

    With ``duration="3d"``, each night would move the run to three days from then, and the first night that
    left the entry out would cancel it. A ``debounce`` says that such moves are meant.
    """
    is_a_length = run.duration is not None or run.delay_amount is not None
    if is_a_length and wanted.if_waiting == "replace" and not run.debounce:
        raise InvalidArgument(
            "a length of time counts from each call, so a list with cancel_missing would put this run off "
            "every time. State its time with at, or pass if_waiting='keep'."
        )


@lru_cache(maxsize=256)
def _options_and_rule(wanted: Flow, is_stated: bool, window: str | None) -> tuple[Options, Rule]:
    """The runs of a list mostly have the same options, which are then built and stored once."""
    return options_of(wanted, time_window=window), rule_of(wanted, syncs=True, is_stated=is_stated)


# These pick a run's values in one step, so that a list of a million can pass over those that are not given.
_time_values = attrgetter(*(name for name in wait.ARGUMENTS if name not in flow.ARGUMENTS))
_flow_values = attrgetter(*(name for name in wait.ARGUMENTS if name in flow.ARGUMENTS))
_NO_TIME_VALUES, _NO_FLOW_VALUES = _time_values(Wait()), _flow_values(Wait())


class ListReader:
    """Reads the runs of one call of ``schedule_runs``.

    :param zone: That of times without an offset.
    :param if_waiting: The default of the runs that give none.
    :param is_whole_list: Whether the call has ``cancel_missing``, and so names all its runs again each time.
    """

    def __init__(self, zone: tzinfo, if_waiting: str, is_whole_list: bool = False) -> None:
        self._zone = zone
        self._is_whole_list = is_whole_list
        self._usual = flow.read({"if_waiting": if_waiting}, "replace")
        self._client_id = parse_client_id(settings.client_id())

    def read(self, run: DelayedRun, now: datetime) -> tuple[DelayRequest, Rule]:
        target, key, data = parse_dag_id(run.dag_id), parse_key(run.key), encode_data(run.data)
        if key is None:
            raise InvalidArgument("key is empty. Give each run a key, which keeps a repeat from doubling it.")
        client_id = self._client_id if run.client_id is None else parse_client_id(run.client_id)

        wanted = self._usual
        if _flow_values(run) != _NO_FLOW_VALUES:
            wanted = flow.read(vars(run), wanted.if_waiting)
            _check_key_and_data(key, data, wanted, run.debounce)

        if run.at is not None and _time_values(run) == _NO_TIME_VALUES:
            # No rule moves such a time, so there is nothing to plan.
            scheduled_at = stated_at = stated_moment(run.at, now, self._zone)
            is_stated, window, clock_since = True, None, None
        else:
            rules = wait.time_rules(_wait_arguments(vars(run)))
            if self._is_whole_list:
                _refuse_endless_postponing(run, wanted)
            # Under "add", each request for "the next 09:00" is one more run, and not a repeat.
            is_daily = _has_only_a_time_of_day(rules) and wanted.if_waiting != "add"
            plan_times = _daily_times if is_daily else _times
            scheduled_at, stated_at, is_stated, window, clock_since = plan_times(
                rules, now, self._zone, _seed(target, client_id, key)
            )

        options, rule = _options_and_rule(wanted, is_stated, window)
        request = DelayRequest(
            now,
            scheduled_at,
            data,
            client_id,
            options,
            key,
            "",
            target,
            wanted.throttle,
            stated_at,
            clock_since,
        )
        return request, rule


class SingleRun(NamedTuple):
    """A run from REST or the command line.

    :param content: What it asks for, by which a repeat of its ``request_id`` is compared.
    """

    request: DelayRequest
    rule: Rule
    content: Given


# Stored receipts hold a digest of the content, which always had these fields, also at their defaults.
_ALWAYS_CONTENT = (
    *("if_waiting", "max_wait", "collect", "throttle", "limit", "per"),
    *("expires_after", "lookback", "signals"),
)


def _content(given: Given, wanted: Flow, zone: tzinfo) -> Given:
    """Return the request with its values as they were read, so that ``90m`` and ``1h30m`` are one request."""
    content = {name: value for name, value in given.items() if name not in flow.ARGUMENTS}
    for name, value in wanted._asdict().items():
        if name in _ALWAYS_CONTENT or value != Flow._field_defaults[name]:
            content[name] = value
    for name in content.keys() & {"at", "until"}:
        content[name] = parse_moment(content[name], zone)
    # In business time, 48h and 2d are different waits.
    if "duration" in content and "business_time" not in content:
        content["duration"] = flow.read_length("duration", content["duration"])
    if "jitter" in content:
        content["jitter"] = read_jitter(content["jitter"])
    return content


def read_single(given: Given, actor: str, now: datetime, is_repeat: bool = False) -> SingleRun:
    """Read the command ``Schedule``, which ``actor`` has sent."""
    target, key, data = given["target_dag_id"], given["key"], given.get("data", "{}")
    client_id = given.get("client_id", parse_client_id(settings.client_id()))
    zone = given.get("timezone") or default_zone()
    rules, wanted = wait.read(_wait_arguments(given), "replace")
    _check_key_and_data(key, data, wanted, given.get("debounce"))
    if is_repeat:
        # Its `until` may have passed since the first request, whose answer it gets all the same.
        rules = replace(rules, if_past="continue")
    times = _times(rules, now, zone, _seed(target, client_id, key))
    request = DelayRequest(
        created_at=now,
        scheduled_at=times.scheduled_at,
        stated_at=times.stated_at,
        clock_since=times.clock_since,
        continuation_data=data,
        client_id=client_id,
        options=options_of(wanted, time_window=times.window, asked_by=actor, asked_at=utcnow()),
        key=key,
        target_dag_id=target,
        throttle=wanted.throttle,
    )
    return SingleRun(request, rule_of(wanted, is_stated=times.is_stated), _content(given, wanted, zone))

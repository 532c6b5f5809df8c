"""Arms an operator's delay: from its rendered arguments to its row. ``on_worker.launch`` calls ``arm``.

``options_of`` and ``rule_of`` hand flow control to the ledger, for ``run_arguments`` too.
"""

import logging
from collections.abc import Callable, Container
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.flow import Flow, check_data
from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.lifecycle import arming
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Attempt, Delay, DelayRequest, iso
from airflow_delay_provider.ledger.store.options import Options, Rate
from airflow_delay_provider.ledger.store.retry_or_clear import Try
from airflow_delay_provider.service import targets
from airflow_delay_provider.timing.deadline import Deadline, TimeRules, plan
from airflow_delay_provider.values import check_stored, encode_data, parse_client_id

log = logging.getLogger("airflow.task")


class Terms(NamedTuple):
    """What an operator asks for.

    :param waited: How long its task has already waited as a stock sensor, if it has.
    """

    rules: TimeRules
    zone: tzinfo
    data: Any
    client_id: object
    key: str | None
    flow: Flow = Flow("add")
    next_module: str = ""
    on_signal: str | None = None
    target_dag_id: str | None = None
    waited: timedelta | None = None


class Armed(NamedTuple):
    delay: Delay
    data: str
    now: datetime


def _fields_among(flow: Flow, names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in flow._asdict().items() if name in names}


def options_of(flow: Flow, **more: Any) -> Options:
    """Return what the row keeps: each field of ``flow`` that ``Options`` has too, and ``more``."""
    rate = Rate(**_fields_among(flow, Rate.model_fields)) if flow.throttle else None
    return Options(**_fields_among(flow, Options.model_fields), rate=rate, **more)


def rule_of(flow: Flow, syncs: bool = False, is_stated: bool = False) -> Rule:
    """Return what the request does to the other delays of its key."""
    return Rule(**_fields_among(flow, Rule._fields), syncs=syncs, is_stated=is_stated)


def _plan(terms: Terms, attempt: Attempt, now: datetime, follows_a_try: bool) -> Deadline:
    rules, seed = terms.rules, f"{attempt.workflow_id}/{attempt.node_id}"
    if terms.waited is not None:
        # A stock sensor goes on when its time has passed, so the delay that replaces it must not fail then.
        first_start = now - terms.waited
        deadline = plan(replace(rules, if_past="continue"), now=first_start, zone=terms.zone, seed=seed)
        note = f"The wait counts from the task's first start, {iso(first_start)}"
        return replace(deadline, notes=(note, *deadline.notes))
    if follows_a_try and rules.until is not None:
        # An outage may have kept the first try from a deadline that was ahead then. One that had passed
        # before the run began was a mistake for every try.
        plan(rules, now=min(now, attempt.triggered_at or now), zone=terms.zone, seed=seed)
        rules = replace(rules, if_past="continue")
    return plan(rules, now=now, zone=terms.zone, seed=seed)


def _ended_runs(ledger: Ledger, attempt: Attempt, request: DelayRequest) -> set[str]:
    """Return the runs that armed the key before, if all have ended. It is asked before any lock is taken."""
    run_ids = {row.run_id for row in arming.armed_first(ledger, attempt, request)}
    return set() if not run_ids or supervisor.is_any_run_live(attempt.dag_id, run_ids) else run_ids


def _write(
    ledger: Ledger, attempt: Attempt, terms: Terms, now: datetime, follows_a_try: bool
) -> tuple[Delay, str | None]:
    deadline, data, flow = _plan(terms, attempt, now, follows_a_try), encode_data(terms.data), terms.flow
    check_data(data, flow, terms.on_signal is not None)
    timing = {"delay_amount": deadline.amount, "delay_unit": deadline.unit, "time_window": deadline.window}
    request = DelayRequest(
        created_at=now,
        scheduled_at=deadline.at,
        continuation_data=data,
        client_id=parse_client_id(settings.client_id() if terms.client_id is None else terms.client_id),
        options=options_of(flow, on_signal=terms.on_signal, **timing),
        key=terms.key,
        next_module=terms.next_module,
        target_dag_id=terms.target_dag_id,
        throttle=flow.throttle,
        clock_since=now if deadline.has_a_clock else None,
    )
    if terms.target_dag_id:
        targets.require_startable(ledger, terms.target_dag_id)
    why = "; ".join(deadline.notes) or None
    ended_runs = _ended_runs(ledger, attempt, request) if flow.if_waiting == "keep" else ()
    delay = arming.arm(ledger, attempt, request, why, rule_of(flow), ended_runs)
    if delay.created_at != now:
        return delay, None
    if why:
        log.info("About the deadline: %s.", why)
    return delay, data


def stored_data(ledger: Ledger, delay: Delay) -> str:
    data = queries.data_of(ledger, [delay.id])[delay.id]
    check_stored(data)
    return data


def arm(ledger: Ledger, attempt: Attempt, terms: Callable[[], Terms], *, is_retry: bool) -> Armed:
    """Return the task's delay: what an earlier try armed, or else a new one, which alone reads ``terms``."""
    now, data = ledger.now(), None
    delay, kind = arming.adopt(ledger, attempt) if attempt.try_number > 1 else (None, None)
    if delay is None:
        delay, data = _write(ledger, attempt, terms(), now, is_retry or kind is Try.UNSURE)
    (delay,) = notices.collect(ledger, [delay], now)
    return Armed(delay, data or stored_data(ledger, delay), now)

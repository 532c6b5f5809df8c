"""From an operator's rendered arguments to its row."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, tzinfo
from typing import Any, NamedTuple

from airflow_delay_provider import settings
from airflow_delay_provider.errors import InvalidData
from airflow_delay_provider.ledger import arming, notices, queries, steering
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.model import Attempt, Delay, Request
from airflow_delay_provider.ledger.tries import Try
from airflow_delay_provider.service import targets
from airflow_delay_provider.timing.deadline import Deadline, TimeRules, plan
from airflow_delay_provider.values import check_stored, encode_data, parse_client_id

log = logging.getLogger("airflow.task")


class Terms(NamedTuple):
    """What an operator asks for."""

    rules: TimeRules
    zone: tzinfo
    data: Any
    client_id: object
    key: str | None
    next_module: str = ""
    on_signal: str | None = None
    target_dag_id: str | None = None


class Armed(NamedTuple):
    delay: Delay
    data: str
    now: datetime


def _plan(terms: Terms, attempt: Attempt, now: datetime, follows_a_try: bool) -> Deadline:
    rules, seed = terms.rules, f"{attempt.workflow_id}/{attempt.node_id}"
    if follows_a_try and rules.until is not None:
        # An outage may have kept the first try from a deadline that was ahead then. One that had passed
        # before the run began was a mistake for every try.
        plan(rules, now=min(now, attempt.triggered_at or now), zone=terms.zone, seed=seed)
        rules = replace(rules, if_past="continue")
    return plan(rules, now=now, zone=terms.zone, seed=seed)


def _write(
    ledger: Ledger, attempt: Attempt, terms: Terms, now: datetime, follows_a_try: bool
) -> tuple[Delay, str | None]:
    deadline = _plan(terms, attempt, now, follows_a_try)
    request = Request(
        created_at=now,
        scheduled_at=deadline.at,
        delay_amount=deadline.amount,
        delay_unit=deadline.unit,
        continuation_data=encode_data(terms.data),
        client_id=parse_client_id(settings.client_id() if terms.client_id is None else terms.client_id),
        key=terms.key,
        next_module=terms.next_module,
        on_signal=terms.on_signal,
        time_window=deadline.window,
        target_dag_id=terms.target_dag_id,
    )
    if terms.on_signal and "signal" in json.loads(request.continuation_data):
        raise InvalidData("data has a field 'signal', which the signal's data would overwrite. Rename it.")
    if terms.target_dag_id:
        targets.require_startable(ledger, terms.target_dag_id)
    why = "; ".join(deadline.notes) or None
    delay = arming.arm(ledger, attempt, request, why)
    if delay.created_at != now:
        return delay, None
    if why:
        log.info("About the deadline: %s.", why)
    return delay, request.continuation_data


def stored_data(ledger: Ledger, delay: Delay) -> str:
    data = queries.data_of(ledger, [delay.id])[delay.id]
    check_stored(data)
    return data


def arm(
    ledger: Ledger, attempt: Attempt, terms: Callable[[], Terms], *, is_retry: bool, debounce: bool
) -> Armed:
    """Return the task's delay: what an earlier try armed, or else a new one, which alone reads ``terms``."""
    now, data = ledger.now(), None
    delay, kind = arming.adopt(ledger, attempt) if attempt.try_number > 1 else (None, None)
    if delay is None:
        delay, data = _write(ledger, attempt, terms(), now, is_retry or kind is Try.UNSURE)
    (delay,) = notices.collect(ledger, [delay], now)
    if debounce and delay.key and delay.is_waiting:
        delay = next((row for row in steering.debounce(ledger, delay, now) if row.id == delay.id), delay)
    return Armed(delay, data or stored_data(ledger, delay), now)

"""From the filter as a command gives it to the one that the ledger applies."""

from collections.abc import Mapping
from dataclasses import fields, replace
from datetime import datetime, tzinfo
from typing import Any

import pendulum
from airflow.sdk.configuration import conf

from airflow_delay_provider import commands, settings
from airflow_delay_provider.commands import Given
from airflow_delay_provider.ledger import holds, obstacles, queries
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.filters import EVERYTHING, Condition, Filter, Scope, is_set
from airflow_delay_provider.ledger.schema import delays

_DERIVED = ("overdue", "held", "throttled", "stalled")
_FIELDS = {field.name for field in fields(Filter)} - {"state", "scope"}


def default_zone() -> tzinfo:
    name = str(conf.get("core", "default_timezone"))
    return pendulum.tz.local_timezone() if name == "system" else pendulum.timezone(name)


def read(command: Any, given: Mapping[str, Any]) -> Given:
    """Read a command, with times that have no offset in ``[core] default_timezone``."""
    return commands.read(command, given, default_zone())


def overdue_before(now: datetime) -> datetime:
    return now - settings.grace()


def _states(ledger: Ledger, now: datetime) -> dict[str, dict[str, Condition]]:
    """Return what each derived status asks of a row, by its stored status. ``views`` agrees with this."""
    is_held, is_late = holds.is_held(holds.active(ledger, now)), delays.c.scheduled_at < overdue_before(now)
    needs_a_turn = delays.c.throttle.is_not(None) & delays.c.resumed_at.is_(None)
    stalled: dict[str, Condition] = {
        "executed": is_set(delays.c.review_at) & delays.c.error_message.is_not(None)
    }
    if blocked := obstacles.current(ledger):
        stalled["waiting"] = is_late & among(delays.c.target_dag_id, blocked) & ~is_held
    return {
        "overdue": {"waiting": is_late & ~is_held & ~needs_a_turn},
        "held": {"waiting": is_held},
        "throttled": {"waiting": (delays.c.scheduled_at <= now) & needs_a_turn & ~is_held},
        "stalled": stalled,
    }


def resolve(ledger: Ledger, given: Given, scope: Scope = EVERYTHING) -> Filter:
    where = Filter(**{name: given[name] for name in _FIELDS & given.keys()}, scope=scope)
    if where.status not in _DERIVED:
        return where
    return replace(where, status=None, state=_states(ledger, ledger.now())[where.status])


def counts(ledger: Ledger, where: Filter) -> dict[str, int]:
    """Count the matches of each status, the derived ones too."""
    parts = {
        name: [
            replace(
                where,
                status=status,
                state={status: condition & where.state[status] if where.state else condition},
            )
            for status, condition in state.items()
            if where.status in (None, status) and status in (where.state or state)
        ]
        for name, state in _states(ledger, ledger.now()).items()
    }
    return queries.counts(ledger, where, parts)

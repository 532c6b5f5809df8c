"""The one view of a delay that the page, the REST API and the CLI show, with its secrets masked."""

import json
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any

from airflow_delay_provider.ledger import holds, queries, steering
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.filters import Hold
from airflow_delay_provider.ledger.model import Delay, Event, Status
from airflow_delay_provider.runtime.masking import masked
from airflow_delay_provider.service.inputs import overdue_before

View = dict[str, Any]

_AS_STORED = (
    *("id", "status", "key", "client_id", "dag_id", "run_id", "task_id", "map_index", "workflow_id"),
    *("delay_node_id", "next_module", "on_signal", "target_dag_id", "target_run_id", "delay_amount"),
    *("delay_unit", "created_at", "scheduled_at", "executed_at", "closed_at", "signalled_at"),
)


def _why_it_waits(delay: Delay, hold: Hold | None, is_overdue: bool) -> str | None:
    if hold:
        return f"It is held by {hold.actor}" + (f": {hold.reason}" if hold.reason else ".")
    if delay.is_waiting and delay.error_message:
        return delay.error_message
    if is_overdue and delay.target_dag_id:
        return "The keeper has not started it. It is down, or busy with older delayed runs."
    return "Neither a triggerer nor the keeper has fired it. Check that both run." if is_overdue else None


def of_delay(delay: Delay, active_holds: Collection[Hold], now: datetime) -> View:
    hold = holds.holding(delay, active_holds)
    is_overdue = delay.is_waiting and not hold and delay.scheduled_at < overdue_before(now)
    return {
        **{name: getattr(delay, name) for name in _AS_STORED},
        "overdue": is_overdue,
        "held": hold is not None,
        "hold_id": hold and hold.id,
        "held_until": hold and hold.ends_at,
        "starting": delay.lease_until is not None,
        "nothing_followed": delay.status == Status.ERROR and delay.executed_at is not None,
        "waiting_because": masked(_why_it_waits(delay, hold, is_overdue)),
        "lateness_seconds": None if delay.lateness is None else delay.lateness.total_seconds(),
        "error_message": masked(delay.error_message),
        "actions": list(steering.allowed(delay)),
    }


def of_delays(ledger: Ledger, delays: Iterable[Delay]) -> Iterator[View]:
    now = ledger.now()
    active_holds = holds.active(ledger, now)
    return (of_delay(delay, active_holds, now) for delay in delays)


def of_event(event: Event) -> View:
    return event._asdict() | {"reason": masked(event.reason)}


def of_hold(hold: Hold) -> View:
    view = hold._asdict() | {"reason": masked(hold.reason)}
    del view["scope"]
    return view


def history(ledger: Ledger, delay: Delay) -> list[Event]:
    """Return the delay's history with every firing, the latest too."""
    lines = queries.history_of(ledger, delay.id)
    if firing := delay.firing():
        # Only the failure of its task can come after a firing.
        lines.insert(len(lines) - (delay.status == "error"), firing)
    return lines


def data(ledger: Ledger, delay: Delay) -> View:
    """Return the ``data`` and the ``signal``, for those who may read them."""
    stored = {
        "data": queries.data_of(ledger, [delay.id])[delay.id],
        "signal": queries.signal_of(ledger, delay),
    }
    return {name: text and masked(json.loads(text)) for name, text in stored.items()}

"""The one view of a delay that the page, the REST API and the CLI show, with its secrets masked."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store import item_lists
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay, Event, Status
from airflow_delay_provider.service.what_next import Scene, waiting_because, what_next
from airflow_delay_provider.values import encode_data

View = dict[str, Any]

_AS_STORED = (
    *("id", "kind", "status", "key", "client_id", "dag_id", "run_id", "task_id", "map_index", "workflow_id"),
    *(
        "delay_node_id",
        "next_module",
        "on_signal",
        "signals_received",
        "target_dag_id",
        "target_run_id",
        "throttle",
    ),
    *("created_at", "scheduled_at", "expires_at", "executed_at", "started_at", "closed_at", "signalled_at"),
)


def _options(delay: Delay) -> View:
    """Return the flow control that the row keeps, without defaults. Lengths of time are in ISO 8601."""
    stored = delay.options.model_dump(include={*Flow._fields, "rate"}, exclude_defaults=True)
    return dict(json.loads(encode_data(stored)))


def _view(delay: Delay, scene: Scene) -> View:
    standing = scene.standing(delay)
    hold, cover = standing.hold, standing.cover
    return {
        **{name: getattr(delay, name) for name in _AS_STORED},
        "delay_amount": delay.delay_amount,
        "delay_unit": delay.options.delay_unit,
        "signals_needed": delay.options.signals if delay.on_signal else None,
        "options": _options(delay),
        "collects": delay.digest is not None,
        "overdue": standing.is_late and not standing.is_throttled,
        "throttled": standing.is_throttled,
        "place_in_throttle": standing.place,
        "stalled": bool(
            (standing.is_late and standing.obstacle) or (delay.is_followed and delay.error_message)
        ),
        "held": hold is not None,
        "hold_id": cover and cover.id,
        "held_until": cover and cover.ends_at,
        "fires_at": (hold.ends_at if hold else delay.scheduled_at) if delay.is_waiting else None,
        "paused_dag_id": standing.paused_dag_id,
        "starting": delay.lease_until is not None,
        "nothing_followed": delay.status == Status.ERROR and delay.executed_at is not None,
        "waiting_because": masked(waiting_because(delay, standing)),
        "what_next": masked(what_next(delay, standing)),
        "lateness_seconds": None if delay.lateness is None else delay.lateness.total_seconds(),
        "error_message": masked(delay.error_message),
        "actions": list(delay.actions),
    }


def of_delays(ledger: Ledger, delays: Iterable[Delay]) -> Iterator[View]:
    scene = Scene(ledger)
    return (_view(delay, scene) for delay in delays)


def of_event(event: Event) -> View:
    return event._asdict() | {"reason": masked(event.reason)}


def of_hold(hold: Hold) -> View:
    view = hold._asdict() | {"reason": masked(hold.reason)}
    del view["scope"]
    return view


def _follows_firing(line: Event, firing: Event) -> bool:
    if line.action == "resumed":
        # A "Resume now" can be what fired the delay, or what let its work start afterwards.
        return line.new_scheduled_at is None
    return line.action in ("cancelled", "failed", "held") and line.happened_at >= firing.happened_at


def history(ledger: Ledger, delay: Delay) -> list[Event]:
    """Return the delay's history with every firing, the latest too."""
    lines = queries.history_of(ledger, delay.id)
    if firing := delay.firing():
        position = len(lines)
        while position and _follows_firing(lines[position - 1], firing):
            position -= 1
        lines.insert(position, firing)
    return lines


def data(ledger: Ledger, delay: Delay) -> View:
    """Return the data, and that of the signals and the digest, for those who may read them."""
    signals, collected = (
        [masked(json.loads(text)) for text in each] for each in item_lists.of(ledger, delay)
    )
    return {
        "data": masked(json.loads(queries.data_of(ledger, [delay.id])[delay.id])),
        "signal": signals[-1] if delay.signalled_at and signals else None,
        "signals": signals if delay.on_signal else None,
        "collected": collected if delay.digest else None,
    }

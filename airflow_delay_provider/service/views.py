"""The one view of a delay that the page, the REST API and the CLI show, with its secrets masked."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from airflow_delay_provider.ledger import holds, items, obstacles, queries
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.holds import Hold
from airflow_delay_provider.ledger.model import Delay, Event, Status
from airflow_delay_provider.ledger.obstacles import Obstacle
from airflow_delay_provider.ledger.reach import Index
from airflow_delay_provider.runtime.masking import masked
from airflow_delay_provider.service.filtering import overdue_before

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
    *("created_at", "scheduled_at", "expires_at", "executed_at", "closed_at", "signalled_at"),
)


class _Scene(NamedTuple):
    """What bears on all the delays that are shown."""

    now: datetime
    overdue_before: datetime
    holds: Index[Hold]
    obstacles: dict[str, Obstacle]


def _view(delay: Delay, scene: _Scene) -> View:
    hold, why = holds.holding(delay, scene.holds), None
    is_due = delay.is_waiting and not hold and delay.scheduled_at <= scene.now
    is_late = is_due and delay.scheduled_at < scene.overdue_before
    is_throttled = is_due and delay.throttle is not None and not delay.resumed_at
    obstacle = scene.obstacles.get(delay.target_dag_id or "") if is_due else None
    if hold:
        why = f"It is held by {hold.actor}" + (f": {hold.reason}" if hold.reason else ".")
    elif obstacle or delay.is_followed:
        why = obstacle.reason if obstacle else delay.error_message
    elif is_throttled:
        why = f"It waits for its turn in the throttle {delay.throttle}."
    elif is_late and delay.is_pause:
        why = "Neither a triggerer nor the keeper has fired it. Check that both run."
    elif is_late:
        why = "The keeper has not started it. It is down, or busy with older delayed runs."
    return {
        **{name: getattr(delay, name) for name in _AS_STORED},
        "delay_amount": delay.options.delay_amount,
        "delay_unit": delay.options.delay_unit,
        "signals_needed": delay.options.signals if delay.on_signal else None,
        "collects": delay.digest is not None,
        "overdue": is_late and not is_throttled,
        "throttled": is_throttled,
        "stalled": bool((is_late and obstacle) or (delay.is_followed and delay.error_message)),
        "held": hold is not None,
        "hold_id": hold and hold.id,
        "held_until": hold and hold.ends_at,
        "starting": delay.lease_until is not None,
        "nothing_followed": delay.status == Status.ERROR and delay.executed_at is not None,
        "waiting_because": masked(why),
        "lateness_seconds": None if delay.lateness is None else delay.lateness.total_seconds(),
        "error_message": masked(delay.error_message),
        "actions": list(delay.actions),
    }


def of_delays(ledger: Ledger, delays: Iterable[Delay]) -> Iterator[View]:
    now = ledger.now()
    scene = _Scene(now, overdue_before(now), Index(holds.active(ledger, now)), obstacles.current(ledger))
    return (_view(delay, scene) for delay in delays)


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
        # Only the failure of its task, or a late cancel, can come after a firing.
        lines.insert(len(lines) - (delay.status != Status.EXECUTED), firing)
    return lines


def data(ledger: Ledger, delay: Delay) -> View:
    """Return the data, and that of the signals and the digest, for those who may read them."""
    signals, collected = ([masked(json.loads(text)) for text in each] for each in items.of(ledger, delay))
    return {
        "data": masked(json.loads(queries.data_of(ledger, [delay.id])[delay.id])),
        "signal": signals[-1] if delay.signalled_at and signals else None,
        "signals": signals if delay.on_signal else None,
        "collected": collected if delay.digest else None,
    }

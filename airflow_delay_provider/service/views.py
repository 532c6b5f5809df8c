"""The one view of a delay that the page, the REST API and the CLI show, with its secrets masked."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store import item_lists
from airflow_delay_provider.ledger.store.database import Ledger, batched
from airflow_delay_provider.ledger.store.model import WINDOW, Delay, Event, Status
from airflow_delay_provider.service.standing import Standing, Standings
from airflow_delay_provider.service.statuses import DERIVED
from airflow_delay_provider.service.what_next import cap_of_its_burst, waiting_because, what_next
from airflow_delay_provider.values import encode_data

View = dict[str, Any]

_AS_STORED = (
    *("id", "kind", "status", "key", "client_id", "throttle"),
    *("dag_id", "run_id", "task_id", "map_index", "workflow_id", "delay_node_id"),
    *("next_module", "on_signal", "signals_received", "target_dag_id", "target_run_id"),
    *("created_at", "scheduled_at", "expires_at", "executed_at", "started_at", "closed_at", "signalled_at"),
)


def _options(delay: Delay) -> View:
    """Return the flow control that the row keeps, without defaults. Lengths of time are in ISO 8601."""
    stored = delay.options.model_dump(include={*Flow._fields, "rate"}, exclude_defaults=True)
    return dict(json.loads(encode_data(stored)))


def _digest(delay: Delay) -> View:
    burst = delay.options.burst
    return {
        "collects": delay.digest is not None,
        "digest_count": burst.count if burst and burst.digest else None,
        "digest_max_items": burst and burst.max_items,
        "digest_cap_at": cap_of_its_burst(delay),
    }


def _shown_status(delay: Delay, standing: Standing) -> str:
    if standing.derived:
        return standing.derived[0]
    if delay.is_followed and delay.set_aside_by == WINDOW:
        return "awaiting_window"
    return "expired" if standing.cause_of_expiry else delay.status


def _view(delay: Delay, standing: Standing) -> View:
    cover, has_expired = standing.cover, standing.cause_of_expiry is not None
    # An expired delay may have fired on the dot, but its work never came, so it was neither late nor on time.
    lateness = None if has_expired else delay.lateness
    return {
        **{name: getattr(delay, name) for name in _AS_STORED},
        "delay_amount": delay.delay_amount,
        "delay_unit": delay.options.delay_unit,
        "signals_needed": delay.options.signals if delay.on_signal else None,
        "options": _options(delay),
        **_digest(delay),
        "shown_status": _shown_status(delay, standing),
        **{name: name in standing.derived for name in DERIVED},
        "hold_id": cover and cover.id,
        "held_until": cover and cover.ends_at,
        "fires_at": standing.prospect.fires_at,
        "remaining": None if standing.remaining is None else standing.remaining.total_seconds(),
        "will_expire": standing.prospect.will_expire,
        "place_in_throttle": standing.prospect.place,
        "paused_dag_id": standing.paused_dag_id,
        "starting": delay.lease_until is not None,
        "expired": has_expired,
        "merged_into_id": standing.merged_into_id,
        "work_state": standing.work_state,
        "nothing_followed": delay.status == Status.ERROR and delay.executed_at is not None,
        "waiting_because": masked(waiting_because(delay, standing)),
        "what_next": masked(what_next(delay, standing)),
        "lateness_seconds": None if lateness is None else lateness.total_seconds(),
        "error_message": masked(delay.error_message),
        "actions": list(delay.actions),
    }


def of_delays(ledger: Ledger, delays: Iterable[Delay], *, with_work: bool = False) -> Iterator[View]:
    """Return the views of any number of delays, which are read a batch at a time.

    :param with_work: Whether to fill ``work_state``, which takes several reads of Airflow's database.
    """
    standings = Standings(ledger, with_work=with_work)
    return (view for batch in batched(delays) for view in map(_view, batch, standings.of(batch)))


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
    return with_its_firing(delay, queries.history_of(ledger, delay.id))


def with_its_firing(delay: Delay, lines: list[Event]) -> list[Event]:
    """Add the latest firing, which only the row records, to the stored lines of a delay's history."""
    if firing := delay.firing():
        position = len(lines)
        while position and _follows_firing(lines[position - 1], firing):
            position -= 1
        lines.insert(position, firing)
    return lines


def data(ledger: Ledger, delay: Delay) -> View:
    """Return the data, and that of the signals and the digest, for those who may read them."""
    items = item_lists.of(ledger, delay)
    signals = [masked(json.loads(text)) for text in items.signals]
    collected = [masked(json.loads(text)) for text in items.collected]
    return {
        "data": masked(json.loads(queries.data_of(ledger, [delay.id])[delay.id])),
        "signal": signals[-1] if delay.signalled_at and signals else None,
        "signal_senders": [masked(sender) for sender in items.senders] if delay.on_signal else None,
        "signals": signals if delay.on_signal else None,
        "collected": collected if delay.digest else None,
    }

"""Turns the service's view of a delay into the record that ``handlers`` prints."""

from collections.abc import Iterable
from datetime import datetime

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.ledger.store.model import Delay, iso
from airflow_delay_provider.service import views
from airflow_delay_provider.service.views import View
from airflow_delay_provider.timing.amounts import describe

COLUMNS = ("id", "status", "scheduled_at", "due", "dag_id", "run_id", "task", "key", "target_dag_id")


def plain(view: View) -> View:
    """Return the view with its times as text."""
    return {name: iso(value) if isinstance(value, datetime) else value for name, value in view.items()}


def _due(view: View, now: datetime) -> str | None:
    """Say in a few words when a delay goes, or what keeps it."""
    status, fires_at = view["shown_status"], view["fires_at"]
    if view["will_expire"]:
        return "will expire"
    if status in ("stalled", "expired"):
        return str(status)
    if fires_at is None:
        return None
    left = fires_at - now
    if status == "overdue":
        return f"overdue by {describe(-left)}"
    when = f"in {describe(left)}" if left.total_seconds() >= 1 else "now"
    return f"{status}, goes {when}" if status in ("held", "throttled") else when


def _task(view: View) -> str:
    return str(view["task_id"]) + (f"[{view['map_index']}]" if view["map_index"] >= 0 else "")


def delay_records(delays: Iterable[Delay], *, with_work: bool = False) -> list[View]:
    now, shown = open_ledger().now(), views.of_delays(open_ledger(), delays, with_work=with_work)
    return [plain(view) | {"due": _due(view, now), "task": _task(view)} for view in shown]

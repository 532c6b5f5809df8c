"""Delays and their history, as the commands print them."""

from datetime import datetime
from typing import Any

from airflow_delay_provider.ledger.model import Delay, Event, iso, utcnow
from airflow_delay_provider.service.lateness import overdue_before
from airflow_delay_provider.timing.amounts import describe

COLUMNS = ("id", "status", "scheduled_at", "due", "dag_id", "run_id", "task", "key", "target_dag_id")


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: iso(value) if isinstance(value, datetime) else value for name, value in fields.items()}


def _due(delay: Delay, is_overdue: bool) -> str | None:
    if not delay.is_waiting:
        return None
    left = delay.scheduled_at - utcnow()
    if is_overdue:
        return f"overdue by {describe(-left)}"
    return f"in {describe(left)}" if left.total_seconds() >= 1 else "now"


def delay_record(delay: Delay) -> dict[str, Any]:
    is_overdue = delay.is_waiting and delay.scheduled_at < overdue_before()
    return _plain(
        {
            "id": delay.id,
            "status": str(delay.status),
            "overdue": is_overdue,
            "scheduled_at": delay.scheduled_at,
            "due": _due(delay, is_overdue),
            "dag_id": delay.dag_id,
            "run_id": delay.run_id,
            "task": delay.task_id if delay.map_index < 0 else f"{delay.task_id}[{delay.map_index}]",
            "task_id": delay.task_id,
            "map_index": delay.map_index,
            "key": delay.key,
            "client_id": delay.client_id,
            "next_module": delay.next_module or None,
            "target_dag_id": delay.target_dag_id,
            "target_run_id": delay.target_run_id,
            "created_at": delay.created_at,
            "executed_at": delay.executed_at,
            "closed_at": delay.closed_at,
            "lateness_seconds": None if delay.lateness is None else delay.lateness.total_seconds(),
            "error_message": delay.error_message,
        }
    )


def event_record(event: Event) -> dict[str, Any]:
    return _plain(event._asdict())

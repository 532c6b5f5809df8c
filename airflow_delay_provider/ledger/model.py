"""The ledger's rows, as Python values."""

import json
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, NamedTuple


def utcnow() -> datetime:
    return datetime.now(UTC)


def iso(moment: datetime) -> str:
    """Format as ``2025-06-10T14:30:00.000Z``."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Status(StrEnum):
    WAITING = "waiting"
    EXECUTED = "executed"
    ERROR = "error"
    CANCELLED = "cancelled"


class Attempt(NamedTuple):
    """One try of the task instance that arms a delay."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    ti_id: str
    try_number: int
    max_tries: int
    run_after: datetime
    run_started_at: datetime | None = None

    @property
    def workflow_id(self) -> str:
        return f"{self.dag_id}/{self.run_id}"

    @property
    def node_id(self) -> str:
        return self.task_id if self.map_index < 0 else f"{self.task_id}[{self.map_index}]"

    @property
    def actor(self) -> str:
        return f"task {self.workflow_id}/{self.node_id}"


class Request(NamedTuple):
    """What a task asks the ledger to hold. Each field is a column."""

    delay_node_id: str
    created_at: datetime
    scheduled_at: datetime
    delay_amount: float
    delay_unit: str
    continuation_data: str
    client_id: int
    key: str | None = None
    next_module: str = ""
    time_window: str | None = None
    target_dag_id: str | None = None


class Delay(NamedTuple):
    """A row of ``workflow_delays`` without its data, which can be large. ``schema`` explains the columns."""

    id: int
    workflow_id: str
    delay_node_id: str
    client_id: int
    next_module: str
    status: str
    created_at: datetime
    scheduled_at: datetime
    executed_at: datetime | None
    closed_at: datetime | None
    error_message: str | None
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    key: str | None
    delay_amount: float
    delay_unit: str
    time_window: str | None
    ti_id: str
    try_number: int
    max_tries: int
    run_after: datetime
    run_started_at: datetime | None
    changed_at: datetime | None
    backfill_at: datetime | None
    target_dag_id: str | None
    token: str | None
    lease_until: datetime | None
    failing_since: datetime | None

    @property
    def is_waiting(self) -> bool:
        return self.status == Status.WAITING

    @property
    def is_steerable(self) -> bool:
        # Even under an expired lease the run may have started, so only a dispatcher can settle the row.
        return self.is_waiting and not self.lease_until

    @property
    def lateness(self) -> timedelta | None:
        return self.executed_at - self.scheduled_at if self.executed_at else None

    @property
    def target_run_id(self) -> str | None:
        """The id of the run that a delayed run starts."""
        return f"delay__{self.token}" if self.token else None

    def output(self, data: str) -> dict[str, Any]:
        """Return the stored ``data`` plus ``delayInfo``: what the next task or run receives."""
        amount = self.delay_amount
        info = {
            "scheduledAt": iso(self.scheduled_at),
            "delayAmount": int(amount) if amount == int(amount) else amount,
            "delayUnit": self.delay_unit,
        }
        return {**json.loads(data), "delayInfo": info}

    def waiting_output(self, data: str) -> dict[str, Any]:
        """Return the XCom ``delay``."""
        output = self.output(data)
        output["delayInfo"]["status"] = "scheduled"
        meta = {
            "delayScheduled": True,
            "executeAt": iso(self.scheduled_at),
            "jobName": f"delay_{self.workflow_id}_{self.delay_node_id}",
        }
        return {"nextModule": None, "_stopflowprocess": True, "_meta_": meta, "data": output}


class Event(NamedTuple):
    """A line of a delay's history."""

    action: str
    actor: str
    happened_at: datetime
    reason: str | None
    old_scheduled_at: datetime | None
    new_scheduled_at: datetime | None

"""The ledger's rows, as Python values."""

import json
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from hashlib import sha256
from typing import Any, NamedTuple

RUN_ID_PREFIX = "delay__"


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


def node_id(text: str) -> str:
    """Fit a ``delay_node_id`` into its column, and keep different ones different."""
    return text if len(text) <= 267 else f"{text[:200]}#{sha256(text.encode()).hexdigest()}"


class Attempt(NamedTuple):
    """One try of the task instance that arms a delay.

    :param triggered_at: When its run was triggered, or else when the task was last cleared.
    :param loop_pass: Tells apart the passes of a loop, which share their task id and map index.
    """

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    ti_id: str
    try_number: int
    max_tries: int
    run_after: datetime
    run_started_at: datetime | None = None
    clear_number: int = 0
    triggered_at: datetime | None = None
    team: str | None = None
    loop_pass: str = ""

    @property
    def workflow_id(self) -> str:
        return f"{self.dag_id}/{self.run_id}"

    @property
    def node_id(self) -> str:
        task = self.task_id if self.map_index < 0 else f"{self.task_id}[{self.map_index}]"
        return node_id(f"{task}@{self.loop_pass}") if self.loop_pass else task

    @property
    def actor(self) -> str:
        return f"task {self.workflow_id}/{self.node_id}"

    def columns(self) -> dict[str, Any]:
        """Return the columns that make this try a row's owner."""
        columns = self._asdict()
        del columns["loop_pass"]
        columns["triggered_at"] = self.triggered_at or self.run_after
        return {**columns, "workflow_id": self.workflow_id}


class Request(NamedTuple):
    """What the ledger is asked to hold. Each field is a column."""

    created_at: datetime
    scheduled_at: datetime
    delay_amount: float
    delay_unit: str
    continuation_data: str
    client_id: int
    key: str | None = None
    next_module: str = ""
    on_signal: str | None = None
    time_window: str | None = None
    target_dag_id: str | None = None


class Delay(NamedTuple):
    """A row of ``workflow_delays`` without its data, which can be large. ``schema`` explains the columns."""

    id: int
    workflow_id: str
    delay_node_id: str
    client_id: int
    status: str
    created_at: datetime
    scheduled_at: datetime
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    delay_amount: float
    delay_unit: str
    ti_id: str
    try_number: int
    max_tries: int
    run_after: datetime
    next_module: str = ""
    executed_at: datetime | None = None
    closed_at: datetime | None = None
    error_message: str | None = None
    team: str | None = None
    key: str | None = None
    time_window: str | None = None
    clear_number: int = 0
    run_started_at: datetime | None = None
    task_ended_at: datetime | None = None
    changed_at: datetime | None = None
    triggered_at: datetime | None = None
    notice_id: int | None = None
    resumed_at: datetime | None = None
    hold_id: int = 0
    on_signal: str | None = None
    signalled_at: datetime | None = None
    target_dag_id: str | None = None
    token: str | None = None
    lease_until: datetime | None = None
    failing_since: datetime | None = None
    superseded: str | None = None
    requested_at: datetime | None = None

    @property
    def is_waiting(self) -> bool:
        return self.status == Status.WAITING

    @property
    def lateness(self) -> timedelta | None:
        return self.executed_at - self.scheduled_at if self.executed_at else None

    @property
    def target_run_id(self) -> str | None:
        """The id of the run that a delayed run starts."""
        return f"{RUN_ID_PREFIX}{self.token}" if self.token else None

    def _info(self) -> dict[str, Any]:
        amount = self.delay_amount
        return {
            "scheduledAt": iso(self.scheduled_at),
            "delayAmount": int(amount) if amount == int(amount) else amount,
            "delayUnit": self.delay_unit,
        }

    def output(self, data: str, signal: str | None = None) -> dict[str, Any]:
        """Return what the next task or run receives, from the stored JSON of the data and of the signal."""
        output = {**json.loads(data), "delayInfo": self._info()}
        if self.on_signal:
            output["signal"] = None if signal is None else json.loads(signal)
            output["delayInfo"]["endedBy"] = "deadline" if signal is None else "signal"
        return output

    def waiting_output(self, data: str) -> dict[str, Any]:
        """Return the XCom ``delay``."""
        meta = {
            "delayScheduled": True,
            "executeAt": iso(self.scheduled_at),
            "jobName": f"delay_{self.workflow_id}_{self.delay_node_id}",
        }
        output = {**json.loads(data), "delayInfo": {**self._info(), "status": "scheduled"}}
        return {"nextModule": None, "_stopflowprocess": True, "_meta_": meta, "data": output}

    def firing(self) -> "Event | None":
        """Return the line of history that says that this arming fired, if it did."""
        if self.executed_at is None:
            return None
        actor = "signal" if self.signalled_at else "deadline"
        started = self.target_dag_id, self.target_run_id
        return Event("executed", actor, self.executed_at, None, self.scheduled_at, None, *started)


class Event(NamedTuple):
    """A line of a delay's history. The firing of a delayed run names the run that it started."""

    action: str
    actor: str
    happened_at: datetime
    reason: str | None
    old_scheduled_at: datetime | None
    new_scheduled_at: datetime | None
    target_dag_id: str | None = None
    target_run_id: str | None = None

"""The ledger's rows, as Python values. Every layer above the store passes these around.

A task's try (``Attempt``) asks for a delay (``DelayRequest``), which is stored and read back as a ``Delay``.
"""

import json
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from hashlib import sha256
from secrets import token_hex
from typing import Any, NamedTuple

from airflow_delay_provider.ledger.store.options import Options, Owner

RUN_ID_PREFIX = "delay__"
# `set_aside_by` says what keeps a due row waiting: 0 for nothing, a hold's id, or one of these two. With
# THROTTLE the row waits for its turn. With WINDOW it has fired, and its work waits for the window to open.
THROTTLE = -1
WINDOW = -2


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


class Kind(StrEnum):
    PAUSE = "pause"
    RUN = "run"


def node_id(text: str) -> str:
    """Fit a ``delay_node_id`` into its column. One that is too long ends in a hash, so it stays unique."""
    return text if len(text) <= 267 else f"{text[:200]}#{sha256(text.encode()).hexdigest()}"


class Attempt(NamedTuple):
    """One try of a task instance. ``Owner`` is the part of it that a row keeps as JSON.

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

    @property
    def owner(self) -> Owner:
        return Owner.model_validate(self._asdict() | {"triggered_at": self.triggered_at or self.run_after})

    def columns(self) -> dict[str, Any]:
        """Return the columns that make this try a row's owner."""
        names = ("workflow_id", "dag_id", "run_id", "task_id", "map_index", "team", "owner")
        return {name: getattr(self, name) for name in names} | {"delay_node_id": self.node_id}


class DelayRequest(NamedTuple):
    """A delay that is about to be written. Each field is a column of ``workflow_delays``."""

    created_at: datetime
    scheduled_at: datetime
    continuation_data: str
    client_id: int
    options: Options
    key: str | None = None
    next_module: str = ""
    target_dag_id: str | None = None
    throttle: str | None = None
    stated_at: datetime | None = None
    clock_since: datetime | None = None

    def columns(self) -> dict[str, Any]:
        """Return the columns of a new, waiting row. Each call makes a new token for a delayed run."""
        expires_after = self.options.expires_after
        return self._asdict() | {
            "kind": "run" if self.target_dag_id else "pause",
            "status": "waiting",
            "token": token_hex(16) if self.target_dag_id else None,
            "review_at": expires_after and self.scheduled_at + expires_after,
        }


class Delay(NamedTuple):
    """A row of ``workflow_delays`` without its data, which can be large. ``schema`` explains the columns."""

    id: int
    kind: str
    workflow_id: str
    delay_node_id: str
    client_id: int
    status: str
    created_at: datetime
    scheduled_at: datetime
    dag_id: str
    options: Options
    run_id: str = ""
    task_id: str = ""
    map_index: int = -1
    owner: Owner | None = None
    team: str | None = None
    key: str | None = None
    next_module: str = ""
    executed_at: datetime | None = None
    started_at: datetime | None = None
    closed_at: datetime | None = None
    error_message: str | None = None
    task_ended_at: datetime | None = None
    unseen_since: datetime | None = None
    resumed_at: datetime | None = None
    set_aside_by: int = 0
    throttle: str | None = None
    review_at: datetime | None = None
    expected_at: datetime | None = None
    clock_since: datetime | None = None
    signals_received: int = 0
    signalled_at: datetime | None = None
    target_dag_id: str | None = None
    token: str | None = None
    lease_until: datetime | None = None
    stated_at: datetime | None = None

    @property
    def is_waiting(self) -> bool:
        return self.status == "waiting"

    @property
    def is_pause(self) -> bool:
        return self.kind == Kind.PAUSE

    @property
    def is_followed(self) -> bool:
        """Whether it has fired and the work after it is still to start. The keeper *follows* such rows."""
        return self.status == Status.EXECUTED and self.review_at is not None and self.started_at is None

    @property
    def is_to_come(self) -> bool:
        """Whether its conditions still apply: it waits, or it has fired and its work is still to start."""
        return self.is_waiting or self.is_followed

    @property
    def only_awaits_its_turn(self) -> bool:
        """Whether its deadline has ended its wait, and nothing but its throttle has kept it from firing.

        That is so while the throttle has it set aside, and after it was put back into its queue to fire.
        """
        is_put_back = self.set_aside_by == 0 and self.expected_at is not None
        return (
            self.is_waiting and self.throttle is not None and (self.set_aside_by == THROTTLE or is_put_back)
        )

    @property
    def is_cancelled_late(self) -> bool:
        """Whether it was cancelled, or expired, between its firing and the start of its work."""
        return self.status == Status.CANCELLED and self.executed_at is not None

    @property
    def ti_id(self) -> str:
        return self.owner.ti_id if self.owner else ""

    @property
    def delay_amount(self) -> float:
        """The amount that was asked for. For a stated time, the seconds from the arming to that time."""
        if self.options.delay_amount is not None:
            return self.options.delay_amount
        return max(0, round(((self.stated_at or self.scheduled_at) - self.created_at).total_seconds(), 3))

    @property
    def on_signal(self) -> str | None:
        return self.options.on_signal

    @property
    def digest(self) -> str | None:
        """The name of the list in ``item_lists`` that holds the data of its burst, if it collects that."""
        return self.options.burst.digest if self.options.burst else None

    @property
    def has_items(self) -> bool:
        """Whether its output holds data that came after it was armed."""
        return bool(self.signals_received or self.digest)

    @property
    def triggered_at(self) -> datetime:
        """When its run was triggered, or it was asked for. Cancels and signals sent since then reach it."""
        return self.owner.triggered_at if self.owner else self.options.asked_at or self.created_at

    @property
    def expires_at(self) -> datetime | None:
        return self.scheduled_at + self.options.expires_after if self.options.expires_after else None

    @property
    def lateness(self) -> timedelta | None:
        return self.executed_at - self.scheduled_at if self.executed_at else None

    @property
    def target_run_id(self) -> str | None:
        """The id of the run that a delayed run starts."""
        return self.run_id_for(self.token) if self.token else None

    @staticmethod
    def run_id_for(token: str) -> str:
        return f"{RUN_ID_PREFIX}{token}"

    @property
    def actions(self) -> tuple[str, ...]:
        """What can be done to it now."""
        if self.started_at:
            return ()
        if self.is_followed:
            # "Resume now" has a use only while a hold, a window or a throttle keeps the work from starting.
            return ("resume", "cancel") if self.set_aside_by else ("cancel",)
        if self.lease_until:
            # The keeper is creating its run, which may exist already.
            return ("cancel",)
        if not self.is_waiting:
            # A delayed run that failed to start can be tried again. A failed pause has no task to go on with.
            is_failed_run = self.status == Status.ERROR and not self.is_pause
            return ("resume", "cancel") if is_failed_run else ()
        if self.signalled_at:
            # Its signals have ended the wait, although a hold may still keep the row from firing.
            return ("resume", "cancel")
        # After a "Resume now", or once only the throttle is left, the wait has ended without a signal.
        if self.on_signal and not self.resumed_at and not self.only_awaits_its_turn:
            return ("resume", "reschedule", "cancel", "signal")
        return ("resume", "reschedule", "cancel")

    def _info(self) -> dict[str, Any]:
        amount = self.delay_amount
        return {
            "scheduledAt": iso(self.scheduled_at),
            "delayAmount": int(amount) if amount == int(amount) else amount,
            "delayUnit": self.options.delay_unit,
        }

    def output(
        self,
        data: str,
        signals: Sequence[str] = (),
        collected: Sequence[str] = (),
        senders: Sequence[str | None] = (),
    ) -> dict[str, Any]:
        """Return what the next task or run receives, from the stored JSON of the data and of its items.

        :param senders: The ``by`` of each of the signals.
        """
        output = {**json.loads(data), "delayInfo": self._info()}
        if self.digest:
            output["collected"] = [json.loads(item) for item in collected]
        if self.on_signal:
            received = [json.loads(item) for item in signals]
            output.setdefault("signals", received)
            output.setdefault("signal_senders", list(senders))
            output["signal"] = received[-1] if self.signalled_at and received else None
            output["delayInfo"]["endedBy"] = "signal" if self.signalled_at else "deadline"
        return output

    def waiting_output(self, data: str) -> dict[str, Any]:
        """Return the XCom ``delay``, which describes the delay while it waits."""
        meta = {
            "delayScheduled": True,
            "executeAt": iso(self.scheduled_at),
            "jobName": f"delay_{self.workflow_id}_{self.delay_node_id}",
        }
        output = {**json.loads(data), "delayInfo": {**self._info(), "status": "scheduled"}}
        return {"nextModule": None, "_stopflowprocess": True, "_meta_": meta, "data": output}

    def firing(self) -> "Event | None":
        """Return the line of history for this row's firing, if it has fired.

        Firing stores no such line, since the row has all the facts. ``arming`` stores it before a clear
        overwrites them.
        """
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

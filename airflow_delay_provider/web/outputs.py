"""What the REST API answers."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from airflow._shared.secrets_masker import redact
from pydantic import AfterValidator, BaseModel, Field

from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.service.lateness import overdue_before
from airflow_delay_provider.web.rights import Rights

_Masked = Annotated[str, AfterValidator(lambda text: redact(text))]


def _possible_actions(delay: Delay) -> list[str]:
    if delay.is_steerable:
        return ["resume", "reschedule", "cancel"]
    return ["resume"] if delay.target_dag_id and delay.status == Status.ERROR else []


class DelayRow(BaseModel):
    id: int
    status: Status
    overdue: bool = Field(description="Waiting, and more than `[delay] grace_seconds` past its deadline.")
    starting: bool = Field(description="A delayed run that the dispatcher has taken.")
    key: str | None
    client_id: int
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    workflow_id: str
    delay_node_id: str
    next_module: str
    target_dag_id: str | None = Field(description="The DAG that a delayed run starts.")
    target_run_id: str | None = Field(description="The id of that run, which exists once it is executed.")
    delay_amount: float
    delay_unit: str
    created_at: datetime
    scheduled_at: datetime
    executed_at: datetime | None
    closed_at: datetime | None
    lateness_seconds: float | None
    error_message: _Masked | None
    actions: list[Literal["resume", "reschedule", "cancel"]] = Field(description="What the caller may do.")

    @classmethod
    def of(cls, delay: Delay, rights: Rights, **more: Any) -> Self:
        derived = {
            "overdue": delay.is_waiting and delay.scheduled_at < overdue_before(),
            "starting": delay.is_waiting and delay.lease_until is not None,
            "target_run_id": delay.target_run_id,
            "lateness_seconds": None if delay.lateness is None else delay.lateness.total_seconds(),
            "actions": [] if rights.missing_to_steer(delay) else _possible_actions(delay),
        }
        return cls.model_validate(delay._asdict() | derived | more)


class HistoryLine(BaseModel):
    action: str
    actor: str
    happened_at: datetime
    reason: _Masked | None
    old_scheduled_at: datetime | None
    new_scheduled_at: datetime | None


class DelayDetail(DelayRow):
    history: list[HistoryLine]
    data: dict[str, Any] | None = Field(None, description="Masked. Null without the right to read XComs.")


class Page(BaseModel):
    delays: list[DelayRow]
    has_more: bool
    now: datetime = Field(description="The server's clock, for countdowns.")


class Changed(BaseModel):
    delays: list[DelayRow] = Field(description="The delays that changed, as they are now.")
    forbidden_ids: list[int] = Field([], description="Matches of a key that the caller may only see.")


class Counts(BaseModel):
    waiting: int = Field(description="Includes the overdue.")
    overdue: int
    executed: int
    cancelled: int
    error: int


class Bucket(BaseModel):
    due_from: datetime
    due_before: datetime
    waiting: int


class Chart(BaseModel):
    buckets: list[Bucket]


class Problem(BaseModel):
    code: str
    detail: str

"""What the REST API answers: the service's views, with what depends on the caller."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.metadata import dag_runs
from airflow_delay_provider.ledger.keys.series import Outcome
from airflow_delay_provider.ledger.store.model import Delay, Kind, Status
from airflow_delay_provider.service import views
from airflow_delay_provider.service.statuses import ShownStatus
from airflow_delay_provider.web.rights import Rights


def rows(delays: Sequence[Delay], rights: Rights, *, with_work: bool = False) -> list[views.View]:
    """Return the fields of ``DelayRow``, and ``with_work`` also the state of the work that followed."""
    runs = dag_runs.existing(
        [run for d in delays for run in ((d.dag_id, d.run_id), (d.target_dag_id, d.target_run_id))]
    )
    return [
        view
        | {
            "actions": [] if rights.missing_to_steer(delay) else view["actions"],
            "run_exists": (delay.dag_id, delay.run_id) in runs,
            "target_run_exists": (delay.target_dag_id, delay.target_run_id) in runs,
        }
        for delay, view in zip(
            delays, views.of_delays(open_ledger(), delays, with_work=with_work), strict=True
        )
    ]


class DelayRow(BaseModel):
    id: int
    kind: Kind
    status: Status
    shown_status: ShownStatus = Field(description="The one status that the page shows it with.")
    overdue: bool = Field(
        description="Waiting, not held or throttled, and over `[delay] grace_seconds` past its deadline."
    )
    held: bool = Field(description="A hold keeps it from firing, or its work from starting.")
    hold_id: int | None = Field(description="The last to end of the holds that match it, held or not.")
    held_until: datetime | None
    throttled: bool = Field(description="It waits for its turn in its throttle, to fire or to start.")
    place_in_throttle: int | None = Field(
        description="From 1. Null unless it is in the queue, and will get a turn."
    )
    stalled: bool = Field(description="Its work could have started, and is over the grace late.")
    starting: bool = Field(description="A delayed run that the keeper has taken.")
    will_expire: bool = Field(description="It will expire before it can go.")
    expired: bool = Field(description="It was cancelled by its `expires_after`.")
    merged_into_id: int | None = Field(description="The delay whose digest has taken its item.")
    nothing_followed: bool = Field(description="It fired, but then its task failed.")
    waiting_because: str | None = Field(description="Why it is held, throttled, late or stalled, or expired.")
    what_next: str = Field(description="What happens to it next, and what to do if that needs somebody.")
    paused_dag_id: str | None = Field(description="The DAG of its work, if that is paused.")
    key: str | None
    client_id: int
    dag_id: str
    run_id: str = Field(description="Empty if it was scheduled over REST or the CLI.")
    run_exists: bool
    task_id: str
    map_index: int
    workflow_id: str
    delay_node_id: str
    next_module: str
    on_signal: str | None
    signals_needed: int | None
    signals_received: int
    throttle: str | None
    options: dict[str, Any] = Field(
        description="Its flow control, such as `lookback`, where not the default."
    )
    collects: bool = Field(description="It carries a digest.")
    digest_count: int | None = Field(description="How many items that has.")
    digest_max_items: int | None = Field(description="At how many items its burst is due.")
    digest_cap_at: datetime | None = Field(description="When `max_wait` ends its burst at the latest.")
    expires_at: datetime | None
    target_dag_id: str | None = Field(description="The DAG that a delayed run starts.")
    target_run_id: str | None = Field(description="The id of that run, which exists once it is executed.")
    target_run_exists: bool
    delay_amount: float
    delay_unit: str
    created_at: datetime
    scheduled_at: datetime
    fires_at: datetime | None = Field(
        description="When it should go, after holds, its window and its throttle. Null if it will not."
    )
    remaining: float | None = Field(description="The seconds that it has left. In business time, open ones.")
    executed_at: datetime | None
    started_at: datetime | None = Field(description="When the first task after it passed the start check.")
    closed_at: datetime | None
    signalled_at: datetime | None
    lateness_seconds: float | None
    error_message: str | None
    actions: list[Literal["resume", "reschedule", "cancel", "signal"]] = Field(
        description="What the caller may do."
    )


class HistoryLine(BaseModel):
    action: str
    actor: str
    happened_at: datetime
    reason: str | None
    old_scheduled_at: datetime | None
    new_scheduled_at: datetime | None
    target_dag_id: str | None
    target_run_id: str | None = Field(description="The run that this firing started.")
    target_run_exists: bool


class DelayDetail(DelayRow):
    work_state: str | None = Field(description="Airflow's state of the run or the tasks that followed it.")
    history: list[HistoryLine]
    data: dict[str, Any] | None = Field(None, description="Masked. Null without the right to read XComs.")
    signal: dict[str, Any] | None = Field(None, description="The data of its signal, shown as `data` is.")
    signals: list[dict[str, Any]] | None = Field(None, description="That of each signal that has come.")
    signal_senders: list[str | None] | None = Field(None, description="The `by` of each of those signals.")
    collected: list[dict[str, Any]] | None = Field(None, description="The items of its digest.")


class Answer(BaseModel):
    repeat: bool = Field(description="The request had come before, and this is its first answer.")


class ScheduleAnswer(DelayRow, Answer):
    outcome: Outcome


class PurgedAnswer(Answer):
    """The request was carried out before, and its delay has been purged since."""

    id: int | None
    outcome: Outcome


class SchedulePreview(BaseModel):
    """What a request would do. It is the answer to a dry run."""

    preview: str = Field(description="The id that holds the request itself to this.")
    outcome: Outcome
    id: int | None = Field(description="The earlier run that would answer for it. Null for a new one.")
    status: Status | None = Field(description="Of the run that would answer for it. Null if that is purged.")
    scheduled_at: datetime | None = Field(description="The deadline of that run.")
    is_due: bool = Field(description="That deadline has come, so the run would start at once.")
    changed: list[DelayRow] = Field(description="The runs that it would move, update or cancel. Up to 500.")
    untouched: list[DelayRow] = Field(description="The target's other waiting runs with this key. Up to 500.")


class Page(BaseModel):
    delays: list[DelayRow]
    has_more: bool
    now: datetime = Field(description="The ledger's clock, for countdowns.")
    may_schedule: bool = Field(description="Whether the caller may create runs at all.")
    user: str = Field(description="The caller's name, which the page sends as a signal's `by`.")


class ActionAnswer(Answer):
    count: int = Field(description="How many delays changed, or on a dry run would.")
    delays: list[DelayRow] = Field(description="The first 500 of them, as they are now.")
    remembered: bool = Field(description="It also reaches the delays that earlier runs arm later.")
    missed: dict[str, int] = Field(description="How many matches did not change, by cause.")
    missed_ids: dict[int, str] = Field(description="The cause for each of the first 500 of those.")
    forbidden_ids: list[int] = Field(description="Those among them that the caller may only see.")
    new_deadlines: dict[int, datetime] = Field(description="By id, on a dry run of a reschedule.")
    effects: dict[int, str] = Field(
        description="By id, what a resume or a signal leads to, for the first 10."
    )
    preview: str | None = Field(description="On a dry run, the id that holds the action itself to it.")
    can_be_remembered: bool = Field(
        description="It is remembered, unless it is a dry run or has a `preview`."
    )


class Counts(BaseModel):
    waiting: int = Field(description="Includes those that are overdue, held or throttled and have not fired.")
    overdue: int
    held: int
    throttled: int
    stalled: int
    executed: int
    cancelled: int
    error: int


class Bucket(BaseModel):
    due_from: datetime
    due_before: datetime
    waiting: int


class Chart(BaseModel):
    buckets: list[Bucket]


class Queue(BaseModel):
    name: str
    limit: int
    per_seconds: float
    rate: str = Field(description="In words, such as `2 a minute`.")
    queued: int = Field(
        description="How many delays are due, and wait for their turn, whatever the filter is."
    )
    matching: int = Field(description="How many of them the filter matches.")
    next_turn_at: datetime | None
    empty_at: datetime | None = Field(description="When the last of them has gone or expired.")


class Queues(BaseModel):
    throttles: list[Queue] = Field(description="The 20 with the longest queues.")


class HoldCount(BaseModel):
    covers: int = Field(description="How many delays the hold matches that wait, or whose work is to start.")


class ReleaseCounts(HoldCount):
    due: int = Field(description="How many of them are due without it.")
    kept: int = Field(description="How many of them another hold keeps.")


class HoldPreview(HoldCount):
    """What a hold would do to the delays that exist. It is the answer to a dry run."""

    preview: str = Field(description="The id that holds the request itself to this.")
    ends_at: datetime
    fired: int = Field(description="How many of them have fired, while their work has yet to start.")
    keeps: int = Field(description="How many of them it keeps past their deadlines, or stops the clocks of.")
    delays: list[DelayRow] = Field(description="The first 10 that it matches.")


class ReleasePreview(ReleaseCounts):
    """What a release would do. It is the answer to a dry run."""

    preview: str = Field(description="The id that holds the request itself to this.")
    delays: list[DelayRow] = Field(description="The first 10 that are due.")


class HoldRow(BaseModel):
    id: int
    client_id: int | None
    dag_id: str | None
    key: str | None
    key_prefix: str | None
    stop_clock: bool = Field(description="Time in it does not count toward its delays.")
    actor: str
    reason: str | None
    created_at: datetime
    ends_at: datetime
    released_by: str | None
    covers: int | None = Field(description="How many delays it applies to. Null unless it is counted.")
    actions: list[Literal["release"]] = Field(description="What the caller may do.")


class HoldAnswer(HoldRow, Answer):
    pass


class Holds(BaseModel):
    holds: list[HoldRow]
    may_hold: bool = Field(description="Whether the caller may edit task instances at all.")


class Check(BaseModel):
    check: str
    status: Literal["ok", "warning", "fault"]
    detail: str


class Health(BaseModel):
    status: Literal["ok", "warning", "fault"] = Field(description="That of the worst check.")
    checks: list[Check]


class Problem(BaseModel):
    code: str
    detail: str

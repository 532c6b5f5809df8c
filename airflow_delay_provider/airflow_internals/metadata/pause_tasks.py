"""The task instances of pauses in Airflow's database: their states, and ending their deferral.

The keeper uses this to do in bulk what the triggerer and a worker would do for one task at a time. The page
and the command line only ask for states.

A task is *prepared* if it wrote its output and its skips before it deferred. The keeper can then end it
without a worker, provided that its DAG has not changed and its XComs are still there.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow.models.dag import DagModel
from airflow.models.dag_version import DagVersion
from airflow.models.dagcode import DagCode
from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.models.xcom import XComModel
from sqlalchemy.orm import Session

from airflow_delay_provider.airflow_internals import compat
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.airflow_internals.stats import task_metrics
from airflow_delay_provider.airflow_internals.worker.supervisor import FINISHED, GONE
from airflow_delay_provider.ledger.store.model import Delay, utcnow


class Deferral(NamedTuple):
    """A task instance that waits for a trigger.

    :param queued_at: When its last launch was queued, which is before that launch read the DAG file.
    :param pinned_version_id: The version of the DAG that its run keeps to, if its bundle has versions.
    :param kwargs: Those of its trigger. They are empty if they cannot be decrypted.
    """

    ti_id: UUID
    trigger_id: int
    started_at: datetime | None
    queued_at: datetime | None
    operator: str
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    logical_date: datetime | None
    owner: str | None
    pinned_version_id: UUID | None
    classpath: str
    kwargs: dict[str, Any]

    @property
    def launched_version_id(self) -> UUID:
        """The version of the DAG for which the task wrote its output and its skips ahead."""
        return UUID(self.kwargs["dag_version_id"])

    def seconds_until(self, end: datetime) -> float:
        return (end - (self.started_at or end)).total_seconds()


def _owner_ids(delays: Collection[Delay]) -> list[UUID]:
    return [UUID(delay.ti_id) for delay in delays if delay.ti_id]


def states(delays: Collection[Delay]) -> dict[int, str | None]:
    """Return the state of each delay's task instance, by the delay's id.

    It is ``GONE`` if the task instance no longer exists, and ``None`` if a newer try has yet to finish.
    """
    query = sa.select(TaskInstance.id, TaskInstance.state).where(TaskInstance.id.in_(_owner_ids(delays)))
    by_ti_id = {str(ti_id): state for ti_id, state in airflow_db.read(query)}
    found = {delay.id: by_ti_id[delay.ti_id] for delay in delays if delay.ti_id in by_ti_id}
    # A retry or a clear gives a task instance a new id, so the rest are looked up by their names.
    return found | _states_of_newer_tries([delay for delay in delays if delay.id not in found])


def _states_of_newer_tries(delays: Sequence[Delay]) -> dict[int, str | None]:
    if not delays:
        return {}
    query = sa.select(
        TaskInstance.dag_id,
        TaskInstance.run_id,
        TaskInstance.task_id,
        TaskInstance.map_index,
        TaskInstance.state,
    ).where(
        TaskInstance.dag_id.in_({delay.dag_id for delay in delays}),
        TaskInstance.run_id.in_({delay.run_id for delay in delays}),
        TaskInstance.task_id.in_({delay.task_id for delay in delays}),
    )
    instances = defaultdict(list)
    for dag_id, run_id, task_id, map_index, state in airflow_db.read(query):
        instances[dag_id, run_id, task_id].append((map_index, state))
    found: dict[int, str | None] = {}
    for delay in delays:
        # A delay in a loop has the index -1, but Airflow stores each pass under an index of its own. So any
        # instance counts for such a delay, and its task lives while one of the passes does.
        of_the_task = instances[delay.dag_id, delay.run_id, delay.task_id]
        tries = [state for map_index, state in of_the_task if delay.map_index in (map_index, -1)]
        if not tries:
            found[delay.id] = GONE
        else:
            found[delay.id] = tries[0] if all(state in FINISHED for state in tries) else None
    return found


# The joins of this module are built once. For one delay, building one costs more than running it.
@cache
def _deferrals_query() -> sa.Select[Any]:
    columns: list[Any] = [
        TaskInstance.id,
        Trigger.id,
        TaskInstance.start_date,
        TaskInstance.queued_dttm,
        TaskInstance.operator,
        TaskInstance.dag_id,
        TaskInstance.run_id,
        TaskInstance.task_id,
        TaskInstance.map_index,
        TaskInstance.try_number,
        DagRun.logical_date,
        DagModel.owners,
        sa.case((DagRun.bundle_version.is_not(None), DagRun.created_dag_version_id)),
        Trigger.classpath,
        Trigger.encrypted_kwargs,
    ]
    return (
        sa.select(*columns)
        .select_from(TaskInstance)
        .join(Trigger, Trigger.id == TaskInstance.trigger_id)
        .join(DagRun, (DagRun.dag_id == TaskInstance.dag_id) & (DagRun.run_id == TaskInstance.run_id))
        .join(DagModel, DagModel.dag_id == TaskInstance.dag_id)
        .where(TaskInstance.id.in_(sa.bindparam("ids", expanding=True)), TaskInstance.state == "deferred")
    )


def deferrals(delays: Collection[Delay]) -> dict[str, Deferral]:
    """Return, by task instance id, those owners of the delays that are deferred."""
    if not delays:
        return {}
    found = {}
    for *fields, stored_kwargs in airflow_db.read(_deferrals_query(), ids=_owner_ids(delays)):
        # Without its kwargs a task counts as not prepared, and goes to a worker, which needs only the row.
        deferral = Deferral._make([*fields, airflow_db.trigger_kwargs(stored_kwargs) or {}])
        found[str(deferral.ti_id)] = deferral
    return found


class _VersionFacts(NamedTuple):
    is_latest: bool
    written_at: datetime


@cache
def _version_facts_query() -> sa.Select[Any]:
    versions = sa.orm.aliased(DagVersion)
    latest = sa.select(sa.func.max(versions.version_number)).where(versions.dag_id == DagVersion.dag_id)
    return (
        sa.select(DagVersion.id, DagVersion.version_number == latest.scalar_subquery())
        .add_columns(DagVersion.last_updated, SerializedDagModel.last_updated, DagCode.last_updated)
        .join(SerializedDagModel, SerializedDagModel.dag_version_id == DagVersion.id)
        .join(DagCode, DagCode.dag_version_id == DagVersion.id)
        .where(DagVersion.id.in_(sa.bindparam("ids", expanding=True)))
    )


def _version_facts(version_ids: Collection[UUID]) -> dict[UUID, _VersionFacts]:
    """Tell of each version of a DAG whether it is the latest, and when any part of it was last written.

    Airflow can rewrite a version in place. It also stores a file's new source at once, when the edit makes no
    new version, or makes it only after ``min_serialized_dag_update_interval``. So three tables are asked.
    """
    return {
        version_id: _VersionFacts(is_latest, max(times))
        for version_id, is_latest, *times in airflow_db.read(_version_facts_query(), ids=list(version_ids))
    }


def _is_as_launched(deferral: Deferral, version: _VersionFacts | None) -> bool:
    """Tell whether the run still uses the task's version of the DAG, unchanged since the task's launch."""
    if version is None or deferral.queued_at is None:
        return False
    pinned = deferral.pinned_version_id
    is_in_force = deferral.launched_version_id == pinned if pinned else version.is_latest
    return is_in_force and version.written_at < deferral.queued_at


def edited_since_launch(prepared: Sequence[Deferral]) -> set[UUID]:
    """Return the task instances whose DAG may differ from the version that their trigger names."""
    if not prepared:
        return set()
    versions = _version_facts({each.launched_version_id for each in prepared})
    return {
        each.ti_id for each in prepared if not _is_as_launched(each, versions.get(each.launched_version_id))
    }


def without_their_xcoms(prepared: Sequence[Deferral]) -> set[UUID]:
    """Return the task instances whose XComs ``airflow db clean`` has deleted, in whole or in part.

    It deletes by age, and a task writes the XCom ``delay`` first. So while that is there, all are.
    """
    if not prepared:
        return set()
    query = sa.select(XComModel.dag_id, XComModel.run_id, XComModel.task_id, XComModel.map_index).where(
        XComModel.key == "delay",
        XComModel.dag_id.in_({each.dag_id for each in prepared}),
        XComModel.run_id.in_({each.run_id for each in prepared}),
        XComModel.task_id.in_({each.task_id for each in prepared}),
    )
    whole = {tuple(row) for row in airflow_db.read(query)}
    return {
        each.ti_id
        for each in prepared
        if (each.dag_id, each.run_id, each.task_id, each.map_index) not in whole
    }


def _lock_still_deferred(session: Session, candidates: Sequence[Deferral]) -> list[Deferral]:
    query = sa.select(TaskInstance.trigger_id).where(
        TaskInstance.trigger_id.in_([each.trigger_id for each in candidates]),
        TaskInstance.state == "deferred",
    )
    locked = set(airflow_db.lock_free_rows(session, query, TaskInstance))
    return [each for each in candidates if each.trigger_id in locked]


def _leave_deferred(session: Session, durations: dict[int, float | None], **values: Any) -> None:
    """Give ``values`` to the tasks that wait for these triggers, and to each its own duration."""
    table: Any = TaskInstance.__table__
    # The trigger's id shows that it is still the same wait, on the same try.
    statement = table.update().where(
        table.c.trigger_id == sa.bindparam("waits_for"), table.c.state == "deferred"
    )
    rows = [{"waits_for": trigger_id, "duration": seconds} for trigger_id, seconds in durations.items()]
    if rows:
        session.execute(statement.values(trigger_id=None, **values), rows)


def _audit_success(session: Session, ended: Sequence[Deferral], now: datetime) -> None:
    """Write the lines that Airflow writes for a success. As objects, each would cost a query of its own."""
    names = ("dag_id", "run_id", "task_id", "map_index", "try_number", "logical_date", "owner")
    lines = [{name: getattr(each, name) for name in names} for each in ended]
    if compat.AUDIT_NAMES_INSTANCE_AND_TEAM:
        teams = airflow_db.teams_of(session, {each.dag_id for each in ended})
        for line, each in zip(lines, ended, strict=True):
            line.update(task_instance_id=each.ti_id, team_name=teams.get(each.dag_id))
    table: Any = Log.__table__
    session.execute(table.insert().values(event="success", dttm=now), lines)


def succeed(prepared: Sequence[Deferral]) -> set[str]:
    """End tasks as a worker would, with their line in the audit log and their metrics.

    Return the ids of the task instances that this has ended. One that has moved on meanwhile is left alone.
    """
    if not prepared:
        return set()
    with airflow_db.writing() as session:
        now = utcnow()
        ended = _lock_still_deferred(session, prepared)
        if ended:
            durations: dict[int, float | None] = {each.trigger_id: each.seconds_until(now) for each in ended}
            _leave_deferred(session, durations, state="success", end_date=now)
            _audit_success(session, ended, now)
    for each in ended:
        task_metrics.report_success(each.operator, each.kwargs["metric_tags"], each.seconds_until(now))
    return {str(each.ti_id) for each in ended}


def send_to_worker(resuming: Sequence[Deferral]) -> None:
    """Schedule tasks again, as an event from their triggers would."""
    if not resuming:
        return
    with airflow_db.writing() as session:
        trigger_ids = [each.trigger_id for each in _lock_still_deferred(session, resuming)]
        _leave_deferred(session, dict.fromkeys(trigger_ids), state="scheduled", scheduled_dttm=utcnow())

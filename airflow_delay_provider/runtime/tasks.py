"""The task instances of delays in Airflow's database, and resuming them as their triggers would."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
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
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State
from sqlalchemy.orm import Session

from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime import airflow_db, task_metrics
from airflow_delay_provider.runtime.supervisor import GONE


class Deferral(NamedTuple):
    """A task instance that waits for a trigger.

    :param queued_at: When its last launch was queued, which is before that launch read the DAG file.
    :param pinned_version_id: The version of the DAG that its run keeps to, if its bundle has versions.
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


_AUDITED = ("dag_id", "run_id", "task_id", "map_index", "try_number", "logical_date", "owner")


def _ids(delays: Collection[Delay]) -> list[UUID]:
    return [UUID(delay.ti_id) for delay in delays if delay.ti_id]


def states(delays: Collection[Delay]) -> dict[int, str | None]:
    """Return the state of each delay's task instance, or ``GONE``. A newer try that lives is ``None``."""
    own = airflow_db.read(
        sa.select(TaskInstance.id, TaskInstance.state).where(TaskInstance.id.in_(_ids(delays)))
    )
    by_id = {str(ti_id): state for ti_id, state in own}
    found = {delay.id: by_id[delay.ti_id] for delay in delays if delay.ti_id in by_id}
    if others := [delay for delay in delays if delay.id not in found]:
        names = ("dag_id", "run_id", "task_id")
        columns = [getattr(TaskInstance, name) for name in names]
        near = (
            column.in_({getattr(d, name) for d in others})
            for name, column in zip(names, columns, strict=True)
        )
        instances = defaultdict(list)
        for *task, index, state in airflow_db.read(
            sa.select(*columns, TaskInstance.map_index, TaskInstance.state).where(*near)
        ):
            instances[tuple(task)].append((index, state))
        for delay in others:
            # The passes of a loop have indexes of their own. While one of them lives, the task does.
            same = instances[delay.dag_id, delay.run_id, delay.task_id]
            tries = [state for index, state in same if delay.map_index in (index, -1)]
            found[delay.id] = next(iter(tries), GONE) if State.finished.issuperset(tries) else None
    return found


def deferrals(delays: Collection[Delay]) -> dict[str, Deferral]:
    """Return, by task instance id, those owners of the delays that are deferred."""
    ti = TaskInstance
    pinned = sa.case((DagRun.bundle_version.is_not(None), DagRun.created_dag_version_id))
    query = (
        sa.select(ti.id, Trigger.id, ti.start_date, ti.queued_dttm, ti.operator)
        .add_columns(ti.dag_id, ti.run_id, ti.task_id, ti.map_index, ti.try_number)
        .add_columns(
            DagRun.logical_date, DagModel.owners, pinned, Trigger.classpath, Trigger.encrypted_kwargs
        )
        .select_from(ti)
        .join(Trigger, Trigger.id == ti.trigger_id)
        .join(DagRun, (DagRun.dag_id == ti.dag_id) & (DagRun.run_id == ti.run_id))
        .join(DagModel, DagModel.dag_id == ti.dag_id)
        .where(ti.id.in_(_ids(delays)), ti.state == "deferred")
    )
    rows = airflow_db.read(query) if delays else []
    return {str(row[0]): Deferral._make([*row[:-1], Trigger._decrypt_kwargs(row[-1])]) for row in rows}


def edited_since_launch(waits: Sequence[Deferral]) -> set[UUID]:
    """Return the task instances whose DAG may differ from the version that their trigger names.

    Airflow can rewrite a version in place. It also stores a file's new source at once, when the edit makes no
    new version, or makes it only after ``min_serialized_dag_update_interval``.
    """
    if not waits:
        return set()
    versions = sa.orm.aliased(DagVersion)
    latest = sa.select(sa.func.max(versions.version_number)).where(versions.dag_id == DagVersion.dag_id)
    query = (
        sa.select(DagVersion.id, DagVersion.version_number == latest.scalar_subquery())
        .add_columns(DagVersion.last_updated, SerializedDagModel.last_updated, DagCode.last_updated)
        .join(SerializedDagModel, SerializedDagModel.dag_version_id == DagVersion.id)
        .join(DagCode, DagCode.dag_version_id == DagVersion.id)
        .where(DagVersion.id.in_({UUID(wait.kwargs["dag_version_id"]) for wait in waits}))
    )
    found = {version: (is_latest, max(written)) for version, is_latest, *written in airflow_db.read(query)}

    def is_as_launched(wait: Deferral) -> bool:
        if (version := UUID(wait.kwargs["dag_version_id"])) not in found or wait.queued_at is None:
            return False
        is_latest, written_at = found[version]
        is_in_force = version == wait.pinned_version_id if wait.pinned_version_id else is_latest
        return bool(is_in_force and written_at < wait.queued_at)

    return {wait.ti_id for wait in waits if not is_as_launched(wait)}


def without_their_xcoms(waits: Sequence[Deferral]) -> set[UUID]:
    """Return the task instances whose XComs were cleaned away. That begins with the oldest, ``delay``."""
    names = ("dag_id", "run_id", "task_id", "map_index")
    query = sa.select(*(getattr(XComModel, name) for name in names)).where(
        XComModel.key == "delay",
        *(getattr(XComModel, name).in_({getattr(wait, name) for wait in waits}) for name in names[:3]),
    )
    found = set(map(tuple, airflow_db.read(query))) if waits else set()
    return {wait.ti_id for wait in waits if tuple(getattr(wait, name) for name in names) not in found}


def _still_deferred(session: Session, waits: Sequence[Deferral]) -> list[Deferral]:
    query = sa.select(TaskInstance.trigger_id).where(
        TaskInstance.trigger_id.in_([wait.trigger_id for wait in waits]), TaskInstance.state == "deferred"
    )
    locked = set(session.scalars(with_row_locks(query, session, of=TaskInstance, skip_locked=True)))
    return [wait for wait in waits if wait.trigger_id in locked]


def _leave_deferred(
    session: Session, changes: Sequence[tuple[Deferral, float | None]], **values: Any
) -> None:
    table: Any = TaskInstance.__table__
    # The trigger's id shows that it is still the same wait, on the same try.
    statement = table.update().where(
        table.c.trigger_id == sa.bindparam("waits_for"), table.c.state == "deferred"
    )
    if rows := [{"waits_for": wait.trigger_id, "duration": seconds} for wait, seconds in changes]:
        session.execute(statement.values(trigger_id=None, **values), rows)


def succeed(waits: Sequence[Deferral]) -> None:
    """End tasks as a worker would, with their line in the audit log and their metrics."""
    if not waits:
        return
    with airflow_db.writing() as session:
        now = utcnow()
        ended = [(w, (now - (w.started_at or now)).total_seconds()) for w in _still_deferred(session, waits)]
        _leave_deferred(session, ended, state="success", end_date=now)
        if lines := [{name: getattr(wait, name) for name in _AUDITED} for wait, _ in ended]:
            log: Any = Log.__table__
            session.execute(log.insert().values(event="success", dttm=now), lines)
    for wait, seconds in ended:
        task_metrics.report_success(wait.operator, wait.kwargs["metric_tags"], seconds)


def send_to_worker(waits: Sequence[Deferral]) -> None:
    if waits:
        with airflow_db.writing() as session:
            free = [(wait, None) for wait in _still_deferred(session, waits)]
            _leave_deferred(session, free, state="scheduled", scheduled_dttm=utcnow())

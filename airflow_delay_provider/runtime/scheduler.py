"""What the scheduler reads to choose runs, and the hints that the keeper writes there.

The scheduler takes a few running runs each loop, the oldest ``last_scheduling_decision`` first.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.configuration import conf
from airflow.models.backfill import BackfillDagRun
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State

from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.runtime import airflow_db

# How far back a run is stamped to wake it.
_BEHIND = timedelta(seconds=90)


class Run(NamedTuple):
    """A running run. The fields from ``changed_at`` on sum up its tasks."""

    id: int
    dag_id: str
    stamp: datetime | None
    # The scheduler moves this whenever it stamps the run, and the keeper never does.
    updated_at: datetime | None
    backfill_id: int | None
    start_date: datetime | None
    pinned_version_id: UUID | None
    changed_at: datetime | None
    watchdog_at: datetime | None
    delays: int
    unstarted: int
    unfinished: int


class Census(NamedTuple):
    """The running runs: by DAG, how many can be left at the back, and the ids of all others."""

    asleep: Counter[str]
    awake: set[int]


def runs_per_loop() -> int:
    return conf.getint("scheduler", "max_dagruns_per_loop_to_schedule")


def _is_delay(ti: Any) -> Any:
    # No other operator names this method when it defers.
    return (ti.state == "deferred") & (ti.next_method == "resume_execution")


def is_any_delay_deferred() -> bool:
    return bool(airflow_db.read(sa.select(TaskInstance.id).where(_is_delay(TaskInstance)).limit(1)))


def _is_at_the_back(until: Any) -> Any:
    stamp = DagRun.last_scheduling_decision
    return (stamp > until) & (stamp > DagRun.updated_at)


@cache
def _census() -> sa.Select[Any]:
    # A backfill has few runs running, and they are not in line with the others.
    is_asleep = _is_at_the_back(sa.bindparam("until")) & DagRun.backfill_id.is_(None)
    runs = sa.select(DagRun.dag_id, sa.case((is_asleep, None), else_=DagRun.id).label("awake"))
    each = runs.where(DagRun.state == "running").subquery()
    return sa.select(*each.c, sa.func.count()).group_by(*each.c)


def census(until: datetime) -> Census:
    """Count the runs that stay at the back ``until`` then, without reading them."""
    rows = airflow_db.read(_census(), until=until)
    return Census(
        Counter({dag_id: count for dag_id, awake, count in rows if awake is None}),
        {awake for _, awake, _ in rows if awake is not None},
    )


def at_the_back(now: datetime, dag_ids: Collection[str] | None = None) -> list[int]:
    query = sa.select(DagRun.id).where(DagRun.state == "running", _is_at_the_back(now))
    query = query if dag_ids is None else query.where(DagRun.dag_id.in_(dag_ids))
    return [run_id for (run_id,) in airflow_db.read(query)]


def _is_in_the_run(ti: Any) -> Any:
    return (ti.dag_id == DagRun.dag_id) & (ti.run_id == DagRun.run_id)


@cache
def _stirred() -> sa.Select[Any]:
    query = sa.select(DagRun.id).distinct().join(TaskInstance, _is_in_the_run(TaskInstance))
    return query.where(DagRun.state == "running", TaskInstance.updated_at > sa.bindparam("since"))


def stirred(since: datetime) -> list[int]:
    """Return the running runs in which a task has changed."""
    return [run_id for (run_id,) in airflow_db.read(_stirred(), since=since)]


@cache
def _survey() -> sa.Select[Any]:
    ti, count = TaskInstance, sa.func.count
    is_finished = ti.state.in_([state.value for state in State.finished])
    # MariaDB's strict grouping wants every column named.
    own: list[Any] = [DagRun.id, DagRun.dag_id, DagRun.last_scheduling_decision, DagRun.updated_at]
    own += [DagRun.backfill_id, DagRun.start_date]
    pinned = sa.case((DagRun.bundle_version.is_not(None), DagRun.created_dag_version_id))
    return (
        sa.select(*own, pinned, sa.func.max(ti.updated_at))
        .add_columns(sa.func.min(sa.case((_is_delay(ti), ti.trigger_timeout))))
        .add_columns(count(sa.case((_is_delay(ti), 1))), count(sa.case((ti.state.is_(None), 1))))
        .add_columns(count(sa.case((is_finished, None), else_=1)))
        .select_from(DagRun)
        .outerjoin(ti, _is_in_the_run(ti))
        .where(DagRun.id.in_(sa.bindparam("ids", expanding=True)), DagRun.state == "running")
        .group_by(*own, DagRun.bundle_version, DagRun.created_dag_version_id)
    )


def survey(run_ids: Collection[int]) -> list[Run]:
    return [Run._make(row) for ids in batched(sorted(run_ids)) for row in airflow_db.read(_survey(), ids=ids)]


def what_is_unexpected() -> str | None:
    """Say how Airflow's tables differ from what the hints rely on, if they do."""
    try:
        survey([0])
        airflow_db.dags([""])
        airflow_db.read(sa.select(Trigger.queue, Trigger.triggerer_id).where(sa.false()))
    except (AttributeError, sa.exc.ProgrammingError, sa.exc.OperationalError) as error:
        # If this fails too, the database is down, which says nothing about its tables.
        airflow_db.read(sa.select(sa.func.count(DagModel.dag_id)))
        return str(getattr(error, "orig", error)).partition("\n")[0]
    return None


class Tasks(NamedTuple):
    """A run's task ids, by what they are doing, and the versions of the DAG that they belong to."""

    delays: frozenset[str]
    unstarted: frozenset[str]
    all: frozenset[str]
    versions: frozenset[UUID]


def tasks_of(run_ids: Collection[int]) -> dict[int, Tasks]:
    ti, found = TaskInstance, defaultdict(list)
    query = sa.select(DagRun.id, ti.task_id, ti.state, ti.dag_version_id).distinct()
    query = query.join(ti, _is_in_the_run(ti))
    for batch in batched(run_ids):
        for row in airflow_db.read(query.where(DagRun.id.in_(batch))):
            found[row.id].append(row)
    return {
        run_id: Tasks(
            frozenset(row.task_id for row in rows if row.state == "deferred"),
            frozenset(row.task_id for row in rows if row.state is None),
            frozenset(row.task_id for row in rows if row.state != "removed"),
            frozenset(row.dag_version_id for row in rows),
        )
        for run_id, rows in found.items()
    }


def stamp(stamps: Mapping[int, datetime]) -> None:
    """Give runs their places in the scheduler's line. A run that is locked is passed over."""
    for batch in batched(sorted(stamps)):
        with airflow_db.writing() as session:
            free = sa.select(DagRun.id).where(DagRun.id.in_(batch), DagRun.state == "running")
            if ids := session.scalars(with_row_locks(free, session, of=DagRun, skip_locked=True)).all():
                kind = DagRun.last_scheduling_decision.type
                own = sa.case({each: sa.literal(stamps[each], kind) for each in ids}, value=DagRun.id)
                # A hint is no change to the run, so updated_at stays.
                statement = sa.update(DagRun).values(
                    last_scheduling_decision=own, updated_at=DagRun.updated_at
                )
                session.execute(
                    statement.where(DagRun.id.in_(ids)).execution_options(synchronize_session=False)
                )


def bring_to_front(run_ids: Collection[int], now: datetime) -> None:
    # Not NULL, which Airflow may come to read as "new".
    stamp(dict.fromkeys(run_ids, now - _BEHIND))


def wake(delays: Collection[Delay], now: datetime) -> None:
    """Bring to the front those runs of the delays that were sent to the back."""
    if delays:
        query = sa.select(DagRun.id).where(
            DagRun.dag_id.in_({delay.dag_id for delay in delays}),
            DagRun.run_id.in_({delay.run_id for delay in delays}),
            DagRun.last_scheduling_decision > now,
        )
        bring_to_front([run_id for (run_id,) in airflow_db.read(query)], now)


def queued_runs(dag_ids: Collection[str]) -> dict[str, int]:
    """Count the queued runs that ``max_active_runs`` applies to."""
    query = sa.select(DagRun.dag_id, sa.func.count()).where(
        DagRun.dag_id.in_(dag_ids), DagRun.state == "queued"
    )
    return (
        dict(airflow_db.read(query.where(DagRun.backfill_id.is_(None)).group_by(DagRun.dag_id)))
        if dag_ids
        else {}
    )


def set_limit(dag: airflow_db.DagRow, limit: int, is_reached: bool) -> None:
    """Change a DAG's ``max_active_runs`` until its next parse, unless it has changed since it was read."""
    with airflow_db.writing() as session:
        same = sa.and_(
            DagModel.dag_id == dag.dag_id,
            DagModel.max_active_runs == dag.max_active_runs,
            DagModel.last_parsed_time == dag.last_parsed_time,
        )
        if session.scalar(
            with_row_locks(sa.select(DagModel.dag_id).where(same), session, of=DagModel, skip_locked=True)
        ):
            statement = sa.update(DagModel).values(max_active_runs=limit, exceeds_max_non_backfill=is_reached)
            session.execute(statement.where(same).execution_options(synchronize_session=False))


def in_backfill_order(run_ids: Collection[int]) -> list[int]:
    query = sa.select(BackfillDagRun.dag_run_id).where(BackfillDagRun.dag_run_id.in_(run_ids))
    return [run_id for (run_id,) in airflow_db.read(query.order_by(BackfillDagRun.sort_ordinal))]


@lru_cache(maxsize=16)
def _stand_in(version: object) -> Any:
    """Return a scheduler that has no executor and is no job. It keeps the DAGs that it loads."""
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner

    # A real Job would tell Airflow's listeners that a scheduler is starting.
    most = conf.getint("scheduler", "max_tis_per_query")
    job: Any = SimpleNamespace(job_type=None, id=None, max_tis_per_query=most)
    no_executor: Any = None
    return SchedulerJobRunner(job, executors=[no_executor])


def advance(run_id: int, version: object) -> None:
    """Take the scheduler's own step for one run: time it out, schedule its ready tasks, or end it."""
    scheduler = _stand_in(version)
    with airflow_db.writing() as session:
        query = sa.select(DagRun).where(DagRun.id == run_id, DagRun.state == "running")
        query = query.where(DagRun.run_after <= sa.func.now())
        for run in session.scalars(with_row_locks(query, session, of=DagRun, skip_locked=True)).unique():
            if callback := scheduler._schedule_dag_run(run, session=session):
                DatabaseCallbackSink().send(callback=callback, session=session)

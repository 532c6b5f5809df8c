"""What the scheduler reads to choose runs, and the hints that the keeper writes there.

The scheduler takes a few running runs each loop, the oldest ``last_scheduling_decision`` first.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow import __version__ as airflow_version
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.configuration import conf
from airflow.models.backfill import BackfillDagRun
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State

from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.runtime import database

# How far ahead a parked run is stamped, and so how long the hint outlives the keeper.
AHEAD = timedelta(seconds=90)
# A stamp that is less far ahead may be the scheduler's own, from a clock that is fast.
SURELY_OURS = timedelta(seconds=20)
# From 3.4 on, backfill runs take their turn with all others.
PUTS_BACKFILLS_LAST = tuple(map(int, airflow_version.split(".")[:2])) < (3, 4)


class Run(NamedTuple):
    """A running run. The last four fields are empty unless it has a deferred delay."""

    id: int
    dag_id: str
    stamp: datetime | None
    backfill_id: int | None
    start_date: datetime | None
    pinned_version_id: UUID | None
    changed_at: datetime | None
    delays: int | None
    unstarted: int | None
    unfinished: int | None


def runs_per_loop() -> int:
    return conf.getint("scheduler", "max_dagruns_per_loop_to_schedule")


def _is_delay(ti: Any) -> Any:
    # No other operator names this method when it defers.
    return (ti.state == "deferred") & (ti.next_method == "resume_execution")


@cache
def _survey() -> sa.Select[Any]:
    ti, delay = TaskInstance, sa.orm.aliased(TaskInstance)
    paused = sa.select(delay.dag_id, delay.run_id).where(_is_delay(delay)).distinct().subquery()
    is_finished = ti.state.in_([state.value for state in State.finished])
    tasks = (
        sa.select(ti.dag_id, ti.run_id, sa.func.max(ti.updated_at))
        .add_columns(
            sa.func.count(sa.case((_is_delay(ti), 1))), sa.func.count(sa.case((ti.state.is_(None), 1)))
        )
        .add_columns(sa.func.count(sa.case((is_finished, None), else_=1)))
        .join(paused, (paused.c.dag_id == ti.dag_id) & (paused.c.run_id == ti.run_id))
        .group_by(ti.dag_id, ti.run_id)
        .subquery()
    )
    pinned = sa.case((DagRun.bundle_version.is_not(None), DagRun.created_dag_version_id))
    return (
        sa.select(DagRun.id, DagRun.dag_id, DagRun.last_scheduling_decision, DagRun.backfill_id)
        .add_columns(DagRun.start_date, pinned, *list(tasks.c)[2:])
        .outerjoin(tasks, (tasks.c.dag_id == DagRun.dag_id) & (tasks.c.run_id == DagRun.run_id))
        .where(DagRun.state == "running")
    )


def running_runs() -> list[Run]:
    return list(map(Run._make, database.read(_survey())))


def what_is_unexpected() -> str | None:
    """Say how Airflow's tables differ from what the hints rely on, if they do."""
    try:
        database.read(_survey().where(sa.false()))
        database.dags([""])
    except (AttributeError, sa.exc.ProgrammingError, sa.exc.OperationalError) as error:
        # If this fails too, the database is down, which says nothing about its tables.
        database.read(sa.select(sa.func.count(DagModel.dag_id)))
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
    query = query.join(ti, (ti.dag_id == DagRun.dag_id) & (ti.run_id == DagRun.run_id))
    for batch in batched(run_ids):
        for row in database.read(query.where(DagRun.id.in_(batch))):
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


def _stamp(run_ids: Collection[int], stamp: datetime) -> None:
    for batch in batched(run_ids):
        with database.writing() as session:
            free = sa.select(DagRun.id).where(DagRun.id.in_(batch), DagRun.state == "running")
            ids = session.scalars(with_row_locks(free, session, of=DagRun, skip_locked=True)).all()
            # A hint is no change to the run, so updated_at stays.
            statement = sa.update(DagRun).values(last_scheduling_decision=stamp, updated_at=DagRun.updated_at)
            session.execute(statement.where(DagRun.id.in_(ids)).execution_options(synchronize_session=False))


def send_to_back(run_ids: Collection[int], now: datetime) -> None:
    _stamp(run_ids, now + AHEAD)


def bring_to_front(run_ids: Collection[int], now: datetime) -> None:
    # Not NULL, which Airflow may come to read as "new".
    _stamp(run_ids, now - AHEAD)


def wake(delays: Collection[Delay], now: datetime) -> None:
    """Bring to the front those runs of the delays that were sent to the back."""
    if delays:
        query = sa.select(DagRun.id).where(
            DagRun.dag_id.in_({delay.dag_id for delay in delays}),
            DagRun.run_id.in_({delay.run_id for delay in delays}),
            DagRun.last_scheduling_decision > now,
        )
        bring_to_front([run_id for (run_id,) in database.read(query)], now)


def queued_runs(dag_ids: Collection[str]) -> dict[str, int]:
    """Count the queued runs that ``max_active_runs`` applies to."""
    query = sa.select(DagRun.dag_id, sa.func.count()).where(
        DagRun.dag_id.in_(dag_ids), DagRun.state == "queued"
    )
    return (
        dict(database.read(query.where(DagRun.backfill_id.is_(None)).group_by(DagRun.dag_id)))
        if dag_ids
        else {}
    )


def set_limit(dag: database.Dag, limit: int, is_reached: bool) -> None:
    """Change a DAG's ``max_active_runs`` until its next parse, unless it has changed since it was read."""
    with database.writing() as session:
        same = (DagModel.dag_id == dag.dag_id) & (DagModel.max_active_runs == dag.max_active_runs)
        if session.scalar(
            with_row_locks(sa.select(DagModel.dag_id).where(same), session, of=DagModel, skip_locked=True)
        ):
            statement = sa.update(DagModel).values(max_active_runs=limit, exceeds_max_non_backfill=is_reached)
            session.execute(statement.where(same).execution_options(synchronize_session=False))


def in_backfill_order(run_ids: Collection[int]) -> list[int]:
    query = sa.select(BackfillDagRun.dag_run_id).where(BackfillDagRun.dag_run_id.in_(run_ids))
    return [run_id for (run_id,) in database.read(query.order_by(BackfillDagRun.sort_ordinal))]


def advance(run_id: int, dag: Any) -> None:
    """Take the scheduler's step for one run: schedule the tasks that are ready, or end the run."""
    with database.writing() as session:
        query = sa.select(DagRun).where(DagRun.id == run_id, DagRun.state == "running")
        for run in session.scalars(with_row_locks(query, session, of=DagRun, skip_locked=True)).unique():
            run.dag = dag
            ready, callback = run.update_state(session=session, execute_callbacks=False)
            run.schedule_tis(ready, session=session)
            if callback:
                DatabaseCallbackSink().send(callback=callback, session=session)

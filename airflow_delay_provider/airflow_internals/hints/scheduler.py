"""What Airflow's scheduler reads to choose runs, and the hints that the job "park runs" writes there.

In each loop the scheduler looks at a few running runs, those with the oldest ``last_scheduling_decision``.
That column is called the run's *stamp* here. A stamp in the future sends a run *to the back* of the line, and
one in the past brings it *to the front*. A run that stays at the back for now is *asleep*, and any other is
*awake*.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow.models.backfill import BackfillDagRun
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.sdk.configuration import conf

from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.airflow_internals.worker.supervisor import FINISHED
from airflow_delay_provider.ledger.store.database import batched
from airflow_delay_provider.ledger.store.model import Delay

# The scheduler takes the runs with the oldest stamps first, and stamps each run that it looks at with the
# present. So a stamp this old comes before that of every run which it has seen in the last 90 seconds.
_BEHIND = timedelta(seconds=90)


class RunSummary(NamedTuple):
    """A running DAG run, with a summary of its task instances."""

    id: int
    dag_id: str
    stamp: datetime | None
    # The scheduler moves this whenever it stamps the run, and the keeper never does.
    updated_at: datetime | None
    backfill_id: int | None
    start_date: datetime | None
    # The version of the DAG that the run keeps to, if its bundle has versions.
    pinned_version_id: UUID | None
    # When any of its task instances last changed.
    changed_at: datetime | None
    # The first timeout among its deferred delays.
    watchdog_at: datetime | None
    # How many of its task instances are deferred delays, have no state yet, and have not finished.
    delays: int
    unstarted: int
    unfinished: int

    def version(self, dag: airflow_db.DagRow) -> tuple[UUID, str | None]:
        """Return the version of its DAG by which the scheduler runs it, for ``airflow_db.definition``."""
        if self.pinned_version_id:
            return self.pinned_version_id, None
        return dag.version_id, dag.version_hash


class RunTaskIds(NamedTuple):
    """A run's task ids, by what they are doing, and the versions of the DAG that they belong to."""

    delays: frozenset[str]
    unstarted: frozenset[str]
    all: frozenset[str]
    versions: frozenset[UUID]


class Census(NamedTuple):
    """The running runs: how many of each DAG are asleep, and the ids of those that are awake."""

    asleep: Counter[str]
    awake: set[int]


def runs_per_loop() -> int:
    return int(conf.getint("scheduler", "max_dagruns_per_loop_to_schedule"))


def _is_deferred_delay() -> Any:
    # No other operator names this method when it defers.
    return (TaskInstance.state == "deferred") & (TaskInstance.next_method == "resume_execution")


def _is_task_of_the_run() -> Any:
    return (TaskInstance.dag_id == DagRun.dag_id) & (TaskInstance.run_id == DagRun.run_id)


def _is_at_the_back(until: Any) -> Any:
    # A scheduler whose clock is fast also writes stamps in the future. But it sets `updated_at` at the same
    # time, so only the keeper's stamps are later than that.
    stamp = DagRun.last_scheduling_decision
    return (stamp > until) & (stamp > DagRun.updated_at)


def _read_ids(query: sa.Executable, **values: Any) -> list[int]:
    return [run_id for (run_id,) in airflow_db.read(query, **values)]


def is_any_delay_deferred() -> bool:
    return bool(airflow_db.read(sa.select(TaskInstance.id).where(_is_deferred_delay()).limit(1)))


# The queries that run in every round are cached. On a quiet installation, building one costs more than
# running it.
@cache
def _census_query() -> sa.Select[Any]:
    # A backfill's runs always count as awake. Few of them run at once, and the scheduler orders them apart
    # from the other runs.
    is_asleep = _is_at_the_back(sa.bindparam("until")) & DagRun.backfill_id.is_(None)
    awake_id = sa.case((is_asleep, None), else_=DagRun.id).label("awake_id")
    runs = sa.select(DagRun.dag_id, awake_id).where(DagRun.state == "running").subquery()
    # This gives one row for each run that is awake, and one for all the sleeping runs of a DAG.
    return sa.select(*runs.c, sa.func.count()).group_by(*runs.c)


def census(until: datetime) -> Census:
    """Count the runs that stay at the back ``until`` then, without reading them, and list the others."""
    found = Census(Counter(), set())
    for dag_id, awake_id, count in airflow_db.read(_census_query(), until=until):
        if awake_id is None:
            found.asleep[dag_id] = count
        else:
            found.awake.add(awake_id)
    return found


def at_the_back(now: datetime, dag_ids: Collection[str] | None = None) -> list[int]:
    query = sa.select(DagRun.id).where(DagRun.state == "running", _is_at_the_back(now))
    return _read_ids(query if dag_ids is None else query.where(DagRun.dag_id.in_(dag_ids)))


@cache
def _changed_tasks_query() -> sa.Select[Any]:
    query = sa.select(DagRun.id).distinct().join(TaskInstance, _is_task_of_the_run())
    return query.where(DagRun.state == "running", TaskInstance.updated_at > sa.bindparam("since"))


def with_changed_tasks(since: datetime) -> list[int]:
    """Return the running runs in which a task instance has changed."""
    return _read_ids(_changed_tasks_query(), since=since)


@cache
def _summaries_query() -> sa.Select[Any]:
    of_the_run: list[Any] = [
        DagRun.id,
        DagRun.dag_id,
        DagRun.last_scheduling_decision,
        DagRun.updated_at,
        DagRun.backfill_id,
        DagRun.start_date,
    ]
    pinned_version_id = sa.case((DagRun.bundle_version.is_not(None), DagRun.created_dag_version_id))
    changed_at = sa.func.max(TaskInstance.updated_at)
    watchdog_at = sa.func.min(sa.case((_is_deferred_delay(), TaskInstance.trigger_timeout)))
    delays = sa.func.count(sa.case((_is_deferred_delay(), 1)))
    unstarted = sa.func.count(sa.case((TaskInstance.state.is_(None), 1)))
    unfinished = sa.func.count(sa.case((TaskInstance.state.in_(FINISHED), None), else_=1))
    return (
        sa.select(*of_the_run, pinned_version_id, changed_at, watchdog_at, delays, unstarted, unfinished)
        .select_from(DagRun)
        .outerjoin(TaskInstance, _is_task_of_the_run())
        .where(DagRun.id.in_(sa.bindparam("ids", expanding=True)), DagRun.state == "running")
        # To group by the id would do, but MariaDB's strict mode wants every column named.
        .group_by(*of_the_run, DagRun.bundle_version, DagRun.created_dag_version_id)
    )


def summaries(run_ids: Collection[int]) -> list[RunSummary]:
    """Read those of the runs that are still running."""
    found: list[RunSummary] = []
    for batch in batched(sorted(run_ids)):
        found += map(RunSummary._make, airflow_db.read(_summaries_query(), ids=batch))
    return found


def what_is_unexpected() -> str | None:
    """Say how Airflow's tables differ from what the hints rely on, if they do."""
    try:
        summaries([0])
        airflow_db.dags([""])
        airflow_db.read(sa.select(Trigger.queue, Trigger.triggerer_id).where(sa.false()))
    except (AttributeError, sa.exc.ProgrammingError, sa.exc.OperationalError) as error:
        # If this raises too, the database is down, which says nothing about its tables.
        airflow_db.read(sa.select(sa.func.count(DagModel.dag_id)))
        return str(getattr(error, "orig", error)).partition("\n")[0]
    return None


def task_ids_of(run_ids: Collection[int]) -> dict[int, RunTaskIds]:
    """Read the task ids of runs whose only deferred tasks are delays."""
    query = sa.select(DagRun.id, TaskInstance.task_id, TaskInstance.state, TaskInstance.dag_version_id)
    query = query.distinct().join(TaskInstance, _is_task_of_the_run())
    by_run = defaultdict(list)
    for batch in batched(run_ids):
        for row in airflow_db.read(query.where(DagRun.id.in_(batch))):
            by_run[row.id].append(row)
    return {
        run_id: RunTaskIds(
            delays=frozenset(row.task_id for row in rows if row.state == "deferred"),
            unstarted=frozenset(row.task_id for row in rows if row.state is None),
            all=frozenset(row.task_id for row in rows if row.state != "removed"),
            versions=frozenset(row.dag_version_id for row in rows),
        )
        for run_id, rows in by_run.items()
    }


def stamp(stamps: Mapping[int, datetime]) -> None:
    """Give runs their places in the scheduler's line. A run that is locked is passed over."""
    column_type = DagRun.last_scheduling_decision.type
    for batch in batched(sorted(stamps)):
        with airflow_db.writing() as session:
            running = sa.select(DagRun.id).where(DagRun.id.in_(batch), DagRun.state == "running")
            if not (ids := airflow_db.lock_free_rows(session, running, DagRun)):
                continue
            own_stamp = sa.case(
                {each: sa.literal(stamps[each], column_type) for each in ids}, value=DagRun.id
            )
            # A hint is no change to the run, so updated_at is kept from moving by itself.
            statement = sa.update(DagRun).where(DagRun.id.in_(ids))
            statement = statement.values(last_scheduling_decision=own_stamp, updated_at=DagRun.updated_at)
            session.execute(statement.execution_options(synchronize_session=False))


def bring_to_front(run_ids: Collection[int], now: datetime) -> None:
    # NULL would sort first too, but a later Airflow may read it as "never scheduled".
    stamp(dict.fromkeys(run_ids, now - _BEHIND))


def wake(delays: Collection[Delay], now: datetime) -> None:
    """Bring to the front those runs of the delays that were sent to the back."""
    if not delays:
        return
    query = sa.select(DagRun.id).where(
        DagRun.dag_id.in_({delay.dag_id for delay in delays}),
        DagRun.run_id.in_({delay.run_id for delay in delays}),
        DagRun.last_scheduling_decision > now,
    )
    bring_to_front(_read_ids(query), now)


def ids_of_running(names: Collection[tuple[str, str]]) -> set[int]:
    """Return the database ids of those runs that are running. ``names`` are pairs of DAG id and run id."""
    found = set[int]()
    for batch in batched(names):
        query = sa.select(DagRun.id, DagRun.dag_id, DagRun.run_id).where(
            DagRun.dag_id.in_({dag_id for dag_id, _ in batch}),
            DagRun.run_id.in_({run_id for _, run_id in batch}),
            DagRun.state == "running",
        )
        found.update(run.id for run in airflow_db.read(query) if (run.dag_id, run.run_id) in names)
    return found


def queued_runs(dag_ids: Collection[str]) -> dict[str, int]:
    """Count, by DAG, the queued runs that ``max_active_runs`` applies to."""
    if not dag_ids:
        return {}
    query = sa.select(DagRun.dag_id, sa.func.count()).group_by(DagRun.dag_id)
    query = query.where(DagRun.dag_id.in_(dag_ids), DagRun.state == "queued", DagRun.backfill_id.is_(None))
    return dict(airflow_db.read(query))


def set_limit(dag: airflow_db.DagRow, limit: int, is_reached: bool) -> None:
    """Change a DAG's ``max_active_runs`` until its next parse, unless it has changed since it was read."""
    is_as_read = sa.and_(
        DagModel.dag_id == dag.dag_id,
        DagModel.max_active_runs == dag.max_active_runs,
        DagModel.last_parsed_time == dag.last_parsed_time,
    )
    with airflow_db.writing() as session:
        if airflow_db.lock_free_rows(session, sa.select(DagModel.dag_id).where(is_as_read), DagModel):
            statement = sa.update(DagModel).values(max_active_runs=limit, exceeds_max_non_backfill=is_reached)
            session.execute(statement.where(is_as_read).execution_options(synchronize_session=False))


def in_backfill_order(run_ids: Collection[int]) -> list[int]:
    """Sort the runs of backfills as the scheduler does."""
    query = sa.select(BackfillDagRun.dag_run_id).where(BackfillDagRun.dag_run_id.in_(run_ids))
    return _read_ids(query.order_by(BackfillDagRun.sort_ordinal))

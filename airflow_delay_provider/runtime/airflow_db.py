"""Airflow's own database, for the API server and the CLI: sessions, DAGs, the audit log and health."""

import json
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow import settings as airflow_settings
from airflow.configuration import conf
from airflow.jobs.job import Job, JobState
from airflow.models.dag import DagModel
from airflow.models.dag_version import DagVersion
from airflow.models.log import Log
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.trigger import Trigger
from airflow.utils.session import create_session
from sqlalchemy.orm import Session

# The server ends a transaction of ours that is silent for this long, so a frozen keeper holds no lock.
IDLE_SECONDS = 4
_LIMITS = {
    "postgresql": "SELECT set_config('lock_timeout', '2s', true), "
    "set_config('idle_in_transaction_session_timeout', '{0}s', true)",
    "mysql": "SET innodb_lock_wait_timeout = 2, wait_timeout = {0}",
}
_MYSQL_DEFAULTS = "SET innodb_lock_wait_timeout = DEFAULT, wait_timeout = DEFAULT"
# Begins the queue of a shelved trigger, and is followed by the trigger's own queue, if it has one.
SHELF = "delay-shelf:"


def read(query: sa.Executable, **values: Any) -> list[Any]:
    with create_session(scoped=False) as session:
        return list(session.execute(query, values))


@contextmanager
def writing(idle_seconds: int = IDLE_SECONDS) -> Iterator[Session]:
    """Open a transaction that neither waits long for a lock nor keeps one for long."""
    engine: Any = airflow_settings.engine
    make_session: Any = airflow_settings.NonScopedSession
    with engine.connect() as connection:
        try:
            with make_session(bind=connection) as session, session.begin():
                allow_silence(session, idle_seconds)
                yield session
        finally:
            if engine.dialect.name == "mysql":
                # The connection goes back to Airflow's pool.
                with suppress(sa.exc.SQLAlchemyError):
                    connection.exec_driver_sql(_MYSQL_DEFAULTS)


def allow_silence(session: Session, seconds: int) -> None:
    if limits := _LIMITS.get(session.get_bind().dialect.name):
        session.execute(sa.text(limits.format(seconds)))


def reading() -> AbstractContextManager[Session]:
    return create_session(scoped=False)


class Dag(NamedTuple):
    """A row of the table ``dag``, with its latest version.

    A DAG that ``is_draining`` finishes the runs that it has, queued ones too, and is then paused.
    """

    dag_id: str
    is_paused: bool
    is_stale: bool
    has_import_errors: bool
    allowed_run_types: list[str] | None
    max_active_runs: int
    exceeds_max_non_backfill: bool
    last_parsed_time: datetime | None
    is_draining: bool
    version_id: UUID
    version_hash: str
    serialized_at: datetime

    @property
    def version_is_current(self) -> bool:
        """Tell whether the version is of the latest parse. Airflow writes none soon after another."""
        pause = timedelta(seconds=conf.getint("core", "min_serialized_dag_update_interval"))
        parsed_at = self.last_parsed_time
        return parsed_at is None or not self.serialized_at < parsed_at < self.serialized_at + pause


def dags(dag_ids: Collection[str]) -> dict[str, Dag]:
    versions = sa.orm.aliased(DagVersion)
    latest = sa.select(sa.func.max(versions.version_number)).where(versions.dag_id == DagModel.dag_id)
    query = (
        sa.select(*(getattr(DagModel, name) for name in Dag._fields[:-4]))
        # Airflow 3.4 added this column.
        .add_columns(getattr(DagModel, "is_draining", sa.false()))
        .add_columns(DagVersion.id, SerializedDagModel.dag_hash, SerializedDagModel.last_updated)
        .join(DagVersion, DagVersion.dag_id == DagModel.dag_id)
        .join(SerializedDagModel, SerializedDagModel.dag_version_id == DagVersion.id)
        .where(DagModel.dag_id.in_(dag_ids), DagVersion.version_number == latest.scalar_subquery())
    )
    return {row.dag_id: Dag._make(row) for row in read(query)} if dag_ids else {}


class Definition(NamedTuple):
    """A DAG as the scheduler sees it, and the ``max_active_runs`` that each parse writes to its row."""

    dag: Any
    max_active_runs: int


@lru_cache(maxsize=256)
def definition(version_id: UUID, version_hash: str | None = None) -> Definition:
    """Load a version of a DAG. Airflow rewrites a version that has no runs yet, which changes its hash."""
    with create_session(scoped=False) as session:
        stored: Any = session.scalars(
            sa.select(SerializedDagModel).filter_by(dag_version_id=version_id)
        ).one()
        declared = stored.data["dag"].get("max_active_runs")
        stored.load_op_links = False
        return Definition(stored.dag, default_max_active_runs() if declared is None else declared)


def default_max_active_runs() -> int:
    return conf.getint("core", "max_active_runs_per_dag")


def teams() -> dict[str, str | None]:
    """Return every DAG with its team."""
    every = {dag_id: None for (dag_id,) in read(sa.select(DagModel.dag_id))}
    if not conf.getboolean("core", "multi_team", fallback=False):
        return dict(every)
    with create_session(scoped=False) as session:
        return every | DagModel.get_dag_id_to_team_name_mapping(list(every), session=session)


def paused() -> set[str]:
    return {dag_id for (dag_id,) in read(sa.select(DagModel.dag_id).where(DagModel.is_paused))}


def triggerer_load() -> tuple[int, int, int]:
    """Return how many triggerers are alive, how many triggers need a slot, and how many are shelved."""
    counts = sa.select(
        sa.func.count(Trigger.id), sa.func.count(sa.case((Trigger.queue.startswith(SHELF), 1)))
    )
    with create_session(scoped=False) as session:
        jobs = session.scalars(sa.select(Job).filter_by(job_type="TriggererJob", state=JobState.RUNNING))
        alive = sum(job.is_alive() for job in jobs)
        triggers, shelved = session.execute(counts).one()
        return alive, triggers - shelved, shelved


def audit(event: str, user: str, extra: dict[str, Any], **task: Any) -> None:
    """Add a line to Airflow's audit log. ``task`` may hold a ``dag_id``, ``run_id`` and ``task_id``."""
    with writing() as session:
        session.add(Log(event=event, owner=user, owner_display_name=user, extra=json.dumps(extra), **task))


def teams_that_tasks_know() -> dict[str, str]:
    """Return the DAGs that have a team. Before Airflow 3.3 no task is told its team, so none counts."""
    from airflow.sdk.api.datamodels._generated import DagRun

    has_teams = conf.getboolean("core", "multi_team", fallback=False) and "team_name" in DagRun.model_fields
    return {dag_id: team for dag_id, team in teams().items() if team} if has_teams else {}

"""Airflow's own database: sessions, DAGs, teams, the triggerers' load and the audit log.

The keeper, the page and the command line call this. Tasks and triggers may not: they ask ``supervisor``.
Each function imports the models that it needs, for the reason that this package's docstring gives.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow.sdk.configuration import conf
from sqlalchemy.orm import Session

from airflow_delay_provider.airflow_internals import compat

# The server ends a transaction of ours that is silent for this long, so a frozen keeper holds no lock.
IDLE_SECONDS = 4
_SET_LIMITS = {
    "postgresql": "SELECT set_config('lock_timeout', '2s', true), "
    "set_config('idle_in_transaction_session_timeout', '{idle_seconds}s', true)",
    "mysql": "SET innodb_lock_wait_timeout = 2, wait_timeout = {idle_seconds}",
}
_RESET_MYSQL_LIMITS = "SET innodb_lock_wait_timeout = DEFAULT, wait_timeout = DEFAULT"
# A shelved trigger's queue is this prefix, followed by the trigger's own queue if it has one.
SHELF = "delay-shelf:"


def reading() -> AbstractContextManager[Session]:
    """Open a session of our own. The thread's shared session may belong to a request of Airflow's."""
    from airflow.utils.session import create_session

    return create_session(scoped=False)


def read(query: sa.Executable, **values: Any) -> list[Any]:
    with reading() as session:
        return list(session.execute(query, values))


@contextmanager
def writing(idle_seconds: int = IDLE_SECONDS) -> Iterator[Session]:
    """Open a transaction that neither waits long for a lock nor keeps one for long."""
    from airflow import settings as airflow_settings

    engine: Any = airflow_settings.engine
    make_session: Any = airflow_settings.NonScopedSession
    with engine.connect() as connection:
        try:
            with make_session(bind=connection) as session, session.begin():
                allow_silence(session, idle_seconds)
                yield session
        finally:
            if engine.dialect.name == "mysql":
                # On MySQL the limits outlast the transaction, and the connection goes back to Airflow's pool.
                with suppress(sa.exc.SQLAlchemyError):
                    connection.exec_driver_sql(_RESET_MYSQL_LIMITS)


def allow_silence(session: Session, seconds: int) -> None:
    """Have the server end the session's transaction if we send nothing for this long. SQLite cannot."""
    if statement := _SET_LIMITS.get(session.get_bind().dialect.name):
        session.execute(sa.text(statement.format(idle_seconds=seconds)))


def lock_free_rows(session: Session, query: sa.Select[Any], model: Any) -> list[Any]:
    """Lock those rows of ``model`` that the query finds and nobody has locked. Return their first column."""
    from airflow.utils.sqlalchemy import with_row_locks

    return list(session.scalars(with_row_locks(query, session, of=model, skip_locked=True)))


def trigger_kwargs(stored: str) -> dict[str, Any] | None:
    """Decrypt a trigger's kwargs. Return ``None`` if that fails, as when its Fernet key has been dropped."""
    from airflow.models.trigger import Trigger

    decrypt = Trigger._decrypt_kwargs
    try:
        return decrypt(stored)
    except Exception:
        return None


class DagRow(NamedTuple):
    """A row of the table ``dag``, with the id, hash and time of its latest serialized version.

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
        """Tell whether the serialized version is sure to show what the latest parse saw.

        Airflow writes the row at every parse, but by default serializes at most once in 30 seconds. So after
        a parse 10 seconds later than the version, the row may show an edit that the version lacks.
        """
        interval = timedelta(seconds=conf.getint("core", "min_serialized_dag_update_interval"))
        parsed_at = self.last_parsed_time
        return parsed_at is None or not self.serialized_at < parsed_at < self.serialized_at + interval


@cache
def _dags_query() -> sa.Select[Any]:
    from airflow.models.dag import DagModel
    from airflow.models.dag_version import DagVersion
    from airflow.models.serialized_dag import SerializedDagModel

    versions = sa.orm.aliased(DagVersion)
    latest = sa.select(sa.func.max(versions.version_number)).where(versions.dag_id == DagModel.dag_id)
    columns: list[Any] = [
        DagModel.dag_id,
        DagModel.is_paused,
        DagModel.is_stale,
        DagModel.has_import_errors,
        DagModel.allowed_run_types,
        DagModel.max_active_runs,
        DagModel.exceeds_max_non_backfill,
        DagModel.last_parsed_time,
        DagModel.is_draining if compat.HAS_DRAINING else sa.false(),
        DagVersion.id,
        SerializedDagModel.dag_hash,
        SerializedDagModel.last_updated,
    ]
    return (
        sa.select(*columns)
        .select_from(DagModel)
        .join(DagVersion, DagVersion.dag_id == DagModel.dag_id)
        .join(SerializedDagModel, SerializedDagModel.dag_version_id == DagVersion.id)
        .where(DagModel.dag_id.in_(sa.bindparam("ids", expanding=True)))
        .where(DagVersion.version_number == latest.scalar_subquery())
    )


def dags(dag_ids: Collection[str]) -> dict[str, DagRow]:
    """Return those of the DAGs that Airflow has serialized."""
    if not dag_ids:
        return {}
    return {row.dag_id: DagRow._make(row) for row in read(_dags_query(), ids=list(dag_ids))}


class DagDefinition(NamedTuple):
    """A DAG as the scheduler sees it, and the ``max_active_runs`` that each parse writes to its row."""

    dag: Any
    max_active_runs: int


@lru_cache(maxsize=256)
def definition(version_id: UUID, version_hash: str | None = None) -> DagDefinition:
    """Load a version of a DAG.

    :param version_hash: Only a key of the cache. Airflow rewrites a version that has no runs yet, which keeps
        its id and changes its hash.
    """
    from airflow.models.serialized_dag import SerializedDagModel

    with reading() as session:
        query = sa.select(SerializedDagModel).filter_by(dag_version_id=version_id)
        stored: Any = session.scalars(query).one()
        declared = stored.data["dag"].get("max_active_runs")
        stored.load_op_links = False
        return DagDefinition(stored.dag, default_max_active_runs() if declared is None else declared)


def default_max_active_runs() -> int:
    return int(conf.getint("core", "max_active_runs_per_dag"))


def paused() -> set[str]:
    """Return the ids of the DAGs that are paused."""
    from airflow.models.dag import DagModel

    return {dag_id for (dag_id,) in read(sa.select(DagModel.dag_id).where(DagModel.is_paused))}


def _has_teams() -> bool:
    return bool(conf.getboolean("core", "multi_team", fallback=False))


def teams() -> dict[str, str | None]:
    """Return every DAG with its team, which is ``None`` for a DAG that has none."""
    from airflow.models.dag import DagModel

    dag_ids = [dag_id for (dag_id,) in read(sa.select(DagModel.dag_id))]
    with reading() as session:
        return dict.fromkeys(dag_ids) | teams_of(session, dag_ids)


def teams_of(session: Session, dag_ids: Collection[str]) -> dict[str, str | None]:
    """Return the teams of DAGs. A DAG that has none may be left out."""
    from airflow.models.dag import DagModel

    if not _has_teams():
        return {}
    return DagModel.get_dag_id_to_team_name_mapping(list(dag_ids), session=session)


def teams_that_tasks_know() -> dict[str, str]:
    """Return the DAGs that have a team, if this Airflow tells a task its team. Otherwise none counts."""
    if not (_has_teams() and compat.TASKS_KNOW_THEIR_TEAM):
        return {}
    return {dag_id: team for dag_id, team in teams().items() if team}


def triggerer_load() -> tuple[int, int, int]:
    """Return how many triggerers are alive, how many triggers need a slot, and how many are shelved."""
    from airflow.jobs.job import Job, JobState
    from airflow.models.trigger import Trigger

    count_shelved = sa.func.count(sa.case((Trigger.queue.startswith(SHELF), 1)))
    with reading() as session:
        jobs = session.scalars(sa.select(Job).filter_by(job_type="TriggererJob", state=JobState.RUNNING))
        alive = sum(job.is_alive() for job in jobs)
        triggers, shelved = session.execute(sa.select(sa.func.count(Trigger.id), count_shelved)).one()
        return alive, triggers - shelved, shelved


def audit(event: str, user: str, extra: dict[str, Any], ti_id: str | None = None, **task: Any) -> None:
    """Add a line to Airflow's audit log. Airflow itself adds the DAG's team, where the log has teams.

    :param ti_id: The id of the task instance that the line is about, if any.
    :param task: Its ``dag_id``, ``run_id`` and ``task_id``, as far as they are known.
    """
    from airflow.models.log import Log

    if ti_id and compat.AUDIT_NAMES_INSTANCE_AND_TEAM:
        task["task_instance_id"] = UUID(ti_id)
    with writing() as session:
        session.add(Log(event=event, owner=user, owner_display_name=user, extra=json.dumps(extra), **task))

"""What ``airflow delays check`` looks at."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import sqlalchemy as sa
from airflow.configuration import conf
from airflow.jobs.job import Job, JobState
from airflow.models.dag import DagModel
from airflow.models.trigger import Trigger
from airflow.utils.session import create_session

from airflow_delay_provider import settings
from airflow_delay_provider.errors import DelayError
from airflow_delay_provider.ledger import queries
from airflow_delay_provider.ledger.database import check_tables
from airflow_delay_provider.ledger.model import Status, iso, utcnow
from airflow_delay_provider.ledger.schema import REVISION, delays
from airflow_delay_provider.ledger.versions import revision_of
from airflow_delay_provider.monitor.airflow_api import AirflowApi, NotCleared
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service.lateness import overdue_before

_IS_DELAYED_RUN = delays.c.target_dag_id.is_not(None)


class Finding(NamedTuple):
    """Unless all is well, ``detail`` ends with the fix."""

    status: Literal["ok", "warning", "fault"]
    detail: str


def _count(*conditions: sa.ColumnElement[bool]) -> int:
    return int(open_ledger().read(sa.select(sa.func.count()).where(*conditions))[0][0])


def _ledger() -> Finding:
    with open_ledger().connect() as connection:
        check_tables(connection)
        revision, kind = revision_of(connection), connection.dialect.name
    if revision != REVISION:
        return Finding(
            "fault", f"It is at revision {revision!r}, not {REVISION!r}. Run `airflow delays migrate`."
        )
    return Finding("ok", f"Reachable ({kind}), at revision {revision}.")


def _triggerer() -> Finding:
    with create_session() as session:
        jobs = session.scalars(sa.select(Job).filter_by(job_type="TriggererJob", state=JobState.RUNNING))
        alive = sum(job.is_alive() for job in jobs)
        triggers = session.scalar(sa.select(sa.func.count(Trigger.id))) or 0
    if not alive:
        return Finding("fault", "None is alive, so delays end late. Start `airflow triggerer`.")
    slots = alive * conf.getint("triggerer", "capacity")
    load = f"{alive} alive, with {triggers:,} triggers for {slots:,} slots."
    if triggers >= slots:
        return Finding("fault", f"{load} Raise [triggerer] capacity, or start another triggerer.")
    return Finding("ok", load)


def _dag(dag_id: str, factory: str) -> Finding:
    with create_session() as session:
        dag = session.get(DagModel, dag_id)
        if dag is None or dag.is_stale:
            fix = f"Add a DAG file that calls airflow_delay_provider.{factory}(), or mend its import error."
            return Finding("fault", f"The DAG {dag_id} is missing. {fix}")
        if dag.is_paused:
            return Finding("fault", f"The DAG {dag_id} is paused. Run `airflow dags unpause {dag_id}`.")
    return Finding("ok", f"The DAG {dag_id} is installed and unpaused.")


def _monitor() -> Finding:
    return _dag(settings.MONITOR_DAG_ID, "monitor_dag")


def _backfill() -> Finding:
    try:
        AirflowApi().client().close()
    except NotCleared as error:
        # The watchdog still ends a stuck delay, and workers may reach a host that this machine cannot.
        return Finding("warning", f"The monitor cannot backfill: {error}")
    return Finding("ok", f"The Connection {settings.api_conn_id()!r} logs in.")


def _dispatcher() -> Finding:
    finding = _dag(settings.DISPATCHER_DAG_ID, "dispatcher_dag")
    if finding.status == "ok":
        return finding
    if pending := _count(queries.IS_WAITING, _IS_DELAYED_RUN):
        return Finding("fault", f"Delayed runs pending: {pending:,}. {finding.detail}")
    return Finding("ok", "Not running, and no delayed run needs it.")


def _overdue() -> Finding:
    overdue = queries.Filter(status=Status.WAITING, due_before=overdue_before())
    for oldest in queries.search(open_ledger(), overdue, limit=1):
        return Finding(
            "fault",
            f"{queries.count(open_ledger(), overdue):,} overdue, the oldest (delay {oldest.id}) since "
            f"{iso(oldest.scheduled_at)}. See `airflow delays list --status overdue`, and check that the "
            "scheduler runs and that their DAGs are unpaused.",
        )
    return Finding("ok", "Nothing is overdue.")


def _delayed_runs() -> Finding:
    if failing := _count(
        queries.IS_WAITING, delays.c.scheduled_at <= utcnow(), delays.c.failing_since.is_not(None)
    ):
        fix = "Find them with `airflow delays list --status overdue`; `airflow delays show ID` says why."
        return Finding("fault", f"{failing:,} failing to start. {fix}")
    if failed := _count(delays.c.status == Status.ERROR.value, _IS_DELAYED_RUN):
        # Not a fault, which would last until the rows are purged.
        fix = "Find them with `airflow delays list --status error`; `airflow delays resume ID` tries again."
        return Finding("warning", f"{failed:,} given up on. {fix}")
    return Finding("ok", "None is failing.")


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except DelayError as error:
        return Finding("fault", str(error))
    except sa.exc.SQLAlchemyError as error:
        cause = f"Airflow's own database cannot be read ({type(error).__name__})."
        return Finding("fault", f"{cause} Run `airflow db check` and `airflow db migrate`.")


def findings() -> Iterator[tuple[str, Finding]]:
    ledger = _attempt(_ledger)
    yield "ledger", ledger
    checks = {"triggerer": _triggerer, "monitor": _monitor, "backfill": _backfill}
    if ledger.status == "ok":
        checks |= {"dispatcher": _dispatcher, "overdue": _overdue, "delayed runs": _delayed_runs}
    for name, check in checks.items():
        yield name, _attempt(check)

"""Starting runs in Airflow's database, with the checks of Airflow's own Execution API."""

import re
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from airflow.sdk import timezone
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunTriggeredByType, DagRunType

from airflow_delay_provider import settings
from airflow_delay_provider.errors import RunRefused
from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime import airflow_db

# Airflow 3.2 counts the runs that operators start as manual.
_RUN_TYPE: Any = getattr(DagRunType, "OPERATOR_TRIGGERED", DagRunType.MANUAL)
# How the CLI names its user.
_SYSTEM_USER = "system user "
# Airflow is silent while it makes a run's task instances. Until then the transaction locks only its own rows.
_BUILDING_SECONDS = 120


class TooLate(Exception):
    """The run was not started, because its lease could have run out before the commit."""


def find_target(dag_id: str) -> airflow_db.Dag | None:
    """Return the DAG, unless it is gone or its file fails to import."""
    dag = airflow_db.dags([dag_id]).get(dag_id)
    return dag if dag and not dag.is_stale and not dag.has_import_errors else None


def queued(dag_id: str) -> int:
    """Count the runs that a new one would queue behind. A backfill has a queue and a limit of its own."""
    is_ahead = DagRun.state == "queued", DagRun.backfill_id.is_(None), DagRun.run_after <= utcnow()
    query = sa.select(sa.func.count(DagRun.id)).where(DagRun.dag_id == dag_id, *is_ahead)
    return int(airflow_db.read(query)[0][0])


def oldest_live() -> datetime | None:
    """Return when the oldest run that has not ended was triggered, or a little before."""
    live = DagRun.state.in_(["queued", "running"]) & (DagRun.dag_id != settings.MONITOR_DAG_ID)
    # The run_after of a backfill's run lies far back, in the interval that it makes up for.
    columns = sa.case((DagRun.backfill_id.is_(None), DagRun.run_after)), DagRun.queued_at, DagRun.start_date
    found = airflow_db.read(sa.select(*map(sa.func.min, columns)).where(live))[0]
    return min(filter(None, found), default=None)


def existing(runs: Collection[tuple[str | None, str | None]]) -> set[tuple[str, str]]:
    """Return those pairs of a DAG id and a run id that Airflow has a run for."""
    query = sa.select(DagRun.dag_id, DagRun.run_id).where(
        DagRun.dag_id.in_({dag_id for dag_id, _ in runs if dag_id}),
        DagRun.run_id.in_({run_id for _, run_id in runs if run_id}),
    )
    return {tuple(row) for row in airflow_db.read(query)}.intersection(runs) if runs else set()


def started(delays: Collection[Delay]) -> list[Delay]:
    """Return the delayed runs whose runs exist."""
    found = existing([(delay.target_dag_id, delay.target_run_id) for delay in delays])
    return [delay for delay in delays if (delay.target_dag_id, delay.target_run_id) in found]


def _run_type(is_manual: bool) -> Any:
    return DagRunType.MANUAL if is_manual else _RUN_TYPE


def check(target: airflow_db.Dag, conf: dict[str, Any], *, is_manual: bool) -> None:
    """Raise if Airflow would refuse a run with this ``conf``. One that no task asks for is manual."""
    run_type = _run_type(is_manual)
    if target.allowed_run_types is not None and run_type not in target.allowed_run_types:
        raise RunRefused(f"the DAG {target.dag_id!r} allows no {run_type} runs. See its allowed_run_types.")
    params = airflow_db.definition(target.version_id, target.version_hash).dag.params
    try:
        params.deep_merge(conf).validate()
    except Exception as error:
        # The rest of Airflow's message quotes the data.
        named = re.search(r"for param (.+?): ", str(error))
        what = f"its param {named[1]!r}" if named else "its params"
        raise RunRefused(f"the data does not fit the DAG {target.dag_id!r}. Check {what}.") from None


def _origin(delay: Delay) -> dict[str, Any]:
    if delay.owner:
        note = f"Delay {delay.id}, scheduled by the task {delay.task_id} of the run {delay.workflow_id}."
        return {"note": note, "triggered_by": DagRunTriggeredByType.OPERATOR}
    user = delay.options.asked_by or ""
    return {
        "note": f"Delay {delay.id}, scheduled by {user or 'a user'}.",
        "triggered_by": DagRunTriggeredByType.CLI
        if user.startswith(_SYSTEM_USER)
        else DagRunTriggeredByType.REST_API,
        "triggering_user_name": user.removeprefix(_SYSTEM_USER)[:512] or None,
    }


def dates(dag: Any, now: datetime) -> dict[str, Any]:
    """Date a run that starts ``now``. A DAG's logical dates are unique, so it keeps off the schedule's."""
    # A tick falls on a whole second, or on the fraction that the start date has.
    while now.microsecond in (0, dag.start_date and dag.start_date.microsecond):
        now += timedelta(microseconds=1)
    if not any((task.start_date or now) <= now <= (task.end_date or now) for task in dag.tasks):
        # Airflow leaves out the tasks whose dates do not span the logical date, so the run would be empty.
        return {"run_after": now}
    interval = dag.timetable.infer_manual_data_interval(run_after=timezone.coerce_datetime(now))
    return {"run_after": now, "logical_date": now, "data_interval": interval}


def start(
    target: airflow_db.Dag, delay: Delay, conf: dict[str, Any], keep_lease: Callable[[], float]
) -> None:
    """Start a run. After a database error it is unknown whether it was started.

    :param keep_lease: Is called before the commit. It returns a reading of ``time.monotonic``, by which the
        run either exists or never will.
    """
    check(target, conf, is_manual=not delay.owner)
    dag = airflow_db.definition(target.version_id, target.version_hash).dag
    with airflow_db.writing(_BUILDING_SECONDS) as session:
        try:
            dag.create_dagrun(
                run_id=delay.target_run_id,
                conf=conf,
                state=DagRunState.QUEUED,
                run_type=_run_type(not delay.owner),
                session=session,
                **dates(dag, utcnow()),
                **_origin(delay),
            )
            session.flush()
        except Exception as error:
            # During a migration any statement can fail, and a DAG can lose its serialized form for a while.
            if isinstance(error, sa.exc.SQLAlchemyError) or find_target(target.dag_id) is None:
                raise
            cause = type(error).__name__
            raise RunRefused(
                f"Airflow refused a run of {target.dag_id!r} ({cause}). Try one by hand."
            ) from None
        lease_ends = keep_lease()
        # Should this process freeze from here on, the server ends the transaction before the lease ends.
        airflow_db.allow_silence(session, airflow_db.IDLE_SECONDS)
        if time.monotonic() + airflow_db.IDLE_SECONDS > lease_ends:
            raise TooLate

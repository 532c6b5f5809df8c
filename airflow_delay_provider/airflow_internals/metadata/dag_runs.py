"""DAG runs in Airflow's database: finding them, and starting the run of a delay.

The keeper starts runs here, with the checks of Airflow's own Execution API. The page and the command line use
the same checks to refuse a delayed run when it is asked for. Each function imports the models that it needs,
for the reason that this package's docstring gives.
"""

import re
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from airflow.sdk import timezone

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals import compat
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.errors import RunRefused
from airflow_delay_provider.ledger.store.model import Delay, utcnow

# The command line puts this before its user's name in a delay's `asked_by`.
_COMMAND_LINE_USER = "system user "
# Airflow sends the database nothing while it builds a run's task instances, which is slow for a large DAG.
# That is harmless, because until then the transaction has locked only the new run's own rows.
_BUILDING_SECONDS = 120


class TooLate(Exception):
    """The run was not started, because its lease could have run out before the commit."""


def find_target(dag_id: str) -> airflow_db.DagRow | None:
    """Return the DAG, unless it is gone or its file fails to import."""
    dag = airflow_db.dags([dag_id]).get(dag_id)
    return dag if dag and not dag.is_stale and not dag.has_import_errors else None


def queued(dag_id: str) -> int:
    """Count the runs that a new one would queue behind. A backfill has a queue and a limit of its own."""
    from airflow.models.dagrun import DagRun

    query = sa.select(sa.func.count(DagRun.id)).where(
        DagRun.dag_id == dag_id,
        DagRun.state == "queued",
        DagRun.backfill_id.is_(None),
        DagRun.run_after <= utcnow(),
    )
    return int(airflow_db.read(query)[0][0])


def oldest_live() -> datetime | None:
    """Return when the oldest run that has not ended was triggered, or a little before."""
    from airflow.models.dagrun import DagRun

    # The run_after of a backfill's run lies far back, in the interval that it makes up for.
    run_after = sa.case((DagRun.backfill_id.is_(None), DagRun.run_after))
    query = sa.select(sa.func.min(run_after), sa.func.min(DagRun.queued_at), sa.func.min(DagRun.start_date))
    query = query.where(DagRun.state.in_(["queued", "running"]), DagRun.dag_id != settings.MONITOR_DAG_ID)
    (earliest_times,) = airflow_db.read(query)
    return min(filter(None, earliest_times), default=None)


def existing(runs: Collection[tuple[str | None, str | None]]) -> set[tuple[str, str]]:
    """Return those pairs of a DAG id and a run id that Airflow has a run for."""
    from airflow.models.dagrun import DagRun

    if not runs:
        return set()
    query = sa.select(DagRun.dag_id, DagRun.run_id).where(
        DagRun.dag_id.in_({dag_id for dag_id, _ in runs if dag_id}),
        DagRun.run_id.in_({run_id for _, run_id in runs if run_id}),
    )
    return {tuple(row) for row in airflow_db.read(query)}.intersection(runs)


def started(delays: Collection[Delay]) -> list[Delay]:
    """Return the delayed runs whose runs exist."""
    found = existing([(delay.target_dag_id, delay.target_run_id) for delay in delays])
    return [delay for delay in delays if (delay.target_dag_id, delay.target_run_id) in found]


def _run_type(is_manual: bool) -> Any:
    from airflow.utils.types import DagRunType

    if is_manual or not compat.HAS_OPERATOR_RUN_TYPE:
        return DagRunType.MANUAL
    return DagRunType.OPERATOR_TRIGGERED


def check(target: airflow_db.DagRow, conf: dict[str, Any], *, is_manual: bool) -> None:
    """Raise ``RunRefused`` if the target takes no such run. One that no task asks for is manual."""
    run_type = _run_type(is_manual)
    if target.allowed_run_types is not None and run_type not in target.allowed_run_types:
        raise RunRefused(f"the DAG {target.dag_id!r} allows no {run_type} runs. See its allowed_run_types.")
    params = airflow_db.definition(target.version_id, target.version_hash).dag.params.deep_merge(conf)
    try:
        params.validate()
    except ValueError as error:
        # Only the param's name is taken from Airflow's message, because the rest quotes the data.
        named = re.search(r"for param (.+?): ", str(error))
        what = f"its param {named[1]!r}" if named else "its params"
        raise RunRefused(f"the data does not fit the DAG {target.dag_id!r}. Check {what}.") from None


def _origin(delay: Delay) -> dict[str, Any]:
    """Return the arguments of ``create_dagrun`` that say who asked for the run."""
    from airflow.utils.types import DagRunTriggeredByType

    if delay.owner:
        note = f"Delay {delay.id}, scheduled by the task {delay.task_id} of the run {delay.workflow_id}."
        return {"note": note, "triggered_by": DagRunTriggeredByType.OPERATOR}
    user = delay.options.asked_by or ""
    is_command_line = user.startswith(_COMMAND_LINE_USER)
    return {
        "note": f"Delay {delay.id}, scheduled by {user or 'a user'}.",
        "triggered_by": DagRunTriggeredByType.CLI if is_command_line else DagRunTriggeredByType.REST_API,
        "triggering_user_name": user.removeprefix(_COMMAND_LINE_USER)[:512] or None,
    }


def dates(dag: Any, now: datetime) -> dict[str, Any]:
    """Return the arguments of ``create_dagrun`` that date a run which starts ``now``."""
    # A DAG's logical dates are unique, so a run dated 09:00:00.000000 would take the place of the scheduled
    # run of 09:00. A schedule ticks on whole seconds, or on the fraction that the DAG's start date has.
    while now.microsecond in (0, dag.start_date and dag.start_date.microsecond):
        now += timedelta(microseconds=1)
    if not any((task.start_date or now) <= now <= (task.end_date or now) for task in dag.tasks):
        # Airflow leaves out the tasks whose dates do not span the logical date, so the run would be empty.
        return {"run_after": now}
    interval = dag.timetable.infer_manual_data_interval(run_after=timezone.coerce_datetime(now))
    return {"run_after": now, "logical_date": now, "data_interval": interval}


def start(
    target: airflow_db.DagRow,
    delay: Delay,
    conf: dict[str, Any],
    keep_lease: Callable[[], float],
    run_after: datetime | None = None,
) -> None:
    """Start the run of a delay. After a database error it is unknown whether it was started.

    Only ``check`` can refuse a run for good. Any other error, such as a ``TypeError`` after an upgrade of
    Airflow, says nothing about this delay. It is passed on as it is, so that the delay is tried again.

    :param keep_lease: Is called before the commit. It returns a reading of ``time.monotonic``, by which the
        run either exists or never will.
    :param run_after: When the scheduler may take the run from the queue. Default: now.
    """
    from airflow.utils.state import DagRunState

    is_manual = not delay.owner
    check(target, conf, is_manual=is_manual)
    dag = airflow_db.definition(target.version_id, target.version_hash).dag
    with airflow_db.writing(_BUILDING_SECONDS) as session:
        dag.create_dagrun(
            run_id=delay.target_run_id,
            conf=conf,
            state=DagRunState.QUEUED,
            run_type=_run_type(is_manual),
            session=session,
            **dates(dag, run_after or utcnow()),
            **_origin(delay),
        )
        session.flush()
        lease_ends = keep_lease()
        # Should this process freeze from here on, the server ends the transaction before the lease ends.
        airflow_db.allow_silence(session, airflow_db.IDLE_SECONDS)
        if time.monotonic() + airflow_db.IDLE_SECONDS > lease_ends:
            raise TooLate

"""Starting runs in Airflow's database, with the checks of Airflow's own Execution API."""

import re
import time
from collections.abc import Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from airflow.utils.state import DagRunState
from airflow.utils.types import DagRunTriggeredByType, DagRunType

from airflow_delay_provider import settings
from airflow_delay_provider.errors import RunRefused
from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime import database

# Airflow 3.2 counts the runs that operators start as manual.
_RUN_TYPE: Any = getattr(DagRunType, "OPERATOR_TRIGGERED", DagRunType.MANUAL)


class TooLate(Exception):
    """The run was not started, because its lease could have run out before the commit."""


def find_target(dag_id: str) -> database.Dag | None:
    """Return the DAG, unless it is gone or its file fails to import."""
    dag = database.dags([dag_id]).get(dag_id)
    return dag if dag and not dag.is_stale and not dag.has_import_errors else None


def queued(dag_id: str) -> int:
    query = sa.select(sa.func.count(DagRun.id)).where(DagRun.dag_id == dag_id, DagRun.state == "queued")
    return int(database.read(query)[0][0])


def oldest_live() -> datetime | None:
    """Return when the oldest run that has not ended was triggered, or a little before."""
    live = DagRun.state.in_(["queued", "running"]) & (DagRun.dag_id != settings.MONITOR_DAG_ID)
    # The run_after of a backfill's run lies far back, in the interval that it makes up for.
    columns = sa.case((DagRun.backfill_id.is_(None), DagRun.run_after)), DagRun.queued_at, DagRun.start_date
    found = database.read(sa.select(*map(sa.func.min, columns)).where(live))[0]
    return min(filter(None, found), default=None)


def existing(runs: Collection[tuple[str | None, str | None]]) -> set[tuple[str, str]]:
    """Return those pairs of a DAG id and a run id that Airflow has a run for."""
    query = sa.select(DagRun.dag_id, DagRun.run_id).where(
        DagRun.dag_id.in_({dag_id for dag_id, _ in runs if dag_id}),
        DagRun.run_id.in_({run_id for _, run_id in runs if run_id}),
    )
    return {tuple(row) for row in database.read(query)}.intersection(runs) if runs else set()


def started(delays: Collection[Delay]) -> list[Delay]:
    """Return the delayed runs whose runs exist."""
    found = existing([(delay.target_dag_id, delay.target_run_id) for delay in delays])
    return [delay for delay in delays if (delay.target_dag_id, delay.target_run_id) in found]


def check(target: database.Dag, conf: dict[str, Any]) -> None:
    """Raise if Airflow would refuse a run with this ``conf``."""
    if target.allowed_run_types is not None and _RUN_TYPE not in target.allowed_run_types:
        raise RunRefused(f"the DAG {target.dag_id!r} allows no {_RUN_TYPE} runs. See its allowed_run_types.")
    params = database.definition(target.version_id, target.version_hash).dag.params
    try:
        params.deep_merge(conf).validate()
    except Exception as error:
        # The rest of Airflow's message quotes the data.
        named = re.search(r"for param (.+?): ", str(error))
        what = f"its param {named[1]!r}" if named else "its params"
        raise RunRefused(f"the data does not fit the DAG {target.dag_id!r}. Check {what}.") from None


def start(target: database.Dag, run_id: str, conf: dict[str, Any], note: str, lease_ends: float) -> None:
    """Start a run. After a database error it is unknown whether it was started.

    :param lease_ends: A reading of ``time.monotonic``, by which the run either exists or never will.
    """
    check(target, conf)
    dag = database.definition(target.version_id, target.version_hash).dag
    with database.writing() as session:
        try:
            dag.create_dagrun(
                run_id=run_id,
                run_after=utcnow(),
                conf=conf,
                note=note,
                state=DagRunState.QUEUED,
                run_type=_RUN_TYPE,
                triggered_by=DagRunTriggeredByType.OPERATOR,
                session=session,
            )
            session.flush()
        except (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.IntegrityError):
            raise
        except Exception as error:
            cause = type(error).__name__
            raise RunRefused(
                f"Airflow refused a run of {target.dag_id!r} ({cause}). Try one by hand."
            ) from None
        # Should this process freeze from here on, the server ends the transaction before the lease ends.
        if time.monotonic() + database.IDLE_SECONDS > lease_ends:
            raise TooLate

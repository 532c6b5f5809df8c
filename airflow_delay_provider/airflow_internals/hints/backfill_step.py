"""A program that takes the scheduler's own step for the runs of backfills. ``keeper/backfills.py`` starts it.

A step can end a run, and Airflow then calls its DAG-run listeners. Those are other people's code, written for
the scheduler: they may fork, block or crash. So the step has a process of its own, outside the API server.

Its standard input is a two-way connection. It receives a list of runs, answers when it has advanced them, and
exits when the keeper is gone or has had nothing for it for a while.
"""

from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import sqlalchemy as sa
from airflow._shared.observability.metrics import stats
from airflow.callbacks.database_callback_sink import DatabaseCallbackSink
from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
from airflow.models.dagrun import DagRun
from airflow.observability.metrics import stats_utils
from airflow.sdk.configuration import conf
from airflow.utils.sqlalchemy import with_row_locks

from airflow_delay_provider.airflow_internals import compat
from airflow_delay_provider.airflow_internals.metadata import airflow_db

_IDLE_SECONDS = 600


@lru_cache(maxsize=16)
def _stand_in_scheduler(_dag_version: object) -> Any:
    """Return a scheduler that has no executor and is no job.

    It keeps each DAG that it loads. So there is one for each version, and a rewritten version is loaded anew.
    """
    # A real Job would tell Airflow's listeners that a scheduler is starting.
    batch_size = conf.getint("scheduler", "max_tis_per_query")
    job: Any = SimpleNamespace(job_type=None, id=None, max_tis_per_query=batch_size)
    no_executor: Any = None
    return SchedulerJobRunner(job, executors=[no_executor])


def advance(run_id: int, dag_version: object) -> None:
    """Time a run out, schedule its ready tasks, or end it. A run that is locked is passed over."""
    scheduler = _stand_in_scheduler(dag_version)
    query = sa.select(DagRun).where(
        DagRun.id == run_id, DagRun.state == "running", DagRun.run_after <= sa.func.now()
    )
    with airflow_db.writing() as session:
        for run in session.scalars(with_row_locks(query, session, of=DagRun, skip_locked=True)).unique():
            if callback := scheduler._schedule_dag_run(run, session=session):
                DatabaseCallbackSink().send(callback=callback, session=session)


def serve(keeper: Connection) -> None:
    if compat.STATS_DERIVES_LEGACY_NAMES:
        # As the scheduler does, so that a run which ends here has its metrics.
        legacy_names = conf.getboolean("metrics", "legacy_names_on")
        stats.initialize(factory=stats_utils.get_stats_factory(), export_legacy_names=legacy_names)
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        while keeper.poll(_IDLE_SECONDS):
            for run_id, dag_version in keeper.recv():
                # After a lock's timeout or a restart of the database, the keeper sends the run again.
                with suppress(sa.exc.OperationalError):
                    advance(run_id, dag_version)
            keeper.send("done")


if __name__ == "__main__":
    serve(Connection(0))

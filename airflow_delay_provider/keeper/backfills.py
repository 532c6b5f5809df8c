"""Keeping Airflow's backfills moving behind parked runs. This is a part of the job "park runs".

Before Airflow 3.4 the scheduler puts the runs of a backfill after all others, whatever their stamps say. It
looks at 20 runs in a loop, so 20 parked runs would stop every backfill. The keeper finds the runs that only
parked runs keep from their turn, and has ``airflow_internals/hints/backfill_step.py`` take the scheduler's
step for them.
"""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from airflow_delay_provider.airflow_internals.hints import scheduler
from airflow_delay_provider.airflow_internals.hints.scheduler import RunSummary
from airflow_delay_provider.airflow_internals.metadata.airflow_db import DagRow

# Each start costs seconds of CPU, so a process that keeps crashing is started only this often.
_RESTART_SECONDS = 30.0


def passed_over(
    runs: Sequence[RunSummary],
    parked: Collection[int],
    resting: Collection[int],
    asleep: Counter[str],
    dags: Mapping[str, DagRow],
) -> list[RunSummary]:
    """Return the runs of backfills that get no turn, and would get one if the parked runs were not there.

    :param runs: The running runs, except those that ``asleep`` counts.
    :param resting: Those parked runs for which the scheduler has nothing left to do.
    """
    active = {dag_id for dag_id, dag in dags.items() if not dag.is_paused and not dag.is_stale}
    ordinary = [run for run in runs if run.dag_id in active and run.backfill_id is None]
    backfills = {run.id: run for run in runs if run.dag_id in active and run.backfill_id is not None}
    turns = scheduler.runs_per_loop()
    turns_left = max(0, turns - len(ordinary) - sum(asleep[dag_id] for dag_id in active))
    if len(backfills) <= turns_left:
        return []
    turns_left_if_none_parked = max(0, turns - sum(run.id not in parked for run in ordinary))
    in_order = scheduler.in_backfill_order(backfills)
    deserving = [run_id for run_id in in_order if run_id not in resting][:turns_left_if_none_parked]
    return [backfills[run_id] for run_id in deserving if run_id not in in_order[:turns_left]]


class StepProcess:
    """The process that advances runs. It is started when there are any, and the keeper never waits for it."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._started_at = 0.0
        self._is_busy = False

    def advance(self, runs: Sequence[tuple[int, object]]) -> None:
        """Send runs, each with its DAG's version, unless the last ones are still being advanced."""
        connection = self._connect()
        try:
            if self._is_busy and not connection.poll():
                return
            if self._is_busy:
                connection.recv()
            connection.send(runs)
            self._is_busy = True
        except (EOFError, ConnectionError):
            # The process is exiting, and the next round sees why.
            return

    def _connect(self) -> Connection:
        if self._running:
            process, connection = self._running
            if process.poll() is None:
                return connection
            if process.returncode and time.monotonic() - self._started_at < _RESTART_SECONDS:
                raise ChildProcessError("the process that advances backfills has crashed. See above.")
            connection.close()
        ours, theirs = Pipe()
        with theirs:
            command = [
                sys.executable,
                "-P",
                "-m",
                "airflow_delay_provider.airflow_internals.hints.backfill_step",
            ]
            self._running = subprocess.Popen(command, stdin=theirs.fileno()), ours
        self._started_at, self._is_busy = time.monotonic(), False
        return ours

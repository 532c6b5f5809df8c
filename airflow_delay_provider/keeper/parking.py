"""Keeping parked runs out of the scheduler's way, and out of the default ``max_active_runs``.

A run is parked while delays are all that it can be waiting for. What is written here are hints, which expire
by themselves: a stamp within 90 seconds, and a limit at the DAG's next parse.
"""

import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any
from uuid import UUID

from airflow_delay_provider import settings
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.runtime import database, scheduler
from airflow_delay_provider.runtime.scheduler import AHEAD, SURELY_OURS, Run, Tasks

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 2.5
# A task's change can be committed this long after it was stamped.
_COMMIT_MARGIN = timedelta(seconds=1)
Version = tuple[UUID, str | None]


@lru_cache(maxsize=4096)
def _waits_only_for_delays(version: Version, tasks: Tasks) -> bool:
    dag = database.definition(*version).dag
    if not tasks.delays <= dag.task_dict.keys() or (
        version[0] not in tasks.versions and tasks.all != dag.task_dict.keys()
    ):
        # The DAG's file has gained or lost a task, which the scheduler has to see.
        return False
    behind = set().union(
        *(dag.get_task(task_id).get_flat_relative_ids(upstream=False) for task_id in tasks.delays)
    )
    return tasks.unstarted <= behind and not any(
        _may_wait_for_the_past(dag.get_task(each)) for each in tasks.unstarted
    )


def _may_wait_for_the_past(task: Any) -> bool:
    """Tell whether an earlier run can be all that keeps a task waiting, although a delay is upstream."""
    return bool(
        task.depends_on_past and (task.trigger_rule != "all_success" or task.get_closest_mapped_task_group())
    )


def is_at_the_back(run: Run, now: datetime) -> bool:
    return run.stamp is not None and run.stamp > now + SURELY_OURS


def was_examined(run: Run, now: datetime) -> bool:
    """Tell whether the scheduler has seen the latest change to the run's tasks, and has had nothing to do."""
    if run.stamp is None or run.changed_at is None:
        return False
    return (run.stamp - AHEAD if is_at_the_back(run, now) else run.stamp) > run.changed_at + _COMMIT_MARGIN


def choose_stamps(
    runs: Sequence[Run], parked: Collection[int], in_turn: int, now: datetime
) -> tuple[list[int], list[int]]:
    """Return the runs to bring to the front, and those to send to the back.

    :param in_turn: How many runs the scheduler takes in one loop.
    """
    resting = {run.id for run in runs if run.id in parked and was_examined(run, now)}
    at_the_back = {run.id for run in runs if is_at_the_back(run, now)}
    # Places that working runs leave free go to parked ones anyway, so with room for all nothing is written.
    is_crowded = len(runs) - len(at_the_back & resting) > in_turn
    expiring = {run.id for run in runs if run.id in at_the_back and run.stamp and run.stamp < now + AHEAD / 2}
    renewed = expiring & resting if len(runs) > in_turn else set()
    return sorted(at_the_back - resting), sorted(renewed | (resting - at_the_back if is_crowded else set()))


class Parker:
    def __init__(self) -> None:
        self._is_on: bool | None = None
        self._tasks: dict[int, tuple[object, Tasks]] = {}
        self._lifted: set[str] = set()

    def work(self) -> float:
        if self._is_on is None:
            unexpected = settings.scheduler_hints() and scheduler.what_is_unexpected()
            if unexpected:
                log.warning(
                    "The keeper gives no hints, because Airflow's tables are not as expected: %s", unexpected
                )
            self._is_on = settings.scheduler_hints() and not unexpected
        if not self._is_on:
            return 3600
        began, now = time.monotonic(), utcnow()
        runs = scheduler.running_runs()
        if not self._lifted and not any(run.delays or is_at_the_back(run, now) for run in runs):
            return 1.0
        dags = database.dags({run.dag_id for run in runs} | self._lifted)
        runs = [run for run in runs if run.dag_id in dags]
        parked = self._find_parked(runs, dags, now)
        # The runs of a paused DAG keep their stamps, so that they are in nobody's way when it is unpaused.
        to_front, to_back = choose_stamps(runs, parked, scheduler.runs_per_loop(), now)
        scheduler.bring_to_front(to_front, now)
        scheduler.send_to_back(to_back, now)
        is_hurried = self._give_slots_back(runs, parked, dags)
        if scheduler.PUTS_BACKFILLS_LAST:
            is_hurried |= _advance_backfills(runs, parked, dags)
        # The more runs there are, the less often they are read.
        pause = (time.monotonic() - began) * (5 if is_hurried else 60)
        return min(max(pause, 0.5), _LONGEST_PAUSE_SECONDS)

    def _find_parked(self, runs: Sequence[Run], dags: Mapping[str, database.Dag], now: datetime) -> set[int]:
        idle = [run for run in runs if run.delays and run.unfinished == run.delays + (run.unstarted or 0)]
        signs = {run.id: (run.changed_at, run.delays, run.unstarted) for run in idle}
        known = {run_id: entry for run_id, entry in self._tasks.items() if entry[0] == signs.get(run_id)}
        fresh = scheduler.tasks_of(signs.keys() - known.keys())
        self._tasks = known | {run_id: (signs[run_id], tasks) for run_id, tasks in fresh.items()}
        soon, parked = now + timedelta(seconds=_LONGEST_PAUSE_SECONDS), set()
        unreadable: set[Version] = set()
        for run in idle:
            if run.id not in self._tasks or (version := _version(run, dags)) in unreadable:
                continue
            try:
                timeout = database.definition(*version).dag.dagrun_timeout
                times_out = timeout and run.start_date and run.start_date + timeout <= soon
                if not times_out and _waits_only_for_delays(version, self._tasks[run.id][1]):
                    parked.add(run.id)
            except Exception:
                log.debug("The runs of %s get no hints, as it cannot be loaded.", run.dag_id, exc_info=True)
                unreadable.add(version)
        return parked

    def _give_slots_back(
        self, runs: Sequence[Run], parked: set[int], dags: Mapping[str, database.Dag]
    ) -> bool:
        """Raise each default limit by the DAG's parked runs. Return whether any run is queued for a slot."""
        counted = [run for run in runs if run.backfill_id is None]
        running = Counter(run.dag_id for run in counted)
        resting = Counter(run.dag_id for run in counted if run.id in parked)
        concerned = (resting.keys() | self._lifted) & dags.keys()
        queued, self._lifted = scheduler.queued_runs(concerned), set(concerned)
        for dag in map(dags.__getitem__, concerned):
            limit = declared = database.definition(dag.version_id, dag.version_hash).max_active_runs
            if declared == database.default_max_active_runs():
                limit += resting[dag.dag_id]
            elif dag.max_active_runs == declared:
                self._lifted.remove(dag.dag_id)
                continue
            is_reached = running[dag.dag_id] + queued.get(dag.dag_id, 0) >= limit
            if (dag.max_active_runs, dag.exceeds_max_non_backfill) != (limit, is_reached):
                scheduler.set_limit(dag, limit, is_reached)
            elif limit == declared:
                self._lifted.remove(dag.dag_id)
        return any(queued.get(dag_id) and not dags[dag_id].is_paused for dag_id in self._lifted)


def _version(run: Run, dags: Mapping[str, database.Dag]) -> Version:
    latest = dags[run.dag_id]
    return (
        (run.pinned_version_id, None) if run.pinned_version_id else (latest.version_id, latest.version_hash)
    )


def _advance_backfills(runs: Sequence[Run], parked: set[int], dags: Mapping[str, database.Dag]) -> bool:
    """Take the scheduler's step for the backfill runs that parked runs keep it from. Tell if there are any.

    The scheduler puts backfill runs after all others, whatever the stamps say.
    """
    seen = [run for run in runs if not dags[run.dag_id].is_paused and not dags[run.dag_id].is_stale]
    backfills = {run.id: run for run in seen if run.backfill_id is not None}
    in_turn, ahead = scheduler.runs_per_loop(), len(seen) - len(backfills)
    if not backfills or len(seen) <= in_turn:
        return False
    order = [run.id for run in seen if run.backfill_id is None] + scheduler.in_backfill_order(backfills)
    resting = {
        run.id
        for run in seen
        if run.id in parked and (run.backfill_id is None or was_examined(run, utcnow()))
    }
    # The runs that would get a turn if the parked ones were not there, less those that do get one.
    deserving = [run_id for run_id in order if run_id not in resting][:in_turn]
    passed_over = set(deserving) & set(order[max(in_turn, ahead) :])
    for run_id in passed_over:
        scheduler.advance(run_id, database.definition(*_version(backfills[run_id], dags)).dag)
    return bool(passed_over)

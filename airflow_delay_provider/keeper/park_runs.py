"""The keeper's job "park runs": keeping runs that only wait for delays out of the scheduler's way.

A run is *parked* while delays are all that it can be waiting for. It is *resting* once the scheduler has also
seen its latest change. A resting run is sent to the back of the scheduler's line with a stamp in the future,
as ``airflow_internals/hints/scheduler.py`` explains. It is then *asleep*: the keeper only counts it, until
one of its tasks or its DAG changes, or its stamp is about to expire.

What is written here are hints, which expire by themselves if the keeper is gone. Each round also hands the
parked runs to ``run_limits`` and to ``backfills``.
"""

import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from airflow_delay_provider.airflow_internals import compat
from airflow_delay_provider.airflow_internals.hints import scheduler
from airflow_delay_provider.airflow_internals.hints.scheduler import RunSummary, RunTaskIds
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.airflow_internals.metadata.airflow_db import DagRow
from airflow_delay_provider.keeper import backfills, hints
from airflow_delay_provider.keeper.run_limits import PutOffRuns, RunLimits
from airflow_delay_provider.ledger.store.model import utcnow

log = logging.getLogger(__name__)

# How far ahead a parked run is stamped at most, and so how long the hint outlives the keeper.
AHEAD = timedelta(minutes=15)
# A stamp is renewed this long before it expires, which leaves three rounds to do it in.
_RENEWAL = timedelta(seconds=3 * hints.LONGEST_PAUSE_SECONDS)
# A change to a task can be committed this long after the time in its updated_at.
_COMMIT_MARGIN = timedelta(seconds=1)
# Each look for changed tasks overlaps the last by this much, for slow commits and clocks that differ.
_OVERLAP = timedelta(seconds=5)
# The id and the hash of a DAG's serialized version.
DagVersionKey = tuple[UUID, str | None]


@lru_cache(maxsize=4096)
def _waits_only_for_delays(version: DagVersionKey, task_ids: RunTaskIds) -> bool:
    """Tell whether every task that has not started lies downstream of a deferred delay."""
    dag = airflow_db.definition(*version).dag
    has_lost_a_delay = not task_ids.delays <= dag.task_dict.keys()
    has_other_tasks_now = version[0] not in task_ids.versions and task_ids.all != dag.task_dict.keys()
    if has_lost_a_delay or has_other_tasks_now:
        # The DAG's file has gained or lost a task, which the scheduler has to see.
        return False
    behind_a_delay: set[str] = set()
    for task_id in task_ids.delays:
        behind_a_delay |= dag.get_task(task_id).get_flat_relative_ids(upstream=False)
    return all(
        task_id in behind_a_delay and not _may_wait_for_the_past(dag.get_task(task_id))
        for task_id in task_ids.unstarted
    )


def _may_wait_for_the_past(task: Any) -> bool:
    """Tell whether an earlier run can be all that keeps a task waiting, although a delay is upstream.

    With ``one_success`` and ``depends_on_past``, a task becomes ready when yesterday's run ends. Nothing
    changes in today's run then, so the keeper would not know to wake it.
    """
    may_not_need_the_delay = task.trigger_rule != "all_success" or task.get_closest_mapped_task_group()
    return bool(task.depends_on_past and may_not_need_the_delay)


def is_at_the_back(run: RunSummary, now: datetime) -> bool:
    # A stamp from a scheduler whose clock is fast is in the future too, but never later than updated_at.
    return run.stamp is not None and run.stamp > max(now, run.updated_at or now)


def was_examined(run: RunSummary) -> bool:
    """Tell whether the scheduler has seen the latest change to the run's tasks, and has had nothing to do."""
    if run.stamp is None or run.updated_at is None or run.changed_at is None:
        return False
    return min(run.stamp, run.updated_at) > run.changed_at + _COMMIT_MARGIN


def wake_at(run: RunSummary, timeout: timedelta | None, now: datetime) -> datetime:
    """Return the stamp for a parked run. With the keeper gone, it still misses no watchdog and no timeout."""
    # Up to five minutes less, by the run's id, so that runs which were parked together are renewed apart.
    expiry = now + AHEAD - timedelta(seconds=run.id % (AHEAD.seconds // 3))
    times_out_at = run.start_date + timeout if run.start_date and timeout else None
    return min(moment for moment in (expiry, run.watchdog_at, times_out_at) if moment)


def choose_stamps(
    runs: Sequence[RunSummary], resting: Mapping[int, datetime], asleep: int, turns: int, now: datetime
) -> tuple[list[int], dict[int, datetime]]:
    """Return the runs to bring to the front, and the stamps of those to send to the back.

    :param resting: When each resting run is to wake.
    :param asleep: How many more runs are at the back.
    :param turns: How many runs the scheduler takes in one loop.
    """
    stamps_at_the_back = {run.id: run.stamp for run in runs if run.stamp and is_at_the_back(run, now)}
    # While the scheduler has a turn for every run, a hint gains nothing, and so none is written.
    front_is_crowded = len(runs) - len(stamps_at_the_back.keys() & resting.keys()) > turns
    would_be_crowded = len(runs) + asleep > turns
    to_back = {}
    for run_id, wakes_at in resting.items():
        if (stamp := stamps_at_the_back.get(run_id)) is None:
            needs_stamp = front_is_crowded and wakes_at > now
        else:
            expires_soon = stamp < min(now + _RENEWAL, wakes_at)
            # An edit can bring a run's timeout forward.
            is_too_far = stamp > wakes_at
            needs_stamp = (expires_soon and would_be_crowded) or is_too_far
        if needs_stamp:
            to_back[run_id] = wakes_at
    return sorted(stamps_at_the_back.keys() - resting.keys()), to_back


class _RunningRuns(NamedTuple):
    """What one round has read: some runs one by one, the others as a count for each DAG, and those DAGs."""

    runs: list[RunSummary]
    asleep: Counter[str]
    dags: dict[str, DagRow]


def _versions_of(dags: Mapping[str, DagRow]) -> dict[str, DagVersionKey]:
    return {dag_id: (dag.version_id, dag.version_hash) for dag_id, dag in dags.items()}


class Parker:
    def __init__(self) -> None:
        self._limits = RunLimits()
        self._put_off = PutOffRuns()
        self._backfill_steps = backfills.StepProcess()
        # By run: the figures of its summary when its task ids were read, and those ids.
        self._task_ids: dict[int, tuple[object, RunTaskIds]] = {}
        # What the last round saw and did.
        self._versions: Mapping[str, DagVersionKey] = {}
        self._looked_at = utcnow()
        self._woken: list[int] = []
        # A new keeper assumes that an earlier one has left hints.
        self._has_hints = True

    def work(self) -> float:
        began, now = time.monotonic(), utcnow()
        put_off = self._put_off.ids()
        if not self._has_hints and not put_off and not scheduler.is_any_delay_deferred():
            return 1.0
        runs, asleep, dags = self._read_running_runs(now)
        parked = self._find_parked(runs, dags, now)
        resting = {run.id: parked[run.id] for run in runs if run.id in parked and was_examined(run)}

        # The runs of a paused DAG keep their stamps, so that they are in nobody's way when it is unpaused.
        to_front, to_back = choose_stamps(runs, resting, asleep.total(), scheduler.runs_per_loop(), now)
        scheduler.bring_to_front(to_front, now)
        scheduler.stamp(to_back)
        self._versions, self._looked_at, self._woken = _versions_of(dags), now, to_front

        is_hurried = self._limits.adjust(runs, parked.keys() | put_off, asleep, dags)
        self._has_hints = bool(asleep or parked or to_front or self._limits.raised)

        if compat.PUTS_BACKFILLS_LAST and (asleep or parked):
            stuck = backfills.passed_over(runs, parked, resting, asleep, dags)
            if stuck:
                self._backfill_steps.advance([(run.id, run.version(dags[run.dag_id])) for run in stuck])
                is_hurried = True
        return hints.pause_after(time.monotonic() - began, asleep.total(), is_hurried=is_hurried)

    def undo(self) -> None:
        now = utcnow()
        scheduler.bring_to_front(scheduler.at_the_back(now), now)

    def _read_running_runs(self, now: datetime) -> _RunningRuns:
        asleep, awake = scheduler.census(now + _RENEWAL)
        runs = scheduler.summaries(awake)
        dags = airflow_db.dags({run.dag_id for run in runs} | asleep.keys() | self._limits.raised)
        if asleep:
            disturbed = scheduler.summaries(self._disturbed(asleep, _versions_of(dags), now) - awake)
            asleep -= Counter(run.dag_id for run in disturbed)
            runs += disturbed
        return _RunningRuns([run for run in runs if run.dag_id in dags], asleep, dags)

    def _disturbed(
        self, dag_ids: Collection[str], versions: Mapping[str, DagVersionKey], now: datetime
    ) -> set[int]:
        """Return the runs that may have to wake. To a new keeper, every DAG looks edited."""
        # A run that the last round meant to wake may have been locked, and so still be at the back.
        found = {*self._woken, *scheduler.with_changed_tasks(self._looked_at - _OVERLAP)}
        if edited := [dag_id for dag_id in dag_ids if versions.get(dag_id) != self._versions.get(dag_id)]:
            found.update(scheduler.at_the_back(now, edited))
        return found

    def _read_task_ids(self, runs: Sequence[RunSummary]) -> dict[int, RunTaskIds]:
        """Return the runs' task ids. They are read again only for a run whose summary has changed."""
        figures = {run.id: (run.changed_at, run.delays, run.unstarted) for run in runs}
        found = {
            run_id: task_ids
            for run_id, (old_figures, task_ids) in self._task_ids.items()
            if old_figures == figures.get(run_id)
        }
        found |= scheduler.task_ids_of(figures.keys() - found.keys())
        self._task_ids = {run_id: (figures[run_id], task_ids) for run_id, task_ids in found.items()}
        return found

    def _find_parked(
        self, runs: Sequence[RunSummary], dags: Mapping[str, DagRow], now: datetime
    ) -> dict[int, datetime]:
        """Return the parked runs, each with the time at which it is to wake."""
        idle = [run for run in runs if run.delays and run.unfinished == run.delays + run.unstarted]
        task_ids = self._read_task_ids(idle)
        parked = {}
        unreadable: set[DagVersionKey] = set()
        for run in idle:
            version = run.version(dags[run.dag_id])
            if run.id not in task_ids or version in unreadable:
                continue
            try:
                timeout = airflow_db.definition(*version).dag.dagrun_timeout
                has_timed_out = timeout and run.start_date and run.start_date + timeout <= now
                if not has_timed_out and _waits_only_for_delays(version, task_ids[run.id]):
                    parked[run.id] = wake_at(run, timeout, now)
            except Exception:
                # Such as a timetable whose plugin is missing. It must not cost other DAGs their hints.
                log.debug("The runs of %s get no hints, as it cannot be loaded.", run.dag_id, exc_info=True)
                unreadable.add(version)
        return parked

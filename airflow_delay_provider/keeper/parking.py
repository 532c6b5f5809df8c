"""Keeping parked runs out of the scheduler's way, and out of the default ``max_active_runs``.

A run is parked while delays are all that it can be waiting for. What is written here are hints, which expire
by themselves: a stamp within 15 minutes, and a limit at the DAG's next parse. A run at the back is read
again only when one of its tasks or its DAG changes, or its stamp is about to expire.
"""

import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any
from uuid import UUID

from airflow_delay_provider.keeper import hints
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.runtime import airflow_db, compat, scheduler
from airflow_delay_provider.runtime.scheduler import Run, Tasks

log = logging.getLogger(__name__)

# How far ahead a parked run is stamped at most, and so how long the hint outlives the keeper.
AHEAD = timedelta(minutes=15)
_RENEWAL = timedelta(seconds=3 * hints.LONGEST_PAUSE_SECONDS)
# A task's change can be committed this long after it was stamped.
_COMMIT_MARGIN = timedelta(seconds=1)
# Each look for changed tasks overlaps the last by this much, for slow commits and clocks that differ.
_OVERLAP = timedelta(seconds=5)
Version = tuple[UUID, str | None]


@lru_cache(maxsize=4096)
def _waits_only_for_delays(version: Version, tasks: Tasks) -> bool:
    dag = airflow_db.definition(*version).dag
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
    # A stamp from a scheduler whose clock is fast is ahead too, but never ahead of updated_at.
    return run.stamp is not None and run.stamp > max(now, run.updated_at or now)


def was_examined(run: Run) -> bool:
    """Tell whether the scheduler has seen the latest change to the run's tasks, and has had nothing to do."""
    if run.stamp is None or run.updated_at is None or run.changed_at is None:
        return False
    return min(run.stamp, run.updated_at) > run.changed_at + _COMMIT_MARGIN


def wake_at(run: Run, timeout: timedelta | None, now: datetime) -> datetime:
    """Return the stamp for a parked run. With the keeper gone, it still misses no watchdog and no timeout."""
    # Runs that were parked together are not all renewed together.
    expiry = now + AHEAD - timedelta(seconds=run.id % (AHEAD.seconds // 3))
    ends_at = run.start_date + timeout if run.start_date and timeout else None
    return min(moment for moment in (expiry, run.watchdog_at, ends_at) if moment)


def choose_stamps(
    runs: Sequence[Run], parked: Mapping[int, datetime], others: int, in_turn: int, now: datetime
) -> tuple[list[int], dict[int, datetime]]:
    """Return the runs to bring to the front, and the stamps of those to send to the back.

    :param parked: When each parked run is to wake.
    :param others: How many more runs are at the back.
    :param in_turn: How many runs the scheduler takes in one loop.
    """
    resting = {run.id for run in runs if run.id in parked and was_examined(run)}
    at_the_back = {run.id: run.stamp or now for run in runs if is_at_the_back(run, now)}
    # Places that working runs leave free go to parked ones anyway, so with room for all nothing is written.
    is_crowded = len(runs) - len(at_the_back.keys() & resting) > in_turn
    to_back = {each for each in resting - at_the_back.keys() if is_crowded and parked[each] > now}
    if len(runs) + others > in_turn:
        to_back |= {
            each
            for each in resting & at_the_back.keys()
            if at_the_back[each] < min(now + _RENEWAL, parked[each])
        }
    # An edit can bring a run's timeout forward.
    too_far = {each for each in resting & at_the_back.keys() if at_the_back[each] > parked[each]}
    return sorted(at_the_back.keys() - resting), {each: parked[each] for each in to_back | too_far}


def lifted_limit(dag: airflow_db.Dag, parked: int) -> int | None:
    """Return the DAG's limit with its parked runs added, or ``None`` if the limit is not ours to change."""
    default = airflow_db.default_max_active_runs()
    # A limit of 1 keeps runs from overlapping, also where it is the default.
    if default <= 1 or dag.max_active_runs < default:
        return None
    # The row may hold an author's new limit, which the version does not show yet.
    if dag.max_active_runs != default and not dag.version_is_current:
        return None
    if airflow_db.definition(dag.version_id, dag.version_hash).max_active_runs != default:
        return None
    return default + parked


class Parker:
    def __init__(self) -> None:
        self._tasks: dict[int, tuple[object, Tasks]] = {}
        self._lifted: set[str] = set()
        self._versions: Mapping[str, Version] = {}
        self._looked_at = utcnow()
        self._woken: list[int] = []
        self._has_hints = True

    def work(self) -> float:
        began, now = time.monotonic(), utcnow()
        if not self._has_hints and not scheduler.is_any_delay_deferred():
            return 1.0
        asleep, awake = scheduler.census(now + _RENEWAL)
        runs = scheduler.survey(awake)
        dags = airflow_db.dags({run.dag_id for run in runs} | asleep.keys() | self._lifted)
        versions = {dag_id: (dag.version_id, dag.version_hash) for dag_id, dag in dags.items()}
        if asleep:
            disturbed = scheduler.survey(self._disturbed(asleep, versions, now) - awake)
            asleep -= Counter(run.dag_id for run in disturbed)
            runs += disturbed
        runs = [run for run in runs if run.dag_id in dags]
        parked = self._find_parked(runs, dags, now)
        # The runs of a paused DAG keep their stamps, so that they are in nobody's way when it is unpaused.
        to_front, to_back = choose_stamps(runs, parked, asleep.total(), scheduler.runs_per_loop(), now)
        scheduler.bring_to_front(to_front, now)
        scheduler.stamp(to_back)
        self._versions, self._looked_at, self._woken = versions, now, to_front
        is_hurried = self._give_slots_back(runs, parked, asleep, dags)
        self._has_hints = bool(asleep or parked or to_front or self._lifted)
        if compat.PUTS_BACKFILLS_LAST and (asleep or parked):
            is_hurried |= _advance_backfills(runs, parked, asleep, dags)
        return hints.pause_after(began, is_hurried)

    def undo(self) -> None:
        scheduler.bring_to_front(scheduler.at_the_back(now := utcnow()), now)

    def _disturbed(
        self, dag_ids: Collection[str], versions: Mapping[str, Version], now: datetime
    ) -> set[int]:
        """Return the runs that may have to wake. To a new keeper, every DAG's version is new."""
        edited = [dag_id for dag_id in dag_ids if versions.get(dag_id) != self._versions.get(dag_id)]
        # A run that was locked in the last round may still be at the back.
        found = {*self._woken, *scheduler.stirred(self._looked_at - _OVERLAP)}
        return found.union(scheduler.at_the_back(now, edited)) if edited else found

    def _find_parked(
        self, runs: Sequence[Run], dags: Mapping[str, airflow_db.Dag], now: datetime
    ) -> dict[int, datetime]:
        idle = [run for run in runs if run.delays and run.unfinished == run.delays + run.unstarted]
        signs = {run.id: (run.changed_at, run.delays, run.unstarted) for run in idle}
        known = {run_id: entry for run_id, entry in self._tasks.items() if entry[0] == signs.get(run_id)}
        fresh = scheduler.tasks_of(signs.keys() - known.keys())
        self._tasks = known | {run_id: (signs[run_id], tasks) for run_id, tasks in fresh.items()}
        parked = {}
        unreadable: set[Version] = set()
        for run in idle:
            if run.id not in self._tasks or (version := _version(run, dags)) in unreadable:
                continue
            try:
                timeout = airflow_db.definition(*version).dag.dagrun_timeout
                has_timed_out = timeout and run.start_date and run.start_date + timeout <= now
                if not has_timed_out and _waits_only_for_delays(version, self._tasks[run.id][1]):
                    parked[run.id] = wake_at(run, timeout, now)
            except Exception:
                log.debug("The runs of %s get no hints, as it cannot be loaded.", run.dag_id, exc_info=True)
                unreadable.add(version)
        return parked

    def _give_slots_back(
        self,
        runs: Sequence[Run],
        parked: Collection[int],
        asleep: Counter[str],
        dags: Mapping[str, airflow_db.Dag],
    ) -> bool:
        """Raise each default limit by the DAG's parked runs. Return whether any run is queued for a slot."""
        counted = [run for run in runs if run.backfill_id is None]
        running = asleep + Counter(run.dag_id for run in counted)
        resting = asleep + Counter(run.dag_id for run in counted if run.id in parked)
        limits = {
            dag_id: limit
            for dag_id in (resting.keys() | self._lifted) & dags.keys()
            if (limit := lifted_limit(dags[dag_id], resting[dag_id])) is not None
        }
        queued = scheduler.queued_runs(limits)
        for dag_id, limit in limits.items():
            dag, is_reached = dags[dag_id], running[dag_id] + queued.get(dag_id, 0) >= limit
            if (dag.max_active_runs, dag.exceeds_max_non_backfill) != (limit, is_reached):
                scheduler.set_limit(dag, limit, is_reached)
        # A DAG is forgotten only once its row shows the default again, as a locked row is passed over.
        self._lifted = {
            each for each in limits if resting[each] or dags[each].max_active_runs != limits[each]
        }
        return any(not dags[dag_id].is_paused for dag_id in queued)


def _version(run: Run, dags: Mapping[str, airflow_db.Dag]) -> Version:
    latest = dags[run.dag_id]
    return (
        (run.pinned_version_id, None) if run.pinned_version_id else (latest.version_id, latest.version_hash)
    )


def _advance_backfills(
    runs: Sequence[Run], parked: Collection[int], asleep: Counter[str], dags: Mapping[str, airflow_db.Dag]
) -> bool:
    """Take the scheduler's step for the backfill runs that parked runs keep it from. Tell if there are any.

    The scheduler puts backfill runs after all others, whatever the stamps say.
    """
    active = {dag_id for dag_id, dag in dags.items() if not dag.is_paused and not dag.is_stale}
    others = [run for run in runs if run.dag_id in active and run.backfill_id is None]
    backfills = {run.id: run for run in runs if run.dag_id in active and run.backfill_id is not None}
    in_turn, ahead = scheduler.runs_per_loop(), len(others) + sum(asleep[dag_id] for dag_id in active)
    if not backfills or ahead + len(backfills) <= in_turn:
        return False
    order = scheduler.in_backfill_order(backfills)
    working = [each for each in order if each not in parked or not was_examined(backfills[each])]
    # The runs that would get a turn if the parked ones were not there, less those that do get one.
    deserving = working[: max(0, in_turn - sum(run.id not in parked for run in others))]
    passed_over = set(deserving) - set(order[: max(0, in_turn - ahead)])
    for run_id in passed_over:
        scheduler.advance(run_id, _version(backfills[run_id], dags))
    return bool(passed_over)

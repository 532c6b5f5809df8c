"""Since when the work after a delay could have started, and what keeps it from starting.

The keeper's follower asks this about work that ``next_tasks`` has read. Each cause ends with what to do.
"""

from collections import Counter
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import Session

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.metadata.next_tasks import (
    Instances,
    RunOfWork,
    TaskInstanceRow,
    Work,
)
from airflow_delay_provider.ledger.store.model import Delay

_ACTIVE = ("queued", "running")
# Airflow records that a task was put off a moment after the ledger has told it to wait, at most this much.
_TIME_TO_GO_BACK = timedelta(seconds=5)


class Ready(NamedTuple):
    """Work that waits for no other task. ``instance`` is empty while it is a whole run that waits."""

    since: datetime
    instance: TaskInstanceRow | None


def _ready_since(work: Work, instances: Instances, free_since: datetime) -> datetime | None:
    instance, task = instances.to_come[0], instances.task
    if instance.state == "running":
        # It is about to ask, or it had started before the delay fired, on another upstream task's success.
        return None
    upstream = [work.run.beside(instance, each) for each in task.upstream_list]
    if instance.state is None:
        waits_for_others = any(each is not work.own for other in upstream for each in other.unfinished)
        needs_only_the_delay = work.own and task.trigger_rule in graph.EAGER_RULES
        if task.depends_on_past or (waits_for_others and not needs_only_the_delay):
            return None
    return max([free_since, *(other.ended_at for other in upstream if other.ended_at)])


def longest_ready(work: Work, free_since: datetime) -> Ready | None:
    """Return what has been ready for longest, unless all the work waits for other tasks.

    :param free_since: Since when nothing in the ledger has kept the work from starting.
    """
    own = work.own if work.own and not work.own.is_finished else None
    if own and own.state not in ("scheduled", "queued"):
        # The delay's task is about to end, or waits for the delays beside it, or for a new try.
        return None
    if not any(each.rows for each in work.first):
        return Ready(free_since, own)
    found = []
    for instances in work.first:
        if instances.to_come and (since := _ready_since(work, instances, free_since)):
            found.append(Ready(since, own or instances.to_come[0]))
    return min(found, key=lambda ready: ready.since, default=None)


def overslept(delay: Delay, work: Work, now: datetime) -> list[TaskInstanceRow]:
    """Return the tasks that the start check put off, and that the ledger expects back by now.

    A task that was put off again since then has not reached the ledger, and to wake it would not help.
    """
    if delay.expected_at is None or delay.expected_at > now:
        return []
    put_off = (row for each in work.first for row in each.to_come if row.state == "up_for_reschedule")
    return [row for row in put_off if (row.end_date or now) <= delay.expected_at + _TIME_TO_GO_BACK]


def failure_before_start(work: Work, free_since: datetime) -> str | None:
    """Name a task that has failed for good without coming to the start check, as for a broken template."""
    for instances in work.first:
        if any(row.end_date and row.end_date > free_since for row in instances.failed):
            task_id = instances.task.task_id
            return f"Its task `{task_id}` failed before it started. Clear it, or cancel the delay."
    return None


class Causes:
    """Says why work does not start. It reads each fact once, and only if it comes to that."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._running_runs = cache(self._count_running_runs)
        self._busy_tasks = cache(self._count_busy_tasks)
        self._max_active_tasks = cache(self._read_max_active_tasks)

    @cached_property
    def _has_scheduler(self) -> bool:
        from airflow.jobs.job import Job, JobState

        jobs = sa.select(Job).filter_by(job_type="SchedulerJob", state=JobState.RUNNING)
        return any(job.is_alive() for job in self._session.scalars(jobs))

    @cached_property
    def _pools(self) -> dict[str, Any]:
        from airflow.models.pool import Pool

        return dict(Pool.slots_stats(session=self._session))

    def _count_running_runs(self, dag_id: str) -> int:
        from airflow.models.dagrun import DagRun

        is_counted = DagRun.dag_id == dag_id, DagRun.state == "running", DagRun.backfill_id.is_(None)
        return self._session.scalar(sa.select(sa.func.count(DagRun.id)).where(*is_counted)) or 0

    def _count_busy_tasks(self, dag_id: str, task_id: str | None) -> Counter[str]:
        """Count by run what a DAG's limit counts, or a task's, which takes in deferred instances."""
        from airflow.models.taskinstance import TaskInstance as ti

        query = sa.select(ti.run_id, sa.func.count()).where(ti.dag_id == dag_id).group_by(ti.run_id)
        if task_id:
            query = query.where(ti.task_id == task_id, ti.state.in_([*_ACTIVE, "deferred"]))
        else:
            query = query.where(ti.state.in_(_ACTIVE))
        return Counter(dict(self._session.execute(query).tuples().all()))

    def _read_max_active_tasks(self, dag_id: str) -> int | None:
        from airflow.models.dag import DagModel

        return self._session.scalar(sa.select(DagModel.max_active_tasks).where(DagModel.dag_id == dag_id))

    def of(self, run: RunOfWork, instance: TaskInstanceRow | None) -> str:
        dag, name = run.dag_row, f"`{run.dag_row.dag_id}`"
        if instance and instance.state == "queued":
            return (
                f"No worker has taken its task `{instance.task_id}`. "
                f"Start one for the queue `{instance.queue}`."
            )
        if dag.is_paused:
            return f"Its DAG {name} is paused. Unpause it."
        if dag.is_stale or run.dag is None:
            return f"Its DAG {name} is missing, or cannot be loaded. Restore its file, or mend it."
        if not self._has_scheduler:
            return "No scheduler is running. Start `airflow scheduler`."
        if instance and instance.state == "up_for_reschedule":
            return (
                f"Its task `{instance.task_id}` cannot reach the ledger to ask whether it may start. "
                f"Give the workers of the queue `{instance.queue}` a way there, "
                "or list it in [delay] unchecked_queues."
            )
        if instance and instance.state == "up_for_retry":
            return f"Its task `{instance.task_id}` failed before it started, and waits for a retry."
        if run.state == "queued" and self._running_runs(dag.dag_id) >= dag.max_active_runs:
            return f"Its DAG {name} has reached max_active_runs. Raise that, or end some of its runs."
        if instance and instance.state == "scheduled":
            return self._of_scheduled(run, instance)
        return (
            "The scheduler has not come to its run. "
            "Raise [scheduler] max_dagruns_per_loop_to_schedule, or start another scheduler."
        )

    def _of_scheduled(self, run: RunOfWork, instance: TaskInstanceRow) -> str:
        dag_id, task_id, task = run.dag_row.dag_id, instance.task_id, run.dag.get_task(instance.task_id)
        if (pool := self._pools.get(instance.pool)) is None:
            return f"The pool `{instance.pool}` of its task `{task_id}` does not exist. Create it."
        if pool["open"] < instance.pool_slots:
            return f"The pool `{instance.pool}` of its task `{task_id}` is full. Give it more slots."
        in_the_run, of_the_task = self._busy_tasks(dag_id, None), self._busy_tasks(dag_id, task_id)
        limits = [
            ("max_active_tasks", self._max_active_tasks(dag_id), in_the_run[run.run_id]),
            ("max_active_tis_per_dag", task.max_active_tis_per_dag, of_the_task.total()),
            ("max_active_tis_per_dagrun", task.max_active_tis_per_dagrun, of_the_task[run.run_id]),
        ]
        for option, limit, busy in limits:
            if limit is not None and busy >= limit:
                return f"Its task `{task_id}` is held back by {option} in the DAG `{dag_id}`. Raise that."
        return f"The executor has had no slot for its task `{task_id}`. Raise [core] parallelism."

"""Since when the work after a delay could have started, and what keeps it from starting."""

from collections import Counter
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa
from airflow.jobs.job import Job, JobState
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.pool import Pool
from airflow.models.taskinstance import TaskInstance
from sqlalchemy.orm import Session

from airflow_delay_provider.runtime.next_tasks import Instance, Run, Step, Work

# A task with one of these needs no upstream task but the delay.
_EAGER_RULES = ("one_success", "one_done", "always")
_ACTIVE = ("queued", "running")


class Turn(NamedTuple):
    """Work that waits for no other task. ``instance`` is empty while it is a whole run that waits."""

    since: datetime
    instance: Instance | None


def _ready_since(work: Work, step: Step, fired_at: datetime) -> datetime | None:
    instance, task = step.unfinished[0], step.task
    upstream = [work.run.beside(instance, each) for each in task.upstream_list]
    if instance.state is None:
        is_behind = any(each is not work.own for other in upstream for each in other.unfinished)
        if task.depends_on_past or (is_behind and not (work.own and task.trigger_rule in _EAGER_RULES)):
            return None
    return max([fired_at, *(other.ended_at for other in upstream if other.ended_at)])


def turn_of(work: Work, fired_at: datetime) -> Turn | None:
    """Return what has been ready for longest, unless all the work waits for other tasks."""
    own = work.own
    if own and not own.is_finished and own.state not in ("scheduled", "queued"):
        # The delay's task is about to end, or waits for the delays beside it, or for a new try.
        return None
    if not work.steps:
        return Turn(fired_at, own)
    turns = [
        Turn(since, own if own and not own.is_finished else step.unfinished[0])
        for step in work.steps
        if step.unfinished and (since := _ready_since(work, step, fired_at))
    ]
    return min(turns, key=lambda turn: turn.since, default=None)


class Causes:
    """Says why work does not start. It reads each fact once, and only if it comes to that."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._running_runs = cache(self._count_running_runs)
        self._busy_tasks = cache(self._count_busy_tasks)
        self._max_active_tasks = cache(self._read_max_active_tasks)

    @cached_property
    def _has_scheduler(self) -> bool:
        jobs = sa.select(Job).filter_by(job_type="SchedulerJob", state=JobState.RUNNING)
        return any(job.is_alive() for job in self._session.scalars(jobs))

    @cached_property
    def _pools(self) -> dict[str, Any]:
        return dict(Pool.slots_stats(session=self._session))

    def _count_running_runs(self, dag_id: str) -> int:
        is_counted = DagRun.dag_id == dag_id, DagRun.state == "running", DagRun.backfill_id.is_(None)
        return self._session.scalar(sa.select(sa.func.count(DagRun.id)).where(*is_counted)) or 0

    def _count_busy_tasks(self, dag_id: str, task_id: str | None) -> Counter[str]:
        """Count by run what a DAG's limit counts, or a task's, which takes in deferred instances."""
        ti = TaskInstance
        query = sa.select(ti.run_id, sa.func.count()).where(ti.dag_id == dag_id).group_by(ti.run_id)
        if task_id:
            query = query.where(ti.task_id == task_id, ti.state.in_([*_ACTIVE, "deferred"]))
        else:
            query = query.where(ti.state.in_(_ACTIVE))
        return Counter(dict(self._session.execute(query).tuples().all()))

    def _read_max_active_tasks(self, dag_id: str) -> int | None:
        return self._session.scalar(sa.select(DagModel.max_active_tasks).where(DagModel.dag_id == dag_id))

    def of(self, run: Run, instance: Instance | None) -> str:
        dag, name = run.model, f"`{run.model.dag_id}`"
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
        if run.state == "queued" and self._running_runs(dag.dag_id) >= dag.max_active_runs:
            return f"Its DAG {name} has reached max_active_runs. Raise that, or end some of its runs."
        if instance and instance.state == "scheduled":
            return self._of_scheduled(run, instance)
        return (
            "The scheduler has not come to its run. "
            "Raise [scheduler] max_dagruns_per_loop_to_schedule, or start another scheduler."
        )

    def _of_scheduled(self, run: Run, instance: Instance) -> str:
        dag_id, task_id, task = run.model.dag_id, instance.task_id, run.dag.get_task(instance.task_id)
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

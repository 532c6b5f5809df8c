"""The work that follows a fired delay, as Airflow's database has it. The keeper only reads it.

After a pause, the work is the instances of ``graph.first_tasks``. After a delayed run, it is the tasks that
can begin that run.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Session

from airflow_delay_provider.airflow_internals import compat, graph
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.airflow_internals.worker.supervisor import FINISHED
from airflow_delay_provider.ledger.store.model import Delay

# Given an item of a mapped delay and the number of outputs, returns the place of the item's output among
# them.
PlaceOfOutput = Callable[[Delay, int], int | None]


class TaskInstanceRow(NamedTuple):
    """A row of the table ``task_instance``. ``loop_pass`` is empty outside a loop."""

    id: UUID
    task_id: str
    state: str | None
    pool: str
    pool_slots: int
    queue: str
    start_date: datetime | None
    end_date: datetime | None
    next_method: str | None
    map_index: int
    loop_pass: int | None

    @property
    def is_finished(self) -> bool:
        return self.state in FINISHED


@cache
def _select_instances() -> sa.Select[Any]:
    from airflow.models.taskinstance import TaskInstance

    ti: Any = TaskInstance
    query = sa.select(ti.run_id, ti.id, ti.task_id, ti.state, ti.pool, ti.pool_slots, ti.queue)
    query = query.add_columns(ti.start_date, ti.end_date, ti.next_method)
    if not compat.HAS_REGIONS:
        return query.add_columns(ti.map_index, sa.null())
    from airflow.models.dynamic_region import DynamicRegion as region

    # A mapped task has a region of its own, which may lie in a pass. Any other region is a loop's.
    is_mapped, is_in_a_loop = region.node_id == ti.task_id, region.node_id != ti.task_id
    map_index = sa.case((is_in_a_loop, -1), else_=ti.region_index)
    loop_pass = sa.case((is_mapped, region.parent_region_index), (is_in_a_loop, ti.region_index))
    return query.add_columns(map_index, loop_pass).outerjoin(region, region.id == ti.region_id)


class Instances:
    """Some instances of one task. The items of a mapped delay share these, so answers are cached."""

    def __init__(self, task: Any, rows: list[TaskInstanceRow]) -> None:
        self.task, self.rows = task, rows

    @cached_property
    def unfinished(self) -> list[TaskInstanceRow]:
        return [each for each in self.rows if not each.is_finished]

    @cached_property
    def to_come(self) -> list[TaskInstanceRow]:
        """Those that may yet come to the start check. One that has deferred is past it."""
        return [each for each in self.unfinished if not each.next_method]

    @cached_property
    def failed(self) -> list[TaskInstanceRow]:
        return [each for each in self.rows if each.state == "failed"]

    @cached_property
    def ended_at(self) -> datetime | None:
        return max((each.end_date for each in self.rows if each.end_date), default=None)

    @cached_property
    def by_index(self) -> dict[int, TaskInstanceRow]:
        return {each.map_index: each for each in self.rows}

    def item(self, map_index: int | None) -> "Instances":
        """Narrow these to one item. Until a task is expanded, its instance -1 stands for all items."""
        found = self.by_index.get(-1) or (None if map_index is None else self.by_index.get(map_index))
        return Instances(self.task, [found] if found else [])


@dataclass(eq=False)
class RunOfWork:
    """The DAG run in which a delay's work lies. ``dag`` is empty if its definition cannot be loaded."""

    run_id: str
    state: str
    dag_row: airflow_db.DagRow
    dag: Any
    rows_by_task: dict[str, list[TaskInstanceRow]] = field(default_factory=lambda: defaultdict(list))
    _instances: dict[tuple[str, int | None], Instances] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    def instances(self, task: Any, loop_pass: int | None = None) -> Instances:
        """Return a task's instances, without those of other passes."""
        if (key := (task.task_id, loop_pass)) not in self._instances:
            found = self.rows_by_task[task.task_id]
            same = [each for each in found if loop_pass is None or each.loop_pass in (None, loop_pass)]
            self._instances[key] = Instances(task, same)
        return self._instances[key]

    def beside(self, instance: TaskInstanceRow, task: Any) -> Instances:
        """Return those instances of a neighbouring task that ``instance`` waits for, or leads to."""
        every, own_task = self.instances(task, instance.loop_pass), self.dag.get_task(instance.task_id)
        is_item = instance.map_index >= 0 and graph.share_a_mapped_group(own_task, task)
        return every.item(instance.map_index) if is_item else every

    @cached_property
    def by_id(self) -> dict[str, TaskInstanceRow]:
        return {str(each.id): each for rows in self.rows_by_task.values() for each in rows}


class Work(NamedTuple):
    """What follows one delay.

    :param own: The task instance of a pause.
    :param first: The instances of each task that can be the first to start.
    """

    run: RunOfWork
    own: TaskInstanceRow | None
    first: list[Instances]

    @property
    def is_to_come(self) -> bool:
        """Whether a task may still come to the start check, without anybody clearing it."""
        if self.run.state != "running":
            return self.run.state == "queued"
        return bool(self.own and not self.own.is_finished) or any(each.to_come for each in self.first)


def _name_of_run(delay: Delay) -> tuple[str, str]:
    if delay.is_pause:
        return delay.dag_id, delay.run_id
    return str(delay.target_dag_id), str(delay.target_run_id)


def runs_of(delays: Collection[Delay]) -> dict[int, RunOfWork]:
    """Return, by the delay's id, the run in which its work lies, unless that is gone."""
    from airflow.models.dagrun import DagRun

    names = {delay.id: _name_of_run(delay) for delay in delays}
    run_ids = defaultdict(set)
    for dag_id, run_id in names.values():
        run_ids[dag_id].add(run_id)
    pinned_version = sa.case((DagRun.bundle_version.is_not(None), DagRun.created_dag_version_id))
    query = sa.select(pinned_version, DagRun.run_id, DagRun.state)
    runs = {}
    for dag_id, dag_row in airflow_db.dags(run_ids).items():
        rows = airflow_db.read(query.where(DagRun.dag_id == dag_id, DagRun.run_id.in_(run_ids[dag_id])))
        dags = {version: _load(dag_row, version) for version in {row[0] for row in rows}}
        for version, run_id, state in rows:
            runs[dag_id, run_id] = RunOfWork(run_id, state, dag_row, dags[version])
    return {delay_id: runs[name] for delay_id, name in names.items() if name in runs}


def _load(dag_row: airflow_db.DagRow, pinned: UUID | None) -> Any:
    version = (pinned, None) if pinned else (dag_row.version_id, dag_row.version_hash)
    try:
        return airflow_db.definition(*version).dag
    except sa.exc.DBAPIError:
        raise
    except Exception:
        # Such as a timetable whose plugin is missing. It must not keep other DAGs' delays from their look.
        return None


def first_tasks(delay: Delay, dag: Any) -> list[Any]:
    """Return the tasks that can be the first to start after a fired delay, on the branch that it took."""
    if not delay.is_pause:
        return graph.first_tasks_of_a_run(dag)
    if (pause := dag.task_dict.get(delay.task_id)) is None:
        return []
    chosen, children = delay.on_signal if delay.signalled_at else delay.next_module, graph.child_ids(pause)
    # The row names the branches as they were at its arming. If they have been renamed, any may be taken.
    skipped = children - {chosen} if chosen in children else children & {delay.on_signal}
    return graph.first_tasks(pause, skipped)


def _read_instances(session: Session, wanted: Mapping[RunOfWork, set[str]]) -> None:
    """Fill each run with the instances of the tasks that are wanted of it, with one query for each DAG."""
    from airflow.models.taskinstance import TaskInstance as ti

    by_dag: dict[str, dict[str, RunOfWork]] = defaultdict(dict)
    for run in wanted:
        by_dag[run.dag_row.dag_id][run.run_id] = run
    for dag_id, runs in by_dag.items():
        task_ids = set[str]().union(*(wanted[run] for run in runs.values()))
        query = _select_instances().where(ti.dag_id == dag_id, ti.run_id.in_(runs), ti.task_id.in_(task_ids))
        for row in session.execute(query):
            instance = TaskInstanceRow._make(row[1:])
            runs[row.run_id].rows_by_task[instance.task_id].append(instance)


def _after_pause(delay: Delay, run: RunOfWork, tasks: list[Any], place_of: PlaceOfOutput) -> Work | None:
    if (pause := run.dag.task_dict.get(delay.task_id)) is None:
        return None
    # A clear gives the task a new id.
    own = run.by_id.get(delay.ti_id) or run.instances(pause).by_index.get(delay.map_index)
    if own is None or (str(own.id) != delay.ti_id and own.loop_pass is not None):
        return None
    first = []
    for task in tasks:
        instances = run.beside(own, task)
        if graph.has_an_instance_per_output(task, pause):
            instances = instances.item(place_of(delay, len(instances.rows)))
        first.append(instances)
    return Work(run, own, first)


def read(
    session: Session, delays: Collection[Delay], runs: Mapping[int, RunOfWork], place_of: PlaceOfOutput
) -> dict[int, Work | None]:
    """Return the work of delays whose DAGs are loaded. ``None`` means that it can no longer be found."""
    tasks = {delay.id: first_tasks(delay, runs[delay.id].dag) for delay in delays}
    wanted: dict[RunOfWork, set[str]] = defaultdict(set)
    # A queued run has all its work to come, which saves reading the tasks of a backlog.
    for delay in (each for each in delays if each.is_pause or runs[each.id].state != "queued"):
        wanted[runs[delay.id]].update([delay.task_id] if delay.is_pause else [])
        for task in tasks[delay.id]:
            wanted[runs[delay.id]].update([task.task_id, *task.upstream_task_ids])
    _read_instances(session, wanted)
    works: dict[int, Work | None] = {}
    for delay in delays:
        run = runs[delay.id]
        if delay.is_pause:
            works[delay.id] = _after_pause(delay, run, tasks[delay.id], place_of)
        else:
            works[delay.id] = Work(run, None, [run.instances(task) for task in tasks[delay.id]])
    return works

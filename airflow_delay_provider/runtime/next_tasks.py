"""The work that follows a fired delay, as Airflow's database has it.

After a pause that is the direct downstream tasks, and after a delayed run it is every task of that run.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from importlib import import_module
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.state import State
from sqlalchemy.orm import Session

from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.runtime import airflow_db

# Airflow 3.4 added loops. It places each task instance in a region, and keeps XComs by the instance's id.
HAS_REGIONS = hasattr(TaskInstance, "region_id")
OUTPUT = "return_value"
_PENDING = (None, "scheduled", "queued")
_PASSED_OVER = ("skipped", "upstream_failed", "removed")


class Instance(NamedTuple):
    """A task instance."""

    id: UUID
    task_id: str
    state: str | None
    pool: str
    pool_slots: int
    queue: str
    try_number: int
    max_tries: int
    start_date: datetime | None
    end_date: datetime | None
    last_heartbeat_at: datetime | None
    next_method: str | None
    map_index: int
    loop_pass: int | None

    @property
    def is_finished(self) -> bool:
        return self.state in State.finished


@cache
def _select_instances() -> sa.Select[Any]:
    ti: Any = TaskInstance
    query = sa.select(ti.run_id, *(getattr(ti, name) for name in Instance._fields[:-2]))
    if not HAS_REGIONS:
        return query.add_columns(ti.map_index, sa.null())
    # A mapped task has a region of its own, which may lie in a pass. Any other region is a loop's.
    region = import_module("airflow.models.dynamic_region").DynamicRegion
    is_mapped, is_in_a_loop = region.node_id == ti.task_id, region.node_id != ti.task_id
    return query.add_columns(
        sa.case((is_in_a_loop, -1), else_=ti.region_index),
        sa.case((is_mapped, region.parent_region_index), (is_in_a_loop, ti.region_index)),
    ).outerjoin(region, region.id == ti.region_id)


class Step:
    """Instances of one task. The items of a mapped delay share these, so each answer is worked out once."""

    def __init__(self, task: Any, instances: list[Instance]) -> None:
        self.task, self.instances = task, instances

    @cached_property
    def unfinished(self) -> list[Instance]:
        return [each for each in self.instances if not each.is_finished]

    @cached_property
    def ended_at(self) -> datetime | None:
        return max((each.end_date for each in self.instances if each.end_date), default=None)

    @cached_property
    def by_index(self) -> dict[int, Instance]:
        return {each.map_index: each for each in self.instances}

    @cached_property
    def _heard_at(self) -> datetime | None:
        return max(filter(None, (each.last_heartbeat_at for each in self.instances)), default=None)

    @cached_property
    def _is_under_way(self) -> bool:
        return any(map(self._has_begun, self.instances))

    def _has_begun(self, instance: Instance) -> bool:
        if instance.state in _PENDING:
            is_retry = instance.try_number > max(1, instance.max_tries - (self.task.retries or 0) + 1)
            return is_retry or instance.next_method is not None
        # A success with no start is one that `stopping` wrote.
        return instance.state not in _PASSED_OVER and (
            instance.state != "success" or bool(instance.start_date)
        )

    def has_started(self, since: datetime | None) -> bool:
        """A task that has skipped itself, or has been cleared, shows only by its heartbeat that it ran."""
        return self._is_under_way or bool(self._heard_at and self._heard_at >= (since or self._heard_at))


@dataclass(eq=False)
class Run:
    """A DAG run. ``dag`` is empty if its definition cannot be loaded."""

    id: int
    run_id: str
    state: str
    clear_number: int
    model: airflow_db.Dag
    dag: Any
    instances: dict[str, list[Instance]] = field(default_factory=lambda: defaultdict(list))
    _steps: dict[tuple[str, int | None], Step] = field(default_factory=dict)

    def step(self, task: Any, loop_pass: int | None = None) -> Step:
        """Return a task's instances, without those of other passes."""
        if (key := (task.task_id, loop_pass)) not in self._steps:
            found = self.instances[task.task_id]
            same = [each for each in found if loop_pass is None or each.loop_pass in (None, loop_pass)]
            self._steps[key] = Step(task, same)
        return self._steps[key]

    def beside(self, instance: Instance, task: Any) -> Step:
        """Return those instances of a neighbouring task that ``instance`` waits for, or leads to."""
        step = self.step(task, instance.loop_pass)
        if instance.map_index < 0 or not _share_a_mapped_group(self.dag.get_task(instance.task_id), task):
            return step
        # Until Airflow has expanded a task, the instance -1 stands for all its items.
        item = step.by_index.get(instance.map_index) or step.by_index.get(-1)
        return Step(task, [item] if item else [])

    @cached_property
    def by_id(self) -> dict[str, Instance]:
        return {str(each.id): each for instances in self.instances.values() for each in instances}


def _share_a_mapped_group(task: Any, other: Any) -> bool:
    group = task.get_closest_mapped_task_group()
    return group is not None and other.get_closest_mapped_task_group() is group


def _is_mapped_over(task: Any, source: Any) -> bool:
    mapped = [*([task] if task.is_mapped else []), *task.iter_mapped_task_groups()]
    return any(each.task_id == source.task_id for node in mapped for each in node.iter_mapped_dependencies())


def _children(task: Any) -> list[Any]:
    return [child for child in task.downstream_list if not child.is_teardown]


@dataclass
class Work:
    """What follows one delay.

    :param own: The task instance of a pause.
    :param steps: The instances that the delay leads to.
    :param per_item: Those steps whose tasks are mapped over the outputs of a mapped delay.
    :param unexpanded: Those steps that still stand for the other items of a mapped delay too.
    """

    run: Run
    has_started: bool
    own: Instance | None = None
    steps: list[Step] = field(default_factory=list)
    per_item: list[Step] = field(default_factory=list)
    unexpanded: list[Step] = field(default_factory=list)

    @property
    def is_left(self) -> bool:
        """Whether anything is still to run."""
        if self.run.state != "running":
            return self.run.state == "queued"
        return bool(self.own and not self.own.is_finished) or any(step.unfinished for step in self.steps)


def _name_of_run(delay: Delay) -> tuple[str, str]:
    if delay.is_pause:
        return delay.dag_id, delay.run_id
    return str(delay.target_dag_id), str(delay.target_run_id)


def runs_of(delays: Collection[Delay]) -> dict[int, Run]:
    """Return, by the delay's id, the run in which its work lies, unless that is gone."""
    names = {delay.id: _name_of_run(delay) for delay in delays}
    run_ids = defaultdict(set)
    for dag_id, run_id in names.values():
        run_ids[dag_id].add(run_id)
    pinned = sa.case((DagRun.bundle_version.is_not(None), DagRun.created_dag_version_id))
    query = sa.select(pinned, DagRun.id, DagRun.run_id, DagRun.state, DagRun.clear_number)
    runs = {}
    for dag_id, model in airflow_db.dags(run_ids).items():
        rows = airflow_db.read(query.where(DagRun.dag_id == dag_id, DagRun.run_id.in_(run_ids[dag_id])))
        versions = {version: _load(model, version) for version in {row[0] for row in rows}}
        for version, key, run_id, state, clear_number in rows:
            runs[dag_id, run_id] = Run(key, run_id, state, clear_number, model, versions[version])
    return {delay_id: runs[name] for delay_id, name in names.items() if name in runs}


def _load(model: airflow_db.Dag, pinned: UUID | None) -> Any:
    try:
        return airflow_db.definition(
            *((pinned, None) if pinned else (model.version_id, model.version_hash))
        ).dag
    except sa.exc.DBAPIError:
        raise
    except Exception:
        # Such as a timetable whose plugin is missing. It must not keep other DAGs' delays from their look.
        return None


def _tasks_of_interest(delay: Delay, run: Run) -> Iterable[str]:
    if not delay.is_pause:
        # A run that is not running tells by its state whether work is left, which saves reading a backlog.
        return run.dag.task_dict if run.state == "running" or delay.late_cancel else ()
    if (task := run.dag.task_dict.get(delay.task_id)) is None:
        return ()
    children = _children(task)
    return {task.task_id}.union(*({child.task_id, *child.upstream_task_ids} for child in children))


def _read_instances(session: Session, delays: Collection[Delay], runs: Mapping[int, Run]) -> None:
    wanted: dict[str, tuple[dict[str, Run], set[str]]] = defaultdict(lambda: ({}, set()))
    for delay in delays:
        run = runs[delay.id]
        if task_ids := _tasks_of_interest(delay, run):
            wanted[run.model.dag_id][0][run.run_id] = run
            wanted[run.model.dag_id][1].update(task_ids)
    ti = TaskInstance
    for dag_id, (named, task_ids) in wanted.items():
        query = _select_instances().where(ti.dag_id == dag_id, ti.run_id.in_(named), ti.task_id.in_(task_ids))
        for row in session.execute(query):
            instance = Instance._make(row[1:])
            named[row[0]].instances[instance.task_id].append(instance)


class _Reader:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._places: dict[Step, dict[UUID, int]] = {}

    def _places_of_outputs(self, run: Run, items: Step) -> dict[UUID, int]:
        """Number the items of a mapped delay that have an output, as a task that is mapped over them does."""
        if items not in self._places:
            xcom: Any = XComModel
            query = sa.select(xcom.task_instance_id if HAS_REGIONS else xcom.map_index).where(
                xcom.dag_id == run.model.dag_id,
                xcom.run_id == run.run_id,
                xcom.task_id == items.task.task_id,
                xcom.key == OUTPUT,
            )
            found = set(self._session.scalars(query))
            ids = [each.id for index, each in sorted(items.by_index.items()) if found & {each.id, index}]
            self._places[items] = {ti_id: place for place, ti_id in enumerate(ids)}
        return self._places[items]

    def after_pause(self, delay: Delay, run: Run) -> Work | None:
        if (task := run.dag.task_dict.get(delay.task_id)) is None:
            return None
        # A clear gives the task a new id.
        own = run.by_id.get(delay.ti_id) or run.step(task).by_index.get(delay.map_index)
        if own is None or (str(own.id) != delay.ti_id and own.loop_pass is not None):
            return None
        if not (children := _children(task)):
            # Its work is the events of its outlets.
            return Work(run, own.state in ("running", "success"), own)
        work = Work(run, False, own)
        for child in children:
            step, shares_its_group = run.beside(own, child), _share_a_mapped_group(task, child)
            is_per_item = own.map_index >= 0 and not shares_its_group and _is_mapped_over(child, task)
            if own.map_index >= 0 and (shares_its_group or is_per_item) and -1 in step.by_index:
                work.unexpanded.append(step)
            elif is_per_item:
                places = self._places_of_outputs(run, run.step(task, own.loop_pass))
                if own.id in places and len(places) != len(step.instances):
                    # The task is mapped over more than these outputs, so no one instance is this item's.
                    return None
                step = Step(child, [step.by_index[places[own.id]]] if own.id in places else [])
            work.steps.append(step)
            work.per_item += [step] if is_per_item else []
        work.has_started = any(step.has_started(own.start_date) for step in work.steps)
        return work


def _in_delayed_run(run: Run) -> Work:
    steps = [run.step(run.dag.task_dict[name]) for name in run.instances if name in run.dag.task_dict]
    return Work(run, bool(run.clear_number) or any(step.has_started(None) for step in steps), steps=steps)


def read(session: Session, delays: Collection[Delay], runs: Mapping[int, Run]) -> dict[int, Work | None]:
    """Return the work of delays whose runs are loaded. ``None`` means that it can no longer be found."""
    _read_instances(session, delays, runs)
    reader = _Reader(session)
    return {
        delay.id: reader.after_pause(delay, runs[delay.id])
        if delay.is_pause
        else _in_delayed_run(runs[delay.id])
        for delay in delays
    }

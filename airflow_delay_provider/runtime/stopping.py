"""Stopping the work after a fired delay, so that of a cancel and a start that race, one wins.

Three locks do that. The run's keeps the scheduler from expanding or scheduling its tasks. The scheduler's
critical section keeps it from queueing them. A task instance's keeps a worker from starting it, and Airflow
refuses the worker once it is skipped. Whatever is locked by others is left for the next call.
"""

from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from airflow.models.deadline import Deadline
from airflow.models.pool import Pool
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_FOLLOWED, XCOM_SKIPMIXIN_KEY
from airflow.utils.db import DBLocks
from sqlalchemy.orm import Session

from airflow_delay_provider.ledger.database import BULK_SIZE, batched
from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime import airflow_db, next_tasks
from airflow_delay_provider.runtime.next_tasks import HAS_REGIONS, OUTPUT, Instance, Run, Step, Work


def _lock(session: Session, model: Any, ids: Collection[Any]) -> dict[Any, str | None]:
    """Lock those runs or task instances that nobody else has locked, and return their states."""
    query = sa.select(model.id, model.state).with_for_update(skip_locked=True, key_share=True)
    batches = batched(ids, BULK_SIZE)
    return {
        key: state for batch in batches for key, state in session.execute(query.where(model.id.in_(batch)))
    }


def _update(session: Session, model: Any, ids: Collection[Any], **values: Any) -> None:
    for batch in batched(ids, BULK_SIZE):
        statement = sa.update(model).where(model.id.in_(batch)).values(values)
        session.execute(statement.execution_options(synchronize_session=False))


def _enter_critical_section(session: Session) -> None:
    """The scheduler queues what was scheduled when its query began, even if it has been skipped since."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(sa.select(sa.func.pg_advisory_xact_lock(DBLocks.SCHEDULER_CRITICAL_SECTION.value)))
    else:
        session.execute(sa.select(Pool.id).where(Pool.pool == Pool.DEFAULT_POOL_NAME).with_for_update())


def _own_to_end(work: Work) -> Instance | None:
    """A task that is running is left to its worker, and one that has failed stays so."""
    own = work.own
    return own if own and own.state != "running" and (own.state == "success" or not own.is_finished) else None


def _steps_to_end(work: Work) -> list[Step]:
    return [step for step in work.steps if step not in work.unexpanded]


def _would_skip_other_items(step: Step) -> bool:
    """Tell whether to skip one instance of a mapped task would skip what follows its other instances."""
    waits_for_all = any(task.trigger_rule == "all_success" for task in step.task.downstream_list)
    return bool(step.task.is_mapped and waits_for_all)


def _end_tasks(session: Session, works: Sequence[Work]) -> None:
    """Write the states that a cancel before the deadline would have led to."""
    skipped, succeeded, stand_ins = set[UUID](), set[UUID](), set[UUID]()
    for step in {step for work in works for step in _steps_to_end(work)}:
        skipped.update(each.id for each in step.unfinished)
    for work in works:
        for step in filter(_would_skip_other_items, work.per_item):
            stand_ins.update(each.id for each in step.unfinished if each.id in skipped)
        if own := _own_to_end(work):
            # One skipped item would make Airflow skip the tasks that are mapped over all the others.
            must_succeed = any(step.task.trigger_rule == "all_success" for step in work.per_item)
            (succeeded if must_succeed else skipped).add(own.id)
    ti, now = TaskInstance, utcnow()
    ended = {
        "end_date": sa.case((ti.state == "success", ti.end_date), else_=sa.literal(now, ti.end_date.type)),
        **dict.fromkeys(("trigger_id", "trigger_timeout", "next_method", "next_kwargs"), sa.null()),
    }
    started = sa.func.coalesce(ti.start_date, sa.literal(now, ti.start_date.type))
    _update(session, ti, skipped - stand_ins, state="skipped", start_date=started, **ended)
    _update(session, ti, succeeded, state="success", start_date=started, **ended)
    _update(session, ti, stand_ins, state="success", start_date=None, **ended)


def _delete_xcoms(session: Session, owners: Sequence[tuple[Run, Instance]], key: str) -> None:
    xcom: Any = XComModel
    if not owners:
        return
    if HAS_REGIONS:
        ids = sa.select(TaskInstance.id).where(TaskInstance.id.in_([own.id for _, own in owners]))
        xcom.delete_for_attempts(producer_ids=ids, key=key, session=session)
    else:
        table = xcom.__table__
        names = [(run.id, own.task_id, own.map_index) for run, own in owners]
        is_theirs = sa.tuple_(table.c.dag_run_id, table.c.task_id, table.c.map_index).in_(names)
        session.execute(table.delete().where(is_theirs, table.c.key == key))


def _rewrite_xcoms(session: Session, works: Sequence[Work]) -> None:
    """Take back the delays' outputs, and announce the skips to instances that are made or cleared later."""
    ended = [(work, own) for work in works if (own := _own_to_end(work))]
    # Once a task is expanded over the outputs, to delete one would shift the others to the wrong instances.
    unread = [(work.run, own) for work, own in ended if set(work.per_item) <= set(work.unexpanded)]
    _delete_xcoms(session, unread, OUTPUT)
    _delete_xcoms(session, [(work.run, own) for work, own in ended], XCOM_SKIPMIXIN_KEY)
    rows = []
    for work, own in ended:
        run, stopped = work.run, {step.task.task_id for step in work.steps if step not in work.per_item}
        followed = sorted(run.dag.get_task(own.task_id).downstream_task_ids - stopped)
        place = {"dag_run_id": run.id, "dag_id": run.model.dag_id, "run_id": run.run_id}
        place |= {"task_id": own.task_id, "map_index": own.map_index}
        owner = {"task_instance_id": own.id} if HAS_REGIONS else place
        rows.append({**owner, "key": XCOM_SKIPMIXIN_KEY, "value": {XCOM_SKIPMIXIN_FOLLOWED: followed}})
    if rows:
        model: Any = import_module("airflow.models.xcom").XComModelV2 if HAS_REGIONS else XComModel
        session.execute(model.__table__.insert(), rows)


def _end_runs(session: Session, runs: Sequence[Run]) -> None:
    """The scheduler would end them too, but only once it may start them, and with the DAG's callbacks."""
    now = utcnow()
    started = sa.func.coalesce(DagRun.start_date, sa.literal(now, DagRun.start_date.type))
    _update(session, DagRun, [run.id for run in runs], state="success", start_date=started, end_date=now)
    for run in runs:
        if run.dag.deadline:
            Deadline.prune_deadlines(session=session, conditions={DagRun.id: run.id})


def _lock_tasks(session: Session, works: Mapping[int, Work]) -> dict[int, Work]:
    """Return the works whose task instances are all locked now, and are still as they were read."""
    owns = {key: own for key, work in works.items() if (own := _own_to_end(work))}
    steps = {step for work in works.values() for step in _steps_to_end(work)}
    instances = [*owns.values(), *(each for step in steps for each in step.unfinished)]
    states = _lock(session, TaskInstance, [each.id for each in instances])
    if "scheduled" in states.values():
        _enter_critical_section(session)
    missed = {each.id for each in instances if states.get(each.id, "locked") != each.state}
    torn = {step for step in steps if any(each.id in missed for each in step.unfinished)}
    return {
        key: work
        for key, work in works.items()
        if torn.isdisjoint(work.steps) and not (key in owns and owns[key].id in missed)
    }


def stop(delays: Collection[Delay], runs: Mapping[int, Run]) -> dict[int, bool]:
    """Stop the delays' work. Tell for each whether that was in time, and leave out those that are undecided.

    Work that has not started and never will counts as stopped. So after a crash, this gives the same answer.
    """
    if not delays:
        return {}
    with airflow_db.writing() as session:
        if session.get_bind().dialect.name == "sqlite":
            # It has one lock, which the first write takes.
            session.execute(sa.update(Pool).where(sa.false()).values(slots=0))
        states = _lock(session, DagRun, {runs[delay.id].id for delay in delays})
        locked = [delay for delay in delays if states.get(runs[delay.id].id) == runs[delay.id].state]
        verdicts, stoppable = {}, {}
        for key, work in next_tasks.read(session, locked, runs).items():
            if work is None or work.has_started or not work.is_left:
                verdicts[key] = work is not None and not work.has_started
            # Only XComs can stop one item of a task that is not expanded, and a worker would overwrite them.
            elif not (work.unexpanded and work.own and work.own.state == "running"):
                stoppable[key] = work
        stopped = _lock_tasks(session, stoppable)
        works = list(stopped.values())
        _end_tasks(session, works)
        _rewrite_xcoms(session, works)
        _end_runs(session, [work.run for work in works if work.own is None])
    return verdicts | dict.fromkeys(stopped, True)

"""The task instances of delays in Airflow's database, and resuming them as their triggers would."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.utils.sqlalchemy import with_row_locks
from airflow.utils.state import State
from sqlalchemy.orm import Session

from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime import database
from airflow_delay_provider.runtime.supervisor import GONE


class Deferral(NamedTuple):
    """A task instance that waits for a trigger."""

    ti_id: UUID
    trigger_id: int
    started_at: datetime | None
    classpath: str
    kwargs: dict[str, Any]


def _ids(delays: Collection[Delay]) -> list[UUID]:
    return [UUID(delay.ti_id) for delay in delays if delay.ti_id]


def states(delays: Collection[Delay]) -> dict[int, str | None]:
    """Return the state of each delay's task instance, or ``GONE``. A newer try that lives is ``None``."""
    own = database.read(
        sa.select(TaskInstance.id, TaskInstance.state).where(TaskInstance.id.in_(_ids(delays)))
    )
    by_id = {str(ti_id): state for ti_id, state in own}
    found = {delay.id: by_id[delay.ti_id] for delay in delays if delay.ti_id in by_id}
    if others := [delay for delay in delays if delay.id not in found]:
        names = ("dag_id", "run_id", "task_id")
        columns = [getattr(TaskInstance, name) for name in names]
        near = (
            column.in_({getattr(d, name) for d in others})
            for name, column in zip(names, columns, strict=True)
        )
        instances = defaultdict(list)
        for *task, index, state in database.read(
            sa.select(*columns, TaskInstance.map_index, TaskInstance.state).where(*near)
        ):
            instances[tuple(task)].append((index, state))
        for delay in others:
            # The passes of a loop have indexes of their own. While one of them lives, the task does.
            same = instances[delay.dag_id, delay.run_id, delay.task_id]
            tries = [state for index, state in same if delay.map_index in (index, -1)]
            found[delay.id] = next(iter(tries), GONE) if State.finished.issuperset(tries) else None
    return found


def deferrals(delays: Collection[Delay]) -> dict[str, Deferral]:
    """Return, by task instance id, those owners of the delays that are deferred."""
    query = (
        sa.select(
            TaskInstance.id, Trigger.id, TaskInstance.start_date, Trigger.classpath, Trigger.encrypted_kwargs
        )
        .join(Trigger, Trigger.id == TaskInstance.trigger_id)
        .where(TaskInstance.id.in_(_ids(delays)), TaskInstance.state == "deferred")
    )
    rows = database.read(query) if delays else []
    return {str(row[0]): Deferral._make([*row[:4], Trigger._decrypt_kwargs(row[4])]) for row in rows}


def _still_deferred(session: Session, waits: Sequence[Deferral]) -> list[Deferral]:
    query = sa.select(TaskInstance.trigger_id).where(
        TaskInstance.trigger_id.in_([wait.trigger_id for wait in waits]), TaskInstance.state == "deferred"
    )
    locked = set(session.scalars(with_row_locks(query, session, of=TaskInstance, skip_locked=True)))
    return [wait for wait in waits if wait.trigger_id in locked]


def _leave_deferred(waits: Sequence[Deferral], **values: Any) -> None:
    table: Any = TaskInstance.__table__
    # The trigger's id shows that it is still the same wait, on the same try.
    statement = table.update().where(
        table.c.trigger_id == sa.bindparam("waits_for"), table.c.state == "deferred"
    )
    end = values.get("end_date")
    with database.writing() as session:
        if rows := [
            {
                "waits_for": wait.trigger_id,
                "duration": end and (end - (wait.started_at or end)).total_seconds(),
            }
            for wait in _still_deferred(session, waits)
        ]:
            session.execute(statement.values(trigger_id=None, **values), rows)


def succeed(waits: Sequence[Deferral]) -> None:
    if waits:
        _leave_deferred(waits, state="success", end_date=utcnow())


def send_to_worker(waits: Sequence[Deferral]) -> None:
    if waits:
        _leave_deferred(waits, state="scheduled", scheduled_dttm=utcnow())

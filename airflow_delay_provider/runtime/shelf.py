"""The triggers of delays in Airflow's database, and the shelf: a queue that no triggerer serves."""

import logging
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from airflow.configuration import conf
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.utils.sqlalchemy import with_row_locks

from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.runtime import airflow_db

log = logging.getLogger(__name__)

_GROUPS = 256
_IS_OURS = Trigger.classpath.startswith("airflow_delay_provider.triggers.")
_GROUP = TaskInstance.trigger_id % sa.literal_column(str(_GROUPS))
_QUEUE = sa.func.coalesce(Trigger.queue, "")
_IS_SHELVED = _QUEUE.startswith(airflow_db.SHELF)


class Wait(NamedTuple):
    """A deferred delay. One that waits for something else, such as the ledger, has no deadline."""

    trigger_id: int
    delay_id: int | None
    deadline: datetime | None
    watchdog_at: datetime | None


def capacity() -> int:
    return conf.getint("triggerer", "capacity")


@cache
def _fingerprints() -> sa.Executable:
    ti = TaskInstance
    query = sa.select(_GROUP, sa.func.sum(ti.trigger_id), sa.func.max(ti.updated_at))
    return query.where(ti.state == "deferred", ti.trigger_id.is_not(None)).group_by(_GROUP)


def fingerprints() -> dict[int, object]:
    """Split all deferred tasks into groups. Return a value for each that changes when its members do."""
    return {row[0]: row for row in airflow_db.read(_fingerprints())}


def waits_in(groups: Collection[int]) -> dict[int, set[Wait]]:
    found: dict[int, set[Wait]] = {group: set() for group in groups}
    query = (
        sa.select(Trigger.id, Trigger.encrypted_kwargs, TaskInstance.trigger_timeout)
        .join(TaskInstance, TaskInstance.trigger_id == Trigger.id)
        .where(TaskInstance.state == "deferred", _GROUP.in_(groups), _IS_OURS)
    )
    for trigger_id, stored, watchdog_at in airflow_db.read(query) if groups else ():
        try:
            kwargs = Trigger._decrypt_kwargs(stored)
            deadline = datetime.fromisoformat(kwargs["scheduled_at"]) if "scheduled_at" in kwargs else None
        except Exception:
            # The triggerer cannot load it either, and sends its task to a worker.
            log.debug("Trigger %d is left alone, as it cannot be read.", trigger_id, exc_info=True)
        else:
            found[trigger_id % _GROUPS].add(Wait(trigger_id, kwargs.get("delay_id"), deadline, watchdog_at))
    return found


def in_play() -> set[int]:
    """Return the triggers of delays that have a triggerer's slot, or can get one."""
    # Airflow takes no row locks on MariaDB, so there a triggerer can claim a trigger as it is shelved.
    query = sa.select(Trigger.id).where(~_IS_SHELVED | Trigger.triggerer_id.is_not(None), _IS_OURS)
    return {trigger_id for (trigger_id,) in airflow_db.read(query)}


def shelved() -> list[int]:
    return [trigger_id for (trigger_id,) in airflow_db.read(sa.select(Trigger.id).where(_IS_SHELVED))]


def _move(trigger_ids: Collection[int], condition: Any, queue: Any) -> None:
    for batch in batched(trigger_ids):
        with airflow_db.writing() as session:
            free = sa.select(Trigger.id).where(Trigger.id.in_(batch), condition)
            ids = session.scalars(with_row_locks(free, session, of=Trigger, skip_locked=True)).all()
            statement = sa.update(Trigger).where(Trigger.id.in_(ids), condition)
            statement = statement.values(queue=queue, triggerer_id=None)
            session.execute(statement.execution_options(synchronize_session=False))


def shelve(trigger_ids: Collection[int]) -> None:
    """Put the shelf's name in front of each trigger's own queue."""
    column: Any = Trigger.queue.type
    fits = sa.func.char_length(_QUEUE) <= column.length - len(airflow_db.SHELF)
    on_the_shelf = sa.case((_IS_SHELVED, _QUEUE), else_=sa.literal(airflow_db.SHELF) + _QUEUE)
    _move(trigger_ids, _IS_OURS & (_IS_SHELVED | fits), on_the_shelf)


def hand_back(trigger_ids: Collection[int]) -> None:
    _move(trigger_ids, _IS_SHELVED, sa.func.nullif(sa.func.substr(_QUEUE, len(airflow_db.SHELF) + 1), ""))


def set_watchdogs(times: Mapping[int, datetime]) -> None:
    """Give the tasks that wait for triggers, by the triggers' ids, new timeouts."""
    table: Any = TaskInstance.__table__
    statement = table.update().where(
        table.c.trigger_id == sa.bindparam("waits_for"), table.c.state == "deferred"
    )
    if times:
        with airflow_db.writing() as session:
            session.execute(
                statement, [{"waits_for": each, "trigger_timeout": at} for each, at in times.items()]
            )

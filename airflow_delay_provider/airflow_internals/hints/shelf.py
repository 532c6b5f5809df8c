"""The triggers of delays in Airflow's database, for the keeper's job "shelve triggers".

The *shelf* is a trigger queue that no triggerer serves, so a trigger there takes no slot while its task stays
deferred. A trigger that is not on the shelf is *in play*.
"""

from collections.abc import Collection, Mapping
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.sdk.configuration import conf

from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.ledger.store.database import batched

# Deferred tasks are split into groups by their triggers' ids, so that a change has only its group read again.
_GROUP_COUNT = 256
_GROUP = TaskInstance.trigger_id % sa.literal_column(str(_GROUP_COUNT))
_IS_OURS = Trigger.classpath.startswith("airflow_delay_provider.triggers.")
_QUEUE = sa.func.coalesce(Trigger.queue, "")
_IS_SHELVED = _QUEUE.startswith(airflow_db.SHELF)


class DeferredDelay(NamedTuple):
    """The trigger of a delay's task. One that waits for the ledger or for other tasks has no deadline."""

    trigger_id: int
    delay_id: int | None
    deadline: datetime | None
    watchdog_at: datetime | None


def capacity() -> int:
    return int(conf.getint("triggerer", "capacity"))


@cache
def _fingerprints_query() -> sa.Executable:
    query = sa.select(_GROUP, sa.func.sum(TaskInstance.trigger_id), sa.func.max(TaskInstance.updated_at))
    return query.where(TaskInstance.state == "deferred", TaskInstance.trigger_id.is_not(None)).group_by(
        _GROUP
    )


def fingerprints() -> dict[int, object]:
    """Return, for each group of deferred tasks, a value that changes when its members do."""
    return {row[0]: row for row in airflow_db.read(_fingerprints_query())}


def deferred_delays(groups: Collection[int]) -> dict[int, set[DeferredDelay]]:
    """Read the delays in these groups."""
    found: dict[int, set[DeferredDelay]] = {group: set() for group in groups}
    if not groups:
        return found
    query = (
        sa.select(Trigger.id, Trigger.encrypted_kwargs, TaskInstance.trigger_timeout)
        .join(TaskInstance, TaskInstance.trigger_id == Trigger.id)
        .where(TaskInstance.state == "deferred", _GROUP.in_(groups), _IS_OURS)
    )
    for trigger_id, stored, watchdog_at in airflow_db.read(query):
        # A trigger that cannot be decrypted is left where it is. Its row still fires, and wakes its task.
        if (kwargs := airflow_db.trigger_kwargs(stored)) is not None:
            deadline = datetime.fromisoformat(kwargs["scheduled_at"]) if "scheduled_at" in kwargs else None
            deferred = DeferredDelay(trigger_id, kwargs.get("delay_id"), deadline, watchdog_at)
            found[trigger_id % _GROUP_COUNT].add(deferred)
    return found


def in_play() -> set[int]:
    """Return the triggers of delays that have a triggerer's slot, or can get one."""
    # Airflow takes no row locks on MariaDB, so there a triggerer can claim a trigger as it is shelved.
    query = sa.select(Trigger.id).where(~_IS_SHELVED | Trigger.triggerer_id.is_not(None), _IS_OURS)
    return {trigger_id for (trigger_id,) in airflow_db.read(query)}


def shelved() -> list[int]:
    return [trigger_id for (trigger_id,) in airflow_db.read(sa.select(Trigger.id).where(_IS_SHELVED))]


def _move(trigger_ids: Collection[int], condition: Any, queue: Any) -> None:
    """Put the triggers that meet ``condition`` in a queue, and take them from their triggerers."""
    for batch in batched(trigger_ids):
        with airflow_db.writing() as session:
            query = sa.select(Trigger.id).where(Trigger.id.in_(batch), condition)
            locked = airflow_db.lock_free_rows(session, query, Trigger)
            statement = sa.update(Trigger).where(Trigger.id.in_(locked), condition)
            statement = statement.values(queue=queue, triggerer_id=None)
            session.execute(statement.execution_options(synchronize_session=False))


def shelve(trigger_ids: Collection[int]) -> None:
    """Put the shelf's name in front of each trigger's own queue, unless the column has no room for both."""
    column_type: Any = Trigger.queue.type
    has_room = sa.func.char_length(_QUEUE) <= column_type.length - len(airflow_db.SHELF)
    on_the_shelf = sa.case((_IS_SHELVED, _QUEUE), else_=sa.literal(airflow_db.SHELF) + _QUEUE)
    _move(trigger_ids, _IS_OURS & (_IS_SHELVED | has_room), on_the_shelf)


def hand_back(trigger_ids: Collection[int]) -> None:
    """Give shelved triggers their own queues again."""
    own_queue = sa.func.nullif(sa.func.substr(_QUEUE, len(airflow_db.SHELF) + 1), "")
    _move(trigger_ids, _IS_SHELVED, own_queue)


def set_watchdogs(times: Mapping[int, datetime]) -> None:
    """Give new timeouts to deferred tasks, which are named by the ids of their triggers."""
    if not times:
        return
    table: Any = TaskInstance.__table__
    statement = table.update().where(
        table.c.trigger_id == sa.bindparam("waits_for"), table.c.state == "deferred"
    )
    rows = [{"waits_for": trigger_id, "trigger_timeout": moment} for trigger_id, moment in times.items()]
    with airflow_db.writing() as session:
        session.execute(statement, rows)

"""Deferred tasks that change hands between Airflow's stock time sensors and delays, in Airflow's database.

The keeper's job "move sensors in" wakes a sensor that its DAG has replaced by a delay. The command
``airflow delays hand-over`` goes the other way, and gives the task of a delay a stock trigger.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger

from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.ledger.store.database import batched
from airflow_delay_provider.ledger.store.model import utcnow

# Every stock time sensor defers with this trigger and this method.
STOCK_TRIGGER = "airflow.providers.standard.triggers.temporal.DateTimeTrigger"
_WAITS_AS_A_SENSOR = sa.and_(
    TaskInstance.trigger_id == Trigger.id,
    Trigger.classpath == STOCK_TRIGGER,
    TaskInstance.state == "deferred",
    TaskInstance.next_method == "execute_complete",
)
# No arguments, in Airflow's older encoding of a dict. A plain `{}` would make it overwrite the task's
# `start_date`, which it keeps only while `next_kwargs` is not empty.
_NO_ARGUMENTS = {"__type": "dict", "__var": {}}


class SensorTask(NamedTuple):
    """A task with deferred instances, in the version of its DAG that the scheduler now has for them."""

    dag_version_id: UUID
    task_id: str


def waiting() -> list[SensorTask]:
    query = sa.select(TaskInstance.dag_version_id, TaskInstance.task_id).distinct()
    query = query.where(_WAITS_AS_A_SENSOR, TaskInstance.dag_version_id.is_not(None))
    return list(map(SensorTask._make, airflow_db.read(query)))


def is_a_delay(dag_version_id: UUID, task_id: str) -> bool:
    """A serialized task has lost its class. Its fields show a ``DelayOperator``, and a subclass of it too."""
    task = airflow_db.definition(dag_version_id).dag.task_dict.get(task_id)
    return task is not None and {"delay_amount", "on_signal"} <= set(task.template_fields)


def launch_again(sensor: SensorTask) -> None:
    """Send a task's deferred instances to workers, on the same try.

    They go on at ``execute``. A worker that still has the old DAG file then defers the sensor again, where at
    ``execute_complete`` it would end the wait early.
    """
    is_instance = sa.and_(
        TaskInstance.dag_version_id == sensor.dag_version_id, TaskInstance.task_id == sensor.task_id
    )
    found = airflow_db.read(sa.select(Trigger.id).where(_WAITS_AS_A_SENSOR, is_instance))
    for trigger_ids in batched([trigger_id for (trigger_id,) in found]):
        with airflow_db.writing() as session:
            _update_deferred(
                session,
                trigger_ids,
                state="scheduled",
                scheduled_dttm=utcnow(),
                trigger_id=None,
                next_method="execute",
                next_kwargs=_NO_ARGUMENTS,
            )


def give_stock_trigger(trigger_id: int, moment: datetime) -> bool:
    """Have the task that waits for a trigger of ours succeed at ``moment``. Tell whether it still waited.

    The stock trigger ends the task itself, so it does not matter which operator the DAG has by then. The task
    keeps our ``next_method``, so that ``waiting`` does not take it for a sensor that is to be moved in.
    """
    with airflow_db.writing() as session:
        if (ours := session.get(Trigger, trigger_id)) is None:
            return False
        stock = Trigger(STOCK_TRIGGER, {"moment": moment, "end_from_trigger": True})
        stock.queue = (ours.queue or "").removeprefix(airflow_db.SHELF) or None
        # Airflow 3.2 has no teams of triggers.
        if team_name := getattr(ours, "team_name", None):
            stock.team_name = team_name
        session.add(stock)
        session.flush()
        # The triggerer deletes a trigger that no task waits for, also from the shelf.
        return _update_deferred(session, [trigger_id], trigger_id=stock.id, trigger_timeout=None) > 0


def _update_deferred(session: Any, trigger_ids: Collection[int], **values: Any) -> int:
    """Change the tasks that still wait for these triggers, and return how many there were."""
    table: Any = TaskInstance.__table__
    statement = table.update().where(table.c.trigger_id.in_(trigger_ids), table.c.state == "deferred")
    return int(session.execute(statement.values(**values)).rowcount)

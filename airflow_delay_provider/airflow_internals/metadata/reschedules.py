"""Waking tasks that the start check has put off. The keeper calls this after a release, a resume or a cancel.

Airflow launches a task in ``up_for_reschedule`` once the date of its latest reschedule has come, and has no
other way to bring that forward. Nothing depends on it: the task asks the ledger again when it is launched.
"""

from collections.abc import Collection
from uuid import UUID

import sqlalchemy as sa

from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.airflow_internals.worker import relaunch
from airflow_delay_provider.ledger.store.database import batched
from airflow_delay_provider.ledger.store.model import utcnow


def bring_forward(ti_ids: Collection[UUID]) -> None:
    """Have Airflow launch the tasks as soon as that is safe."""
    from airflow.models.taskreschedule import TaskReschedule

    for batch in batched(ti_ids):
        now, gap = utcnow(), relaunch.shortest_gap()
        # A task that has only just been put off gets the whole gap from now. A later call may shorten that.
        date = TaskReschedule.reschedule_date
        at_once, after_the_gap = sa.literal(now, date.type), sa.literal(now + gap, date.type)
        launch_at = sa.case((TaskReschedule.end_date <= now - gap, at_once), else_=after_the_gap)
        statement = sa.update(TaskReschedule).where(TaskReschedule.ti_id.in_(batch), date > launch_at)
        with airflow_db.writing() as session:
            session.execute(statement.values({date: launch_at}).execution_options(synchronize_session=False))

"""Waking tasks that the start check has put off. The keeper calls this after a release, a resume or a cancel.

Airflow launches a task in ``up_for_reschedule`` once the date of its latest reschedule has come, and has no
other way to bring that forward. Nothing depends on it: the task asks the ledger again when it is launched.
"""

from collections.abc import Collection
from uuid import UUID

import sqlalchemy as sa

from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.ledger.store.database import batched
from airflow_delay_provider.ledger.store.model import utcnow


def bring_forward(ti_ids: Collection[UUID]) -> None:
    from airflow.models.taskreschedule import TaskReschedule

    for batch in batched(ti_ids):
        now = utcnow()
        statement = sa.update(TaskReschedule).values(reschedule_date=now)
        statement = statement.where(TaskReschedule.ti_id.in_(batch), TaskReschedule.reschedule_date > now)
        with airflow_db.writing() as session:
            session.execute(statement.execution_options(synchronize_session=False))

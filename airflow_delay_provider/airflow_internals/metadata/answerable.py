"""Whether a run can still hear a signal, so that a link's page can say "too late" truthfully."""

from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.airflow_internals.worker.supervisor import FINISHED


def is_live(dag_id: str, run_id: str) -> bool:
    from airflow.models.dagrun import DagRun

    query = sa.select(DagRun.state).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id)
    return any(state in ("queued", "running") for (state,) in airflow_db.read(query))


def _takes_signals(task: Any) -> bool:
    # `on_signal` is a templated argument, so Airflow serializes it. A mapped task may get it from expand().
    if task.is_mapped:
        return "on_signal" in task.template_fields
    return getattr(task, "on_signal", None) is not None


def has_a_wait_to_come(dag_id: str, run_id: str) -> bool:
    """Tell whether the run has a delay with an ``on_signal`` whose task has yet to begin its wait."""
    from airflow.models.taskinstance import TaskInstance as ti

    if (dag_row := airflow_db.dags([dag_id]).get(dag_id)) is None:
        return False
    dag = airflow_db.definition(dag_row.version_id, dag_row.version_hash).dag
    waits = [task.task_id for task in dag.tasks if _takes_signals(task)]
    query = sa.select(ti.state, ti.next_method).where(
        ti.dag_id == dag_id, ti.run_id == run_id, ti.task_id.in_(waits)
    )
    return any(state not in FINISHED and not next_method for state, next_method in airflow_db.read(query))

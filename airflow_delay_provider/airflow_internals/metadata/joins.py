"""Which tasks follow a pause, and which other tasks they also wait for. The page's dialogs say this."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.metadata import airflow_db, next_tasks
from airflow_delay_provider.airflow_internals.worker.supervisor import FINISHED
from airflow_delay_provider.ledger.store.model import Delay


def _unfinished_tasks(delay: Delay) -> set[str]:
    from airflow.models.taskinstance import TaskInstance as ti

    is_unfinished = ti.state.is_(None) | ti.state.not_in(FINISHED)
    query = sa.select(ti.task_id).where(ti.dag_id == delay.dag_id, ti.run_id == delay.run_id, is_unfinished)
    return {task_id for (task_id,) in airflow_db.read(query.distinct())}


def _needed_by(task: Any) -> set[str]:
    """Return the tasks that must end before this one starts. An empty task stands for those before it."""
    needed, seen, ahead = set(), set(), [task]
    while ahead:
        current = ahead.pop()
        if current.task_id in seen or current.trigger_rule in graph.EAGER_RULES:
            continue
        seen.add(current.task_id)
        ahead += [each for each in current.upstream_list if graph.is_empty(each)]
        needed |= {each.task_id for each in current.upstream_list if not graph.is_empty(each)}
    return needed


def after(pauses: Collection[Delay]) -> dict[int, dict[str, list[str]]]:
    """Return, by a pause's id, each first task on its branch with the unfinished tasks that it also needs.

    A pause whose run or DAG Airflow no longer has is left out.
    """
    runs, found = next_tasks.runs_of(pauses), {}
    for pause in pauses:
        if pause.id in runs and (dag := runs[pause.id].dag):
            others = _unfinished_tasks(pause) - {pause.task_id}
            tasks = next_tasks.first_tasks(pause, dag)
            found[pause.id] = {task.task_id: sorted(_needed_by(task) & others) for task in tasks}
    return found

"""Which downstream tasks a delay skips, and telling Airflow."""

from typing import Any

from airflow.sdk import TaskGroup
from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_KEY, XCOM_SKIPMIXIN_SKIPPED

from airflow_delay_provider.operators.delay import DelayOperator
from airflow_delay_provider.runtime import supervisor


def _children(operator: DelayOperator) -> set[str]:
    return {task.task_id for task in operator.downstream_list if not task.is_teardown}


def not_chosen(operator: DelayOperator, next_module: str) -> set[str]:
    """Return the direct downstream tasks that neither are ``next_module`` nor descend from it."""
    if not next_module:
        return set()
    # The DAG file may have dropped the task in mid-wait.
    chosen = operator.dag.task_dict.get(next_module)
    return (
        _children(operator)
        - {next_module}
        - (chosen.get_flat_relative_ids(upstream=False) if chosen else set())
    )


def stopped_by_cancel(operator: DelayOperator, map_index: int) -> set[str]:
    if map_index < 0:
        return _children(operator)
    # A task that is mapped over the delays' outputs gets no instance for a cancelled one. Skipping by
    # index would hit another delay's.
    per_delay = {
        task.task_id
        for node in operator.iter_mapped_dependants()
        for task in (node.iter_tasks() if isinstance(node, TaskGroup) else [node])
    }
    return _children(operator) - per_delay


def announce(ti: Any, task_ids: set[str]) -> None:
    """Have the scheduler skip tasks once this one has ended, as after a branch."""
    ti.xcom_push(XCOM_SKIPMIXIN_KEY, {XCOM_SKIPMIXIN_SKIPPED: sorted(task_ids)})


def skip(operator: DelayOperator, ti: Any, task_ids: set[str], map_index: int) -> None:
    """Skip tasks now. The scheduler misses an announcement from a mapped task or group."""
    if not task_ids:
        return
    announce(ti, task_ids)
    group = operator.get_closest_mapped_task_group()

    def indexes_of(task_id: str) -> list[int]:
        if group and operator.dag.get_task(task_id).get_closest_mapped_task_group() is group:
            return [map_index]
        # A task that is mapped over a literal list has its instances from the start of the run.
        return supervisor.map_indexes(ti.dag_id, ti.run_id, task_id)

    supervisor.skip_tasks([(task_id, index) for task_id in sorted(task_ids) for index in indexes_of(task_id)])

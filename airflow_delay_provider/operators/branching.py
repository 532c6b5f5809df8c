"""Which downstream tasks a delay skips, and telling Airflow."""

from typing import Any

from airflow.sdk import TaskGroup

from airflow_delay_provider.ledger.model import Attempt, Delay
from airflow_delay_provider.operators.delay import DelayOperator
from airflow_delay_provider.runtime import supervisor


def _children(operator: DelayOperator) -> set[str]:
    return {task.task_id for task in operator.downstream_list if not task.is_teardown}


def not_chosen(operator: DelayOperator, delay: Delay) -> set[str]:
    """Return the direct downstream tasks that neither are the chosen one nor descend from it."""
    chosen_id = delay.on_signal if delay.signalled_at else delay.next_module
    skipped = _children(operator) & {delay.on_signal}
    if chosen_id:
        # The DAG file may have dropped the task in mid-wait.
        chosen = operator.dag.task_dict.get(chosen_id)
        skipped |= _children(operator) - (chosen.get_flat_relative_ids(upstream=False) if chosen else set())
    return skipped - {chosen_id}


def mapped_over_the_outputs(operator: DelayOperator) -> list[Any]:
    return [
        task
        for node in operator.iter_mapped_dependants()
        for task in (node.iter_tasks() if isinstance(node, TaskGroup) else [node])
        if task.task_id in operator.downstream_task_ids
    ]


def stopped_by_cancel(operator: DelayOperator, map_index: int) -> set[str]:
    # A task that is mapped over the delays' outputs gets no instance for a cancelled one. Skipping by
    # index would hit another delay's.
    per_delay = mapped_over_the_outputs(operator) if map_index >= 0 else []
    return _children(operator) - {task.task_id for task in per_delay}


def skip(operator: DelayOperator, attempt: Attempt, task_ids: set[str]) -> None:
    """Skip tasks now. The scheduler misses an announcement from a mapped task or group."""
    if not task_ids:
        return
    supervisor.announce_skips(attempt, task_ids)
    group = operator.get_closest_mapped_task_group()

    def indexes_of(task_id: str) -> list[int]:
        if group and operator.dag.get_task(task_id).get_closest_mapped_task_group() is group:
            return [attempt.map_index]
        # A task that is mapped over a literal list has its instances from the start of the run.
        return supervisor.map_indexes(attempt.dag_id, attempt.run_id, task_id)

    supervisor.skip_tasks([(task_id, index) for task_id in sorted(task_ids) for index in indexes_of(task_id)])

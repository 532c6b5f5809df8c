"""Keeping the work after a delay from running early, when the delay's task instance was deleted.

For a task with a mapped upstream task, Airflow waits only for the upstream instances that still exist.
DAG files load this, so it imports little.
"""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from airflow.sdk import Context, get_parsing_context
from airflow.sdk.exceptions import AirflowFailException

from airflow_delay_provider.errors import LedgerError
from airflow_delay_provider.runtime.operator import before_execute

log = logging.getLogger("airflow.task")


def _first_to_work(tasks: list[Any]) -> Iterator[Any]:
    """Yield the tasks, and those that follow an empty one, which no worker ever sees."""
    seen = set()
    while tasks:
        if (task := tasks.pop()).task_id not in seen:
            seen.add(task.task_id)
            yield task
            tasks += task.downstream_list if task.inherits_from_empty_operator else []


def guard_next_tasks(delay: Any) -> None:
    """On a worker, make the task that is about to run check this delay first, if it comes next."""
    if running := get_parsing_context().task_id:
        exposed = [
            child
            for child in delay.downstream_list
            if not child.is_teardown and any(task.get_needs_expansion() for task in child.upstream_list)
        ]
        for task in _first_to_work(exposed):
            if task.task_id == running:
                before_execute(task, partial(_require_instances, delay.task_id))


def _require_instances(task_id: str, context: Context) -> None:
    from airflow_delay_provider.ledger import queries
    from airflow_delay_provider.ledger.filters import Filter
    from airflow_delay_provider.ledger.model import Status
    from airflow_delay_provider.runtime import supervisor
    from airflow_delay_provider.runtime.connection import open_ledger

    run: Any = context["dag_run"]
    indexes = set(supervisor.instance_states(run.dag_id, run.run_id, task_id))
    try:
        rows = queries.search(open_ledger(), Filter(dag_id=run.dag_id, run_id=run.run_id, task_id=task_id))
    except LedgerError as error:
        # An outage must not fail the work after a delay that has no gap among its instances.
        if not indexes or len(indexes) <= max(indexes):
            raise
        log.warning("%s The instances of %s look complete, so this task goes on.", error, task_id)
        return
    for row in rows:
        # A run that was made again, or cleared after its end, has another start.
        is_of_this_run = row.owner and row.owner.run_started_at == run.start_date
        if is_of_this_run and row.status in (Status.WAITING, Status.ERROR) and row.map_index not in indexes:
            raise AirflowFailException(
                f"The task of delay {row.id}, {row.delay_node_id}, was deleted before the delay had ended, "
                "as by `airflow db clean`, so this task would run early. Start a new run, or clear this "
                "task after the run has ended to run it regardless. Clean with `airflow delays db-clean`."
            )

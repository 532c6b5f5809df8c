"""Puts the start check in front of a task's own code, through Airflow's entry point ``airflow.policy``.

A cluster policy reaches every DAG, so the target of a delayed run needs no import. In return, every Airflow
process loads this module with its settings, and an exception from it would fail a DAG's import. So it imports
nothing until a worker is about to run a task, and it lets no exception out.
"""

import logging
import os
from typing import Any

from airflow.policies import hookimpl

# Airflow sets this to the id of the task that a worker is about to run. `get_parsing_context().task_id`
# returns the same, but to call that for every task would slow down every parse.
RUNNING_TASK_VARIABLE = "_AIRFLOW_PARSING_CONTEXT_TASK_ID"


@hookimpl
def task_policy(task: Any) -> None:
    try:
        if task.task_id == os.environ.get(RUNNING_TASK_VARIABLE):
            _add_start_check(task)
    except Exception:
        logging.getLogger(__name__).exception("This task runs without the start check of delays.")


def _add_start_check(task: Any) -> None:
    from airflow_delay_provider.airflow_internals import graph
    from airflow_delay_provider.airflow_internals.worker.before_execute import before_execute

    pauses, may_begin_a_run = graph.pauses_before(task), graph.may_begin_a_run(task)

    def check(context: Any) -> None:
        token = graph.token_of(context["run_id"]) if may_begin_a_run else None
        if pauses or token:
            from airflow_delay_provider.operators.on_worker.start_check import StartCheck

            StartCheck(task, context, pauses, token).run()

    if pauses or may_begin_a_run:
        before_execute(task, check)

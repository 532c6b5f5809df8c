"""A bystander, and the DAGs around delayed runs."""

import os
from uuid import uuid4

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task


@task
def step():
    pass


@task
def request_runs(dag_run):
    """Ask for runs as TriggerDagRunOperator does."""
    from airflow.sdk.execution_time import comms, task_runner

    for number in range(dag_run.conf["count"]):
        request = comms.TriggerDagRun(
            dag_id="target", run_id=uuid4().hex, conf={"customer": number}, note="By a loop."
        )
        task_runner.SUPERVISOR_COMMS.send(request)


with DAG("bystander"):
    step.override(task_id="first")() >> step.override(task_id="second")()

with DAG("bare_loop"):
    request_runs()

with DAG("target", max_active_runs=int(os.environ.get("TARGET_RUNS", 16))):
    EmptyOperator(task_id="receive")

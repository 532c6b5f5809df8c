"""A bystander, the DAG that holds many waits in one run, and the DAGs around delayed runs."""

import os
import time
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task

from airflow_delay_provider import dispatcher_dag


@task
def step(item=None):
    pass


@task
def items(dag_run):
    return list(range(dag_run.conf["count"]))


@task
def schedule(dag_run):
    from airflow_delay_provider import DelayedRun, DelayHook

    count, started = dag_run.conf["count"], time.monotonic()
    at = datetime.now(UTC) + timedelta(days=3)
    DelayHook().schedule_runs(
        DelayedRun(dag_id="target", key=f"customer/{n}", at=at + timedelta(seconds=n), data={"customer": n})
        for n in range(count)
    )
    return count / (time.monotonic() - started)


@task
def request_runs(dag_run):
    from airflow_delay_provider.runtime.supervisor import start_run

    for number in range(dag_run.conf["count"]):
        start_run(dag_run.conf["target"], uuid4().hex, {"customer": number}, "From a bare loop.")


with DAG("bystander"):
    step.override(task_id="first")() >> step.override(task_id="second")()

with DAG("many"):
    step.override(task_id="wait", pool="held").expand(item=items()) >> EmptyOperator(task_id="after")

with DAG("bulk"):
    schedule()

with DAG("bare_loop"):
    request_runs()

with DAG("target"):
    EmptyOperator(task_id="receive")

with DAG("paused_target", is_paused_upon_creation=True):
    EmptyOperator(task_id="receive")

if "MAX_QUEUED_RUNS" in os.environ:
    dispatcher_dag(max_queued_runs=int(os.environ["MAX_QUEUED_RUNS"]))

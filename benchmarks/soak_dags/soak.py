"""The soak's DAGs. Every task that follows a delay writes a line each time that it runs."""

import json
import os
from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayedRun, DelayHook, DelayOperator, monitor_dag

RETRIES = {"retries": 20, "retry_delay": timedelta(seconds=3)}


@task
def after(output, ti):
    line = {"key": output["key"], "try": ti.try_number, "at": datetime.now(UTC).isoformat()}
    with open(os.environ["RECORDS"], "ab", buffering=0) as records:
        records.write(f"{json.dumps(line)}\n".encode())


@task
def schedule(dag_run):
    now = datetime.now(UTC)
    DelayHook().schedule_runs(
        DelayedRun(dag_id="soak_target", key=key, at=now + timedelta(seconds=seconds), data={"key": key})
        for key, seconds in dag_run.conf["delays"].items()
    )


with DAG("soak_pause", default_args=RETRIES):
    wait = DelayOperator(
        task_id="wait",
        delay_amount="{{ dag_run.conf.seconds }}",
        delay_unit="seconds",
        key="{{ run_id }}",
        data={"key": "{{ run_id }}"},
    )
    after(wait.output)

with DAG("soak_schedule", default_args=RETRIES):
    schedule()

with DAG("soak_target", default_args=RETRIES):
    after({"key": "{{ dag_run.conf.key }}"})

monitor_dag(timedelta(seconds=60))

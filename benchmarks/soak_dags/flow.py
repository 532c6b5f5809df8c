"""A throttle and a digest. The task after each writes its run, the items that it got, and when."""

import json
import os
import time
from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_delay_provider import Debounce, DelayOperator, Throttle

TERMS = {"task_id": "wait", "client_id": 1, "data": {"item": "{{ dag_run.conf.item }}"}}


@task(retries=20, retry_delay=timedelta(seconds=3))
def receive(output=None, dag_run=None, ti=None):
    # A retry is not held back, so only a first try counts as a start.
    started_at = time.time() if ti.try_number == 1 else None
    output = output or dag_run.conf
    items = [each["item"] for each in output.get("collected", [output])]
    with open(f"{os.environ['RECORDS']}.flow", "ab", buffering=0) as records:
        records.write(f"{json.dumps([dag_run.run_id, items, started_at])}\n".encode())


with DAG("soak_throttle"):
    receive(DelayOperator(**TERMS, throttle=Throttle("soak", limit=2, per="8s")).output)

with DAG("soak_digest"):
    digest = Debounce(max_wait="25s", collect=True)
    receive(DelayOperator(**TERMS, duration="10s", key="doc", debounce=digest).output)

with DAG("soak_flow_target"):
    receive()

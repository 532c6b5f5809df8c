"""Tasks write a line for each time that they run, so that a second time shows."""

import json
import os
from datetime import UTC, datetime, timedelta

from airflow.sdk import get_current_context, task


def record(name, value=None, context=None):
    ti = (context or get_current_context())["ti"]
    line = {"dag_id": ti.dag_id, "run_id": ti.run_id, "name": name, "value": value}
    with open(os.environ["RECORDS"], "ab", buffering=0) as records:
        records.write(f"{json.dumps({**line, 'at': datetime.now(UTC).isoformat()})}\n".encode())


def recorder(name):
    return lambda context: record(name, context=context)


@task
def after(value=None, ti=None):
    record(ti.task_id, value)


def fails_before_its_code():
    """Its template fails to render in the first try."""
    template = "{{ 1 / (ti.try_number - 1) }}"
    return after.override(retries=1, retry_delay=timedelta(seconds=20))(template)

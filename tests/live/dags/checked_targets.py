"""Targets of delayed runs, which wait for pools as in ``checked.py``. Nothing here imports the provider."""

from airflow.sdk import DAG
from recording import after, fails_before_its_code

for name in ("throttled", "windowed", "held", "outage"):
    with DAG(f"{name}_run"):
        after.override(pool=name, retries=0)()

with DAG("failing_run"):
    fails_before_its_code()

with DAG("unchecked_run"):
    after.override(pool="unchecked", queue="offline")()

with DAG("crowded_run"):
    after.override(pool="crowded")()

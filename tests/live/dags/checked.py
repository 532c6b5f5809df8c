"""Work after pauses that cannot start until a test makes its pool, which has the name of its DAG."""

import json
import os
from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG, get_parsing_context
from recording import after, fails_before_its_code, record, recorder

from airflow_delay_provider import DelayOperator, Throttle


def wait(task_id="wait", **arguments):
    return DelayOperator(task_id=task_id, **{"duration": "1s", "key": "{{ run_id }}"} | arguments)


with DAG("throttled_pause"):
    wait(throttle=Throttle("mail", limit=2, per="8s")) >> after.override(pool="throttled")()

with DAG("windowed_pause"):
    window = {"hours": "{{ dag_run.conf.hours }}", "timezone": "UTC"}
    wait(window=window) >> after.override(pool="windowed")()

with DAG("held_pause"):
    wait(client_id=5) >> after.override(pool="held")()

with DAG("failing_pause"):
    wait(expires_after="{{ dag_run.conf.expires_after }}") >> fails_before_its_code()

with DAG("shapes_of_work", default_args={"pool": "shapes"}):
    first, second = (wait(name, pool="default_pool", key=f"{{{{ run_id }}}}/{name}") for name in ("a", "b"))
    hooks = {"pre_execute": recorder("pre_execute"), "on_execute_callback": recorder("on_execute")}
    first >> after.override(task_id="hooked", on_skipped_callback=recorder("on_skipped"), **hooks)()
    first >> EmptyOperator(task_id="empty") >> after.override(task_id="behind_empty")()
    first >> after.override(task_id="mapped").expand(value=[0, 1])
    first >> WaitSensor(task_id="deferring", time_to_wait=timedelta(seconds=1), deferrable=True)
    [first, second] >> after.override(task_id="behind_both")()


def second_poke(task_reschedule_count, **context):
    record("poke")
    return task_reschedule_count > 1


with DAG("sensing"):
    wait() >> PythonSensor(
        task_id="sense",
        python_callable=second_poke,
        mode="reschedule",
        poke_interval=4,
        timeout=15,
        priority_weight=100,
        pool="sensing",
    )

with DAG("unchecked_pause"):
    wait() >> after.override(pool="unchecked", queue="offline")()

with DAG("outage_pause"):
    wait() >> after.override(pool="outage", retries=0)()

with DAG("cut_off"):
    wait() >> after.override(task_id="remote")()

if get_parsing_context().task_id == "remote":
    # The worker of this one task has no way to the ledger.
    os.environ["AIRFLOW_CONN_LEDGER"] = json.dumps({"conn_type": "sqlite", "host": f"{__file__}/ledger.db"})

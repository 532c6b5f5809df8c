"""Delays that a test changes back to stock sensors, by setting ``HAS_LEFT``."""

from datetime import timedelta

from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG
from recording import after

HAS_LEFT = False


def wait(**arguments):
    if HAS_LEFT:
        return WaitSensor(task_id="wait", time_to_wait=timedelta(hours=1), deferrable=True)
    from airflow_delay_provider import DelayOperator

    return DelayOperator(task_id="wait", duration="1h", key="{{ run_id }}", **arguments)


with DAG("leaves"):
    wait() >> after()

with DAG("leaves_its_signal"):
    wait(on_signal="after", next_module="after") >> after()

with DAG("stays_a_target"):
    after("{{ dag_run.conf.name }}")

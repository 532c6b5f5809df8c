"""Deferred stock sensors that a test replaces by delays, first for the scheduler and then for the workers."""

from datetime import time, timedelta

from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.providers.standard.sensors.time import TimeSensor
from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG, get_parsing_context
from recording import after

from airflow_delay_provider import DelayOperator

SCHEDULER_HAS_IT = False
WORKERS_HAVE_IT = False
IS_DELAY = WORKERS_HAVE_IT if get_parsing_context().task_id else SCHEDULER_HAS_IT
LAST_MOMENT = time(23, 59, 59)


def sensor_or_delay(dag_id, sensor_class, time_rules, **arguments):
    with DAG(dag_id):
        if IS_DELAY:
            wait = DelayOperator(
                task_id="wait", key="{{ run_id }}", data={"run": "{{ run_id }}"}, **time_rules
            )
        else:
            wait = sensor_class(task_id="wait", **arguments)
        after(wait.output)


sensor_or_delay("was_wait", WaitSensor, {"duration": "2h"}, time_to_wait=timedelta(hours=2), deferrable=True)
sensor_or_delay(
    "was_time", TimeSensor, {"time_of_day": LAST_MOMENT}, target_time=LAST_MOMENT, deferrable=True
)
sensor_or_delay(
    "was_all_trigger",
    DateTimeSensorAsync,
    {"until": "2051-01-01"},
    target_time="2051-01-01",
    start_from_trigger=True,
    end_from_trigger=True,
)

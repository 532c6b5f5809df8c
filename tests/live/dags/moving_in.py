"""Stock sensors that a test replaces in mid-wait by delays, by setting ``MOVED``."""

import json
import os
from datetime import timedelta

from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.sdk import DAG, get_parsing_context
from recording import after

from airflow_delay_provider import DelayOperator

MOVED = False
# Only workers see the edit, so the keeper does not wake these sensors, and each comes back by itself.
IS_DELAY = MOVED and get_parsing_context().task_id is not None
AN_HOUR = timedelta(hours=1)


def delay(**time):
    return DelayOperator(task_id="wait", data={"run": "{{ run_id }}"}, **time)


def sensor_or_delay(dag_id, sensor_class, time, **arguments):
    with DAG(dag_id):
        wait = delay(**time) if IS_DELAY else sensor_class(task_id="wait", **arguments)
        after(wait.output)


sensor_or_delay("was_deferred", TimeDeltaSensor, {"duration": "2h"}, delta=AN_HOUR, deferrable=True)
sensor_or_delay("timed_out", TimeDeltaSensor, {"duration": "2h"}, delta=AN_HOUR, deferrable=True)
sensor_or_delay("in_an_outage", TimeDeltaSensor, {"duration": "2h"}, delta=AN_HOUR, deferrable=True)
sensor_or_delay("was_due", DateTimeSensorAsync, {"until": "2020-01-01"}, target_time="2051-01-01")
sensor_or_delay(
    "was_poking", TimeDeltaSensor, {"duration": "2h"}, delta=AN_HOUR, mode="reschedule", poke_interval=3
)

with DAG("put_off"):
    first = DelayOperator(task_id="first", duration="1h", key="{{ run_id }}")
    first >> DelayOperator(task_id="wait", duration="1h", pool="put_off") >> after()

with DAG("loses_its_row"):
    delay(duration="1h") >> after()

HAS_NO_LEDGER = True
if HAS_NO_LEDGER and get_parsing_context().dag_id == "in_an_outage":
    os.environ["AIRFLOW__DELAY__CONN_ID"] = "nowhere"
    os.environ["AIRFLOW_CONN_NOWHERE"] = json.dumps({"conn_type": "sqlite", "host": f"{__file__}/ledger.db"})

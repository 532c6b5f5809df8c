"""The keeper's job "move sensors in": waking a deferred stock sensor that its DAG has replaced by a delay.

A worker then arms the delay, counted from the task's first start. Left alone, the task would have no row to
see or to cancel until the sensor's deadline. A ``WaitSensor``, which its trigger ends, would never get one.
"""

import time
from functools import lru_cache

from airflow_delay_provider.airflow_internals.metadata import stock_sensors

# A version of a DAG that has tasks never changes. The cache is larger than that of the DAGs themselves,
# so that an installation with many sensors does not load their DAGs in every round.
_is_a_delay = lru_cache(maxsize=20_000)(stock_sensors.is_a_delay)


def move_sensors_in() -> float:
    began = time.monotonic()
    sensors = stock_sensors.waiting()
    # The search reads every trigger, so the more there are, the less often it runs.
    pause = min(max(10.0, 200 * (time.monotonic() - began)), 60.0)
    for sensor in sensors:
        if _is_a_delay(sensor.dag_version_id, sensor.task_id):
            stock_sensors.launch_again(sensor)
    return pause

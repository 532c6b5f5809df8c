"""Delays whose amount, or whose whole task, a test takes away in mid-wait by setting ``EDITED``."""

from airflow.sdk import DAG
from recording import after, recorder

from airflow_delay_provider import DelayOperator

EDITED = False


def wait(hours):
    # The callback makes a worker end the task, which then reads the edited file.
    return DelayOperator(
        task_id="wait",
        delay_amount=hours,
        delay_unit="hours",
        data={"run": "{{ run_id }}"},
        on_success_callback=recorder("callback"),
    )


with DAG("changes_its_amount"):
    after(wait(9999 if EDITED else 1).output)

with DAG("drops_its_delay"):
    after(None if EDITED else wait(1).output)

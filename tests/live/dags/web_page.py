"""A pause that takes its key and length from the run's conf, and one that waits for an answer."""

from airflow.sdk import DAG, task
from recording import after

from airflow_delay_provider import DelayOperator

SETTINGS = {"task_id": "wait", "duration": "{{ dag_run.conf.duration }}", "key": "{{ dag_run.conf.key }}"}


@task
def escalate():
    pass


with DAG("soak"):
    after(DelayOperator(**SETTINGS).output)

with DAG("approval"):
    wait = DelayOperator(**SETTINGS, on_signal="after")
    wait >> [after(wait.output), escalate()]

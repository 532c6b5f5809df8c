"""A pause with its key and length from the run's conf, one that waits for an answer, and two such gates."""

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

with DAG("two_gates"):
    deploy = after.override(task_id="deploy")()
    security, legal = (
        DelayOperator(task_id=name, duration="1d", key="release", on_signal="deploy")
        for name in ("security", "legal")
    )
    security >> [deploy, escalate()]
    legal >> deploy

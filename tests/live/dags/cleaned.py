"""Delays that wait while Airflow's database is cleaned."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task
from recording import after

from airflow_delay_provider import DelayOperator


@task
def items():
    return ["a", "b"]


for dag_id in ("excluded", "exposed"):
    with DAG(dag_id):
        waits = DelayOperator.partial(task_id="wait", duration="1d", key="{{ run_id }}").expand(data=items())
        waits >> after()
        waits >> EmptyOperator(task_id="join") >> after.override(task_id="each").expand(value=[1])

with DAG("branching"):
    wait = DelayOperator(task_id="wait", duration="1s", key="{{ run_id }}", on_signal="refund")
    wait >> [EmptyOperator(task_id="refund"), after(wait.output)]

with DAG("finished"):
    EmptyOperator(task_id="step")

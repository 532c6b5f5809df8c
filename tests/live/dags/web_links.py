"""Each kind of task that gets the operators' link, one that does not, and a target with a param."""

from airflow.sdk import DAG, Param
from recording import after

from airflow_delay_provider import DelayedRunOperator, DelayOperator

with DAG("links"):
    day = {"delay_amount": 1, "delay_unit": "days"}
    [
        DelayOperator(task_id="wait", **day),
        DelayOperator.partial(task_id="each", **day).expand(key=["a", "b"]),
        DelayedRunOperator(task_id="hand_off", trigger_dag_id="links", **day),
    ] >> after()

with DAG("remind", params={"seats": Param(1, type="integer")}):
    after()

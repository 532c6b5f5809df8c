"""For Airflow 3.4, in which the passes of a loop share their task id and map index."""

from airflow.sdk import DAG, task_group
from recording import after

from airflow_delay_provider import DelayedRunOperator, DelayOperator

with DAG("looping"):

    @task_group
    def passes():
        hand_off = DelayedRunOperator(task_id="hand_off", trigger_dag_id="target", duration="1s")
        hand_off >> DelayOperator(task_id="wait", duration="2s") >> after()

    passes.loop(max_iterations=3)

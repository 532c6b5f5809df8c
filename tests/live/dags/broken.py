from airflow.sdk import DAG

from airflow_delay_provider import DelayOperator

with DAG("broken"):
    DelayOperator(task_id="wait", delay_amount=1, delay_unit="days")

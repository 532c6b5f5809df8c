"""A delay whose task goes ahead of all others, for a test that must not queue behind them."""

from airflow.sdk import DAG
from recording import after

from airflow_delay_provider import DelayOperator

with DAG("urgent"):
    after(
        DelayOperator(task_id="wait", duration="8s", data={"run": "{{ run_id }}"}, priority_weight=100).output
    )

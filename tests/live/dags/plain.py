"""``wait >> after``, with the amount, unit and key taken from the run's conf."""

from airflow.sdk import DAG
from recording import after, recorder

from airflow_delay_provider import DelayOperator

with DAG("plain"):
    wait = DelayOperator(
        task_id="wait",
        delay_amount="{{ dag_run.conf.amount }}",
        delay_unit="{{ dag_run.conf.get('unit', 'seconds') }}",
        key="{{ dag_run.conf.get('key', '') }}",
        data={"run": "{{ run_id }}"},
        retry_delay=3,
        on_execute_callback=recorder("launch"),
    )
    after(wait.output)

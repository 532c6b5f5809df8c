"""Two teams' DAGs, for the tests of rights. No test runs them."""

from airflow.sdk import DAG
from recording import after

from airflow_delay_provider import DelayOperator

for dag_id in ("orders", "payroll"):
    with DAG(dag_id):
        after(DelayOperator(task_id="wait", delay_amount=1, delay_unit="days").output)

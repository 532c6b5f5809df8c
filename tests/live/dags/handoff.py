"""Delayed runs and their targets."""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, Param, task
from crashing import die_once
from recording import record

from airflow_delay_provider import DelayedRun, DelayedRunOperator, DelayHook


@task
def receive(dag_run):
    record("after", dag_run.conf)


with DAG("target", params={"size": Param(0, type="integer")}):
    receive()

with DAG("paused_target", is_paused_upon_creation=True):
    receive()

with DAG("hand_off"):
    DelayedRunOperator(
        task_id="schedule",
        trigger_dag_id="{{ dag_run.conf.get('target', 'target') }}",
        delay_amount="{{ dag_run.conf.amount }}",
        delay_unit="seconds",
        data={"run": "{{ run_id }}"},
    )

with DAG("bulk"):

    @task(retries=1, retry_delay=timedelta(seconds=3))
    def schedule(dag_run):
        now = datetime.now(UTC)
        DelayHook().schedule_runs(
            DelayedRun(dag_id="target", key=f"k{number}", at=now, data={"size": number})
            for number in range(12)
        )
        die_once(dag_run.run_id)

    schedule()

"""Runs that wait in a delay, with and without other things to wait for."""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG, task
from recording import after, recorder

from airflow_delay_provider import DelayOperator

PAST = {"start_date": datetime(2026, 1, 1, tzinfo=UTC), "end_date": datetime(2026, 1, 7, tzinfo=UTC)}


def wait(task_id="wait", duration="1d"):
    return DelayOperator(task_id=task_id, duration=duration, data={"run": "{{ run_id }}"})


@task(retries=1, retry_delay=timedelta(seconds=5))
def fail_once(ti):
    assert ti.try_number > 1


with DAG("passer_by"):
    after() >> after()

with DAG("unlimited"):
    after(wait().output)

with DAG("two_at_a_time", max_active_runs=2):
    after(wait().output)

with DAG("to_edit"):
    after(wait().output)

with DAG("to_drain"):
    after(wait().output)

with DAG("daily", schedule="@daily", catchup=True, is_paused_upon_creation=True, **PAST):
    after(wait().output)

with DAG("to_backfill", schedule="@daily", catchup=False, **PAST):
    EmptyOperator(task_id="first") >> after()

with DAG("to_time_out", schedule="@daily", catchup=False, dagrun_timeout=timedelta(seconds=8), **PAST):
    after(wait().output)

with DAG("stock_sensor"):
    WaitSensor(task_id="wait", time_to_wait=timedelta(seconds=1), deferrable=True)

with DAG("appointment"):
    timed = DelayOperator(
        task_id="wait",
        until="{{ dag_run.conf.until }}",
        data={"run": "{{ run_id }}"},
        on_execute_callback=recorder("launch"),
    )
    after(timed.output)

with DAG("with_siblings"):
    wait() >> EmptyOperator(task_id="end")
    fail_once() >> wait("short", "5s") >> after()

with DAG("timing_out", dagrun_timeout=timedelta(seconds=30)):
    after(wait().output)

with DAG(
    "behind_the_past",
    schedule="@daily",
    catchup=True,
    is_paused_upon_creation=True,
    **PAST | {"end_date": datetime(2026, 1, 2, tzinfo=UTC)},
):
    wait() >> after.override(task_id="then")()
    wait("gate") >> after.override(depends_on_past=True)()

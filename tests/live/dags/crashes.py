from datetime import timedelta

from airflow.sdk import DAG
from crashing import FaultyDelay
from recording import after, recorder

ARGUMENTS = {
    "delay_amount": "{{ dag_run.conf.amount }}",
    "delay_unit": "{{ dag_run.conf.get('unit', 'seconds') }}",
    "data": {"run": "{{ run_id }}"},
    "retry_delay": 1,
    "on_execute_callback": recorder("launch"),
}

for name in ("faulty", "to_pause"):
    with DAG(name):
        after(FaultyDelay(task_id="wait", **ARGUMENTS).output)

with DAG("faulty_branch"):
    wait = FaultyDelay(
        task_id="wait", next_module="after", on_success_callback=recorder("callback"), **ARGUMENTS
    )
    wait >> [after(wait.output), after.override(task_id="other", trigger_rule="all_done")()]

with DAG("faulty_window"):
    window = {"hours": "{{ dag_run.conf.hours }}", "timezone": "UTC"}
    after(FaultyDelay(task_id="wait", window=window, **ARGUMENTS).output)

with DAG("timing_out", dagrun_timeout=timedelta(seconds=7)):
    after(FaultyDelay(task_id="wait", **ARGUMENTS).output)

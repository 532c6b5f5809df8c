"""Delays whose tries, templates and XCom backend do the unexpected."""

import os
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, CronTriggerTimetable
from recording import after

from airflow_delay_provider import DelayedRunOperator, DelayOperator

RETRIES = 3
OWN = {"data": {"run": "{{ run_id }}"}, "retry_delay": 1}


def fail_while_told_to(context):
    assert not Path(os.environ["RECORDS"]).with_name(f"fail-{context['run_id']}").exists()


def fail_the_first_try(context):
    assert context["ti"].try_number > 1


with DAG("lowered"):
    after(DelayOperator(task_id="wait", duration="4s", retries=RETRIES, **OWN).output)
    DelayOperator(task_id="long", duration="1d") >> after.override(task_id="later")()

with DAG("flaky"):
    after(DelayOperator(task_id="wait", duration="1h", pre_execute=fail_while_told_to, **OWN).output)

with DAG("flaky_hand_off"):
    DelayedRunOperator(
        task_id="wait", trigger_dag_id="flaky", duration="1h", pre_execute=fail_while_told_to, **OWN
    )

with DAG("past"):
    after(DelayOperator(task_id="wait", until="2020-01-01", pre_execute=fail_the_first_try, **OWN).output)

with DAG("variable"):
    after(DelayOperator(task_id="wait", duration="1h", data="{{ var.value.address }}").output)

with DAG(
    "strict_defaults",
    default_args={"retries": 0, "retry_delay": timedelta(days=1), "max_active_tis_per_dag": 1},
):
    after(DelayOperator(task_id="wait", duration="1h", pre_execute=fail_the_first_try).output)

with DAG("branching"):
    wait = DelayOperator(task_id="wait", duration="1s", next_module="after", data={"run": "{{ run_id }}"})
    wait >> [after(wait.output), after.override(task_id="other")()]

with DAG(
    "native",
    schedule=CronTriggerTimetable("0 0 29 2 *", timezone="Asia/Taipei"),
    render_template_as_native_obj=True,
):
    data = {"version": "1.10", "count": "{{ 1 + 1 }}"}
    after(
        DelayOperator(
            task_id="wait", until="2081-03-04 09:00", key="{{ dag_run.conf.phone }}", data=data
        ).output
    )

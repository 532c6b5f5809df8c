"""Tasks that push the CPU time of their start check as the XCom ``check_ms``."""

import time

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayOperator, Throttle, policy

add_start_check = policy._add_start_check


def add_timed_start_check(task):
    began = time.process_time()
    add_start_check(task)
    adding, check = time.process_time() - began, task._pre_execute_hook

    def timed_check(context):
        began = time.process_time()
        if check:
            check(context)
        context["ti"].xcom_push("check_ms", 1000 * (adding + time.process_time() - began))

    task._pre_execute_hook = timed_check


policy._add_start_check = add_timed_start_check


@task
def work():
    pass


with DAG("checked"):
    plain = DelayOperator(task_id="plain", duration="1s")
    throttled = DelayOperator(task_id="throttled", throttle=Throttle("roomy", limit=1000, per="1m"))
    work.override(task_id="first")() >> work.override(task_id="second")() >> plain
    plain >> work.override(task_id="after_plain")() >> throttled >> work.override(task_id="after_throttled")()

with DAG("checked_target"):
    work()

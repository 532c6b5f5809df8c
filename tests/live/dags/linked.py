"""A run that makes a link, and then waits for its signal."""

from airflow.sdk import DAG, task
from recording import after

from airflow_delay_provider import DelayHook, DelayOperator


@task
def page():
    return DelayHook().signal_link(key="incident/4", data={"ack": True}, by="on call", label="Acknowledge")


with DAG("linked"):
    wait = DelayOperator(task_id="wait", duration="1d", key="incident/4", on_signal="after", pool="linked")
    page() >> wait >> [after(wait.output["signal"]), after.override(task_id="escalate")()]

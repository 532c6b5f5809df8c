"""A wait for many signals, with a link for each of some senders."""

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayHook, DelayOperator


@task
def links():
    return [DelayHook().signal_link(key="answered", by=f"link {number}") for number in range(20)]


@task
def proceed():
    pass


with DAG("answered"):
    wait = DelayOperator(task_id="wait", duration="1h", key="answered", on_signal="proceed", signals=100)
    links() >> wait >> proceed()

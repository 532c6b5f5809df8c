"""Remind of a meeting, but not once the reminder is 10 minutes late. The task only prints."""

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayOperator

PARAMS = {"meeting": "review", "remind_at": "2031-03-04 09:45 Europe/Madrid", "useless_after": "10m"}

with DAG("example_meeting", doc_md=__doc__, params=PARAMS, tags=["example"]):

    @task
    def remind(params):
        print(f"Would remind of the meeting {params['meeting']!r}.")

    wait = DelayOperator(
        task_id="wait",
        until="{{ params.remind_at }}",
        if_past="continue",
        key="meeting/{{ params.meeting }}",
        expires_after="{{ params.useless_after }}",
    )
    wait >> remind()

"""Send a follow-up mail after 1 day, unless a run of `example_reply` cancels it first.

It needs the SMTP Connection `example_smtp`, with `from_email` set.
"""

from airflow.providers.smtp.operators.smtp import EmailOperator
from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayHook, DelayOperator

with DAG(
    "example_follow_up",
    doc_md=__doc__,
    params={
        "ticket": Param(1042, type="integer"),
        "to": "customer@example.com",
        "delay_amount": Param(1, type="number"),
        "delay_unit": "days",
    },
    tags=["example"],
):
    wait = DelayOperator(
        task_id="wait",
        delay_amount="{{ params.delay_amount }}",
        delay_unit="{{ params.delay_unit }}",
        data={"to": "{{ params.to }}"},
        key="ticket/{{ params.ticket }}",
    )
    wait >> EmailOperator(
        task_id="send_follow_up",
        conn_id="example_smtp",
        to=wait.output["to"],
        subject="Ticket {{ params.ticket }}: did that help?",
        html_content="<p>Reply to this mail if you still need us.</p>",
    )

with DAG(
    "example_reply",
    doc_md=__doc__,
    params={"ticket": Param(1042, type="integer")},
    tags=["example"],
):

    @task
    def cancel_follow_up(params):
        cancelled = DelayHook().cancel(
            key=f"ticket/{params['ticket']}", dag_id="example_follow_up", reason="The customer replied."
        )
        return [delay.id for delay in cancelled]

    cancel_follow_up()

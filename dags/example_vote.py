"""Go on once two approvers have agreed, or else escalate. The tasks only print.

Each approver's webhook sends the key `vote/<number>` a signal, with a request id such as `vote/17/ana`.
However often it is retried, it then counts once.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayOperator

with DAG(
    "example_vote",
    doc_md=__doc__,
    params={"request": Param(17, type="integer"), "patience": "2d"},
    tags=["example"],
):

    @task
    def approve(votes):
        print(f"Approved with {votes}.")
        return votes

    @task
    def escalate(votes):
        print(f"Would escalate, with only {votes}.")
        return votes

    wait = DelayOperator(
        task_id="wait",
        duration="{{ params.patience }}",
        key="vote/{{ params.request }}",
        on_signal="approve",
        signals=2,
    )
    approve(wait.output["signals"])
    escalate(wait.output["signals"])

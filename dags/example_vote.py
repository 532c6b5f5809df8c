"""Go on once two of three approvers have agreed. Remind the others, and then escalate. The tasks only print.

Each approver's webhook sends the key `vote/<number>` a signal, with the approver's name as `by`. However
often it is retried, each approver counts once.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayOperator

APPROVERS = ["ana", "bo", "cy"]
PARAMS = {"request": Param(17, type="integer"), "patience": "2d"}

with DAG("example_vote", doc_md=__doc__, params=PARAMS, tags=["example"]):

    @task
    def ask(params):
        print(f"Would ask {APPROVERS} to approve the request {params['request']}.")

    @task
    def remind(voters):
        silent = [name for name in APPROVERS if name not in voters]
        print(f"Would remind {silent}.")
        return silent

    @task
    def approve(votes):
        print(f"Approved with {votes}.")
        return votes

    @task
    def escalate(votes):
        print(f"Would escalate, with only {votes}.")
        return votes

    two_votes = {"duration": "{{ params.patience }}", "key": "vote/{{ params.request }}", "signals": 2}
    wait = DelayOperator(task_id="wait", on_signal="approve", **two_votes)
    # A vote that came before the reminder still counts after it.
    wait_again = DelayOperator(task_id="wait_again", on_signal="approve_late", **two_votes)

    ask() >> wait
    approve(wait.output["signals"])
    remind(wait.output["signal_senders"]) >> wait_again
    approve.override(task_id="approve_late")(wait_again.output["signals"])
    escalate(wait_again.output["signals"])

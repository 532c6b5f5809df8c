"""Act once on a burst of runs: re-index after the last edit, and mail all comments together.

The tasks only print.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import Debounce, DelayOperator

PARAMS = {"doc": Param(7, type="integer"), "quiet": "2m", "at_most": "10m"}

with DAG("example_reindex", doc_md=__doc__, params=PARAMS, tags=["example"]):

    @task
    def reindex(params):
        print(f"Would index the document {params['doc']}.")

    capped = Debounce(max_wait="{{ params.at_most }}")
    wait = DelayOperator(
        task_id="wait", duration="{{ params.quiet }}", key="doc/{{ params.doc }}", debounce=capped
    )
    wait >> reindex()

with DAG("example_digest", doc_md=__doc__, params={**PARAMS, "comment": "Looks good"}, tags=["example"]):

    @task
    def mail(items):
        comments = [item["comment"] for item in items]
        print(f"Would send one mail with {comments}.")
        return comments

    wait = DelayOperator(
        task_id="wait",
        duration="{{ params.quiet }}",
        key="comments/{{ params.doc }}",
        data={"comment": "{{ params.comment }}"},
        debounce=Debounce(max_wait="{{ params.at_most }}", collect=True),
    )
    mail(wait.output["collected"])

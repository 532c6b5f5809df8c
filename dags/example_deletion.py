"""Delete an account 30 days after it is closed, with no run held open meanwhile. It only prints.

Cancel the key `account/<number>` to keep the account.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayedRunOperator

with DAG(
    "example_close_account",
    doc_md=__doc__,
    params={
        "account": Param(7, type="integer"),
        "delay_amount": Param(30, type="number"),
        "delay_unit": "days",
    },
    tags=["example"],
):
    DelayedRunOperator(
        task_id="schedule_deletion",
        trigger_dag_id="example_delete_account",
        delay_amount="{{ params.delay_amount }}",
        delay_unit="{{ params.delay_unit }}",
        data={"account": "{{ params.account }}"},
        key="account/{{ params.account }}",
        # Closing an account twice leaves one deletion, the later.
        debounce=True,
    )

with DAG("example_delete_account", doc_md=__doc__, tags=["example"]):

    @task
    def delete(dag_run):
        print(f"Would delete the account {dag_run.conf['account']!r}.")
        return dag_run.conf["account"]

    delete()

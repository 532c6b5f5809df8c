"""Try a failed payment three more times, unless the invoice is paid. The tasks only print.

Cancel the key `invoice/<number>` when it is paid. That counts even if it comes before this DAG is triggered.
"""

from airflow.sdk import DAG, Param, chain, task

from airflow_delay_provider import DelayOperator

with DAG(
    "example_dunning",
    doc_md=__doc__,
    params={"invoice": Param(9, type="integer"), "pause": "3d"},
    tags=["example"],
):

    @task
    def charge(params):
        print(f"Would charge the invoice {params['invoice']}.")

    def attempt(n):
        wait = DelayOperator(
            task_id=f"wait{n}",
            duration="{{ params.pause }}",
            key="invoice/{{ params.invoice }}",
            lookback="30d",
        )
        return wait, charge.override(task_id=f"charge{n}")()

    chain(*attempt(1), *attempt(2), *attempt(3))

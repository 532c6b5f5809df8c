"""Process two batches 30 seconds apart. It needs no Connection."""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayOperator

with DAG(
    "example_batches",
    doc_md=__doc__,
    params={"delay_amount": Param(30, type="number"), "delay_unit": "seconds"},
    tags=["example"],
):

    @task
    def first_batch():
        return {"processed": [1, 2, 3], "remaining": [4, 5, 6]}

    @task
    def second_batch(progress):
        return {"processed": progress["processed"] + progress["remaining"]}

    wait = DelayOperator(
        task_id="wait",
        delay_amount="{{ params.delay_amount }}",
        delay_unit="{{ params.delay_unit }}",
        data=first_batch(),
    )
    second_batch(wait.output)

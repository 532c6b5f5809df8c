"""Try a failed HTTP call again after 5 minutes. It needs the HTTP Connection `example_http`."""

from airflow.providers.http.operators.http import HttpOperator
from airflow.sdk import DAG, Param

from airflow_delay_provider import DelayOperator

with DAG(
    "example_http_retry",
    doc_md=__doc__,
    params={"endpoint": "orders", "delay_amount": Param(5, type="number"), "delay_unit": "minutes"},
    tags=["example"],
):
    request = {
        "http_conn_id": "example_http",
        "method": "GET",
        "endpoint": "{{ params.endpoint }}",
        "extra_options": {"timeout": 30},
    }
    wait = DelayOperator(
        task_id="wait",
        delay_amount="{{ params.delay_amount }}",
        delay_unit="{{ params.delay_unit }}",
        # After a call that worked, this task and the second call are skipped.
        trigger_rule="all_failed",
    )
    HttpOperator(task_id="call", **request) >> wait >> HttpOperator(task_id="call_again", **request)

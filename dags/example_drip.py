"""Mail at 09:00 in the customer's zone, once however often the DAG is triggered, and tidy up at 02:00.

The tasks only print. `if_waiting="keep"` cancels a run that comes while an earlier one is going. To refuse a
repeat for good, use the event's id as the run id: Airflow then answers the second request with a 409.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayOperator

PARAMS = {"customer": Param(4, type="integer"), "zone": "Europe/Madrid"}


@task
def say(what):
    print(f"Would {what}.")


with DAG("example_drip", doc_md=__doc__, params=PARAMS, tags=["example"]):
    terms = {
        "time_of_day": "09:00 {{ params.zone }}",
        "key": "drip/{{ params.customer }}",
        "if_waiting": "keep",
    }
    wait1 = DelayOperator(task_id="wait1", duration="2d", **terms)
    wait2 = DelayOperator(task_id="wait2", duration="5d", **terms)
    (
        wait1
        >> say.override(task_id="tips")("send tips")
        >> wait2
        >> say.override(task_id="offer")("send an offer")
    )

with DAG("example_at_night", doc_md=__doc__, tags=["example"]):
    DelayOperator(task_id="wait", time_of_day="02:00") >> say("tidy up")

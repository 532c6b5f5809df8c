"""Page one person after another, until one of them acknowledges by a link, which needs no login.

It needs the HTTP Connection `example_http` for the pager, and `[api] base_url` for the links.
"""

from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayHook, DelayOperator

PARAMS = {"incident": Param(4, type="integer"), "patience": "5m"}

with DAG("example_on_call", doc_md=__doc__, params=PARAMS, tags=["example"]):

    @task(retries=3)
    def page(person, params):
        # Whoever has the link can answer, so it is sent from here and not returned.
        link = DelayHook().signal_link(
            key=f"incident/{params['incident']}",
            data={"person": person},
            by=person,
            label=f"Acknowledge incident {params['incident']}",
            valid_for="1d",
        )
        message = {"to": person, "incident": params["incident"], "link": link}
        HttpHook("POST", "example_http").run("pages", json=message, extra_options={"timeout": 30})

    @task
    def assign(answer):
        print(f"Would give the incident to {answer['person']}.")
        return answer["person"]

    @task
    def call_everyone(params):
        print(f"Would call everyone about the incident {params['incident']}.")

    # The first person's link goes on working while the second is paged.
    last_wait = []
    for person in ("primary", "secondary"):
        wait = DelayOperator(
            task_id=f"wait_for_{person}",
            duration="{{ params.patience }}",
            key="incident/{{ params.incident }}",
            on_signal=f"assign_after_{person}",
        )
        last_wait >> page.override(task_id=f"page_{person}")(person) >> wait
        assign.override(task_id=f"assign_after_{person}")(wait.output["signal"])
        last_wait = wait
    last_wait >> call_everyone()

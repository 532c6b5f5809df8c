"""Let a canary soak for an hour, then promote it in working hours. The tasks only print.

Meanwhile, on the Delays page, extend the soak, resume it to promote now, or cancel it.
"""

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayOperator, Window

with DAG(
    "example_deploy_soak",
    doc_md=__doc__,
    params={"release": "2.4.0", "delay_amount": Param(1, type="number"), "delay_unit": "hours"},
    tags=["example"],
):

    @task
    def deploy_canary(params):
        print(f"Would deploy {params['release']!r} to the canary.")
        return {"release": params["release"]}

    @task
    def promote(canary):
        print(f"Would deploy {canary['release']!r} everywhere.")
        return canary["release"]

    wait = DelayOperator(
        task_id="wait",
        delay_amount="{{ params.delay_amount }}",
        delay_unit="{{ params.delay_unit }}",
        window=Window(days="mon-fri", hours="09:00-17:00", timezone="Europe/Madrid"),
        data=deploy_canary(),
        key="release/{{ params.release }}",
    )
    promote(wait.output)

"""Remind each of many customers in 3 days, each in a run of its own. It only prints.

It needs `delay_dispatcher.py`.
"""

from datetime import timedelta

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayedRun, DelayHook

with DAG(
    "example_schedule_reminders",
    doc_md=__doc__,
    params={"customers": Param(3, type="integer", minimum=1), "days": Param(3, type="number", minimum=0)},
    max_active_runs=1,
    tags=["example"],
):
    # A retry writes only the rows that are missing.
    @task(retries=3)
    def schedule(params, dag_run):
        at = dag_run.run_after + timedelta(days=params["days"])
        # A generator, such as a database cursor, keeps memory constant.
        return DelayHook().schedule_runs(
            DelayedRun(dag_id="example_remind", key=f"customer/{number}", at=at, data={"customer": number})
            for number in range(1, params["customers"] + 1)
        )

    schedule()

with DAG("example_remind", doc_md=__doc__, max_active_runs=16, tags=["example"]):

    @task
    def remind(dag_run):
        print(f"Would remind the customer {dag_run.conf['customer']!r}.")
        return dag_run.conf["customer"]

    remind()

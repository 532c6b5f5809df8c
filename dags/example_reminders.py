"""Remind each customer a week before their renewal, each in a run of its own. It only prints.

Run it every night. However often it runs, each customer has one reminder, which follows their renewal date.
"""

from datetime import date, timedelta

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayedRun, DelayHook

# In your DAG these come from a database. A cursor, or any other generator, keeps memory constant.
RENEWALS = Param({"1": "2051-03-04", "2": "2051-05-06", "3": "2051-07-08"}, type="object")

with DAG("example_schedule_reminders", doc_md=__doc__, params={"renewals": RENEWALS}, tags=["example"]):

    @task(retries=3)
    def schedule(params):
        reminders = (
            DelayedRun(
                dag_id="example_remind",
                key=f"renewal/{customer}",
                at=date.fromisoformat(renews_on) - timedelta(days=7),
                data={"customer": customer},
            )
            for customer, renews_on in params["renewals"].items()
        )
        # A customer who has left is no longer named, and gets no reminder.
        return DelayHook().schedule_runs(reminders, cancel_missing=True)

    schedule()

with DAG("example_remind", doc_md=__doc__, tags=["example"]):

    @task
    def remind(dag_run):
        print(f"Would remind the customer {dag_run.conf['customer']!r}.")
        return dag_run.conf["customer"]

    remind()

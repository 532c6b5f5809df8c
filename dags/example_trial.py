"""Remind a customer three days before their trial ends, unless they have upgraded. The last task only prints.

Your billing system's webhooks trigger `example_trial_changed` and `example_trial_upgraded`. They may be
retried, and may come late.
"""

from datetime import date, timedelta

from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayedRun, DelayHook

CUSTOMER = Param(17, type="integer")
WEBHOOK = {"event": "evt_1", "customer": CUSTOMER, "ends_on": "2051-03-04"}

with DAG("example_trial_changed", doc_md=__doc__, params=WEBHOOK, tags=["example"]):

    @task(retries=3)
    def schedule_reminder(params):
        reminder = DelayedRun(
            dag_id="example_trial_reminder",
            key=f"trial/{params['customer']}",
            at=date.fromisoformat(params["ends_on"]) - timedelta(days=3),
            data={"customer": params["customer"], "ends_on": params["ends_on"]},
            # An upgrade also stops the reminder of a webhook that arrives after it.
            lookback="30d",
        )
        # A new date moves the reminder. With the event's id, a retried webhook does not move it back.
        DelayHook().schedule_runs([reminder], request_id=params["event"])

    schedule_reminder()

with DAG("example_trial_upgraded", doc_md=__doc__, params={"customer": CUSTOMER}, tags=["example"]):

    @task(retries=3)
    def cancel_reminder(params):
        DelayHook().cancel(key=f"trial/{params['customer']}", reason="The customer has upgraded.")

    cancel_reminder()

with DAG("example_trial_reminder", doc_md=__doc__, tags=["example"]):

    @task
    def remind(dag_run):
        print(f"Would remind the customer {dag_run.conf['customer']} of {dag_run.conf['ends_on']}.")
        return dag_run.conf["ends_on"]

    remind()

"""Roll a release out in stages, in working hours, and roll it back on an alert. The tasks only print.

Have your monitoring send the key `rollout/<release>` a signal. It counts at once, also at night. One that
comes while a stage is being deployed is kept for that stage's soak.
"""

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayOperator, Window

PARAMS = {"release": "2.4.0", "soak": "1h", "days": "mon-thu", "hours": "09:00-16:00"}
WORKING_HOURS = Window(days="{{ params.days }}", hours="{{ params.hours }}", timezone="Europe/Madrid")

with DAG("example_rollout", doc_md=__doc__, params=PARAMS, tags=["example"]):

    @task
    def deploy(percent, params):
        print(f"Would give {params['release']!r} to {percent}% of the users.")

    @task
    def roll_back(alert, params):
        print(f"Would roll {params['release']!r} back, because of {alert}.")
        return alert

    @task
    def announce(params):
        print(f"Would announce {params['release']!r}.")

    # A window alone waits until it is open.
    last_wait = DelayOperator(task_id="gate", window=WORKING_HOURS)
    for percent in (5, 100):
        soak = DelayOperator(
            task_id=f"soak_{percent}",
            duration="{{ params.soak }}",
            window=WORKING_HOURS,
            key="rollout/{{ params.release }}",
            on_signal=f"roll_back_{percent}",
        )
        last_wait >> deploy.override(task_id=f"deploy_{percent}")(percent) >> soak
        roll_back.override(task_id=f"roll_back_{percent}")(soak.output["signal"])
        last_wait = soak
    last_wait >> announce()

"""Ask a slow job for its state at growing intervals. It needs the HTTP Connection `example_http`.

Each poll is a run of its own, which schedules the next, so nothing is held open in between. Cancel the key
`job/<name>` to stop asking.
"""

from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import DAG, Param, task

from airflow_delay_provider import DelayedRunOperator

LONGEST_PAUSE_SECONDS = 3600
PARAMS = {
    "job": "export-7",
    "pause_seconds": Param(30, type="number"),
    "polls_left": Param(20, type="integer"),
}

with DAG("example_poll_job", doc_md=__doc__, params=PARAMS, tags=["example"]):

    @task.branch(retries=3)
    def poll(params):
        response = HttpHook("GET", "example_http").run(f"jobs/{params['job']}", extra_options={"timeout": 30})
        if response.json()["state"] == "done":
            return "collect"
        return "plan_next_poll" if params["polls_left"] > 1 else "give_up"

    @task
    def collect(params):
        print(f"Would fetch the result of the job {params['job']!r}.")

    @task
    def give_up(params):
        raise TimeoutError(f"The job {params['job']!r} has not ended.")

    @task
    def plan_next_poll(params):
        """Return the params of the next run."""
        return {
            "job": params["job"],
            "pause_seconds": min(2 * params["pause_seconds"], LONGEST_PAUSE_SECONDS),
            "polls_left": params["polls_left"] - 1,
        }

    next_poll = plan_next_poll()
    poll() >> [collect(), give_up(), next_poll]
    DelayedRunOperator(
        task_id="poll_again",
        trigger_dag_id="example_poll_job",
        delay_amount="{{ params.pause_seconds }}",
        delay_unit="seconds",
        data=next_poll,
        key="job/{{ params.job }}",
        # If someone starts to poll the same job again, only one of the two goes on.
        debounce=True,
    )

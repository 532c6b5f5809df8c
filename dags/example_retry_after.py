"""Call again when the server's `Retry-After` says to. It needs the HTTP Connection `example_http`."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import DAG, task

from airflow_delay_provider import DelayOperator


def get(endpoint):
    return HttpHook("GET", "example_http").run(
        endpoint, extra_options={"check_response": False, "timeout": 30}
    )


with DAG("example_retry_after", doc_md=__doc__, params={"endpoint": "orders"}, tags=["example"]):

    @task.short_circuit
    def call(params):
        """Return when to call again. Returning nothing skips the rest."""
        response = get(params["endpoint"])
        if response.status_code not in (429, 503):
            response.raise_for_status()
            return None
        # The header is a number of seconds, or else a Unix time or an HTTP date, which `until` reads.
        retry_after = response.headers.get("Retry-After", "60")
        with suppress(ValueError):
            if (seconds := float(retry_after)) < 1_000_000_000:
                return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()
        return retry_after

    @task
    def call_again(params):
        get(params["endpoint"]).raise_for_status()

    DelayOperator(task_id="wait", until=call(), if_past="continue") >> call_again()

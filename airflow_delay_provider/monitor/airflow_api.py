"""Clearing one task through Airflow's public REST API, which is the only way that a task can."""

from functools import cached_property
from urllib.parse import quote

import httpx

from airflow_delay_provider import settings
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.runtime.connection import find_connection


class NotCleared(Exception):
    """The task was certainly not cleared."""


class AirflowApi:
    @cached_property
    def _login(self) -> httpx.Client | str:
        """A client that is logged in, or the reason why there is none. It is tried once a pass."""
        conn_id = settings.api_conn_id()
        try:
            connection = find_connection(conn_id)
        except Exception:
            return f"the Connection {conn_id!r} does not exist. Create it to let the monitor backfill."
        try:
            # A Connection that was given as a URI holds its scheme and port apart.
            host = str(connection.host).strip()
            scheme = "https" if "https" in (connection.conn_type, connection.schema) else "http"
            url = httpx.URL(host if "://" in host else f"{scheme}://{host}")
            client = httpx.Client(base_url=url.copy_with(port=connection.port or url.port), timeout=30)
            credentials = {"username": connection.login, "password": connection.password}
            token = client.post("auth/token", json=credentials).raise_for_status().json()["access_token"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
            cause = (
                error.response.status_code
                if isinstance(error, httpx.HTTPStatusError)
                else type(error).__name__
            )
            return f"the Connection {conn_id!r} cannot log in ({cause}). Check its host and login."
        client.headers["Authorization"] = f"Bearer {token}"
        return client

    def client(self) -> httpx.Client:
        if isinstance(self._login, str):
            raise NotCleared(self._login)
        return self._login

    def clear(self, delay: Delay) -> None:
        """Clear the delay's task alone. After an error other than ``NotCleared`` it may be cleared."""
        body = {
            "dag_run_id": delay.run_id,
            "task_ids": [delay.task_id if delay.map_index < 0 else [delay.task_id, delay.map_index]],
            "dry_run": False,
            "only_failed": False,
            "reset_dag_runs": False,
            "prevent_running_task": True,
        }
        response = self.client().post(f"api/v2/dags/{quote(delay.dag_id)}/clearTaskInstances", json=body)
        if response.is_client_error:
            raise NotCleared(f"Airflow refused to clear its task (HTTP {response.status_code}).")
        if not response.raise_for_status().json()["total_entries"]:
            raise NotCleared("Airflow found no task to clear.")

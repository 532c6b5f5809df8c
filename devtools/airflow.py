"""A real Airflow on loopback, one process per component."""

import json
import os
import secrets
import subprocess
import sys
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from devtools.processes import Child, free_port, wait_until

COMPONENTS = ("api-server", "scheduler", "dag-processor", "triggerer")
# The log servers would listen on every interface.
_COMMANDS = {
    "api-server": ["api-server"],
    "scheduler": ["scheduler", "--skip-serve-logs"],
    "dag-processor": ["dag-processor"],
    "triggerer": ["triggerer", "--skip-serve-logs"],
    "worker": ["celery", "worker", "--skip-serve-logs", "--concurrency", "2"],
}
FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")


def setting(name: str) -> str:
    """Turn ``core.parallelism`` into the variable that sets it. Other names are left as they are."""
    return f"AIRFLOW__{name.replace('.', '__').upper()}" if "." in name else name


class Airflow:
    """A context manager that kills what it started. The users ``admin`` and ``viewer`` share ``password``.

    :param settings: Options such as ``core.parallelism``, and plain environment variables.
    :param python: The interpreter of the environment that Airflow is installed in.
    """

    # Each look at a task or a run is a request to the API server.
    seconds_between_looks = 0.25

    def __init__(
        self,
        home: Path,
        dags: Path,
        settings: Mapping[str, object] | None = None,
        *,
        port: int | None = None,
        python: str | Path = sys.executable,
    ) -> None:
        self.home, self.dags, self.python = home, dags, Path(python)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.password = secrets.token_urlsafe(12)
        self.children: dict[str, Child] = {}
        self.api = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        passwords = home / "passwords.json"
        passwords.write_text(json.dumps({"admin": self.password, "viewer": self.password}))
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        self.configure(
            {
                "AIRFLOW_HOME": home,
                "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
                "NO_PROXY": "127.0.0.1",
                "core.dags_folder": dags,
                "core.load_examples": False,
                "core.dags_are_paused_at_creation": False,
                "core.parallelism": 4,
                "core.fernet_key": urlsafe_b64encode(secrets.token_bytes(32)).decode(),
                "core.execution_api_server_url": f"{self.url}/execution/",
                "core.simple_auth_manager_users": "admin:admin,viewer:viewer",
                "core.simple_auth_manager_passwords_file": passwords,
                "api.host": "127.0.0.1",
                "api.port": self.port,
                "api.base_url": self.url,
                "api.secret_key": secrets.token_hex(32),
                "api_auth.jwt_secret": secrets.token_hex(64),
                **(settings or {}),
            }
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill(*self.children)
        self.api.close()

    def configure(self, settings: Mapping[str, object]) -> None:
        """Change the settings of the processes that start from now on."""
        self.env.update({setting(name): str(value) for name, value in settings.items()})

    def use_ledger(self, connection: Mapping[str, Any]) -> None:
        self.configure({"delay.conn_id": "ledger", "AIRFLOW_CONN_LEDGER": json.dumps(connection)})

    def cli(self, *arguments: str, check: bool = True, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = [str(self.python), "-m", "airflow", *arguments]
        result = subprocess.run(
            command, env=self.env, cwd=self.home, input=stdin, capture_output=True, text=True
        )
        if check and result.returncode:
            raise RuntimeError(f"`airflow {' '.join(arguments)}` failed:\n{result.stdout}{result.stderr}")
        return result

    def launch(self, name: str, settings: Mapping[str, object] | None = None) -> None:
        """Start a component, such as ``triggerer`` or a second ``triggerer.2``, and do not wait for it."""
        env = self.env | {setting(option): str(value) for option, value in (settings or {}).items()}
        command = [str(self.python), "-m", "airflow", *_COMMANDS[name.partition(".")[0]]]
        self.children[name] = Child(command, self.home / f"{name}.log", env=env, cwd=self.home)

    def start(self, *names: str) -> None:
        """Start components, by default the four, and wait until the API answers."""
        for name in names or COMPONENTS:
            self.launch(name)
        wait_until(self._answers, "the API server", timeout=180)
        self.api.headers["Authorization"] = f"Bearer {self.token('admin')}"

    def require_alive(self) -> None:
        for child in self.children.values():
            child.require_alive()

    def _answers(self) -> bool:
        self.require_alive()
        with suppress(httpx.TransportError):
            return self.api.get("/api/v2/version").is_success
        return False

    def kill(self, *names: str) -> None:
        """End components with SIGKILL."""
        for name in names:
            self.children.pop(name).kill()

    def token(self, username: str) -> str:
        credentials = {"username": username, "password": self.password}
        return str(self.api.post("/auth/token", json=credentials).raise_for_status().json()["access_token"])

    def steer(self, path: str, **body: Any) -> Any:
        """Post to the provider's REST API as the admin."""
        response = self.api.post(f"/delays/api/v1{path}", json=body)
        if response.is_error:
            raise RuntimeError(f"POST {path} gave {response.status_code}: {response.text}")
        return response.json()

    def call(self, method: str, path: str, body: object = None, **params: Any) -> Any:
        """Call Airflow's REST API as the admin."""
        # On SQLite, Airflow's audit log can deadlock with a worker's request, and then nothing is written.
        for _ in range(5):
            response = self.api.request(method, f"/api/v2{path}", json=body, params=params)
            if not (response.is_server_error and "Database error" in response.text):
                break
        if response.is_error:
            raise RuntimeError(f"{method} {path} gave {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def await_dag(self, dag_id: str) -> None:
        wait_until(lambda: self.api.get(f"/api/v2/dags/{dag_id}/details").is_success, f"the DAG {dag_id}")

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, run_id: str | None = None) -> "Run":
        self.await_dag(dag_id)
        run = Run(self, dag_id, run_id or f"run_{secrets.token_hex(4)}")
        body = {"dag_run_id": run.run_id, "logical_date": None, "conf": conf or {}}
        self.call("POST", f"/dags/{dag_id}/dagRuns", body)
        return run

    def state_of_run(self, run: "Run") -> str:
        return str(run.info()["state"])

    def state_of_task(self, run: "Run", name: str) -> str | None:
        return run.states().get(name)


class Run:
    """A DAG run, seen through the REST API."""

    def __init__(self, airflow: Airflow, dag_id: str, run_id: str) -> None:
        self.airflow, self.dag_id, self.run_id = airflow, dag_id, run_id
        self.path = f"/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"

    def info(self) -> Any:
        return self.airflow.call("GET", self.path)

    def tasks(self) -> dict[str, Any]:
        """Return the task instances by ``task_id``, or by ``task_id[map_index]``."""
        found = self.airflow.call("GET", f"{self.path}/taskInstances", limit=100)["task_instances"]
        return {ti["task_id"] + (f"[{ti['map_index']}]" if ti["map_index"] >= 0 else ""): ti for ti in found}

    def states(self) -> dict[str, str | None]:
        return {name: ti["state"] for name, ti in self.tasks().items()}

    def await_task(self, name: str, *states: str, timeout: float = 90) -> None:
        def has_state() -> bool:
            return self.airflow.state_of_task(self, name) in states

        self._await(has_state, f"{name} to be {states}", timeout)

    def await_end(self, timeout: float = 120) -> str:
        self._await(lambda: self.airflow.state_of_run(self) in FINISHED, "to end", timeout)
        return self.airflow.state_of_run(self)

    def _await(self, condition: Callable[[], bool], what: str, timeout: float) -> None:
        wait_until(condition, f"{self.path} {what}", timeout, self.airflow.seconds_between_looks)

    def xcom(self, task_id: str, key: str = "return_value") -> Any:
        response = self.airflow.api.get(f"/api/v2{self.path}/taskInstances/{task_id}/xcomEntries/{key}")
        return None if response.status_code == 404 else response.raise_for_status().json()["value"]

    def log(self, task_id: str) -> str:
        """Return all that the task's workers and triggers have logged."""
        folder = self.airflow.home / f"logs/dag_id={self.dag_id}/run_id={self.run_id}/task_id={task_id}"
        return "".join(path.read_text() for path in sorted(folder.rglob("*.log")))

    def clear(self, task_id: str, *, downstream: bool = False) -> None:
        body = {"dag_run_id": self.run_id, "task_ids": [task_id], "include_downstream": downstream}
        self.airflow.call(
            "POST",
            f"/dags/{self.dag_id}/clearTaskInstances",
            {**body, "dry_run": False, "only_failed": False},
        )
        # The scheduler can end the run just as it is cleared, and the task then never runs.
        if self.info()["state"] in FINISHED and self.states().get(task_id, "mapped") is None:
            self.clear(task_id, downstream=downstream)

    def mark(self, task_id: str, state: str) -> None:
        self.airflow.call("PATCH", f"{self.path}/taskInstances/{task_id}", {"new_state": state})

    def delete(self) -> None:
        # Airflow deletes no run that is running, and the scheduler soon takes a queued one again.
        def deleted() -> bool:
            self.airflow.call("PATCH", self.path, {"state": "queued"})
            return self.airflow.api.delete(f"/api/v2{self.path}").is_success

        wait_until(deleted, f"{self.path} to be deleted")

"""The rest of Airflow pays nothing for the plugin, not even when the ledger is frozen or gone."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_delay_provider.ledger import queries
from devtools.processes import wait_until
from devtools.servers import Postgres
from tests.live.web import problem
from tests.support import arm, keep_keepers_off, require

API = "/delays/api/v1"


@pytest.fixture(scope="module")
def ledger_server():
    """A server of its own, so that freezing it leaves Airflow's database alone."""
    require(Postgres.is_installed(), Postgres.install_hint)
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def airflow(install, ledger_server):
    with install(ledger=ledger_server.airflow_connection(ledger_server.create_database())) as airflow:
        keep_keepers_off(airflow.ledger)
        airflow.start("api-server")
        yield airflow


def test_loading_the_plugin_imports_nothing_else_of_weight():
    script = (
        "import sys, airflow.plugins_manager; before = set(sys.modules)\n"
        "from airflow_delay_provider.plugin import DelayPlugin; DelayPlugin.validate(); DelayPlugin()\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    result = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert all(name.startswith("airflow_delay_provider") for name in result.stdout.splitlines()[-1].split())
    assert ".web" not in result.stdout


def test_a_frozen_ledger_is_a_503_and_holds_up_nothing_else(airflow, ledger_server):
    """More cancels arrive than the server has worker threads. Without the probe, each would keep one."""
    row = arm(airflow.ledger, key="k")
    ledger_server.child.signal(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(60) as pool:
            # Each timeout is shorter than the ledger's own, so an answer shows that nothing waited for it.
            sent = [
                pool.submit(airflow.api.post, f"{API}/delays/cancel", json={"key": row.key}, timeout=20)
                for _ in range(60)
            ]
            assert airflow.api.get("/api/v2/dags", timeout=20).is_success
            assert {problem(each.result()) for each in sent} == {(503, "SCHEDULE_ERROR")}
        health = airflow.api.get(f"{API}/health", timeout=20).raise_for_status().json()
    finally:
        ledger_server.child.signal(signal.SIGCONT)
    found = {each["check"]: each["status"] for each in health["checks"]}
    assert (health["status"], found["ledger"], found["hints"]) == ("fault", "fault", "ok")
    wait_until(lambda: airflow.api.get(f"{API}/counts").is_success, "the ledger to answer")
    assert queries.get(airflow.ledger, row.id) == row


def test_without_its_ledger_the_api_server_starts_and_says_what_is_wrong(airflow):
    airflow.kill("api-server")
    airflow.use_ledger({"conn_type": "sqlite", "host": str(airflow.home / "missing/ledger.db")})
    airflow.configure({"delay.auto_migrate": False})
    airflow.start("api-server")
    answers = [
        airflow.api.request(method, "/delays" + path.format(delay_id=1, hold_id=1))
        for path, methods in airflow.api.get(f"{API}/openapi.json").json()["paths"].items()
        for method in methods
        if (method == "get" or path.endswith(("}/cancel", "/release"))) and not path.endswith("/health")
    ]
    answers.append(airflow.api.post(f"{API}/delays/cancel", json={"key": "k"}))
    assert set(map(problem, answers)) == {(503, "SCHEDULE_ERROR")}
    assert airflow.api.get(f"{API}/health").json()["checks"][0]["detail"].startswith("SCHEDULE_ERROR")
    (airflow.home / "missing").mkdir()
    assert problem(airflow.api.get(f"{API}/delays")) == (503, "MISSING_TABLE")

"""The rest of Airflow pays nothing for the plugin, not even when the ledger is frozen."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_delay_provider.ledger.reading import queries
from devtools.processes import wait_until
from tests.live.web import problem
from tests.support import arm

API = "/delays/api/v1"


pytestmark = pytest.mark.shared_airflow("api_only_on_postgres")


def test_loading_the_plugin_imports_nothing_else_of_weight():
    script = (
        "import sys, airflow.plugins_manager; before = set(sys.modules)\n"
        "from airflow_delay_provider.plugin import DelayPlugin; DelayPlugin.validate(); DelayPlugin()\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    result = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert all(name.startswith("airflow_delay_provider") for name in result.stdout.splitlines()[-1].split())
    assert ".web" not in result.stdout


def test_a_frozen_ledger_is_a_503_and_holds_up_nothing_else(airflow):
    """More cancels arrive than the server has worker threads. Without the probe, each would keep one."""
    ledger_server = airflow.ledger_server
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

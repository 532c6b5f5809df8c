"""Airflow outlives the loss of any private name that the provider imports, as a patch release could bring."""

import json
import os
import subprocess
import sys

import pytest

from tests.airflow_internals import without_a_name

# Too slow for `make quick`.
pytestmark = pytest.mark.server

DAG_WITHOUT_A_DELAY = """
from airflow.sdk import DAG, task

with DAG("bystander"):
    task(lambda: None, task_id="work")()
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    (home / "dags/bystander.py").write_text(DAG_WITHOUT_A_DELAY)
    finished = subprocess.run(
        [sys.executable, without_a_name.__file__, home / "results.json"],
        env={**os.environ, "AIRFLOW_HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-5000:]
    return json.loads((home / "results.json").read_text())


def test_with_every_name_all_parts_load(results):
    result = results["nothing"]
    assert result.pop("keeper").count("cannot") == 0
    assert result == {"import_errors": {}, "command_line_loads": True, "status": 401, "stopped_jobs": []}


@pytest.mark.parametrize("name", without_a_name.private_names())
def test_the_api_server_starts_and_every_dag_imports_without(results, name):
    result = results[name]
    assert "crash" not in result, result["crash"]
    assert result["import_errors"] == {}
    assert result["keeper"].startswith("Active")
    if name.startswith("airflow.api_fastapi."):
        # Without Airflow's login the page must not be served, and the keeper says so.
        assert result["status"] == 503
        assert (
            f"It cannot serve the page and the REST API (ImportError: cannot import {name})"
            in result["keeper"]
        )
    elif name.endswith(":redact"):
        # Without Airflow's masker nothing is shown, because it could hold a secret.
        assert result["status"] == 500
    else:
        assert result["status"] == 401
    assert result["command_line_loads"] or name.startswith(("airflow.cli.", "airflow.utils.cli:"))


def test_only_the_jobs_that_need_a_name_stop_without_it(results):
    stopped = results["airflow.models.dagcode:DagCode"]["stopped_jobs"]
    assert "resume tasks" in stopped
    assert not {"start runs", "park runs", "shelve triggers"}.intersection(stopped)

"""Running Airflows. One runs at a time: a module has one, or starts one for each test."""

import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from devtools.airflow import Airflow
from devtools.servers import Postgres
from tests.live.installation import Installation
from tests.support import ROOT

DAGS = Path(__file__).parent / "dags"
GRACE_SECONDS = 5
QUICK = {
    "delay.grace_seconds": GRACE_SECONDS,
    "scheduler.trigger_timeout_check_interval": 1,
    "scheduler.scheduler_idle_sleep_time": 0.3,
    "scheduler.scheduler_heartbeat_sec": 1,
    "scheduler.scheduler_health_check_threshold": 8,
    "scheduler.orphaned_tasks_check_interval": 3,
    "scheduler.task_instance_heartbeat_timeout": 20,
    "scheduler.task_instance_heartbeat_timeout_detection_interval": 2,
    "triggerer.job_heartbeat_sec": 1,
    "triggerer.triggerer_health_check_threshold": 6,
    # A worker that misses its task's exit lingers this long, which can cost a task that resumes a retry.
    "workers.min_heartbeat_interval": 1,
    "core.min_serialized_dag_update_interval": 0,
    "dag_processor.min_file_process_interval": 600,
}


def code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="session")
def fresh_metadata(request, tmp_path_factory):
    """Return a function that copies a migrated metadata database: Postgres, or else SQLite."""
    home = tmp_path_factory.mktemp("template")
    server = request.getfixturevalue("postgres") if Postgres.is_installed() else None
    template = server.create_database() if server else None
    settings = {"database.sql_alchemy_conn": server.url(template)} if server else {}
    Airflow(home, home, settings).cli("db", "migrate")

    def copy(into):
        if server:
            return server.url(server.create_database(f"TEMPLATE {template}"))
        return f"sqlite:///{shutil.copy(home / 'airflow.db', into)}"

    return copy


@pytest.fixture(scope="session")
def install(fresh_metadata, tmp_path_factory):
    """Return a context manager for an ``Installation`` that is set up, but not started.

    ``dag_files`` are names in ``tests/live/dags``, or paths. ``ledger`` is a Connection's fields,
    or ``None`` for the default file.
    """

    @contextmanager
    def installation(*dag_files, ledger=None, settings=None, python=sys.executable, migrated=True):
        home = tmp_path_factory.mktemp("airflow")
        dags = home / "dags"
        dags.mkdir()
        for file in dag_files:
            shutil.copy(DAGS / file, dags)
        settings = {
            "database.sql_alchemy_conn": fresh_metadata(home),
            "PYTHONPATH": DAGS / "lib",
            "RECORDS": home / "records.jsonl",
            **QUICK,
            **(settings or {}),
        }
        with Installation(home, dags, settings, python=python) as airflow:
            airflow.attach_ledger(ledger, migrated)
            yield airflow

    return installation

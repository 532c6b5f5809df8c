"""Running Airflows, one at a time.

A module shares one of ``setups.py`` through the fixture ``airflow``, or makes its own with ``install``.
"""

import re
import shutil
import sys
from contextlib import contextmanager

import pytest

from devtools.airflow import Airflow
from devtools.servers import Postgres
from tests.live import together
from tests.live.installation import DAGS, Installation
from tests.live.setups import SETUPS, SharedAirflow
from tests.support import ROOT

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


def setup_of(node):
    """Return the name of the shared set-up that a test or a module runs on, if any."""
    shared = node.get_closest_marker("shared_airflow")
    return shared and shared.args[0]


def pytest_collection_modifyitems(items):
    """Put the tests that share an Airflow side by side, and their ``together`` tests first."""

    def place(item):
        setup = [None, *SETUPS].index(setup_of(item))
        return setup, not together.is_marked(item), together.runs_on_a_thread(item), item.path

    live = [item for item in items if item.path.is_relative_to(DAGS.parent)]
    others = [item for item in items if not item.path.is_relative_to(DAGS.parent)]
    # Those of the group "others" come first in it, since one makes an environment that a live test needs.
    items[:] = sorted(live, key=place) + others


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test of the pool has run already. Raise what it raised, and tell pytest not to call it again."""
    if not together.runs_on_a_thread(pyfuncitem):
        return None
    pyfuncitem.funcargs["airflow"].pool.raise_failure_of(pyfuncitem)
    return True


@pytest.fixture(autouse=True)
def await_the_pool(request):
    """Keep a test and its own fixtures from disturbing the pool, unless it is meant to run beside it."""
    is_beside_the_pool = together.is_marked(request.node) and not together.runs_on_a_thread(request.node)
    if setup_of(request.node) and not is_beside_the_pool:
        request.getfixturevalue("airflow").pool.finish()


@pytest.fixture(scope="session")
def shared_airflow(request):
    shared = SharedAirflow(request.getfixturevalue)
    yield shared
    shared.stop()


@pytest.fixture(scope="module", autouse=True)
def stop_an_airflow_of_no_use(request, shared_airflow):
    if not setup_of(request.node):
        shared_airflow.stop()


@pytest.fixture(scope="module")
def airflow(request, shared_airflow):
    """The Airflow that the module's mark ``shared_airflow`` names, with its DAG files parsed.

    Components that an earlier module has killed are up again, and what it has configured is undone. Its runs
    have ended, unless the ``together`` tests are still running.
    """
    setup = setup_of(request.node)
    airflow = shared_airflow.get(setup, [item for item in request.session.items if setup_of(item) == setup])
    airflow.revive()
    settings = dict(airflow.env)
    yield airflow
    airflow.env = settings
    if not airflow.pool.is_running:
        airflow.end_every_run()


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
        settings = {
            "database.sql_alchemy_conn": fresh_metadata(home),
            "PYTHONPATH": DAGS / "lib",
            "RECORDS": home / "records.jsonl",
            **QUICK,
            **(settings or {}),
        }
        with Installation(home, dags, settings, python=python) as airflow:
            # With it, every component and every task would compile the provider anew.
            airflow.env.pop("PYTHONDONTWRITEBYTECODE", None)
            airflow.add_dag_files(*dag_files)
            airflow.attach_ledger(ledger, migrated)
            yield airflow

    return installation

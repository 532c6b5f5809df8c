"""The Airflows that several test modules share, because a start takes many seconds.

A module names one with ``pytestmark = pytest.mark.shared_airflow("default", "plain.py")``, and the fixture
``airflow`` in ``conftest.py`` then gives it that Airflow with those DAG files. Each set-up here takes a
function that returns a session's fixture by its name, and the DAG files of all its modules.
"""

import shutil
from contextlib import ExitStack, contextmanager

from devtools.servers import Postgres
from tests.live import together
from tests.live.installation import DAGS
from tests.live.metrics import MetricsCollector
from tests.live.parking import SMALL, park_a_crowd
from tests.support import keep_keepers_off, require

# For the pool of `together` tests. A worker often lingers for a second after its task. By default a run's
# first tasks go first, so the last task of one test would wait behind all the runs that later tests start.
MANY_WORKERS = {"core.parallelism": 8, "core.default_task_weight_rule": "upstream"}
# So that a DAG file which a test writes is found within a second or two.
FINDS_NEW_FILES = {"dag_processor.refresh_interval": 1}


@contextmanager
def default(fixture, dag_files):
    """All four components, and the default ledger. ``airflow.metrics`` has what the API server sends."""
    # With this grace no watchdog takes a task to a worker, however busy the machine is.
    settings = {**FINDS_NEW_FILES, **MANY_WORKERS, "delay.grace_seconds": 600}
    with MetricsCollector() as collector, fixture("install")(*dag_files, settings=settings) as airflow:
        airflow.metrics = collector
        airflow.launch("api-server", collector.settings())
        yield airflow


@contextmanager
def on_mariadb(fixture, dag_files):
    """All four components. The ledger is on the fixture ``mariadb``, which a test can kill and start."""
    server = fixture("mariadb")
    ledger = server.airflow_connection(server.create_database())
    settings = {
        **FINDS_NEW_FILES,
        **MANY_WORKERS,
        "delay.max_queued_runs": 5,
        "delay.unchecked_queues": "edge, offline",
    }
    with fixture("install")(*dag_files, ledger=ledger, settings=settings, migrated=False) as airflow:
        (airflow.home / "config").mkdir(exist_ok=True)
        shutil.copy(DAGS / "lib/slow_runs.py", airflow.home / "config/airflow_local_settings.py")
        airflow.start()
        # The keeper creates the ledger's tables.
        airflow.keeper()
        yield airflow


@contextmanager
def api_only(fixture, dag_files):
    """The API server and the DAG processor, and the default ledger. With no keeper, no row changes itself."""
    with fixture("install")(*dag_files) as airflow:
        airflow.components = ("api-server", "dag-processor")
        keep_keepers_off(airflow.ledger)
        yield airflow


@contextmanager
def api_only_on_postgres(fixture, dag_files):
    """As ``api_only``. The ledger has a Postgres to itself, ``airflow.ledger_server``."""
    require(Postgres.is_installed(), Postgres.install_hint)
    with Postgres() as server:
        ledger = server.airflow_connection(server.create_database())
        with fixture("install")(*dag_files, ledger=ledger) as airflow:
            airflow.components = ("api-server", "dag-processor")
            airflow.ledger_server = server
            keep_keepers_off(airflow.ledger)
            yield airflow


@contextmanager
def crowded(fixture, dag_files):
    """Small limits, a triggerer of 4 slots, and ``airflow.crowd``: 14 runs that wait for a day."""
    with fixture("install")(*dag_files, settings={**SMALL, "triggerer.capacity": 4}) as airflow:
        airflow.start()
        airflow.crowd, airflow.most_working = park_a_crowd(airflow, 14)
        yield airflow


@contextmanager
def customized(fixture, dag_files):
    """All four components, under a path prefix, with XComs in object storage and a pattern for run ids."""
    settings = {
        **MANY_WORKERS,
        "core.xcom_backend": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "common_io.xcom_objectstorage_path": fixture("tmp_path_factory").mktemp("xcoms").as_uri(),
        "common_io.xcom_objectstorage_threshold": 0,
        "scheduler.allowed_run_id_pattern": "^(run_|delay__)",
    }
    with fixture("install")(*dag_files, settings=settings) as airflow:
        airflow.url += "/team/airflow"
        airflow.api.base_url = airflow.url
        airflow.configure(
            {"api.base_url": airflow.url, "core.execution_api_server_url": f"{airflow.url}/execution/"}
        )
        yield airflow


# In the order in which they run. The busiest come last, when the tests that are not live have left the cores.
SETUPS = {
    setup.__name__: setup
    for setup in (crowded, api_only, api_only_on_postgres, customized, default, on_mariadb)
}


class SharedAirflow:
    """Keeps one set-up running from one module to the next."""

    def __init__(self, fixture):
        self._fixture = fixture
        self._running = ExitStack()
        self._name = self._airflow = None

    def get(self, name, tests):
        """Return the Airflow of that set-up, for these tests. One of another set-up is stopped first."""
        if name != self._name:
            self.stop()
            dag_files = {
                file for test in tests for file in test.get_closest_marker("shared_airflow").args[1:]
            }
            airflow = self._running.enter_context(SETUPS[name](self._fixture, dag_files))
            airflow.revive()
            airflow.await_dag_files()
            airflow.pool = together.Pool(airflow, tests)
            self._running.callback(airflow.pool.drop_what_has_not_begun)
            self._name, self._airflow = name, airflow
        return self._airflow

    def stop(self):
        self._name = None
        self._running.close()

"""The Airflows that several test modules share, because a start takes 10 seconds.

A module names one with ``pytestmark = pytest.mark.shared_airflow("default", "plain.py")``, and the fixture
``airflow`` in ``conftest.py`` then gives it that Airflow with those DAG files. Each set-up here takes a
function that returns a session's fixture by its name.
"""

import shutil
from contextlib import ExitStack, contextmanager

from devtools.servers import Postgres
from tests.live.installation import DAGS
from tests.live.metrics import MetricsCollector
from tests.support import keep_keepers_off, require

# So that the DAG files of the next module are found within a second or two.
FINDS_NEW_FILES = {"dag_processor.refresh_interval": 1}


@contextmanager
def default(fixture):
    """All four components, and the default ledger. ``airflow.metrics`` has what the API server sends."""
    # With this grace no watchdog takes a task to a worker, however busy the machine is.
    settings = {**FINDS_NEW_FILES, "delay.grace_seconds": 600}
    with MetricsCollector() as collector, fixture("install")(settings=settings) as airflow:
        airflow.metrics = collector
        airflow.launch("api-server", collector.settings())
        yield airflow


@contextmanager
def on_mariadb(fixture):
    """All four components. The ledger is on the fixture ``mariadb``, which a test can kill and start."""
    server = fixture("mariadb")
    ledger = server.airflow_connection(server.create_database())
    settings = {**FINDS_NEW_FILES, "delay.max_queued_runs": 5, "delay.unchecked_queues": "edge, offline"}
    with fixture("install")(ledger=ledger, settings=settings, migrated=False) as airflow:
        (airflow.home / "config").mkdir(exist_ok=True)
        shutil.copy(DAGS / "lib/slow_runs.py", airflow.home / "config/airflow_local_settings.py")
        airflow.start()
        # The keeper creates the ledger's tables.
        airflow.keeper()
        yield airflow


@contextmanager
def api_only(fixture):
    """The API server and the DAG processor, and the default ledger. With no keeper, no row changes itself."""
    with fixture("install")(settings=FINDS_NEW_FILES) as airflow:
        airflow.components = ("api-server", "dag-processor")
        keep_keepers_off(airflow.ledger)
        yield airflow


@contextmanager
def api_only_on_postgres(fixture):
    """As ``api_only``. The ledger has a Postgres to itself, ``airflow.ledger_server``."""
    require(Postgres.is_installed(), Postgres.install_hint)
    with Postgres() as server:
        ledger = server.airflow_connection(server.create_database())
        with fixture("install")(ledger=ledger, settings=FINDS_NEW_FILES) as airflow:
            airflow.components = ("api-server", "dag-processor")
            airflow.ledger_server = server
            keep_keepers_off(airflow.ledger)
            yield airflow


SETUPS = {setup.__name__: setup for setup in (default, on_mariadb, api_only, api_only_on_postgres)}


class SharedAirflow:
    """Keeps one set-up running from one module to the next."""

    def __init__(self, fixture):
        self._fixture = fixture
        self._running = ExitStack()
        self._name = self._airflow = None

    def get(self, name):
        """Return the Airflow of that set-up. One of another set-up is stopped first."""
        if name != self._name:
            self.stop()
            self._airflow = self._running.enter_context(SETUPS[name](self._fixture))
            self._name = name
        return self._airflow

    def stop(self):
        self._name = None
        self._running.close()

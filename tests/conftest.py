"""Servers and ledgers for every tier. The Airflow that tests import gets a home of its own."""

import gc
import json
import os
import sqlite3
import tempfile
from contextlib import closing
from functools import cached_property

import pytest

_home = tempfile.TemporaryDirectory(prefix="delay-home-")
for _name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[_name]
os.environ.update(AIRFLOW_HOME=_home.name, AIRFLOW__CORE__LOAD_EXAMPLES="False")

from airflow_delay_provider.airflow_internals.connections import ledger_connection  # noqa: E402
from airflow_delay_provider.ledger.store.migrations import migrate  # noqa: E402
from airflow_delay_provider.ledger.store.schema import metadata  # noqa: E402
from devtools.servers import MariaDB, MySQL, PgBouncer, Postgres, Redis  # noqa: E402
from tests.own_server import OwnServer  # noqa: E402
from tests.support import ROOT, require  # noqa: E402

pytest_plugins = ["tests.stand_ins"]
# By default Python looks for garbage after every 700 new objects, and building one query makes hundreds.
gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption(
        "--mysql", action="store_true", help="start MySQL itself wherever a test asks for MariaDB"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        uses = [*item.fixturenames, *(value for value in parameters if isinstance(value, str))]
        if item.path.parent.name == "live" or {"mariadb", "postgres", "pgbouncer"}.intersection(uses):
            item.add_marker("server")
        if "mariadb" in uses:
            item.add_marker("mariadb")
        # The live tests mostly wait, so the others run beside them. One Airflow runs at a time.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("live" if item.path.parent.name == "live" else "others"))


def pytest_runtest_setup(item):
    """The live tests take longest. So beside them, the others get only what they leave of the cores."""
    if hasattr(item.config, "workerinput") and item.get_closest_marker("xdist_group").args == ("others",):
        os.setpriority(os.PRIO_PROCESS, 0, max(5, os.getpriority(os.PRIO_PROCESS, 0)))


def _serve(kind, *arguments):
    require(kind.is_installed(), kind.install_hint)
    with kind(*arguments) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb(pytestconfig):
    """MariaDB, or in its place the server of ``TEST_MYSQL_URL``, or with ``--mysql`` MySQL itself."""
    if url := os.environ.get("TEST_MYSQL_URL"):
        with OwnServer(url) as server:
            yield server
    else:
        yield from _serve(MySQL if pytestconfig.getoption("mysql") else MariaDB)


@pytest.fixture(scope="session")
def postgres():
    yield from _serve(Postgres)


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    yield from _serve(PgBouncer, postgres)


@pytest.fixture(scope="session")
def redis():
    yield from _serve(Redis)


class Database:
    """An empty database, as an Airflow Connection and as somewhere to run a script."""

    def __init__(self, kind, request, folder):
        self.kind, self.folder, self.has_run_a_script = kind, folder, False
        self.server = None if kind == "sqlite" else request.getfixturevalue(kind)

    @cached_property
    def connection(self):
        if self.server:
            return self.server.airflow_connection(self.server.create_database())
        return {"conn_type": "sqlite", "host": str(self.folder / "ledger.db")}

    def restore(self, revision):
        """Fill it with a ledger that an earlier release wrote."""
        name = self.kind.replace("pgbouncer", "postgres")
        self.run_script((ROOT / "tests/fixtures" / revision / f"{name}.sql").read_text())

    def run_script(self, script):
        self.has_run_a_script = True
        if self.kind == "sqlite":
            with closing(sqlite3.connect(self.connection["host"])) as database:
                database.executescript(script)
        else:
            for statement in filter(str.strip, script.split(";")):
                self.server.execute(statement, self.connection["schema"])


@pytest.fixture(
    params=["sqlite", "mariadb", pytest.param("postgres", marks=pytest.mark.variant), "pgbouncer"]
)
def database(request, tmp_path):
    """Each kind of database. PgBouncer passes all on to Postgres, so to go there directly is a variant."""
    return Database(request.param, request, tmp_path)


@pytest.fixture
def use_connection(monkeypatch, task_states, no_live_run):
    """Make a Connection this process's ledger, and open it."""
    opened = []

    def use(fields):
        monkeypatch.setenv("AIRFLOW__DELAY__CONN_ID", "ledger")
        monkeypatch.setenv("AIRFLOW_CONN_LEDGER", json.dumps(fields))
        ledger_connection._open.cache_clear()
        opened.append(ledger_connection.open_ledger())
        return opened[-1]

    yield use
    for ledger in opened:
        ledger.engine.dispose()
    ledger_connection._open.cache_clear()


@pytest.fixture(scope="session")
def spare_ledgers():
    """Each server's migrated database from the last test. Making one takes longer than most tests."""
    return {}


@pytest.fixture
def ledger(database, use_connection, spare_ledgers):
    """An empty ledger on each database, which ``DelayHook`` uses too. Its ids may start anywhere."""
    if spare := spare_ledgers.pop(database.kind, None):
        database.connection = spare
    ledger = use_connection(database.connection)
    if not spare:
        migrate(ledger)
    yield ledger
    if database.server and not database.has_run_a_script:
        # As a migration, which has no limit of time: under qemu, MySQL takes minutes for 30,000 rows.
        with ledger.connect(migrating=True) as live:
            for table in metadata.sorted_tables:
                live.execute(table.delete())
        spare_ledgers[database.kind] = database.connection

"""Reaching a ledger, and making its tables."""

import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.airflow_internals.connections import ledger_connection
from airflow_delay_provider.ledger.store import migrations
from airflow_delay_provider.ledger.store.schema import REVISION, VERSION_TABLE, metadata
from devtools.processes import free_port
from tests.support import ROOT, arm

SQL = ROOT / "sql"
DIALECTS = {"sqlite": "sqlite", "mariadb": "mysql", "postgres": "postgresql", "pgbouncer": "postgresql"}
FOREIGN_TABLE = """
CREATE TABLE workflow_delays (
    id INT PRIMARY KEY, workflow_id VARCHAR(255), client_id INT, next_module VARCHAR(255),
    continuation_data TEXT, scheduled_at TIMESTAMP NULL, delay_node_id VARCHAR(255), status VARCHAR(9),
    created_at TIMESTAMP NULL, executed_at TIMESTAMP NULL, error_message TEXT
);
INSERT INTO workflow_delays (id) VALUES (41);
"""


def table_names(ledger):
    with ledger.connect() as live:
        return set(sa.inspect(live).get_table_names())


@pytest.mark.parametrize("release", ["new", "0001", "0002"])
def test_the_migrations_give_the_schema(database, use_connection, release):
    if release != "new":
        database.restore(release)
    migrations.migrate(ledger := use_connection(database.connection))
    scripts = ScriptDirectory(Path(migrations.__file__).parent)
    with ledger.connect() as live:
        context = MigrationContext.configure(
            live, opts={"version_table": VERSION_TABLE, "compare_server_default": True}
        )
        # Alembic cannot compare the NULLS FIRST of this index. The order that it gives has its own test.
        sorted_index = "ix_workflow_delays_by_key" if ledger.kind == "postgresql" else "no index"
        assert [each for each in compare_metadata(context, metadata) if sorted_index not in str(each)] == []
        assert context.get_current_revision() == REVISION == scripts.get_current_head()


@pytest.mark.parametrize("dialect", sorted(set(DIALECTS.values())))
def test_the_sql_files_are_current(dialect):
    assert (SQL / f"{dialect}.sql").read_text() == migrations.ddl(dialect), "Run `make sql`."


def test_tables_made_from_the_sql_files_work_as_they_are(database, use_connection):
    database.run_script((SQL / f"{DIALECTS[database.kind]}.sql").read_text())
    ledger = use_connection(database.connection)
    assert DelayHook().cancel(arm(ledger).id)[0].status == "cancelled"
    assert not migrations.migrate(ledger)


def test_of_migrations_at_once_one_does_the_work_and_airflows_version_is_spared(database, use_connection):
    database.run_script(
        "CREATE TABLE alembic_version (v VARCHAR(9) PRIMARY KEY); INSERT INTO alembic_version VALUES ('a')"
    )
    ledger = use_connection(database.connection)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(migrations.migrate, [ledger] * 4)) == [False, False, False, True]
    assert ledger.read(sa.text("SELECT v FROM alembic_version")) == [("a",)]


@pytest.mark.parametrize(
    "damage",
    ["DROP TABLE workflow_delays_history", "DROP TABLE workflow_delays_history; DROP TABLE " + VERSION_TABLE],
)
def test_migrate_finishes_a_half_made_ledger_and_keeps_its_rows(database, ledger, damage):
    row = arm(ledger)
    database.run_script(damage)
    assert migrations.migrate(ledger)
    assert DelayHook().cancel(row.id)[0].status == "cancelled"


def test_a_missing_table_names_the_command_that_mends_it(database, use_connection):
    with pytest.raises(DelayError, match=r"^MISSING_TABLE: .*`airflow delays migrate`"):
        arm(use_connection(database.connection))


def test_someone_elses_table_is_named_and_never_touched(database, use_connection):
    database.run_script(FOREIGN_TABLE)
    ledger = use_connection(database.connection)
    for operation in (arm, migrations.migrate):
        with pytest.raises(DelayError, match=r"^INVALID_TABLE_STRUCTURE: .*dag_id, run_id.*rename it"):
            operation(ledger)
    assert table_names(ledger) == {"workflow_delays"}
    assert ledger.read(sa.text("SELECT * FROM workflow_delays")) == [(41, *[None] * 10)]


def test_a_newer_releases_ledger_is_refused(database, ledger):
    database.run_script(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(DelayError, match="Upgrade the provider"):
        migrations.migrate(ledger)


@pytest.mark.parametrize("server", ["mariadb", "postgres"])
@pytest.mark.parametrize("fault", ["closed port", "silent port", "wrong login"])
def test_an_unreachable_ledger_is_a_schedule_error_without_secrets(request, use_connection, server, fault):
    fields = {**request.getfixturevalue(server).airflow_connection("db"), "password": "hunter2"}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ports = {
            "closed port": free_port(),
            "silent port": silent.getsockname()[1],
            "wrong login": fields["port"],
        }
        ledger = use_connection({**fields, "port": ports[fault], "login": "nobody"})
        with pytest.raises(DelayError, match=r"^SCHEDULE_ERROR: ") as caught:
            arm(ledger, continuation_data='{"a":"payload"}')
    assert "hunter2" not in str(caught.value)
    assert "payload" not in str(caught.value)


def test_postgres_honours_sslmode(postgres, use_connection):
    fields = {**postgres.airflow_connection("postgres"), "extra": {"sslmode": "require"}}
    with pytest.raises(DelayError, match="SSL"):
        migrations.migrate(use_connection(fields))


@pytest.mark.parametrize(
    ("server", "extra"),
    [("mariadb", {"cursor": "dictcursor", "charset": "latin1"}), ("postgres", {"cursor": "dictcursor"})],
)
def test_extras_meant_for_other_users_of_the_connection_do_no_harm(request, use_connection, server, extra):
    server = request.getfixturevalue(server)
    ledger = use_connection({**server.airflow_connection(server.create_database()), "extra": extra})
    migrations.migrate(ledger)
    assert arm(ledger, key="\N{ROCKET}").key == "\N{ROCKET}"


@pytest.mark.parametrize("fields", [{"conn_type": "http"}, {"conn_type": "sqlite", "host": "relative.db"}])
def test_a_connection_that_is_no_ledger_is_refused(use_connection, fields):
    with pytest.raises(DelayError, match=r"^INVALID_CONNECTION: "):
        use_connection(fields)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AIRFLOW__CORE__EXECUTOR", "CeleryExecutor"),
        ("AIRFLOW__CORE__EXECUTOR", "LocalExecutor, KubernetesExecutor"),
        ("AIRFLOW_IS_K8S_EXECUTOR_POD", "True"),
    ],
)
def test_the_default_file_is_refused_under_a_remote_executor(monkeypatch, tmp_path, name, value):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    monkeypatch.setenv(name, value)
    ledger_connection._open.cache_clear()
    with pytest.raises(DelayError, match=r"^LEDGER_NOT_SHARED: .*conn_id"):
        ledger_connection.open_ledger()
    assert not (tmp_path / "delays.db").exists()


def test_the_default_file_is_made_at_its_first_use_and_only_its_owner_can_read_it(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    ledger = ledger_connection._open.__wrapped__("", 0)
    assert arm(ledger).is_waiting
    assert stat.S_IMODE((tmp_path / "delays.db").stat().st_mode) == 0o600


def test_mysql_needs_no_function_that_its_newer_releases_lack(mariadb, use_connection):
    ledger, statements = use_connection(mariadb.airflow_connection(mariadb.create_database())), []

    def note(*call):
        statements.append(call[2].upper())

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        migrations.migrate(ledger)
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    assert any("GET_LOCK" in statement for statement in statements)
    assert not [statement for statement in statements if "MD5(" in statement or "SHA1(" in statement]

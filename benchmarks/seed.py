"""Filling a ledger quickly, from the database's own series of numbers."""

import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.migrations import migrate
from airflow_delay_provider.ledger.store.model import THROTTLE, Attempt, utcnow
from airflow_delay_provider.ledger.store.options import Options, Rate
from airflow_delay_provider.ledger.store.schema import delays, throttles
from devtools.servers import MariaDB, Postgres, SqlServer

DATABASES = ("SQLite", "Postgres", "MariaDB")
DAGS = 2_500
CLIENTS = 50
USUAL = {"waiting": 30, "executed": 64, "cancelled": 5, "error": 1}

_FROM_NOW = {
    "sqlite": "strftime('%Y-%m-%d %H:%M:%f000', 'now', ({}) || ' seconds')",
    "postgresql": "now() + ({}) * interval '1 second'",
    "mysql": "UTC_TIMESTAMP(6) + INTERVAL ({}) SECOND",
}
_ANALYZE = {"postgresql": "VACUUM ANALYZE", "mysql": "ANALYZE TABLE workflow_delays"}


def _numbers(kind: str, first: int, count: int) -> str:
    """Return a subquery whose column ``n`` counts up from ``first``."""
    last = first + count - 1
    if kind == "postgresql":
        return f"(SELECT generate_series({first}, {last})::bigint AS n)"
    if kind == "sqlite":
        step = f"SELECT n + 1 FROM s WHERE n < {last}"
        return f"(WITH RECURSIVE s(n) AS (SELECT {first} UNION ALL {step}) SELECT n FROM s)"
    # MySQL and MariaDB end a recursion after 1,000 steps, so each decimal place is a table of its ten digits.
    digits = " UNION ALL ".join(f"SELECT {digit} AS digit" for digit in range(10))
    places = range(len(str(count - 1)))
    tables = ", ".join(f"({digits}) AS place{place}" for place in places)
    offset = " + ".join(f"place{place}.digit * {10**place}" for place in places)
    return f"(SELECT {first} + {offset} AS n FROM {tables} ORDER BY n LIMIT {count})"


def new_ledger(server: SqlServer) -> tuple[str, Ledger]:
    """Return the name of a new, migrated database, and its ledger."""
    database = server.create_database()
    ledger = Ledger(server.dialect, lambda: server.connect(database))
    migrate(ledger)
    return database, ledger


@contextmanager
def empty_ledger(kind: str) -> Iterator[tuple[Ledger, dict[str, Any]]]:
    """Give a ledger in one of ``DATABASES``, and the fields of a Connection to it."""
    if kind == "SQLite":
        with tempfile.TemporaryDirectory() as folder:
            ledger = Ledger("sqlite", lambda: sqlite3.connect(f"{folder}/ledger.db", timeout=30))
            migrate(ledger)
            yield ledger, {"conn_type": "sqlite", "host": f"{folder}/ledger.db"}
    else:
        with Postgres() if kind == "Postgres" else MariaDB() as server:
            database, ledger = new_ledger(server)
            yield ledger, server.airflow_connection(database)
            ledger.engine.dispose()


def seed(
    ledger: Ledger,
    rows: int,
    *,
    percent: Mapping[str, int] | None = None,
    target_dag_id: str | None = None,
    first_due: timedelta = timedelta(days=1),
    spread: timedelta = timedelta(days=30),
    with_history: bool = False,
    key: str | None = None,
    throttle: tuple[str, Rate] | None = None,
) -> None:
    """Add rows whose keys go on from the last, as ``customer/1`` and up. Pauses are of ``DAGS`` DAGs.

    :param percent: The share of each status, adding up to 100. Default: all are waiting.
    :param target_dag_id: Makes the rows delayed runs of this DAG, which the DAG ``nightly`` has scheduled.
    :param first_due: Waiting rows fall due from this far ahead, over ``spread``. The others lie as far back.
    :param key: Gives all rows this one key, as runs of client 0 that were scheduled from outside Airflow.
    :param throttle: The name and rate of a new throttle, which has set all the rows aside. Make them due.
    """
    shares, cases = 0, []
    for status, share in (percent or {"waiting": 100}).items():
        cases.append(f"WHEN MOD(n, 100) < {(shares := shares + share)} THEN '{status}'")
    if shares != 100:
        raise ValueError(f"The shares {percent} do not add up to 100.")

    def joined(*parts: str) -> str:
        return f"CONCAT({', '.join(parts)})" if ledger.kind == "mysql" else f"({' || '.join(parts)})"

    last = ledger.read(sa.select(sa.func.max(delays.c.id)))[0][0] or 0
    # A prime divisor, so that a DAG or a client has rows of every status.
    dag = "'nightly'" if target_dag_id else joined("'seeded_'", f"(n % 100003 % {DAGS})")
    distance = f"{first_due.total_seconds()} + (n - {last}) * {spread.total_seconds() / rows:.9f}"
    numbered = f"""
        SELECT n, {dag} AS dag, CASE {" ".join(cases)} END AS state, {distance} AS distance
        FROM {_numbers(ledger.kind, last + 1, rows)} AS numbers"""
    due = _FROM_NOW[ledger.kind].format("CASE WHEN state = 'waiting' THEN distance ELSE -distance END")
    created = _FROM_NOW[ledger.kind].format("-86400 - ABS(distance)")
    options = Options(delay_amount=1, delay_unit="days", on_signal=None if target_dag_id else "proceed")
    if throttle:
        options = options.but(rate=throttle[1])
    owner = Attempt(
        "", "", "", -1, "00000000-0000-7000-8000-000000000000", 1, 3, utcnow() - 60 * timedelta(days=1)
    ).owner
    columns = {
        "workflow_id": joined("dag", "'/run_'", "(1000000000 + n)"),
        "delay_node_id": "'wait'",
        "client_id": f"MOD(MOD(n, 1009), {CLIENTS})",
        "next_module": "''",
        "continuation_data": joined("""'{"template":"follow-up","customer": '""", "n", "'}'"),
        "status": "state",
        "created_at": created,
        "scheduled_at": due,
        "executed_at": f"CASE WHEN state = 'executed' THEN {due} END",
        "closed_at": f"CASE WHEN state <> 'waiting' THEN {due} END",
        "dag_id": "dag",
        "run_id": joined("'run_'", "(1000000000 + n)"),
        "task_id": "'wait'",
        "map_index": "-1",
        "delay_key": joined("'customer/'", "n"),
        "kind": "'run'" if target_dag_id else "'pause'",
        "options": f"'{options.dump()}'".replace(":", "\\:"),
        "owner": f"'{owner.dump()}'".replace(":", "\\:"),
    }
    if target_dag_id:
        token = joined(f"'{'0' * 22}'", "(1000000000 + n)")
        columns |= {"target_dag_id": f"'{target_dag_id}'", "token": token, "stated_at": due}
    if key:
        outsider = {"dag_id": f"'{target_dag_id}'", "task_id": "''", "client_id": "0"}
        columns |= outsider | {"delay_key": f"'{key}'"}
    if throttle:
        columns |= {"throttle": f"'{throttle[0]}'", "set_aside_by": str(THROTTLE)}
    statements = [
        f"INSERT INTO workflow_delays ({', '.join(columns)}) "
        f"SELECT {', '.join(columns.values())} FROM ({numbered}) AS numbered"
    ]
    if with_history:
        statements.append(
            "INSERT INTO workflow_delays_history (delay_id, action, actor, happened_at, new_scheduled_at) "
            "SELECT id, 'armed', workflow_id, created_at, scheduled_at "
            f"FROM workflow_delays WHERE id > {last}"
        )
    # As a migration, which has no limit of time.
    with ledger.connect(migrating=True) as connection:
        if ledger.kind == "sqlite":
            connection.exec_driver_sql("PRAGMA cache_size = -500000")
        for statement in statements:
            connection.execute(sa.text(statement))
        if throttle:
            connection.execute(throttles.insert().values(name=throttle[0], rate=throttle[1]))
    refresh_statistics(ledger)


def seed_backlog(ledger: Ledger, rows: int) -> None:
    """Add delayed runs that came due yesterday, and wait in the throttle ``mail``, at 2 a minute."""
    mail, day = ("mail", Rate(limit=2, per=timedelta(minutes=1))), timedelta(days=1)
    seed(ledger, rows, target_dag_id="remind", first_due=-day, spread=day / 2, throttle=mail)


def refresh_statistics(ledger: Ledger) -> None:
    """Do now what a server soon would by itself. SQLite would not."""
    if ledger.kind in _ANALYZE:
        with ledger.connect(migrating=True) as connection:
            connection.exec_driver_sql(_ANALYZE[ledger.kind])

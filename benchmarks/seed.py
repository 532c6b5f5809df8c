"""Filling a MariaDB ledger quickly, from the server's own table of numbers."""

from collections.abc import Mapping
from datetime import timedelta

from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.migrations import migrate
from devtools.servers import MariaDB

DAGS = 20
CLIENTS = 50


def new_ledger(server: MariaDB) -> tuple[str, Ledger]:
    """Return the name of a new, migrated database, and its ledger."""
    database = server.create_database()
    ledger = Ledger(server.dialect, lambda: server.connect(database))
    migrate(ledger)
    return database, ledger


def seed(
    ledger: Ledger,
    rows: int,
    *,
    percent: Mapping[str, int] | None = None,
    target_dag_id: str | None = None,
    first_due: timedelta = timedelta(days=1),
    spread: timedelta = timedelta(days=30),
) -> None:
    """Write rows, without history, with the keys ``customer/1`` and up. Call it once for a ledger.

    :param percent: The share of each status, adding up to 100. Default: all are waiting.
    :param target_dag_id: Makes the rows delayed runs of this DAG.
    :param first_due: Waiting rows fall due from this far ahead, over ``spread``. The others lie as far back.
    """
    statuses = [status for status, share in (percent or {"waiting": 100}).items() for _ in range(share)]
    if len(statuses) != 100:
        raise ValueError(f"The shares {percent} do not add up to 100.")
    numbered = f"""
        SELECT seq, CONCAT('seeded_', (seq DIV 100) MOD {DAGS}) AS dag,
            CONCAT('run_', LPAD(seq, 9, 0)) AS run,
            ELT(1 + seq MOD 100, {", ".join(["%s"] * 100)}) AS state,
            {int(first_due.total_seconds())} + seq * {spread.total_seconds()} / {rows} AS distance
        FROM seq_1_to_{rows}"""
    due = "UTC_TIMESTAMP(6) + INTERVAL IF(state = 'waiting', distance, -distance) SECOND"
    created = f"LEAST({due}, UTC_TIMESTAMP(6)) - INTERVAL 1 DAY"
    columns = {
        "workflow_id": "CONCAT(dag, '/', run)",
        "delay_node_id": "'wait'",
        "client_id": f"(seq DIV 7) MOD {CLIENTS}",
        "next_module": "''",
        "continuation_data": "JSON_OBJECT('customer', seq, 'template', 'follow-up')",
        "status": "state",
        "created_at": created,
        "scheduled_at": due,
        "executed_at": f"IF(state = 'executed', {due}, NULL)",
        "closed_at": f"IF(state = 'waiting', NULL, {due})",
        "dag_id": "dag",
        "run_id": "run",
        "task_id": "'wait'",
        "map_index": "-1",
        "delay_key": "CONCAT('customer/', seq)",
        "delay_amount": "1",
        "delay_unit": "'days'",
        "ti_id": "'00000000-0000-7000-8000-000000000000'",
        "try_number": "1",
        "max_tries": "3",
        "run_after": created,
        "target_dag_id": "%s",
        "token": "MD5(seq)" if target_dag_id else "NULL",
    }
    with ledger.connect() as connection:
        # A million rows can take longer than a Connection's read timeout: pass a ledger from `new_ledger`.
        connection.exec_driver_sql(
            f"INSERT INTO workflow_delays ({', '.join(columns)}) "
            f"SELECT {', '.join(columns.values())} FROM ({numbered}) AS numbered",
            (target_dag_id, *statuses),
        )
        connection.exec_driver_sql("ANALYZE TABLE workflow_delays")

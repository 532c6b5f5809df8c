"""Turning one parked run into thousands by SQL, for ``Rig.park_copies``. Workers would take a second each.

Each copy has a number, which is the id of its run, of its trigger and of its row in the ledger. The number
also ends its run id, and the id of its task ``wait``.
"""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from cryptography.fernet import Fernet

from airflow_delay_provider.ledger.store.database import Ledger
from benchmarks.seed import refresh_statistics

# Far from the ids that Airflow and the ledger have given out, and will.
_FIRST_NUMBER = 1_000_000
_TI_ID_PREFIX = "00000000-0000-7000-8000-"
_TI_ID_IN_POSTGRES = f"('{_TI_ID_PREFIX}' || LPAD(n::text, 12, '0'))::uuid"


def numbers(count: int) -> range:
    return range(_FIRST_NUMBER, _FIRST_NUMBER + count)


def _insert_copies(
    connection: sa.Connection, table: str, original: str, changes: Mapping[str, str], copies: range
) -> None:
    """Copy the rows that meet the condition ``original``. In ``changes``, ``n`` is a copy's number."""
    names = [column["name"] for column in sa.inspect(connection).get_columns(table)]
    values = [changes.get(name, name) for name in names]
    connection.exec_driver_sql(
        f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(values)} "
        f"FROM {table}, generate_series({copies[0]}, {copies[-1]}) AS n WHERE {original}"
    )
    # Or each foreign key is checked by a plan that was made for a table of one row.
    connection.exec_driver_sql(f"ANALYZE {table}")


def copy_run(connection: sa.Connection, wait: Any, copies: range) -> None:
    """Copy a run with its tasks, their XComs and its trigger. ``wait`` is the row of its deferred task."""
    connection.exec_driver_sql(f"DELETE FROM trigger WHERE id >= {_FIRST_NUMBER}")
    of_the_run = f"run_id = '{wait.run_id}'"
    run = {"id": "n", "run_id": "run_id || n", "last_scheduling_decision": "updated_at"}
    _insert_copies(connection, "dag_run", of_the_run, run, copies)
    trigger = {"id": "n", "triggerer_id": "NULL", "queue": "NULL"}
    _insert_copies(connection, "trigger", f"id = {wait.trigger_id}", trigger, copies)
    tasks = {
        "id": f"CASE WHEN task_id = 'wait' THEN {_TI_ID_IN_POSTGRES} ELSE gen_random_uuid() END",
        "run_id": "run_id || n",
        "trigger_id": "CASE WHEN task_id = 'wait' THEN n END",
    }
    _insert_copies(connection, "task_instance", of_the_run, tasks, copies)
    # The keeper sends a task that has lost its XComs to a worker.
    xcoms = {"id": "gen_random_uuid()", "task_instance_id": _TI_ID_IN_POSTGRES}
    _insert_copies(connection, "xcom_v2", f"task_instance_id = '{wait.id}'", xcoms, copies)


def give_own_delays(
    connection: sa.Connection, fernet: Fernet, kwargs: Mapping[str, Any], copies: range, deadline: datetime
) -> None:
    """Point each copied trigger at its own row of the ledger. ``kwargs`` are the original trigger's."""

    def stored_kwargs(number: int) -> str:
        own = {"delay_id": number, "ti_id": f"{_TI_ID_PREFIX}{number:012}"}
        text = json.dumps({**kwargs, **own, "scheduled_at": deadline.isoformat()})
        return fernet.encrypt(text.encode()).decode()

    connection.execute(
        sa.text("""UPDATE trigger SET kwargs = own.kwargs
            FROM unnest(CAST(:ids AS int[]), CAST(:kwargs AS text[])) AS own(id, kwargs)
            WHERE trigger.id = own.id"""),
        {"ids": list(copies), "kwargs": [stored_kwargs(number) for number in copies]},
    )
    connection.execute(
        sa.text("UPDATE task_instance SET trigger_timeout = :watchdog_at WHERE trigger_id >= :first"),
        {"watchdog_at": deadline + timedelta(seconds=30), "first": copies[0]},
    )


def copy_delay(ledger: Ledger, wait: Any, copies: range, deadline: datetime) -> None:
    """Copy the task's row in a ledger on MariaDB, where ``seq`` is a copy's number."""

    def copied(column: Any) -> str:
        name = column["name"]
        if not isinstance(column["type"], sa.String):
            return {"id": "seq", "scheduled_at": f"'{deadline.replace(tzinfo=None)}'"}.get(name, name)
        with_own_run = f"REPLACE({name}, '{wait.run_id}', CONCAT('{wait.run_id}', seq))"
        return f"REPLACE({with_own_run}, '{wait.id}', CONCAT('{_TI_ID_PREFIX}', LPAD(seq, 12, '0')))"

    with ledger.connect(migrating=True) as connection:
        columns = sa.inspect(connection).get_columns("workflow_delays")
        connection.exec_driver_sql(
            f"INSERT INTO workflow_delays ({', '.join(column['name'] for column in columns)}) "
            f"SELECT {', '.join(map(copied, columns))} "
            f"FROM workflow_delays, seq_{copies[0]}_to_{copies[-1]} WHERE run_id = '{wait.run_id}'"
        )
    refresh_statistics(ledger)

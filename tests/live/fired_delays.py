"""Looking at fired delays and their work, and holding that work up with a pool."""

from datetime import datetime

from airflow.utils.db import DBLocks

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.service import views
from devtools.airflow import Run
from devtools.processes import wait_until
from tests.support import ids


def set_slots(airflow, pool, slots):
    airflow.api.post("/api/v2/pools", json={"name": pool, "slots": slots})
    # On psycopg 3, Airflow's scheduler crashes when it meets a locked pool, so take its own lock first.
    airflow.sql(
        "UPDATE slot_pool SET slots = :slots FROM pg_advisory_xact_lock(:lock) WHERE pool = :pool",
        pool=pool,
        slots=slots,
        lock=DBLocks.SCHEDULER_CRITICAL_SECTION.value,
    )


def reload(airflow, row):
    return queries.get(airflow.ledger, row.id)


def run_of(airflow, row):
    return Run(airflow, row.target_dag_id, row.target_run_id)


def cancel(airflow, *rows):
    """Cancel over REST, and return the ids of the delays that it stopped."""
    return sorted(each["id"] for each in airflow.steer("/delays/cancel", ids=ids(rows))["delays"])


def await_rows(airflow, rows, what, is_done):
    wait_until(lambda: all(map(is_done, queries.get_many(airflow.ledger, ids(rows)))), what)


def assert_started_once(airflow, *rows):
    for row in rows:
        wait_until(
            lambda row=row: reload(airflow, row).status == "executed", f"delay {row.id} to be executed"
        )
        row, run = reload(airflow, row), run_of(airflow, row)
        assert run.await_end() == "success"
        (record,) = airflow.records(run)
        assert record["value"] == row.output(queries.data_of(airflow.ledger, [row.id])[row.id])
        assert datetime.fromisoformat(run.info()["logical_date"]) >= row.scheduled_at


def assert_ran_once(airflow, run, row):
    assert run.await_end() == "success"
    (record,) = airflow.records(run)
    row = reload(airflow, row)
    assert row.executed_at <= row.started_at <= record["at"]
    return record["at"]


def view(airflow, row):
    return next(views.of_delays(airflow.ledger, [reload(airflow, row)]))


def await_stall(airflow, row, cause):
    def has_stalled():
        return (shown := view(airflow, row))["stalled"] and cause in shown["waiting_because"]

    wait_until(has_stalled, f"delay {row.id} to stall with: {cause}", 45)


def fired(airflow, run):
    return wait_until(lambda: [row for row in airflow.rows(run) if row.executed_at], "the firing")[0]

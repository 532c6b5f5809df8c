"""What the tests of the REST API and of the page share."""

from contextlib import contextmanager

from airflow_delay_provider.ledger.lifecycle import delayed_runs, following
from airflow_delay_provider.ledger.store.database import atomic
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.schema import delays
from tests.support import HOUR, arm, attempt, fire, lease, request_for


def insert_many(ledger, count, prefix, **changes):
    """Write delayed runs whose keys start with ``prefix``, faster than their tasks would."""
    by, request = attempt(run_id=prefix), request_for(target_dag_id="remind", **changes)
    rows = [
        by._replace(map_index=n).columns() | request._replace(key=f"{prefix}/{n}").columns()
        for n in range(count)
    ]
    with ledger.connect() as connection, atomic(connection):
        connection.execute(delays.insert(), rows)


def failed_run(ledger, key):
    row = arm(ledger, seconds=-1, key=key, target_dag_id="remind")
    delayed_runs.release(ledger, lease(ledger, row), utcnow(), "The conf was refused.")
    return row


def stalled_pause(ledger, by=None, **changes):
    row = fire(ledger, arm(ledger, by, seconds=-600, **changes))
    following.go_on(ledger, {row: following.Look(at=utcnow() + HOUR, cause="The pool mail is full.")})
    return row


@contextmanager
def outage(ledger):
    with ledger.connect() as connection:
        connection.exec_driver_sql("ALTER TABLE workflow_delays RENAME TO away")
        try:
            yield
        finally:
            connection.exec_driver_sql("ALTER TABLE away RENAME TO workflow_delays")


def problem(response):
    return response.status_code, response.json()["code"]


def ids(response):
    return [delay["id"] for delay in response.raise_for_status().json()["delays"]]

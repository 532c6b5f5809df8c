"""What the tests of the REST API and of the page share."""

from airflow_delay_provider.ledger.arming import new_columns
from airflow_delay_provider.ledger.database import atomic
from airflow_delay_provider.ledger.schema import delays
from tests.support import attempt, request_for


def insert_many(ledger, count, prefix, **changes):
    """Write delayed runs whose keys start with ``prefix``, faster than their tasks would."""
    by, request = attempt(run_id=prefix), request_for(target_dag_id="remind", **changes)
    rows = [
        new_columns(by._replace(map_index=n), request._replace(key=f"{prefix}/{n}")) for n in range(count)
    ]
    with ledger.connect() as connection, atomic(connection):
        connection.execute(delays.insert(), rows)


def problem(response):
    return response.status_code, response.json()["code"]


def ids(response):
    return [delay["id"] for delay in response.raise_for_status().json()["delays"]]

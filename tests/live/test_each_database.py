"""The main job, with the ledger on each database and a single worker slot."""

import pytest

from tests.live.main_job import assert_a_run_pauses_and_resumes_with_its_data


@pytest.mark.variant
@pytest.mark.parametrize("kind", ["sqlite", "mariadb", "postgres"])
def test_a_run_pauses_without_a_worker_and_resumes_with_its_data(install, request, kind):
    server = None if kind == "sqlite" else request.getfixturevalue(kind)
    ledger = server and server.airflow_connection(server.create_database())
    with install("plain.py", "bystander.py", ledger=ledger, settings={"core.parallelism": 1}) as airflow:
        if not server:
            (airflow.home / "delays.db").unlink()
        airflow.start()
        parked = airflow.park(amount=1, unit="days")
        assert airflow.trigger("bystander").await_end() == "success"
        assert_a_run_pauses_and_resumes_with_its_data(airflow)
        assert airflow.row(parked).is_waiting

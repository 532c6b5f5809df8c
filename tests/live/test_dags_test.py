"""``airflow dags test``, which runs a whole DAG in one process."""

import pytest

# It starts no component of Airflow, so it need not wait its turn among the live tests.
pytestmark = pytest.mark.xdist_group("others")


def test_it_runs_a_delay_with_a_stored_connection(install, tmp_path):
    with install("shapes.py", settings={"delay.conn_id": "stored"}) as airflow:
        airflow.sql(
            "INSERT INTO connection (conn_id, conn_type, host, is_encrypted, is_extra_encrypted) "
            "VALUES ('stored', 'sqlite', :path, false, false)",
            path=str(tmp_path / "stored.db"),
        )
        airflow.cli("delays", "migrate")
        output = airflow.cli("dags", "test", "branch").stdout
        states = dict(airflow.sql("SELECT task_id, state FROM task_instance"))
    assert states == {"wait": "success", "chosen": "success", "join": "success", "other": "skipped"}
    assert "reached its deadline" in output

"""The main job, with the ledger on each database and a single worker slot."""

import stat

import pytest

from airflow_delay_provider.ledger.store.model import iso


@pytest.mark.parametrize(
    "kind", ["sqlite", *(pytest.param(each, marks=pytest.mark.variant) for each in ("mariadb", "postgres"))]
)
def test_a_run_pauses_without_a_worker_and_resumes_with_its_data(install, request, kind):
    server = None if kind == "sqlite" else request.getfixturevalue(kind)
    ledger = server and server.airflow_connection(server.create_database())
    with install("plain.py", "bystander.py", ledger=ledger, settings={"core.parallelism": 1}) as airflow:
        if not server:
            (airflow.home / "delays.db").unlink()
            airflow.ledger.engine.dispose()
        airflow.start()
        airflow.await_dag("bystander")
        run = airflow.park(amount=6)
        row = airflow.row(run)
        assert row.status == "waiting"
        assert (row.workflow_id, row.delay_node_id) == (f"plain/{run.run_id}", "wait")
        assert (row.scheduled_at - row.created_at).total_seconds() == 6
        info = {"scheduledAt": iso(row.scheduled_at), "delayAmount": 6, "delayUnit": "seconds"}
        assert run.xcom("wait", "delay") == {
            "nextModule": None,
            "_stopflowprocess": True,
            "_meta_": {
                "delayScheduled": True,
                "executeAt": iso(row.scheduled_at),
                "jobName": f"delay_plain/{run.run_id}_wait",
            },
            "data": {"run": run.run_id, "delayInfo": {**info, "status": "scheduled"}},
        }

        parked = airflow.park(amount=1, unit="days")
        assert airflow.trigger("bystander").await_end() == "success"
        airflow.assert_resumed_once(run)

        assert airflow.row(parked).is_waiting
        assert airflow.records(run)[0]["value"] == {"run": run.run_id, "delayInfo": info}
        assert len(airflow.records(run, "launch")) == 1
        assert f"Delay {row.id} resumes at {iso(row.scheduled_at)}, in " in run.log("wait")
        if not server:
            assert stat.S_IMODE((airflow.home / "delays.db").stat().st_mode) == 0o600

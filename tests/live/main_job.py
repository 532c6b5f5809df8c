"""The plainest delay from end to end, in the DAG ``plain``, for the tests of several set-ups."""

from airflow_delay_provider.ledger.store.model import iso


def assert_a_run_pauses_and_resumes_with_its_data(airflow):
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

    airflow.assert_resumed_once(run)
    assert airflow.records(run)[0]["value"] == {"run": run.run_id, "delayInfo": info}
    assert len(airflow.records(run, "launch")) == 1
    assert f"Delay {row.id} resumes at {iso(row.scheduled_at)}, in " in run.log("wait")

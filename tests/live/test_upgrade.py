"""Delays that wait in an earlier release end in this one: once, on time, with their data and history."""

import json
import subprocess

import pytest

from airflow_delay_provider.ledger.reading import queries
from devtools.airflow import COMPONENTS, Run
from tests.live.installation import DAGS
from tests.support import ROOT

GATES = """
from airflow.sdk import DAG
from recording import after
from airflow_delay_provider import DelayOperator

with DAG("gates"):
    wait = DelayOperator(task_id="wait", duration="1h", key="{{ run_id }}", on_signal="refund")
    wait >> [after.override(task_id="refund")(wait.output["signal"]), after.override(task_id="escalate")()]
"""
# Run by the old code, with everything else stopped: what people, its trigger and its keeper had done.
LEAVE_BEHIND = """
from datetime import timedelta
from airflow_delay_provider import DelayHook
from airflow_delay_provider.ledger import firing, schema, {leasing} as leasing
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.runtime.connection import open_ledger

assert schema.REVISION == "{revision}"
hook, grace = DelayHook("ana"), timedelta(seconds=30)
rows = dict((row.run_id, row) for row in hook.list())
hook.reschedule(rows["moved"].id, duration="15s", request_id="move")
hook.reschedule(rows["pending"].id, duration="15s")
hook.cancel(rows["cancelled"].id, reason="They replied")
hook.signal(key="signalled", data=dict(by="ana"))
assert firing.fire(open_ledger(), [firing.Claim.of(*hook.resume(rows["fired"].id))], utcnow(), grace)
assert leasing.lease(open_ledger(), hook.resume(rows["leased"].id), utcnow(), grace, 1)[0]
"""


@pytest.mark.parametrize(
    ("commit", "revision", "leasing"),
    [
        pytest.param("e144660", "0003", "delayed_runs", id="0.3.0"),
        pytest.param("ff4741b", "0002", "firing", id="0.2.0", marks=pytest.mark.variant),
    ],
)
def test_an_airflow_is_upgraded_with_delays_in_every_state(
    install, mariadb, tmp_path, commit, revision, leasing
):
    archive = subprocess.check_output(["git", "archive", commit, "airflow_delay_provider"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    # Airflow goes by the entry points of the installed release, and one of them names this module.
    (tmp_path / "airflow_delay_provider/policy.py").touch()
    ledger = mariadb.airflow_connection(mariadb.create_database())
    with install("plain.py", "handoff.py", ledger=ledger, migrated=False) as airflow:
        (airflow.dags / "gates.py").write_text(GATES)
        airflow.configure({"PYTHONPATH": f"{tmp_path}:{DAGS / 'lib'}"})
        airflow.start()
        airflow.keeper()
        runs = {
            name: airflow.trigger("plain", {"amount": 3600}, name) for name in ("moved", "cancelled", "fired")
        }
        signalled, edited = (airflow.trigger("gates", run_id=name) for name in ("signalled", "edited"))
        handed = {name: airflow.trigger("hand_off", {"amount": 3600}, name) for name in ("pending", "leased")}
        assert [run.await_end() for run in handed.values()] == ["success"] * 2
        runs["waiting"] = airflow.trigger("plain", {"amount": 18}, "waiting")
        for run in (*runs.values(), signalled, edited):
            run.await_task("wait", "deferred")
        airflow.kill(*COMPONENTS)
        script = LEAVE_BEHIND.format(revision=revision, leasing=leasing)
        subprocess.run([airflow.python, "-c", script], env=airflow.env, cwd=airflow.home, check=True)
        query = "SELECT run_id, scheduled_at FROM workflow_delays WHERE dag_id <> 'gates'"
        deadlines = dict(mariadb.execute(query, ledger["schema"]))

        airflow.configure({"PYTHONPATH": DAGS / "lib"})
        airflow.start(*COMPONENTS)
        assert signalled.await_end() == "success"
        assert [record["value"] for record in airflow.records(signalled, "refund")] == [{"by": "ana"}]
        assert airflow.steer(
            f"/delays/{airflow.row(runs['moved']).id}/reschedule", duration="15s", request_id="move"
        )["repeat"]

        # Its task announced its skips under the old release, and under the old name.
        (airflow.dags / "gates.py").write_text(GATES.replace('"refund"', '"issue_refund"'))
        airflow.reparse("gates")
        airflow.act("resume", edited)
        assert edited.await_end() == "success"
        assert [len(airflow.records(edited, name)) for name in ("escalate", "refund", "issue_refund")] == [
            1,
            0,
            0,
        ]

        cancelled = runs.pop("cancelled")
        cancelled.await_end()
        assert (cancelled.states()["wait"], airflow.records(cancelled)) == ("skipped", [])
        for run in runs.values():
            airflow.assert_resumed_once(run)
        for run in handed.values():
            row = airflow.await_status(run, "executed")
            started = Run(airflow, "target", row.target_run_id)
            assert started.await_end() == "success"
            (record,) = airflow.records(started)
            assert record["value"] == row.output(json.dumps({"run": run.run_id}))
            assert record["at"] >= row.scheduled_at
        assert airflow.call("GET", "/dags/target/dagRuns")["total_entries"] == 2
        rows = {name: airflow.row(run) for name, run in {**runs, **handed, "cancelled": cancelled}.items()}
        assert {name: row.scheduled_at.replace(tzinfo=None) for name, row in rows.items()} == deadlines
        assert {name: airflow.actions(row)[1:] for name, row in rows.items()} == {
            "waiting": [],
            "moved": ["moved"],
            "cancelled": ["cancelled"],
            "fired": ["resumed"],
            "pending": ["moved"],
            "leased": ["resumed"],
        }
        event = queries.history_of(airflow.ledger, rows["cancelled"].id)[-1]
        assert (event.actor, event.reason) == ("ana", "They replied")

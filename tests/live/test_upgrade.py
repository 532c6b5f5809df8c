"""Delays that wait in release 0.1.0 end in this one: once, on time, with their data and history."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

from airflow_delay_provider.ledger import queries
from devtools.airflow import COMPONENTS, Run
from tests.live.conftest import DAGS
from tests.support import ROOT

RELEASE = "1e0283f"
# Run by the old code, with everything else stopped: what people, its monitor and its dispatcher had done.
LEAVE_BEHIND = """
import sys
from datetime import timedelta
from airflow_delay_provider import DelayHook, __version__
from airflow_delay_provider.hooks.connection import open_ledger
from airflow_delay_provider.ledger import firing, leases
from airflow_delay_provider.ledger.model import utcnow

assert __version__ == "0.1.0"
hook, rows = DelayHook("ana"), {row.run_id: row for row in DelayHook().list()}
hook.reschedule(rows["moved"].id, delay_amount=20, delay_unit="seconds")
hook.reschedule(rows["pending"].id, delay_amount=20, delay_unit="seconds")
hook.cancel(rows["cancelled"].id, reason="They replied")
for name in ("stamped", "stamped_and_cleared"):
    assert firing.stamp(open_ledger(), hook.resume(rows[name].id)[0], utcnow())
assert leases.take(open_ledger(), hook.resume(rows["leased"].id), utcnow())
"""


def test_an_airflow_is_upgraded_with_delays_in_every_state(install, mariadb, tmp_path):
    archive = subprocess.check_output(["git", "archive", RELEASE, "airflow_delay_provider", "dags"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as release:
        release.extractall(tmp_path, filter="data")
    ledger = mariadb.airflow_connection(mariadb.create_database())
    with install("plain.py", "handoff.py", ledger=ledger, migrated=False) as airflow:
        dispatcher = shutil.copy(tmp_path / "dags/delay_dispatcher.py", airflow.dags)
        airflow.configure({"PYTHONPATH": f"{tmp_path}:{DAGS / 'lib'}"})
        airflow.cli("delays", "migrate")
        airflow.start()
        airflow.await_dag("delay_dispatcher")
        names = ("moved", "cancelled", "stamped", "stamped_and_cleared")
        runs = {name: airflow.trigger("plain", {"amount": 3600}, name) for name in names}
        handed = {name: airflow.trigger("hand_off", {"amount": 3600}, name) for name in ("pending", "leased")}
        assert [run.await_end() for run in handed.values()] == ["success"] * 2
        runs["waiting"] = airflow.trigger("plain", {"amount": 30}, "waiting")
        for run in runs.values():
            run.await_task("wait", "deferred")
        airflow.kill("scheduler", "triggerer", "dag-processor")
        subprocess.run([airflow.python, "-c", LEAVE_BEHIND], env=airflow.env, cwd=airflow.home, check=True)
        runs["stamped_and_cleared"].clear("wait")
        airflow.kill("api-server")
        deadlines = dict(
            mariadb.execute("SELECT run_id, scheduled_at FROM workflow_delays", ledger["schema"])
        )

        Path(dispatcher).unlink()
        airflow.configure({"PYTHONPATH": DAGS / "lib"})
        airflow.start(*COMPONENTS)
        airflow.keeper()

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
            "stamped": ["resumed"],
            "stamped_and_cleared": ["resumed", "replaced"],
            "pending": ["moved"],
            "leased": ["resumed"],
        }
        event = queries.history_of(airflow.ledger, rows["cancelled"].id)[-1]
        assert (event.actor, event.reason) == ("ana", "They replied")

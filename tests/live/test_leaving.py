"""The steps for removing the provider: what waits goes on without it, once, and not early."""

import json
import subprocess
import sys
import sysconfig
from datetime import timedelta
from pathlib import Path

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import utcnow
from devtools.airflow import COMPONENTS, Run
from devtools.processes import wait_until
from tests.support import arm, steer

SECOND = timedelta(seconds=1)


def python_without_the_provider(folder):
    """Make an environment that links to all of this one's packages but ours."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "airflow_delay_provider" not in package.name:
            (packages / package.name).symlink_to(package)
    python = folder / "bin/python"
    attempt = subprocess.run([python, "-c", "import airflow_delay_provider"], cwd=folder, capture_output=True)
    assert b"ModuleNotFoundError" in attempt.stderr
    return python


def hand_over(airflow, *flags):
    """Return the delays that had to stay, each with the reason."""
    result = airflow.cli("delays", "hand-over", "--output", "json", *flags, check=False)
    assert "must stay" in result.stderr, result.stderr
    stayed = {each["id"]: each["why"] for each in json.loads(result.stdout)}
    assert result.returncode == bool(stayed)
    return stayed


def test_waiting_runs_and_delayed_runs_go_on_after_the_provider_is_removed(install, tmp_path):
    with install("leaving.py") as airflow:
        airflow.start()
        plain, held, far = airflow.park_all("leaves", {}, {}, {})
        signalled = airflow.park("leaves_its_signal")
        shelved = "SELECT 1 FROM trigger WHERE queue LIKE 'delay-shelf:%'"
        wait_until(lambda: len(airflow.sql(shelved)) == 4, "the triggers to be shelved")

        # Long enough for two commands, a parse and a restart. The test holds however long these take.
        deadline = utcnow() + 20 * SECOND
        airflow.steer("/holds", key_prefix=held.run_id, until=(deadline + 3 * SECOND).isoformat())
        moved = [airflow.move(airflow.row(run), deadline) for run in (plain, held)]
        reminders = [
            arm(airflow.ledger, target_dag_id="stays_a_target", continuation_data=json.dumps({"name": name}))
            for name in ("ana", "bo")
        ]
        steer(airflow.ledger, "reschedule", *reminders, to=deadline)
        wait_until(
            lambda: not any(queries.get(airflow.ledger, row.id).unseen_since for row in moved), "the move"
        )
        for run in (plain, held):
            run.await_task("wait", "deferred")

        stayed = hand_over(airflow, "--yes")
        assert list(stayed) == [airflow.row(signalled).id]
        assert "Replace it by a sensor" in stayed[airflow.row(signalled).id]
        airflow.edit_dag_file("leaving.py", "HAS_LEFT = False", "HAS_LEFT = True")
        airflow.reparse("leaves")
        versions = "SELECT 1 FROM dag_version WHERE dag_id = 'leaves_its_signal'"
        wait_until(lambda: len(airflow.sql(versions)) == 2, "the parse")
        assert hand_over(airflow, "--yes") == {}

        airflow.kill(*COMPONENTS)
        airflow.python = python_without_the_provider(tmp_path / "venv")
        airflow.start()
        assert "keeper" not in airflow.api.get("/delays/api/v1/health").text

        targets = [Run(airflow, row.target_dag_id, row.target_run_id) for row in reminders]
        for run in (plain, held, *targets):
            assert run.await_end() == "success"
            (record,) = airflow.records(run)
            assert record["at"] >= (deadline + 3 * SECOND if run is held else deadline)
        assert [airflow.records(run)[0]["value"] for run in targets] == ["ana", "bo"]
        assert [run.states()["wait"] for run in (far, signalled)] == ["deferred"] * 2
        triggers = airflow.sql("SELECT classpath, queue FROM trigger")
        assert [(classpath.rpartition(".")[2], queue) for classpath, queue in triggers] == [
            ("DateTimeTrigger", None)
        ] * 2

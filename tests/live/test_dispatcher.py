"""Each arming of a delayed run starts exactly one run, whatever breaks."""

import json
import shutil
import time
from datetime import datetime, timedelta

import pytest

from airflow_delay_provider.ledger import queries, steering
from airflow_delay_provider.ledger.model import utcnow
from devtools.airflow import Run
from devtools.processes import wait_until
from tests.live.conftest import DAGS
from tests.support import arm


@pytest.fixture(scope="module")
def airflow(install, mariadb):
    ledger = mariadb.airflow_connection(mariadb.create_database())
    settings = {"dag_processor.refresh_interval": 3, "core.parallelism": 6}
    with install("handoff.py", ledger=ledger, settings=settings) as airflow:
        airflow.start()
        airflow.await_dag("target")
        yield airflow


def schedule(airflow, seconds, target="target", **data):
    return arm(airflow.ledger, seconds=seconds, target_dag_id=target, continuation_data=json.dumps(data))


def reload(airflow, row):
    return queries.get(airflow.ledger, row.id)


def run_of(airflow, row):
    return Run(airflow, row.target_dag_id, row.target_run_id)


def runs_of(airflow, dag_id):
    return airflow.call("GET", f"/dags/{dag_id}/dagRuns", limit=100)["dag_runs"]


def assert_started_once(airflow, *rows):
    for row in rows:
        wait_until(
            lambda row=row: reload(airflow, row).status == "executed", f"delay {row.id} to be executed"
        )
        row, run = reload(airflow, row), run_of(airflow, row)
        assert run.await_end() == "success"
        (record,) = airflow.records(run)
        assert record["value"] == row.output(queries.data_of(airflow.ledger, [row.id])[row.id])
        assert datetime.fromisoformat(run.info()["run_after"]) >= row.scheduled_at


def test_the_task_succeeds_at_once_and_a_run_starts_at_the_deadline(airflow):
    run = airflow.trigger("hand_off", {"amount": 3600})
    assert run.await_end() == "success"
    monitor = airflow.trigger("delay_monitor")
    monitor.await_end()
    row = airflow.row(run)
    assert row.is_waiting
    assert run.xcom("schedule") == row.output(json.dumps({"run": run.run_id}))
    steering.reschedule(airflow.ledger, row.id, utcnow() + timedelta(seconds=3), utcnow(), "admin", None)
    assert_started_once(airflow, row)
    assert f"hand_off/{run.run_id}" in run_of(airflow, row).info()["note"]


def test_arming_for_an_unknown_dag_fails_clearly(airflow):
    run = airflow.trigger("hand_off", {"amount": 1, "target": "nowhere"})
    assert run.await_end() == "failed"
    assert "MISSING_TARGET_DAG" in run.log("schedule")
    assert (airflow.rows(run), run.tasks()["schedule"]["try_number"]) == ([], 1)


def test_two_dispatchers_and_a_retried_bulk_task_double_nothing(airflow):
    airflow.call("PATCH", "/dags/second_dispatcher", {"is_paused": False})
    wait_until(lambda: runs_of(airflow, "second_dispatcher"), "the second dispatcher")
    run = airflow.trigger("bulk")
    assert run.await_end() == "success"
    assert run.tasks()["schedule"]["try_number"] == 2
    rows = airflow.rows(run)
    assert [airflow.actions(row) for row in rows] == [["armed"]] * 12
    assert_started_once(airflow, *rows)
    airflow.call("PATCH", "/dags/second_dispatcher", {"is_paused": True})


def test_a_cancel_against_the_deadline_starts_no_run_once_acknowledged(airflow):
    rows = [schedule(airflow, 8 + number / 2) for number in range(8)]
    lost = []
    for row, offset in zip(rows, [-0.1, 0.3, -0.01, 0.005, 0.02, 0.05, 0, 0.4], strict=True):
        time.sleep(max(0, (row.scheduled_at - utcnow()).total_seconds() + offset))
        if not steering.cancel(airflow.ledger, [row.id], utcnow(), "admin", None):
            lost.append(row)
    assert_started_once(airflow, *lost, schedule(airflow, 0))
    started = {run["dag_run_id"] for run in runs_of(airflow, "target")}
    assert [row for row in rows if row.target_run_id in started] == lost


def test_the_dispatcher_dies_at_each_step_and_restarts_by_itself(airflow):
    before = schedule(airflow, 0, fault="dies before the request")
    wait_until((airflow.home / f"died-{before.target_run_id}").exists, "the first death")
    after = schedule(airflow, 0, fault="dies after the request")
    wait_until((airflow.home / f"died-{after.target_run_id}").exists, "the second death")
    assert steering.cancel(airflow.ledger, [after.id], utcnow(), "admin", None) == []
    assert_started_once(airflow, schedule(airflow, 0), before, after)


def test_troubled_targets_hold_up_no_other(airflow):
    busy = [schedule(airflow, -100 + number, "paused_target") for number in range(8)]
    missing, refused = schedule(airflow, -50, "bystander"), schedule(airflow, -40, size="secret")
    assert_started_once(airflow, schedule(airflow, 0))

    wait_until(lambda: reload(airflow, missing).error_message, "a note on the missing target")
    assert [reload(airflow, row).status for row in busy] == ["executed"] * 5 + ["waiting"] * 3
    assert reload(airflow, missing).is_waiting
    assert reload(airflow, missing).error_message.startswith("MISSING_TARGET_DAG: ")
    assert reload(airflow, refused).status == "error"
    assert reload(airflow, refused).error_message.startswith("RUN_REFUSED: ")
    assert "secret" not in reload(airflow, refused).error_message

    shutil.copy(DAGS / "bystander.py", airflow.dags)
    airflow.call("PATCH", "/dags/paused_target", {"is_paused": False})
    assert_started_once(airflow, *busy)
    wait_until(lambda: reload(airflow, missing).status == "executed", "the target that came back")


def test_the_ledger_is_down_across_the_deadline(airflow, mariadb):
    row = schedule(airflow, 3)
    mariadb.kill()
    time.sleep(4)
    mariadb.start()
    assert_started_once(airflow, row)


def test_a_run_of_the_dispatcher_ends_by_itself_which_bounds_its_log(airflow):
    wait_until(
        lambda: "success" in {run["state"] for run in runs_of(airflow, "delay_dispatcher")}, "a handover"
    )


def test_the_watchdog_dispatches_when_there_is_no_triggerer(airflow):
    airflow.kill("triggerer")
    assert_started_once(airflow, schedule(airflow, 0))

"""Each arming of a delayed run starts exactly one run, whatever breaks."""

import json
import shutil
from datetime import datetime, timedelta

import pytest

from airflow_delay_provider.ledger import delayed_runs, queries
from airflow_delay_provider.ledger.model import utcnow
from devtools.airflow import Run
from devtools.processes import Child, wait_until
from tests.live.conftest import DAGS
from tests.support import ROOT, arm, lease, steer


@pytest.fixture(scope="module")
def airflow(install, mariadb):
    ledger = mariadb.airflow_connection(mariadb.create_database())
    settings = {"dag_processor.refresh_interval": 3, "delay.max_queued_runs": 5}
    with install(
        "handoff.py",
        "plain.py",
        ROOT / "dags/delay_monitor.py",
        ledger=ledger,
        settings=settings,
        migrated=False,
    ) as airflow:
        airflow.start()
        airflow.await_dag("target")
        airflow.keeper()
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
    airflow.move(row, utcnow() + timedelta(seconds=2))
    assert_started_once(airflow, row)
    assert f"hand_off/{run.run_id}" in run_of(airflow, row).info()["note"]


def test_arming_for_an_unknown_dag_fails_clearly(airflow):
    run = airflow.trigger("hand_off", {"amount": 1, "target": "nowhere"})
    assert run.await_end() == "failed"
    assert "MISSING_TARGET_DAG" in run.log("schedule")
    assert (airflow.rows(run), run.tasks()["schedule"]["try_number"]) == ([], 1)


def test_a_retried_bulk_task_doubles_nothing(airflow):
    run = airflow.trigger("bulk")
    assert run.await_end() == "success"
    assert run.tasks()["schedule"]["try_number"] == 2
    rows = airflow.rows(run)
    assert [airflow.actions(row) for row in rows] == [["armed"]] * 12
    assert_started_once(airflow, *rows)


def test_a_cancel_against_the_deadline_starts_no_run_once_acknowledged(airflow):
    rows = [schedule(airflow, 2 + number / 2) for number in range(8)]
    lost = []
    for row, offset in zip(rows, [-0.1, 0.3, -0.01, 0.005, 0.02, 0.05, 0, 0.4], strict=True):
        airflow.await_time(row.scheduled_at, offset)
        if not steer(airflow.ledger, "cancel", row):
            lost.append(row)
    assert_started_once(airflow, *lost, schedule(airflow, 0))
    started = {run["dag_run_id"] for run in runs_of(airflow, "target")}
    assert [row for row in rows if row.target_run_id in started] == lost


def test_the_leases_of_a_keeper_that_died_are_settled_by_whether_their_runs_exist(airflow):
    with airflow.without_keeper():
        rows = [schedule(airflow, -60, target) for target in ("target", "target", "paused_target")]
        before, after, paused = lease(airflow.ledger, *rows, now=utcnow() - delayed_runs.LEASE)
        airflow.trigger("target", after.output("{}"), run_id=after.target_run_id)
        assert steer(airflow.ledger, "cancel", *rows) == []
    assert_started_once(airflow, before, after)
    assert steer(airflow.ledger, "cancel", paused)


def test_two_keepers_that_are_active_at_once_start_each_run_once(airflow):
    code = "from airflow_delay_provider.keeper.starting import *\ns = Starter()\nprint('ready', flush=True)\n"
    loop = "import time\nwhile True: time.sleep(min(s.work(), 0.05))"
    rival = airflow.children["rival"] = Child(
        [airflow.python, "-c", code + loop], airflow.home / "rival.log", env=airflow.env
    )
    wait_until(lambda: "ready" in rival.log.read_text(), "the second keeper")
    assert_started_once(airflow, *(schedule(airflow, 1 + number // 4) for number in range(12)))
    rival.require_alive()
    airflow.kill("rival")


def test_troubled_targets_and_rows_say_why_and_hold_up_no_other(airflow):
    paused, steered = (schedule(airflow, -100, "paused_target") for _ in range(2))
    missing, refused = schedule(airflow, -50, "bystander"), schedule(airflow, -40, size="secret")
    # Release 0.1.0 stored such data.
    unreadable = schedule(airflow, -30, n=2**64)
    assert_started_once(airflow, schedule(airflow, 0))

    wait_until(lambda: all(reload(airflow, row).error_message for row in (paused, missing)), "the reasons")
    assert [reload(airflow, row).status for row in (paused, missing, refused, unreadable)] == [
        "waiting"
    ] * 2 + ["error"] * 2
    assert reload(airflow, paused).error_message == "The DAG paused_target is paused."
    assert reload(airflow, missing).error_message.startswith("MISSING_TARGET_DAG: ")
    assert reload(airflow, unreadable).error_message.startswith("INVALID_DATA: ")
    assert reload(airflow, refused).error_message.startswith("RUN_REFUSED: ")
    assert "'size'" in reload(airflow, refused).error_message
    assert "secret" not in reload(airflow, refused).error_message
    assert "secret" not in airflow.children["api-server"].log.read_text()
    assert runs_of(airflow, "paused_target") == []
    assert steer(airflow.ledger, "cancel", steered)

    shutil.copy(DAGS / "bystander.py", airflow.dags)
    airflow.call("PATCH", "/dags/paused_target", {"is_paused": False})
    assert_started_once(airflow, paused)
    wait_until(lambda: reload(airflow, missing).status == "executed", "the target that came back")


def test_a_backlog_goes_oldest_first_and_waits_while_its_target_has_enough_queued(airflow):
    airflow.kill("scheduler")
    with airflow.without_keeper():
        rows = [schedule(airflow, -100 - number) for number in range(8)][::-1]
    wait_until(lambda: reload(airflow, rows[-1]).error_message, "the reason")
    assert [reload(airflow, row).status for row in rows] == ["executed"] * 5 + ["waiting"] * 3
    assert reload(airflow, rows[-1]).error_message == "The DAG target has 5 runs queued."
    airflow.revive()
    assert_started_once(airflow, *rows)


def test_a_hold_keeps_delays_of_both_kinds_until_it_is_released(airflow):
    hold = airflow.steer("/holds", key_prefix="held/", duration="1h", reason="The mail provider is down")
    row = arm(airflow.ledger, seconds=0, target_dag_id="target", key="held/run")
    run, resumed = airflow.park_all(
        "plain", {"amount": 1, "key": "held/pause"}, {"amount": 1, "key": "held/resumed"}
    )
    wait_until(
        lambda: all(
            each.set_aside_by for each in (reload(airflow, row), airflow.row(run), airflow.row(resumed))
        ),
        "the hold",
    )
    airflow.act("resume", resumed)
    airflow.assert_resumed_once(resumed)
    wait_until(lambda: "is held by hold" in run.log("wait"), "the watchdog")
    assert (reload(airflow, row).status, airflow.row(run).status) == ("waiting", "waiting")
    airflow.steer(f"/holds/{hold['id']}/release")
    assert_started_once(airflow, row)
    airflow.assert_resumed_once(run)


def test_the_ledger_is_down_across_the_deadline(airflow, mariadb):
    row = schedule(airflow, 3)
    mariadb.kill()
    airflow.await_time(row.scheduled_at, 1)
    mariadb.start()
    assert_started_once(airflow, row)

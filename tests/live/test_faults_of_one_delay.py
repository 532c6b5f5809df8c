"""Faults that strike one delay's task, trigger or DAG, while Airflow goes on running."""

from datetime import date, timedelta

import pytest

from airflow_delay_provider.ledger.store.model import utcnow
from devtools.airflow import Run
from devtools.processes import wait_until

pytestmark = [
    pytest.mark.shared_airflow("on_mariadb", "crashes.py", "changing.py", "daily_monitor.py"),
    pytest.mark.together,
]
# Airflow can spend a retry on a task that goes back to a worker within a second or two of deferring.
UNHURRIED = 4


def test_the_monitor_runs_as_soon_as_airflow_has_its_file(airflow):
    def scheduled_runs():
        return airflow.call("GET", "/dags/delay_monitor/dagRuns", run_type="scheduled")["dag_runs"]

    (run,) = wait_until(scheduled_runs, "a run")
    assert Run(airflow, "delay_monitor", run["dag_run_id"]).await_end() == "success"


def test_a_worker_dies_between_the_write_and_the_deferral_and_the_retry_keeps_the_deadline(airflow):
    run = airflow.trigger("faulty", {"amount": 8, "fault": "dies before deferring"})
    armed = airflow.await_status(run, "waiting")
    airflow.assert_resumed_once(run)
    row = airflow.row(run)
    assert (row.scheduled_at, row.owner.try_number, airflow.actions(row)) == (
        armed.scheduled_at,
        2,
        ["armed"],
    )


def test_a_task_that_is_cleared_while_it_resumes_waits_again(airflow):
    run = airflow.trigger("faulty_branch", {"amount": UNHURRIED, "fault": "hangs on resuming"})
    wait_until(lambda: len(airflow.records(run, "launch")) == 2, "the second launch")
    run.clear("wait")
    airflow.assert_resumed_once(run)
    assert airflow.actions(airflow.row(run)) == ["armed", "executed", "replaced"]


def test_a_trigger_that_cannot_be_loaded_costs_neither_the_delay_nor_a_spin(airflow):
    run = airflow.trigger("faulty", {"amount": 12, "fault": "unloadable trigger"})
    airflow.assert_resumed_once(run)
    assert "The trigger failed" in run.log("wait")
    assert len(airflow.records(run, "launch")) <= 5


def test_long_delays_go_on_waiting_through_a_watchdog_timeout(airflow):
    runs = [
        airflow.trigger("faulty", {"amount": n, "unit": "days", "fault": "early watchdog"})
        for n in (30, 7305)
    ]
    for run in runs:
        wait_until(lambda run=run: len(airflow.records(run, "launch")) == 2, "the watchdog")
        run.await_task("wait", "deferred")
        row = airflow.row(run)
        assert (row.status, row.owner.try_number) == ("waiting", 1)
        assert row.scheduled_at - row.created_at == timedelta(days=row.options.delay_amount)
    ((timeout,),) = airflow.sql("SELECT max(trigger_timeout) FROM task_instance")
    assert (date.fromisoformat(str(timeout)[:10]) - utcnow().date()).days in (364, 365, 366)
    airflow.act("resume", *runs)
    for run in runs:
        airflow.assert_resumed_once(run)


def test_a_task_that_fails_for_good_after_its_row_fired_shows_that_nothing_followed(airflow):
    run = airflow.trigger("faulty_branch", {"amount": UNHURRIED, "fault": "fails on resuming"})
    run.await_task("wait", "failed")
    row = airflow.await_status(run, "error")
    assert row.executed_at
    assert row.error_message.startswith("Nothing followed")
    assert "1 fired, but nothing followed" in airflow.cli("delays", "check", "-o", "json", check=False).stdout


def test_a_dag_is_paused_across_the_deadline(airflow):
    run = airflow.park("to_pause", amount=2 * UNHURRIED)
    airflow.call("PATCH", "/dags/to_pause", {"is_paused": True})
    airflow.await_status(run, "executed")
    assert airflow.run_monitor()["backfilled"] == 0
    assert airflow.records(run) == []
    airflow.call("PATCH", "/dags/to_pause", {"is_paused": False})
    airflow.assert_resumed_once(run)


def test_a_dag_file_changes_the_amount_or_drops_the_task_in_mid_wait(airflow):
    dropped, changed = airflow.park("drops_its_delay"), airflow.park("changes_its_amount")
    armed = airflow.row(changed)
    airflow.edit_dag_file("changing.py", "EDITED = False", "EDITED = True")
    airflow.reparse("drops_its_delay")
    dropped.await_task("wait", "removed")
    assert airflow.row(changed).scheduled_at == armed.scheduled_at
    airflow.act("resume", changed)
    airflow.assert_resumed_once(changed)
    assert airflow.row(changed).options.delay_amount == 1
    airflow.run_monitor()
    assert "removed from the DAG" in airflow.await_status(dropped, "error").error_message

"""Kill and freeze Airflow's components and the ledger. Never early, never lost, never twice."""

import signal
from datetime import datetime, timedelta

import pytest

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.schema import delays
from devtools.airflow import COMPONENTS
from devtools.processes import free_port, wait_until
from tests.live.conftest import GRACE_SECONDS
from tests.live.fired_delays import (
    assert_ran_once,
    assert_started_once,
    await_rows,
    await_stall,
    cancel,
    fired,
    reload,
    run_of,
)
from tests.support import arm, steer

pytestmark = pytest.mark.shared_airflow(
    "on_mariadb",
    "plain.py",
    "crashes.py",
    "daily_monitor.py",
    "handoff.py",
    "checked.py",
    "checked_targets.py",
)


def cancel_what_waits(airflow):
    waiting = queries.search(airflow.ledger, Filter(status="waiting"))
    steer(airflow.ledger, "cancel", *waiting)
    return waiting


@pytest.fixture(autouse=True)
def all_up_and_nothing_left_waiting(airflow, await_the_pool):
    airflow.revive()
    # What other modules have left.
    cancel_what_waits(airflow)
    yield
    assert cancel_what_waits(airflow) == []


@pytest.fixture
def no_keeper(airflow):
    with airflow.without_keeper():
        yield


def end_tasks_behind_the_ledgers_back(airflow, before_ending=lambda *runs: None):
    """Return runs whose delays still wait, although their tasks have failed, gone and timed out."""
    hour = {"amount": 1, "unit": "hours"}
    timed_out = airflow.trigger("timing_out", hour)
    failed, deleted = airflow.park_all("plain", hour, hour)
    before_ending(failed, deleted)
    failed.mark("wait", "failed")
    deleted.delete()
    timed_out.await_end()
    return failed, deleted, timed_out


def assert_closed(airflow, failed, deleted, timed_out):
    assert "marked as failed" in airflow.await_status(failed, "cancelled").error_message
    assert "no longer exists" in airflow.await_status(deleted, "error").error_message
    assert "timed out" in airflow.await_status(timed_out, "cancelled").error_message
    assert [airflow.records(run) for run in (failed, deleted, timed_out)] == [[], [], []]


def test_a_killed_triggerer_comes_back_between_two_deadlines_and_without_hints_closes_ended_rows(
    airflow, no_keeper
):
    def await_triggers(*runs):
        wait_until(lambda: all(map(airflow.trigger_logs, runs)), "triggers")

    # Without a watchdog, only the new triggerer can end these.
    runs = early, late = airflow.park_all("faulty", *({"amount": n, "fault": "no watchdog"} for n in (4, 12)))
    airflow.kill("triggerer")
    armed = [airflow.row(run) for run in runs]
    airflow.await_time(armed[0].scheduled_at, 0.5)
    assert airflow.row(early).is_waiting
    airflow.launch("triggerer", {"delay.scheduler_hints": False})
    ended = end_tasks_behind_the_ledgers_back(airflow, await_triggers)
    assert_closed(airflow, *ended)
    for run, row in zip(runs, armed, strict=True):
        airflow.assert_resumed_once(run)
        assert airflow.row(run).scheduled_at == row.scheduled_at
    # With no keeper to vouch for the DAG, a worker ends the task.
    assert len(airflow.records(late, "launch")) == 2
    airflow.kill("triggerer")


def test_every_component_is_down_while_the_deadline_passes(airflow):
    run, cancelled = airflow.park_all("plain", {"amount": 4}, {"amount": 3600})
    airflow.kill(*COMPONENTS)
    airflow.act("cancel", cancelled)
    assert airflow.row(run).is_waiting
    airflow.await_time(airflow.row(run).scheduled_at)
    airflow.start()
    airflow.assert_resumed_once(run)
    cancelled.await_end()
    assert airflow.records(cancelled) == []


def test_with_no_scheduler_work_stalls_a_backlog_goes_oldest_first_and_a_cancel_and_a_clear_hold(airflow):
    cleared = airflow.trigger("faulty_branch", {"amount": 2, "fault": "hangs on resuming"})
    run, cancelled = airflow.park_all("plain", {"amount": 3600}, {"amount": 3600})
    wait_until(lambda: len(airflow.records(cleared, "launch")) == 2, "the second launch")
    # The worker of the task that hangs is the scheduler's child. That task still reads "running".
    airflow.kill("scheduler")
    cleared_at = utcnow()
    cleared.clear("wait")
    airflow.act("resume", run, cancelled)
    with airflow.without_keeper():
        rows = [arm(airflow.ledger, seconds=-100 - number, target_dag_id="target") for number in range(8)][
            ::-1
        ]
    await_stall(airflow, rows[-1], "Its DAG `target` has 5 runs queued.")
    assert [reload(airflow, row).status for row in rows] == ["executed"] * 5 + ["waiting"] * 3
    assert cancel(airflow, row := fired(airflow, cancelled)) == [row.id]
    for row in (rows[0], airflow.row(run)):
        await_stall(airflow, row, "No scheduler is running. Start `airflow scheduler`.")
    check = airflow.cli("delays", "check", check=False)
    assert (check.returncode, "No scheduler is running." in " ".join(check.stdout.split())) == (1, True)

    airflow.revive()
    assert_started_once(airflow, *rows)
    airflow.assert_resumed_once(run)
    assert (cancelled.await_end(), airflow.records(cancelled)) == ("success", [])
    await_rows(airflow, [*rows, airflow.row(run)], "the stalls to end", lambda row: not row.error_message)
    airflow.assert_resumed_once(cleared)
    assert airflow.row(cleared).scheduled_at >= cleared_at + timedelta(seconds=2)


@pytest.mark.variant
def test_two_triggerers_run_the_same_trigger(airflow, no_keeper):
    run = airflow.park("faulty", amount=25, fault="no watchdog")
    wait_until(lambda: airflow.trigger_logs(run), "the trigger to start")
    airflow.children["triggerer"].signal(signal.SIGSTOP)
    try:
        airflow.launch("triggerer.2")
        wait_until(lambda: len(airflow.trigger_logs(run)) == 2, "the second triggerer to take over")
        airflow.await_time(airflow.row(run).scheduled_at, -0.3)
    finally:
        airflow.children["triggerer"].signal(signal.SIGCONT)
    airflow.assert_resumed_once(run)
    airflow.kill("triggerer.2")


def test_the_ledger_is_killed_while_arming_while_waiting_across_deadlines_and_at_the_start_check(
    airflow, mariadb
):
    # These fire before the outage. Their tasks have no retries, and wait for a pool that does not exist yet.
    fired_run = arm(airflow.ledger, seconds=0, target_dag_id="outage_run")
    at_the_check = [airflow.trigger("outage_pause"), run_of(airflow, fired_run)]
    waiting, overdue = airflow.park_all("plain", {"amount": 1, "unit": "days"}, {"amount": 6})
    for run in at_the_check:
        run.await_task("after", "scheduled")
    deadline = airflow.row(overdue).scheduled_at
    due_run = arm(airflow.ledger, seconds=3, target_dag_id="target")

    mariadb.kill()
    try:
        airflow.call("POST", "/pools", {"name": "outage", "slots": 9})
        for run in at_the_check:
            run.await_task("after", "up_for_reschedule")
            assert "SCHEDULE_ERROR" in run.log("after")
        airflow.await_time(deadline, GRACE_SECONDS - 1)
        arming = airflow.trigger("plain", {"amount": 1})
        arming.await_task("wait", "up_for_retry")
        assert "SCHEDULE_ERROR" in arming.log("wait")
        wait_until(lambda: "waits until the ledger is back" in overdue.log("wait"), "the watchdog")
        assert [airflow.records(run) for run in (overdue, *at_the_check)] == [[], [], []]
    finally:
        mariadb.start()

    airflow.act("resume", waiting)
    for run in (arming, waiting, overdue):
        airflow.assert_resumed_once(run)
    assert_started_once(airflow, due_run)
    assert (airflow.row(overdue).scheduled_at, airflow.row(overdue).owner.try_number) == (deadline, 1)
    launches = [record["at"] for record in airflow.records(overdue, "launch")]
    assert len(launches) <= 2 + (launches[-1] - deadline).total_seconds() / (GRACE_SECONDS / 2)
    for run, row in zip(at_the_check, (airflow.row(at_the_check[0]), fired_run), strict=True):
        assert_ran_once(airflow, run, row)
        assert run.tasks()["after"]["try_number"] == 1


def test_the_triggerer_dies_between_executed_and_the_event(airflow, no_keeper):
    run = airflow.trigger("faulty", {"amount": 3, "fault": "dies before event"})
    airflow.assert_resumed_once(run)
    assert (airflow.home / f"died-{airflow.row(run).ti_id}").exists()
    airflow.kill("triggerer")


def test_with_no_triggerer_the_keeper_ends_delays_with_their_output_callback_branch_and_window(airflow):
    airflow.kill("triggerer")
    conf = {"amount": 1, "unit": "hours", "fault": "no watchdog"}
    plain = airflow.trigger("faulty", {**conf, "amount": 2, "unit": "seconds"})
    runs = expired, resumed, cancelled = airflow.park_all(
        "faulty_branch", {**conf, "amount": 5, "unit": "seconds"}, conf, conf
    )
    closed_hours = f"{(utcnow().hour + 3) % 24:02}:00-{(utcnow().hour + 4) % 24:02}:00"
    windowed = airflow.park("faulty_window", **conf, hours=closed_hours)
    opening = airflow.row(windowed)
    with airflow.ledger.connect() as connection:
        yesterday = opening.scheduled_at - timedelta(days=1)
        connection.execute(delays.update().where(delays.c.id == opening.id).values(scheduled_at=yesterday))
    airflow.act("resume", resumed)
    airflow.act("cancel", cancelled)

    for run in (plain, expired, resumed):
        airflow.assert_resumed_once(run)
    assert [run.tasks()["wait"]["try_number"] for run in (plain, expired)] == [1, 1]
    cancelled.await_end()
    went_on = {"wait": "success", "after": "success", "other": "skipped"}
    assert [run.states() for run in runs] == [went_on, went_on, dict.fromkeys(went_on, "skipped")]
    assert (len(airflow.records(expired, "callback")), len(airflow.records(plain, "launch"))) == (1, 1)
    assert plain.tasks()["wait"]["duration"] >= 2
    wait_until(lambda: airflow.actions(opening) == ["armed", "moved"], "the next opening")
    assert airflow.row(windowed).scheduled_at == opening.scheduled_at
    airflow.act("resume", windowed)
    airflow.assert_resumed_once(windowed)


def test_with_no_keeper_either_the_monitor_closes_ended_rows_and_fires_an_expired_one_for_its_watchdog(
    airflow, no_keeper
):
    airflow.kill("triggerer")
    expired = airflow.trigger("faulty_branch", {"amount": 1, "fault": "late watchdog"})
    alive = airflow.trigger("plain", {"amount": 1, "unit": "hours"})
    ended = end_tasks_behind_the_ledgers_back(airflow)
    airflow.await_time(airflow.row(expired).scheduled_at, GRACE_SECONDS)
    assert airflow.row(expired).is_waiting

    counts = airflow.run_monitor()
    assert (airflow.row(expired).status, expired.states()["wait"]) == ("executed", "deferred")
    assert (counts["error"], counts["backfilled"], airflow.row(alive).status) == (1, 1, "waiting")
    # It also counts the tasks of earlier tests that have yet to follow their rows.
    assert counts["alive"] >= 1
    assert_closed(airflow, *ended)

    airflow.assert_resumed_once(expired)
    assert (expired.states()["other"], expired.tasks()["wait"]["try_number"]) == ("skipped", 1)
    assert len(airflow.records(expired, "callback")) == 1
    airflow.act("cancel", alive)


def test_the_keeper_the_trigger_the_watchdog_and_the_monitor_race_for_rows_and_against_clears(airflow):
    try:
        with airflow.without_keeper():
            runs = airflow.park_all("plain", *({"amount": 6 + number / 4} for number in range(10)))
            airflow.children["triggerer"].signal(signal.SIGSTOP)
            airflow.await_time(airflow.row(runs[0]).scheduled_at, GRACE_SECONDS - 1)
            monitors = [airflow.trigger("delay_monitor") for _ in range(2)]
            monitors[0].await_task("reconcile", "running", "success")
    finally:
        airflow.children["triggerer"].signal(signal.SIGCONT)
    cleared = {}
    for run in runs[1::2]:
        began = utcnow()
        run.clear("wait", downstream=True)
        cleared[run] = began, utcnow()
    for run in runs[::2]:
        airflow.assert_resumed_once(run)
    for run, (began, ended) in cleared.items():
        # A next task that had begun by the clear ran for the first arming. The other waits for the second.
        wait_until(lambda run=run: airflow.actions(airflow.row(run))[-1] == "replaced", "the new try")
        row = airflow.await_status(run, "executed")
        assert run.await_end() == "success"
        assert row.scheduled_at >= began + timedelta(seconds=row.options.delay_amount)
        *first, second = airflow.records(run)
        assert second["at"] >= row.scheduled_at
        assert len(first) <= 1
        assert all(
            datetime.fromisoformat(record["value"]["delayInfo"]["scheduledAt"]) < ended for record in first
        )
    assert [run.await_end() for run in monitors] == ["success"] * 2


def test_of_two_api_servers_the_other_takes_over_from_one_that_is_frozen_or_killed(airflow):
    def keeps(name):
        return int(airflow.keeper().split(":")[1]) in {
            process.pid for process in airflow.children[name].family()
        }

    # Workers and this test talk to the first server, so it stands by while two others are put through this.
    with airflow.without_keeper():
        airflow.children["api-server"].signal(signal.SIGSTOP)
    try:
        airflow.launch("api-server.2", {"api.port": free_port()})
        wait_until(lambda: keeps("api-server.2"), "the second server's keeper")
    finally:
        airflow.children["api-server"].signal(signal.SIGCONT)
    airflow.kill("triggerer")
    for fault in (signal.SIGSTOP, signal.SIGKILL):
        runs = airflow.park_all("faulty", *[{"amount": 1, "unit": "hours", "fault": "no watchdog"}] * 3)
        assert keeps("api-server.2")
        airflow.children["api-server.2"].signal(fault)
        airflow.act("resume", *runs)
        for run in runs:
            airflow.assert_resumed_once(run)
        assert keeps("api-server")
        if fault == signal.SIGSTOP:
            # It thaws in the belief that it is still active, and then gets the lease back.
            airflow.children["api-server.2"].signal(signal.SIGCONT)
            airflow.children["api-server"].signal(signal.SIGSTOP)
            try:
                wait_until(lambda: keeps("api-server.2"), "the thawed keeper")
            finally:
                airflow.children["api-server"].signal(signal.SIGCONT)
    airflow.kill("api-server.2")


def test_a_delay_with_a_callback_outlasts_more_failed_launches_than_work_would(airflow):
    # Each launch that meets no API server costs a try.
    run = airflow.park("faulty_branch", amount=2, fault="no watchdog")
    airflow.configure({"workers.execution_api_retries": 1})
    airflow.kill("api-server", "scheduler")
    airflow.launch("scheduler")
    try:
        tries = "SELECT max(try_number) FROM task_instance WHERE run_id = :run AND task_id = 'wait'"
        wait_until(lambda: airflow.sql(tries, run=run.run_id)[0][0] > 5, "five failed launches", 180)
    finally:
        del airflow.env["AIRFLOW__WORKERS__EXECUTION_API_RETRIES"]
        airflow.kill("scheduler")
        airflow.revive()
    airflow.assert_resumed_once(run)
    assert (len(airflow.records(run, "callback")), airflow.actions(airflow.row(run))) == (1, ["armed"])

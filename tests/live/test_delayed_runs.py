"""Each delayed run starts once, whatever breaks. Delays of both kinds are followed until work starts."""

import json
import shutil
import signal
from contextlib import suppress
from datetime import timedelta

import psutil
import pytest

from airflow_delay_provider.ledger.keys import runs_by_key
from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import utcnow
from devtools.processes import Child, wait_until
from tests.live.fired_delays import (
    assert_started_once,
    await_rows,
    await_stall,
    cancel,
    fired,
    reload,
    run_of,
    set_slots,
    view,
)
from tests.live.installation import DAGS
from tests.live.late_cancels import assert_late_cancels_stop_work_behind_a_full_pool
from tests.support import ADD, arm, lease, request_for, steer

pytestmark = pytest.mark.shared_airflow(
    "on_mariadb", "handoff.py", "plain.py", "gated.py", "targets.py", "daily_monitor.py"
)


def schedule(airflow, seconds, target="target", **data):
    return arm(airflow.ledger, seconds=seconds, target_dag_id=target, continuation_data=json.dumps(data))


def runs_of(airflow, dag_id):
    return airflow.call("GET", f"/dags/{dag_id}/dagRuns", limit=100)["dag_runs"]


@pytest.mark.together
def test_the_task_succeeds_at_once_and_a_run_starts_at_the_deadline(airflow):
    run = airflow.trigger("hand_off", {"amount": 3600})
    assert run.await_end() == "success"
    airflow.run_monitor()
    row = airflow.row(run)
    assert row.is_waiting
    assert run.xcom("schedule") == row.output(json.dumps({"run": run.run_id}))
    airflow.move(row, utcnow() + timedelta(seconds=2))
    assert_started_once(airflow, row)
    assert f"hand_off/{run.run_id}" in run_of(airflow, row).info()["note"]


@pytest.mark.together
def test_arming_for_an_unknown_dag_fails_clearly(airflow):
    run = airflow.trigger("hand_off", {"amount": 1, "target": "nowhere"})
    assert run.await_end() == "failed"
    assert "MISSING_TARGET_DAG" in run.log("schedule")
    assert (airflow.rows(run), run.tasks()["schedule"]["try_number"]) == ([], 1)


@pytest.mark.together
def test_a_retried_bulk_task_doubles_nothing(airflow):
    run = airflow.trigger("bulk")
    assert run.await_end() == "success"
    assert run.tasks()["schedule"]["try_number"] == 2
    rows = airflow.rows(run)
    assert [airflow.actions(row) for row in rows] == [["armed"]] * 12
    assert_started_once(airflow, *rows)


def test_a_cancel_against_the_deadline_runs_no_task_once_acknowledged(airflow):
    rows = [schedule(airflow, 2 + number / 2) for number in range(8)]
    lost = []
    for row, offset in zip(rows, [-0.1, 0.3, -0.01, 0.005, 0.02, 0.05, 0, 0.4], strict=True):
        airflow.await_time(row.scheduled_at, offset)
        if not cancel(airflow, row):
            lost.append(row)
    assert_started_once(airflow, *lost, schedule(airflow, 0))
    assert [row for row in rows if airflow.records(run_of(airflow, row))] == lost


def test_the_leases_of_a_keeper_that_died_are_settled_by_whether_their_runs_exist(airflow):
    with airflow.without_keeper():
        rows = [schedule(airflow, -60, target) for target in ("target", "target", "target", "paused_target")]
        before, after, cancelled, paused = lease(airflow.ledger, *rows, now=utcnow() - delayed_runs.LEASE)
        run = airflow.trigger("target", after.output("{}"), run_id=after.target_run_id)
        assert steer(airflow.ledger, "cancel", cancelled)
        assert run.await_end() == "success"
    assert_started_once(airflow, before)
    await_rows(airflow, rows, "the leases", lambda row: not row.lease_until)
    assert [reload(airflow, row).status for row in (after, cancelled)] == ["executed", "cancelled"]
    assert len(airflow.records(run)) == 1
    assert cancelled.target_run_id not in {run["dag_run_id"] for run in runs_of(airflow, "target")}
    assert steer(airflow.ledger, "cancel", paused)


def test_two_keepers_that_are_active_at_once_start_each_run_once(airflow):
    code = (
        "from airflow_delay_provider.keeper.start_runs import *\ns = Starter()\nprint('ready', flush=True)\n"
    )
    loop = "import time\nwhile True: time.sleep(min(s.work(), 0.05))"
    rival = airflow.children["rival"] = Child(
        [airflow.python, "-c", code + loop], airflow.home / "rival.log", env=airflow.env
    )
    wait_until(lambda: "ready" in rival.log.read_text(), "the second keeper")
    assert_started_once(airflow, *(schedule(airflow, 1 + number // 4) for number in range(12)))
    rival.require_alive()
    airflow.kill("rival")


@pytest.mark.together
def test_troubled_targets_and_rows_say_why_and_hold_up_no_other(airflow):
    paused, steered = (schedule(airflow, -100, "paused_target") for _ in range(2))
    missing, refused = schedule(airflow, -50, "bystander"), schedule(airflow, -40, size="secret")
    # Release 0.1.0 stored such data.
    unreadable = schedule(airflow, -30, n=2**64)
    assert_started_once(airflow, schedule(airflow, 0))

    await_stall(airflow, paused, "Its DAG `paused_target` is paused. Unpause it.")
    await_stall(airflow, missing, "MISSING_TARGET_DAG: ")
    assert [reload(airflow, row).status for row in (paused, missing, refused, unreadable)] == [
        "waiting"
    ] * 2 + ["error"] * 2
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
    airflow.call("PATCH", "/dags/paused_target", {"is_paused": True})


@pytest.mark.together
def test_late_cancels_stop_work_behind_a_full_pool(airflow):
    assert_late_cancels_stop_work_behind_a_full_pool(airflow)


@pytest.mark.together(first=True)
def test_work_that_does_not_start_says_why_or_expires(airflow):
    set_slots(airflow, "stall", 0)
    runs = [airflow.trigger(dag_id) for dag_id in ("joined", "stalling", "limited", "expiring")]
    running, queued = schedule(airflow, -2, "stalling_target"), schedule(airflow, -1, "stalling_target")
    expiring_run = arm(
        airflow.ledger, seconds=0, target_dag_id="expiring_target", expires_after=timedelta(seconds=6)
    )
    # More runs than max_queued_runs, which never end.
    span = {"from_date": "2026-01-02T00:00:00Z", "to_date": "2026-01-09T00:00:00Z"}
    airflow.call("POST", "/backfills", {"dag_id": "backfilled", "max_active_runs": 1, **span})
    beside_a_backfill = schedule(airflow, 0, "backfilled")
    joined, pooled, limited, expiring = (fired(airflow, run) for run in runs)

    for row in (pooled, running):
        await_stall(airflow, row, "The pool `stall` of its task `after` is full. Give it more slots.")
    await_stall(airflow, queued, "Its DAG `stalling_target` has reached max_active_runs.")
    await_stall(
        airflow, limited, "Its task `after` is held back by max_active_tis_per_dag in the DAG `limited`."
    )
    await_stall(airflow, beside_a_backfill, "The pool `missing` of its task `after` does not exist.")
    for dag_id in ("joined", "limited", "backfilled"):
        airflow.call("PATCH", f"/dags/{dag_id}", {"is_paused": True})
    for row, dag_id in [(limited, "limited"), (beside_a_backfill, "backfilled")]:
        await_stall(airflow, row, f"Its DAG `{dag_id}` is paused. Unpause it.")
    assert (reload(airflow, joined).is_followed, view(airflow, joined)["stalled"]) == (True, False)

    await_rows(airflow, [expiring, expiring_run], "the expiries", lambda row: row.status == "cancelled")
    assert len(cancel(airflow, joined, limited, beside_a_backfill)) == 3
    set_slots(airflow, "stall", 9)
    await_rows(airflow, [pooled, running, queued], "the work", lambda row: not row.is_followed)
    for row, run in [(expiring, runs[-1]), (expiring_run, run_of(airflow, expiring_run))]:
        assert (run.await_end(), airflow.records(run)) == ("success", [])
        assert reload(airflow, row).executed_at
        assert reload(airflow, row).error_message.startswith("It expired")


@pytest.mark.together
def test_of_a_cancel_and_a_start_that_race_one_wins(airflow):
    set_slots(airflow, "race", 0)
    runs = [airflow.trigger("racing") for _ in range(5)]
    rows = {run: fired(airflow, run) for run in runs}
    rows |= {run_of(airflow, row): row for row in (schedule(airflow, 0, "racing_target") for _ in range(5))}
    await_rows(airflow, rows.values(), "the runs", lambda row: row.executed_at)
    for run in rows:
        run.await_task("after", "scheduled")
    set_slots(airflow, "race", 1)
    # Each cancel comes as its task is queued, or once that has started, whichever is seen first.
    taken = "SELECT run_id FROM task_instance WHERE pool = 'race' AND state <> 'scheduled'"
    left, won = {run.run_id: run for run in rows}, set()
    while left:
        seen = wait_until(
            lambda: left.keys() & {name for (name,) in airflow.sql(taken)}, "a task", every=0.03
        )
        run = left.pop(min(seen))
        if not left:
            run.await_task("after", "success")
        won.update([run] if cancel(airflow, rows[run]) else [])
    assert run not in won
    for run, row in rows.items():
        assert run.await_end() == "success"
        outcome = reload(airflow, row).status, len(airflow.records(run))
        assert outcome == (("cancelled", 0) if run in won else ("executed", 1))


def test_a_task_that_is_queued_skips_itself_after_a_late_cancel(airflow):
    scheduler = airflow.children["scheduler"]
    workers = []
    for process in scheduler.family():
        # A task's process may end meanwhile.
        with suppress(psutil.Error):
            workers += [process] if "airflow worker" in " ".join(process.cmdline()) else []
    try:
        for worker in workers:
            worker.send_signal(signal.SIGSTOP)
        row = schedule(airflow, 0)
        await_stall(
            airflow, row, "No worker has taken its task `receive`. Start one for the queue `default`."
        )
        assert cancel(airflow, row) == [row.id]
    finally:
        for worker in workers:
            worker.send_signal(signal.SIGCONT)
    assert_started_once(airflow, schedule(airflow, 0))
    assert run_of(airflow, row).await_end() == "success"
    assert (run_of(airflow, row).states(), airflow.records(run_of(airflow, row))) == (
        {"receive": "skipped"},
        [],
    )


@pytest.mark.together
@pytest.mark.usefixtures("postgres")
def test_a_slow_run_and_a_failing_database_lose_nothing_and_hold_up_no_other_target(airflow):
    airflow.sql(
        """CREATE FUNCTION migrating() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE undefined_column; END';
        CREATE TRIGGER migrating BEFORE INSERT ON dag_run FOR EACH ROW WHEN (NEW.dag_id = 'failing_target')
        EXECUTE FUNCTION migrating()"""
    )
    slow, failing = schedule(airflow, 0, "slow_target"), schedule(airflow, -60, "failing_target")
    await_rows(airflow, [slow], "the lease", lambda row: row.lease_until)
    other = schedule(airflow, 0)
    await_stall(airflow, failing, "Airflow could not start the run (ProgrammingError). Check its database.")
    # To drop the trigger would wait for the slow run's transaction, and lock the table meanwhile.
    airflow.sql(
        "CREATE OR REPLACE FUNCTION migrating() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"
    )
    await_rows(airflow, [slow, failing, other], "the runs", lambda row: row.executed_at)
    assert reload(airflow, other).executed_at < reload(airflow, slow).executed_at
    for row in (slow, failing):
        run = run_of(airflow, row)
        assert (run.await_end(), len(airflow.records(run))) == ("success", 1)


@pytest.mark.together
def test_a_run_that_no_task_asks_for_is_a_manual_run_of_its_user_with_a_logical_date(airflow):
    asked = {"key": "k", "duration": "1s"}
    row = queries.get(airflow.ledger, airflow.steer("/delays", target_dag_id="by_hand", **asked)["id"])
    with pytest.raises(RuntimeError, match="allows no manual runs"):
        airflow.steer("/delays", target_dag_id="by_operators", **asked)
    # As if the DAG had been edited since.
    request = request_for(0, target_dag_id="by_operators", key="k", stated_at=utcnow(), asked_by="admin")
    ((_, refused),) = runs_by_key.book(
        airflow.ledger, runs_by_key.Booker.outsider("admin", "by_operators", None), [(request, ADD)]
    )
    undated = schedule(airflow, 0, "not_yet")
    await_rows(airflow, [row, refused, undated], "the keeper", lambda row: not row.is_waiting)
    assert "allows no manual runs" in reload(airflow, refused).error_message
    for run in (run_of(airflow, undated), run_of(airflow, row)):
        assert (run.await_end(), len(airflow.records(run))) == ("success", 1)
    info = run.info()
    assert [info[name] for name in ("run_type", "triggered_by", "triggering_user_name")] == [
        "manual",
        "rest_api",
        "admin",
    ]
    assert airflow.records(run)[0]["value"] == info["logical_date"][:10]


@pytest.mark.together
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

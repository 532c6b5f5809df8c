"""A delay's conditions hold when its work starts, however far behind Airflow is.

In most tests the work waits for a pool that does not exist yet, which stands for busy workers.
``test_faults`` has an outage of the ledger at the check.
"""

import json
from datetime import timedelta

import pytest

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.options import Rate
from devtools.processes import wait_until
from tests.live.fired_delays import (
    assert_ran_once,
    await_rows,
    await_stall,
    cancel,
    fired,
    reload,
    run_of,
    view,
)
from tests.support import OFFICE_HOURS, ROOT, arm

pytestmark = pytest.mark.shared_airflow(
    "on_mariadb", "checked.py", "checked_targets.py", ROOT / "dags/example_throttle.py"
)
SECOND = timedelta(seconds=1)


def open_pool(airflow, name):
    airflow.call("POST", "/pools", {"name": name, "slots": 9})


def pause(airflow, dag_id, **conf):
    """Return a run whose pause has fired, and the pause's row."""
    run = airflow.trigger(dag_id, conf)
    return run, fired(airflow, run)


def delayed_run(airflow, dag_id, **fields):
    """Return a run that a delay has started, and the delay's row."""
    row = arm(airflow.ledger, seconds=0, target_dag_id=dag_id, **fields)
    await_rows(airflow, [row], "the run", lambda row: row.executed_at)
    return run_of(airflow, row), row


def assert_skipped(airflow, run, row):
    assert (run.await_end(), run.states()["after"], airflow.records(run)) == ("success", "skipped", [])
    assert (reload(airflow, row).status, reload(airflow, row).started_at) == ("cancelled", None)


@pytest.mark.together(first=True)
def test_a_throttle_limits_the_starts_of_a_backlog(airflow):
    runs = [airflow.trigger("throttled_pause") for _ in range(3)]
    terms = {"throttle": "mail", "rate": Rate(limit=2, per=8 * SECOND)}
    work = [delayed_run(airflow, "throttled_run", **terms) for _ in range(3)]
    work += [(run, fired(airflow, run)) for run in runs]
    for run, _ in work:
        run.await_task("after", "scheduled")
    open_pool(airflow, "throttled")
    shown = wait_until(
        lambda: [each for _, row in work if (each := view(airflow, row))["throttled"]], "a queue"
    )
    assert not any(each["stalled"] for each in shown)
    times = sorted(assert_ran_once(airflow, *each) for each in work)
    assert all(later - earlier >= 8 * SECOND for earlier, later in zip(times, times[2:], strict=False))
    assert any("waits for its turn in the throttle 'mail'" in run.log("after") for run, _ in work)
    assert {run.tasks()["after"]["try_number"] for run, _ in work} == {1}


@pytest.mark.together(first=True)
def test_a_throttle_spans_two_dags_and_a_pause_takes_one_launch_however_long_it_queues(airflow):
    rate = {"limit": 2, "per": "15s"}
    runs = [
        airflow.trigger(dag_id, rate)
        for dag_id in ("example_invoice_mail", "example_newsletter") * 2 + ("example_newsletter",)
    ]
    assert airflow.trigger("example_newsletter", {**rate, "tenant": 6}).await_end() == "success"
    put_off = "SELECT 1 FROM task_instance WHERE task_id = 'turn' AND trigger_timeout > :later"
    wait_until(
        lambda: airflow.sql(put_off, later=utcnow() + timedelta(minutes=5)), "a watchdog to be put off"
    )
    assert [run.await_end() for run in runs] == ["success"] * 5
    rows = sorted(map(airflow.row, runs), key=lambda row: row.executed_at)
    # The first two found no queue. Either may have overtaken a run that was still arming.
    assert rows[2:] == sorted(rows[2:], key=lambda row: row.scheduled_at)
    ends = [row.executed_at for row in rows]
    assert all(
        later - earlier >= timedelta(seconds=15) for earlier, later in zip(ends, ends[2:], strict=False)
    )
    launches = "SELECT count(*) FROM log WHERE event = 'running' AND task_id = 'turn' AND run_id = :run"
    assert [airflow.sql(launches, run=run.run_id)[0][0] for run in runs] == [1] * 5


@pytest.mark.together(first=True)
def test_work_does_not_start_after_its_window_has_closed(airflow):
    closing = (utcnow() + 75 * SECOND).replace(second=0, microsecond=0)
    hours = f"{closing - timedelta(hours=1):%H:%M}-{closing:%H:%M}"
    window = json.dumps(json.loads(OFFICE_HOURS) | {"days": "mon-sun", "hours": hours})
    work = [
        delayed_run(airflow, "windowed_run", time_window=window),
        pause(airflow, "windowed_pause", hours=hours),
    ]
    airflow.await_time(max(closing, utcnow() + 6 * SECOND))
    open_pool(airflow, "windowed")
    for run, row in work:
        run.await_task("after", "up_for_reschedule")
        shown = view(airflow, row)
        assert (shown["waiting_because"], shown["stalled"]) == ("It waits for its window to open.", False)
        assert reload(airflow, row).expected_at == closing + timedelta(hours=23)
        assert ("waits for its window to open" in run.log("after"), airflow.records(run)) == (True, [])
        airflow.steer(f"/delays/{row.id}/resume")
    for each in work:
        assert_ran_once(airflow, *each)


@pytest.mark.together
def test_a_hold_keeps_a_backlog_of_fired_delays_until_it_is_released(airflow):
    released = [pause(airflow, "held_pause"), delayed_run(airflow, "held_run", client_id=5)]
    cancelled = [pause(airflow, "held_pause"), delayed_run(airflow, "held_run", client_id=5)]
    hold = airflow.steer("/holds", client_id=5, duration="1h", reason="The mail provider is down")
    open_pool(airflow, "held")
    for run, _ in released + cancelled:
        run.await_task("after", "up_for_reschedule")
    # Past the grace, after which other work that has not started is stalled.
    airflow.await_time(utcnow(), 7)
    for run, row in released + cancelled:
        assert (view(airflow, row)["held"], view(airflow, row)["stalled"]) == (True, False)
        assert run.log("after").count(f"is held by hold {hold['id']}") == 1
    for run, row in cancelled:
        assert cancel(airflow, row) == [row.id]
        assert_skipped(airflow, run, row)
    assert not any(airflow.records(run) for run, _ in released)
    airflow.steer(f"/holds/{hold['id']}/release")
    for each in released:
        assert_ran_once(airflow, *each)


@pytest.mark.together(first=True)
@pytest.mark.parametrize("end", ["a cancel", "its expiry"])
def test_a_task_that_failed_before_its_code_has_not_started(airflow, end):
    seconds = 15 if end == "its expiry" else 3600
    work = [
        pause(airflow, "failing_pause", expires_after=f"{seconds}s"),
        delayed_run(airflow, "failing_run", expires_after=seconds * SECOND),
    ]
    for run, row in work if end == "a cancel" else ():
        run.await_task("after", "up_for_retry")
        assert cancel(airflow, row) == [row.id]
    for each in work:
        assert_skipped(airflow, *each)


@pytest.mark.together
def test_the_check_reaches_every_shape_of_task(airflow):
    held, first_off, second_off = runs = [airflow.trigger("shapes_of_work") for _ in range(3)]
    for run in runs:
        run.await_task("behind_both", "scheduled")
        run.await_task("behind_empty", "scheduled")
    hold = airflow.steer("/holds", key_prefix=f"{held.run_id}/a", duration="1h")
    for run, name in [(first_off, "a"), (second_off, "b")]:
        assert airflow.steer("/delays/cancel", key=f"{run.run_id}/{name}")["count"] == 1
    open_pool(airflow, "shapes")
    work = ("hooked", "behind_empty", "mapped[0]", "mapped[1]", "deferring", "behind_both")
    for name in work:
        held.await_task(name, "up_for_reschedule")
    assert [airflow.records(held, name) for name in ("pre_execute", "on_execute")] == [[], []]
    airflow.steer(f"/holds/{hold['id']}/release")

    assert {run.await_end() for run in runs} == {"success"}
    went_on = dict.fromkeys(("a", "b", "empty", *work), "success")
    assert held.states() == went_on
    # The release came just after the last task was put off. Woken at once, Airflow could have failed it.
    gaps = """SELECT r.reschedule_date - r.end_date FROM task_reschedule r
        JOIN task_instance t ON t.id = r.ti_id WHERE t.run_id = :run"""
    assert min(gap for (gap,) in airflow.sql(gaps, run=held.run_id)) >= 4 * SECOND
    assert first_off.states() == went_on | dict.fromkeys(work, "skipped")
    assert second_off.states() == went_on | {"behind_both": "skipped"}
    hooks = ("pre_execute", "on_execute", "hooked", "on_skipped")
    assert [len(airflow.records(held, name)) for name in hooks] == [1, 1, 1, 0]
    assert [len(airflow.records(first_off, name)) for name in hooks] == [0, 0, 0, 1]


@pytest.mark.together(first=True)
def test_time_at_the_check_does_not_count_toward_a_sensors_timeout(airflow):
    run, row = pause(airflow, "sensing")
    airflow.steer("/holds", key_prefix=row.key, duration="35s")
    open_pool(airflow, "sensing")
    assert (run.await_end(), len(airflow.records(run, "poke"))) == ("success", 2)


@pytest.mark.together
def test_work_on_an_unchecked_queue_counts_as_started_when_its_delay_fires(airflow):
    work = [pause(airflow, "unchecked_pause"), delayed_run(airflow, "unchecked_run")]
    for run, row in work:
        run.await_task("after", "scheduled")
        assert cancel(airflow, row) == []
    open_pool(airflow, "unchecked")
    for run, _ in work:
        assert (run.await_end(), len(airflow.records(run))) == ("success", 1)


@pytest.mark.together
def test_a_task_that_cannot_reach_the_ledger_is_stalled_with_advice(airflow):
    run, row = pause(airflow, "cut_off")
    await_stall(airflow, row, "list it in [delay] unchecked_queues.")
    assert (airflow.records(run, "remote"), "unchecked_queues" in run.log("remote")) == ([], True)
    run.mark("remote", "failed")
    await_stall(airflow, row, "Its task `remote` failed before it started. Clear it, or cancel the delay.")
    assert cancel(airflow, row) == [row.id]


@pytest.mark.together
def test_runs_that_are_held_at_the_check_leave_their_slots_to_other_runs(airflow):
    held = [arm(airflow.ledger, seconds=0, target_dag_id="crowded_run", client_id=6) for _ in range(16)]
    await_rows(airflow, held, "the runs", lambda row: row.executed_at)
    airflow.steer("/holds", client_id=6, duration="1h")
    open_pool(airflow, "crowded")
    assert_ran_once(airflow, *delayed_run(airflow, "crowded_run"))
    assert not any(row.started_at for row in queries.get_many(airflow.ledger, [row.id for row in held]))
    airflow.call("PATCH", "/dags/crowded_run", {"is_paused": True})
    cancel(airflow, *held)

"""A pause holds nothing. The default limit is 4 here, and the scheduler takes 3 runs a loop.

The triggerer has 4 slots. A crowd of 14 runs of the DAG ``unlimited`` waits throughout, and no test ends one.
"""

from datetime import timedelta

import pytest

from airflow_delay_provider.ledger.store.model import iso, utcnow
from devtools.processes import wait_until
from tests.live.parking import (
    at_the_back,
    await_handed_back,
    await_parked,
    await_shelved,
    backfill,
    count_shelved,
    limit,
    queues,
    runs_of,
    shelved,
    stamps,
)

pytestmark = pytest.mark.shared_airflow("crowded", "parking.py", "plain.py")
# Well under the life of a stamp, so a run that nobody woke would miss it.
PROMPTLY = 60


def test_every_run_reaches_its_delay_with_no_more_than_the_limit_working(airflow):
    assert 1 <= airflow.most_working <= 4
    wait_until(lambda: limit(airflow, "unlimited") == 4 + 14, "the limit")
    wait_until(lambda: len(at_the_back(airflow)) >= 14 - 3, "the stamps")
    assert max(stamps(airflow).values()) <= utcnow() + timedelta(minutes=15)


def test_waiting_delays_leave_the_four_workers_and_the_triggerers_slots_to_others(airflow):
    await_shelved(airflow, *airflow.crowd)
    assert airflow.trigger("stock_sensor").await_end(PROMPTLY) == "success"

    def health():
        return airflow.api.get("/delays/api/v1/health").text

    # Other tests leave delays waiting beside the crowd, and the keeper may still be shelving those.
    wait_until(lambda: f"for 4 slots, and {count_shelved(airflow)} delays shelved." in health(), "the count")
    assert "other deferred tasks wait" not in health()


@pytest.mark.together
def test_a_shelved_delay_follows_actions_and_its_row_follows_its_task(airflow):
    runs = airflow.park_all("plain", *[{"amount": 1, "unit": "days"}] * 6)
    resumed, moved, cancelled, succeeded, failed, deleted = runs
    await_shelved(airflow, *runs)
    airflow.act("resume", resumed)
    airflow.act("cancel", cancelled)
    airflow.move(airflow.row(moved), utcnow() + timedelta(seconds=3))
    succeeded.mark("wait", "success")
    failed.mark("wait", "failed")
    deleted.delete()
    # This installation has no monitor, so only the keeper can close these rows.
    assert "marked as succeeded" in airflow.await_status(succeeded, "cancelled").error_message
    assert "marked as failed" in airflow.await_status(failed, "cancelled").error_message
    assert "no longer exists" in airflow.await_status(deleted, "error").error_message
    for run in (resumed, moved):
        airflow.assert_resumed_once(run)
    cancelled.await_end(PROMPTLY)
    assert airflow.records(cancelled) == []


def test_delays_that_come_due_get_half_the_slots_and_end_with_or_without_one(airflow):
    hold = airflow.steer("/holds", key_prefix="held", duration="1h", reason="An outage")
    held, deadline = airflow.trigger("plain", {"amount": 1, "key": "held"}), utcnow() + timedelta(seconds=16)
    first = airflow.park_all("appointment", *[{"until": iso(deadline)}] * 3)
    second = airflow.park_all("appointment", *[{"until": iso(deadline + timedelta(seconds=8))}] * 3)
    await_shelved(airflow, held, *second)

    assert set(await_handed_back(airflow, first + second, 2)) < set(first)
    wait_until(lambda: list(queues(airflow).values()).count(None) == 2, "the third to be shelved")
    while utcnow() < deadline - timedelta(seconds=1):
        assert list(queues(airflow).values()).count(None) == 2
        airflow.await_time(utcnow(), 0.5)
    for run in first:
        run.await_task("wait", "success")
    assert set(await_handed_back(airflow, second, 2)) < set(second)
    with airflow.without_keeper():
        assert shelved(airflow) & {run.run_id for run in second}
        for run in first + second:
            airflow.assert_resumed_once(run)
    assert [len(airflow.records(run, "launch")) for run in first] == [1] * 3
    airflow.steer(f"/holds/{hold['id']}/release")
    airflow.assert_resumed_once(held)


@pytest.mark.together
def test_the_authors_own_limit_holds(airflow):
    first, second = airflow.park_all("two_at_a_time", {}, {})
    third = airflow.trigger("two_at_a_time")
    await_parked(airflow, second)
    assert (third.info()["state"], limit(airflow, "two_at_a_time")) == ("queued", 2)
    airflow.act("resume", first)
    third.await_task("wait", "deferred", timeout=PROMPTLY)


@pytest.mark.together
def test_a_scheduled_dag_goes_on_getting_runs(airflow):
    airflow.call("PATCH", "/dags/daily", {"is_paused": False})
    wait_until(lambda: len(runs_of(airflow, "daily")) == 7, "a run for each day")
    runs_of(airflow, "daily")[-1].await_task("wait", "deferred")


@pytest.mark.together
def test_a_backfill_ends_or_times_out(airflow):
    day = {"from_date": "2026-01-02T00:00:00Z", "to_date": "2026-01-02T00:00:00Z"}
    airflow.call("POST", "/backfills", {"dag_id": "to_time_out", **day})
    backfill(airflow)
    (late,) = [run for run in runs_of(airflow, "to_time_out") if run.run_id.startswith("backfill")]
    assert (late.await_end(PROMPTLY), late.states()["wait"]) == ("failed", "skipped")


@pytest.mark.together(first=True)
def test_a_parked_run_does_not_miss_its_timeout(airflow):
    run = airflow.park("timing_out")
    await_parked(airflow, run)
    assert run.await_end(PROMPTLY) == "failed"


@pytest.mark.together(first=True)
def test_a_parked_run_misses_no_retry_no_second_delay_no_clear_and_no_mark(airflow):
    siblings = airflow.trigger("with_siblings")
    siblings.await_task("after", "success", timeout=PROMPTLY + 10)

    await_parked(airflow, siblings)
    siblings.clear("after")
    wait_until(lambda: len(airflow.records(siblings)) == 2, "the cleared task", PROMPTLY)
    await_parked(airflow, siblings)
    siblings.mark("wait", "success")
    assert siblings.await_end(PROMPTLY) == "success"


@pytest.mark.together
def test_a_parked_run_does_not_miss_an_earlier_run_that_it_depends_on(airflow):
    airflow.call("PATCH", "/dags/behind_the_past", {"is_paused": False})
    first, second = wait_until(
        lambda: len(found := runs_of(airflow, "behind_the_past")) == 2 and found, "two runs"
    )
    for run in (second, first):
        for name in ("wait", "gate"):
            run.await_task(name, "deferred")
        (gate,) = [row for row in airflow.rows(run) if row.task_id == "gate"]
        airflow.steer(f"/delays/{gate.id}/resume")
        run.await_task("gate", "success")
    second.await_task("after", "success", timeout=PROMPTLY)


@pytest.mark.together
def test_a_delay_that_ended_in_a_paused_dag_goes_on_when_it_is_unpaused(airflow):
    run = airflow.park("unlimited")
    await_parked(airflow, run)
    airflow.call("PATCH", "/dags/unlimited", {"is_paused": True})
    airflow.act("resume", run)
    airflow.await_status(run, "executed")
    airflow.call("PATCH", "/dags/unlimited", {"is_paused": False})
    assert run.await_end(PROMPTLY) == "success"


@pytest.mark.together
def test_a_draining_dag_finishes_its_parked_runs(airflow):
    runs = airflow.park_all("to_drain", *[{}] * 5)
    await_parked(airflow, runs[-1])
    airflow.call("PATCH", "/dags/to_drain", {"scheduling_state": "draining"})
    airflow.act("resume", *runs)
    for run in runs:
        airflow.assert_resumed_once(run)
    wait_until(lambda: airflow.call("GET", "/dags/to_drain")["is_paused"], "the drain to end")


def test_a_task_that_is_added_to_the_file_runs_and_a_parse_ends_the_raised_limit(airflow):
    run = airflow.park("to_edit")
    await_parked(airflow, run)
    declaration = 'with DAG("to_edit"):'
    airflow.edit_dag_file("parking.py", declaration, f'{declaration}\n    after.override(task_id="new")()')
    with airflow.without_keeper():
        airflow.reparse("unlimited")
        wait_until(lambda: limit(airflow, "unlimited") == 4, "the parse")
    run.await_task("new", "success", timeout=PROMPTLY)
    wait_until(lambda: limit(airflow, "unlimited") == 4 + 14, "the limit to be raised again")

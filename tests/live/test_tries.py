"""Retries, clears and templates on a running Airflow whose XComs all go to object storage."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import utcnow
from devtools.processes import wait_until

pytestmark = pytest.mark.shared_airflow("customized", "tries.py")


@contextmanager
def failing_before_the_ledger(airflow, run):
    flag = airflow.home / f"fail-{run.run_id}"
    flag.touch()
    yield
    first = run.tasks()["wait"]["try_number"]
    wait_until(lambda: run.tasks()["wait"]["try_number"] > first + 1, "a try to fail")
    flag.unlink()


@pytest.mark.together
def test_next_module_skips_the_other_branch(airflow):
    run = airflow.trigger("branching")
    airflow.assert_resumed_once(run)
    assert run.states()["other"] == "skipped"


@pytest.mark.together
def test_a_clear_waits_again_although_retries_was_lowered_by_just_that_much(airflow):
    run = airflow.trigger("lowered")
    run.await_task("after", "success")
    airflow.edit_dag_file("tries.py", "RETRIES = 3", "RETRIES = 2")
    airflow.reparse("lowered")
    wait_until(lambda: airflow.call("GET", "/dags/lowered/tasks/wait")["retries"] == 2, "the parse")
    cleared_at = utcnow()
    run.clear("wait", downstream=True)
    wait_until(lambda: len(airflow.records(run)) == 2, "the next task")
    assert run.tasks()["wait"]["max_tries"] == 3
    assert airflow.records(run)[1]["at"] >= cleared_at + timedelta(seconds=4)


@pytest.mark.together
def test_a_cancel_outlasts_a_run_that_was_set_to_queued_and_a_new_try(airflow):
    run = airflow.park("flaky")
    started = run.info()["start_date"]
    airflow.sql("UPDATE dag_run SET state = 'queued' WHERE run_id = :run", run=run.run_id)
    wait_until(lambda: run.info()["start_date"] != started, "the run to start anew")
    with failing_before_the_ledger(airflow, run):
        airflow.act("cancel", run)
    run.await_task("wait", "skipped")
    assert (airflow.row(run).status, airflow.records(run)) == ("cancelled", [])


@pytest.mark.together
@pytest.mark.parametrize("dag_id", ["flaky", "flaky_hand_off"])
def test_an_action_after_a_clear_holds_though_the_new_try_fails_before_the_ledger(airflow, dag_id):
    runs = cancelled, moved = [airflow.trigger(dag_id) for _ in range(2)]
    for run in runs:
        run.await_task("wait", "deferred", "success")
    with failing_before_the_ledger(airflow, cancelled), failing_before_the_ledger(airflow, moved):
        for run in runs:
            run.clear("wait")
        airflow.act("cancel", cancelled)
        deadline = airflow.move(airflow.row(moved), timedelta(days=1)).scheduled_at
    for run in runs:
        run.await_task("wait", "deferred", "success", "skipped")
        assert airflow.row(run).owner.try_number == run.tasks()["wait"]["try_number"] > 2
    assert (airflow.row(cancelled).status, airflow.row(moved).scheduled_at) == ("cancelled", deadline)

    # A clear that comes after the cancel arms again.
    cancelled.clear("wait")
    airflow.await_status(cancelled, "waiting")


@pytest.mark.together
def test_a_resume_after_a_clear_waits_for_the_new_try_however_late_that_comes(airflow):
    run = airflow.park("flaky")
    with failing_before_the_ledger(airflow, run):
        run.clear("wait")
        airflow.act("resume", run)
        airflow.await_time(utcnow(), 3)
    airflow.assert_resumed_once(run)


@pytest.mark.together
def test_a_clear_arms_a_delayed_run_again_that_was_cancelled_before_it(airflow):
    run = airflow.trigger("flaky_hand_off")
    assert run.await_end() == "success"
    airflow.act("cancel", run)
    wait_until(lambda: not airflow.row(run).unseen_since, "the keeper to see that the task has ended")
    run.clear("wait")
    airflow.await_status(run, "waiting")


@pytest.mark.together
def test_a_deadline_in_the_past_is_a_mistake_in_the_second_try_too(airflow):
    run = airflow.trigger("past")
    assert run.await_end() == "failed"
    assert run.tasks()["wait"]["try_number"] == 2
    assert "INVALID_EXECUTION_TIME" in run.log("wait")


@pytest.mark.together
def test_an_armed_delay_needs_none_of_its_templates(airflow):
    airflow.call("POST", "/variables", {"key": "address", "value": "a@example.com"})
    resumed, cancelled = airflow.park_all("variable", {}, {})
    airflow.call("DELETE", "/variables/address")
    airflow.act("resume", resumed)
    airflow.act("cancel", cancelled)
    airflow.assert_resumed_once(resumed, {"value": "a@example.com"})
    cancelled.await_task("wait", "skipped")
    assert resumed.tasks()["wait"]["rendered_fields"]["data"] == "a@example.com"


@pytest.mark.together
def test_the_limits_in_default_args_neither_fail_a_delay_nor_keep_its_clock_from_starting(airflow):
    runs = airflow.park_all("strict_defaults", {}, {})
    assert [airflow.row(run).owner.try_number for run in runs] == [2, 2]


def test_a_cancel_just_after_the_task_was_marked_is_a_conflict(airflow):
    airflow.kill("triggerer")
    run = airflow.park("flaky")
    run.mark("wait", "success")
    answer = airflow.api.post(f"/delays/api/v1/delays/{airflow.row(run).id}/cancel")
    assert (answer.status_code, answer.json()["code"]) == (409, "DELAY_CONFLICT")
    assert airflow.row(run).error_message == "Its task was marked as succeeded."


@pytest.mark.together
def test_native_rendering_leaves_text_alone_and_the_zone_is_the_timetables(airflow):
    row = airflow.row(airflow.park("native", phone="+34600000000"))
    assert (row.key, row.scheduled_at) == ("+34600000000", datetime(2081, 3, 4, 1, tzinfo=UTC))
    assert json.loads(queries.data_of(airflow.ledger, [row.id])[row.id]) == {"version": "1.10", "count": 2}


def test_arming_names_a_pattern_that_would_refuse_the_runs_id(airflow):
    airflow.kill("scheduler")
    airflow.launch("scheduler", {"scheduler.allowed_run_id_pattern": "^run_"})
    run = airflow.trigger("flaky_hand_off")
    assert run.await_end() == "failed"
    assert "allowed_run_id_pattern is '^run_'" in run.log("wait")
    assert airflow.rows(run) == []

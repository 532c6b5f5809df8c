"""``DelayOperator`` on one running Airflow."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import iso, utcnow
from devtools.processes import wait_until
from tests.live.main_job import assert_a_run_pauses_and_resumes_with_its_data
from tests.support import steer

pytestmark = pytest.mark.shared_airflow("default", "plain.py", "urgent.py", "shapes.py", "broken.py")


def values(airflow, run, name):
    return sorted(record["value"]["value"] for record in airflow.records(run, name))


@pytest.mark.together
def test_a_run_pauses_and_resumes_with_its_data(airflow):
    assert_a_run_pauses_and_resumes_with_its_data(airflow)


@pytest.mark.together
def test_templates_and_data_travel_through_a_chain_of_delays(airflow):
    run = airflow.trigger("chain")
    assert run.await_end() == "success"
    first, second = airflow.rows(run)
    assert (first.client_id, first.scheduled_at - first.created_at) == (7, timedelta(seconds=1.2))
    assert (second.delay_node_id, second.status) == ("group.second", "executed")
    assert airflow.records(run)[0]["value"] == {
        "order": {"emoji": "\N{ROCKET}", "big": 2**63 - 1, "null": None, "long": "x" * 70_000},
        "day": "2031-03-04",
        "price": "1.10",
        "id": "00000000-0000-0000-0000-000000000001",
        "delayInfo": {"scheduledAt": iso(second.scheduled_at), "delayAmount": 0.001, "delayUnit": "seconds"},
    }
    assert "xxxxx" not in run.log("first")
    rendered = run.tasks()["first"]["rendered_fields"]
    assert (rendered["delay_unit"], "until" in rendered) == ("Minute", False)


@pytest.mark.together
def test_callbacks_outlets_and_mapping_over_the_output_work(airflow):
    run = airflow.trigger("worker_work")
    assert run.await_end() == "success"
    assert len(airflow.records(run, "callback")) == 1
    assert values(airflow, run, "after") == [[1]]
    assert airflow.records(run, "field")[0]["value"] == 1
    assert airflow.records(run, "plain_fields")[0]["value"] == [
        "a@example.com",
        None,
        2,
        "to a@example.com",
        True,
    ]
    assert airflow.records(run, "mapped_fields")[0]["value"] == ["x", "y"]
    assert len(airflow.records(run, "each")) == 2
    wait_until(lambda: airflow.call("GET", "/dags/on_asset/dagRuns")["total_entries"] == 1, "the asset's run")


@pytest.mark.together
def test_next_module_skips_the_other_children_in_one_launch(airflow):
    run = airflow.trigger("branch")
    run.await_end()
    assert run.states() == {"wait": "success", "chosen": "success", "join": "success", "other": "skipped"}
    assert len(airflow.records(run, "launch")) == 1


@pytest.mark.together
def test_mapped_delays_and_mapped_groups_branch_and_carry_their_own_data(airflow):
    run = airflow.trigger("mapped")
    assert run.await_end() == "success"
    assert {row.delay_node_id for row in airflow.rows(run)} == {
        f"{task}[{index}]" for task in ("wait", "group.wait") for index in (0, 1)
    }
    assert values(airflow, run, "after") == ["a", "b"]
    assert values(airflow, run, "group.chosen") == ["c", "d"]
    assert airflow.records(run, "other") == airflow.records(run, "group.other") == []


@pytest.mark.together
def test_a_cancel_from_another_dag_skips_every_next_task_but_a_teardown(airflow):
    run = airflow.park("cancellable")
    canceller = airflow.trigger("canceller", {"key": run.run_id})
    assert (canceller.await_end(), run.await_end()) == ("success", "success")
    skipped = dict.fromkeys(["wait", "all_success", "none_failed", "all_done"], "skipped")
    assert run.states() == {**skipped, "teardown": "success"}
    assert run.xcom("wait") is None
    assert len(airflow.records(run, "skipped")) == 1
    row = airflow.row(run)
    assert airflow.records(canceller)[0]["value"] == [row.id]
    event = queries.history_of(airflow.ledger, row.id)[-1]
    assert (event.actor, event.reason) == (f"task canceller/{canceller.run_id}/cancel", "replied")


@pytest.mark.together
def test_cancelling_one_mapped_delay_stops_its_item_and_no_other(airflow):
    run = airflow.trigger("cancellable_items")
    wait_until(lambda: len(airflow.rows(run)) == 6, "six rows")
    for key, action in [("a", "cancel"), ("b", "resume")]:
        steer(airflow.ledger, action, *(row for row in airflow.rows(run) if row.key == key))
    assert run.await_end() == "success"
    assert values(airflow, run, "after") == values(airflow, run, "group.next") == ["b"]
    assert values(airflow, run, "plainly") == values(airflow, run, "group.joined") == ["b"]
    assert [len(airflow.records(run, name)) for name in ("item done", "item skipped")] == [1, 1]
    assert run.states()["shared"] == "skipped"
    assert airflow.records(run, "literal") == []


@pytest.mark.together
def test_the_task_follows_a_moved_deadline_and_reports_the_one_that_held(airflow):
    run = airflow.park(amount=1, unit="hours")
    row = airflow.row(run)
    moved = airflow.move(row, timedelta(hours=1))
    wait_until(
        lambda: run.xcom("wait", "delay")["_meta_"]["executeAt"] == iso(moved.scheduled_at), "the XCom"
    )
    airflow.move(row, utcnow() + timedelta(seconds=4))
    airflow.assert_resumed_once(run)


@pytest.mark.together
def test_a_clear_replaces_the_deadline_and_the_old_trigger_has_no_effect(airflow):
    run = airflow.park("urgent")
    old = airflow.row(run)
    run.clear("wait")
    airflow.assert_resumed_once(run)
    new = airflow.row(run)
    assert new.scheduled_at == new.created_at + timedelta(seconds=8) > old.scheduled_at
    assert airflow.actions(new) == ["armed", "replaced"]


@pytest.mark.together
def test_a_templated_mistake_fails_its_task_at_once_and_writes_nothing(airflow):
    run = airflow.trigger("mistakes")
    assert run.await_end() == "failed"
    codes = {
        "amount": "INVALID_DELAY_AMOUNT",
        "tiny": "INVALID_EXECUTION_TIME",
        "past": "INVALID_EXECUTION_TIME",
        "data": "INVALID_DATA",
        "next": "MISSING_NEXT_MODULE",
        "undefined": "INVALID_ARGUMENT",
        "huge": "INVALID_DATA",
        "nobody": "INVALID_ARGUMENT",
        "unit[0]": "INVALID_DELAY_UNIT",
    }
    tasks = run.tasks()
    for name, code in codes.items():
        assert (tasks[name]["state"], tasks[name]["try_number"]) == ("failed", 1)
        assert f"{code}: " in run.log(tasks[name]["task_id"])
    assert airflow.rows(run) == []


@pytest.mark.together
def test_a_literal_mistake_is_an_import_error(airflow):
    (error,) = airflow.call("GET", "/importErrors", filename_pattern="broken.py")["import_errors"]
    assert "MISSING_NEXT_MODULE: nothing follows 'wait'" in error["stack_trace"]


@pytest.mark.together
def test_five_runs_with_one_key_give_one_follow_up_with_the_last_runs_data(airflow):
    *older, last = [airflow.trigger("debounced") for _ in range(5)]
    for run in older:
        run.await_end()
        assert (airflow.row(run).status, airflow.records(run)) == ("cancelled", [])
    airflow.act("resume", last)
    airflow.assert_resumed_once(last)


@pytest.mark.together
def test_the_log_says_why_a_window_moved_the_deadline_and_that_the_run_will_time_out(airflow):
    run = airflow.park("windowed", zone="America/New_York")
    assert airflow.row(run).scheduled_at == datetime(2031, 7, 7, 13, tzinfo=UTC)
    assert "Friday is Independence Day" in run.log("wait")
    assert "will outlast its run" in run.log("wait")

"""What Airflow has only since 3.4: loops, and DAGs that drain. ``test_parked_runs`` drains parked runs."""

from datetime import timedelta

import pytest

from airflow_delay_provider.ledger.conditions import blocked_targets
from devtools.airflow import Run
from devtools.processes import wait_until
from tests.live.fired_delays import reload, set_slots
from tests.support import arm

pytestmark = pytest.mark.shared_airflow("default", "loops.py", "handoff.py", "gated.py")


@pytest.mark.together
def test_each_pass_of_a_loop_waits(airflow):
    looping = airflow.trigger("looping")
    assert looping.await_end(300) == "success"
    waits, hand_offs = (
        [row for row in airflow.rows(looping) if name in row.task_id] for name in ("wait", "hand_off")
    )
    assert [row.status for row in waits] == ["executed"] * 3
    for row, record in zip(waits, airflow.records(looping, "passes.after"), strict=True):
        assert record["at"] >= row.scheduled_at == row.created_at + timedelta(seconds=2)
    assert len(hand_offs) == 3
    for row in hand_offs:
        wait_until(
            lambda row=row: airflow.records(Run(airflow, "target", row.target_run_id)), "the pass's run"
        )


@pytest.mark.together
def test_a_draining_target_gets_no_runs(airflow):
    """A DAG drains until its last run has ended, so one is kept from ending."""
    set_slots(airflow, "drain", 0)
    airflow.trigger("draining_target").await_task("after", "scheduled")
    airflow.call("PATCH", "/dags/draining_target", {"scheduling_state": "draining"})
    row = arm(airflow.ledger, seconds=0, target_dag_id="draining_target")
    obstacle = wait_until(
        lambda: blocked_targets.current(airflow.ledger).get("draining_target"), "the obstacle"
    )
    assert obstacle.reason == "Its DAG `draining_target` is draining. Unpause it."
    assert reload(airflow, row).is_waiting

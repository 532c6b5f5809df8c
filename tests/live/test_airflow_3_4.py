"""What Airflow has only since 3.4: loops, and DAGs that drain. ``test_parked_runs`` drains parked runs."""

from datetime import timedelta

import pytest

from devtools.airflow import Run
from devtools.processes import wait_until
from tests.live import late_cancels

pytestmark = pytest.mark.shared_airflow("default", "loops.py", "handoff.py", "gated.py")


@pytest.mark.together
def test_each_pass_of_a_loop_waits(airflow):
    looping = airflow.trigger("looping")
    assert looping.await_end() == "success"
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
    late_cancels.assert_a_draining_target_gets_no_runs(airflow)

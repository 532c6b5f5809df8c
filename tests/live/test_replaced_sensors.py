"""The keeper turns a deferred stock sensor into a delay as soon as its DAG has one in its place."""

from datetime import UTC, datetime, timedelta

import pytest

from devtools.processes import wait_until

pytestmark = pytest.mark.shared_airflow("default", "replaced_sensors.py")


def test_sensors_become_delays_and_a_worker_that_is_behind_ends_none_early(airflow):
    runs = [airflow.trigger(dag_id) for dag_id in ("was_wait", "was_time", "was_all_trigger")]
    wait, at_time, all_trigger = runs
    for run in runs:
        run.await_task("wait", "deferred")
    started_at = datetime.fromisoformat(wait.tasks()["wait"]["start_date"])

    airflow.edit_dag_file("replaced_sensors.py", "SCHEDULER_HAS_IT = False", "SCHEDULER_HAS_IT = True")
    airflow.reparse("was_wait")
    wait_until(lambda: wait.log("wait").count("Pausing task as DEFERRED") > 1, "the sensor to defer again")
    assert airflow.rows(wait) == []
    airflow.steer("/delays/cancel", key=at_time.run_id)
    airflow.edit_dag_file("replaced_sensors.py", "WORKERS_HAVE_IT = False", "WORKERS_HAVE_IT = True")
    wait_until(lambda: all(map(airflow.rows, runs)), "the three delays")

    late_by = airflow.row(wait).scheduled_at - (started_at + timedelta(hours=2))
    assert timedelta() <= late_by < (airflow.row(wait).created_at - started_at) / 4
    assert airflow.row(at_time).scheduled_at == started_at.replace(
        hour=23, minute=59, second=59, microsecond=0
    )
    assert airflow.row(all_trigger).scheduled_at == datetime(2051, 1, 1, tzinfo=UTC)
    assert not any(map(airflow.records, runs))
    airflow.act("resume", wait, all_trigger)
    airflow.assert_resumed_once(wait)
    airflow.assert_resumed_once(all_trigger)
    assert (at_time.await_end(), at_time.states()["after"]) == ("success", "skipped")

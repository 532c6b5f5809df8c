"""A task that has waited as a stock sensor goes on as a delay, which counts from the task's first start."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.schema import delays, history
from devtools.processes import wait_until

pytestmark = [
    pytest.mark.shared_airflow("default", "moving_in.py", "replaced_sensors.py"),
    pytest.mark.together,
]
HOUR = timedelta(hours=1)
OF_THE_WAIT = "dag_id = :dag AND run_id = :run AND task_id = 'wait'"


def first_start(run):
    return datetime.fromisoformat(run.tasks()["wait"]["start_date"])


def time_out(airflow, run):
    """Let the timeout of a deferred task pass: a sensor's, or a delay's watchdog."""
    statement = f"UPDATE task_instance SET trigger_timeout = :now WHERE {OF_THE_WAIT}"
    airflow.sql(statement, now=utcnow(), dag=run.dag_id, run=run.run_id)


def fire_sensor(airflow, run):
    """Give a deferred sensor a trigger whose time has come, in place of waiting for its own."""
    copy = """INSERT INTO trigger (classpath, kwargs, created_date)
        SELECT classpath, :kwargs, created_date FROM trigger
        WHERE id = (SELECT trigger_id FROM task_instance WHERE {}) RETURNING id"""
    kwargs = '{"target_time": "2020-01-01T00:00:00+00:00"}'
    names = {"dag": run.dag_id, "run": run.run_id}
    ((trigger_id,),) = airflow.sql(copy.format(OF_THE_WAIT), kwargs=kwargs, **names)
    airflow.sql(f"UPDATE task_instance SET trigger_id = :id WHERE {OF_THE_WAIT}", id=trigger_id, **names)


def armed_row(airflow, run):
    (row,) = wait_until(lambda: airflow.rows(run), f"the delay of {run.path}", 90)
    return row


@pytest.fixture(scope="module")
def sensors(airflow):
    """Start the sensors, and replace them. Return each DAG's run, and when its sensor first started."""
    dag_ids = ("was_deferred", "timed_out", "in_an_outage", "was_due", "was_poking")
    runs = {name: airflow.trigger(name) for name in dag_ids}
    first_starts = {}
    for name, run in runs.items():
        run.await_task("wait", "deferred", "up_for_reschedule")
        first_starts[name] = first_start(run)
    # Airflow overwrites the start_date of a sensor at each poke.
    pokes = f"""SELECT start_date FROM task_reschedule
        WHERE ti_id IN (SELECT id FROM task_instance WHERE {OF_THE_WAIT}) ORDER BY id"""
    names = {"dag": "was_poking", "run": runs["was_poking"].run_id}
    wait_until(lambda: len(airflow.sql(pokes, **names)) > 1, "a second poke")
    first_starts["was_poking"] = airflow.sql(pokes, **names)[0].start_date
    airflow.edit_dag_file("moving_in.py", "MOVED = False", "MOVED = True")
    return {name: (run, first_starts[name]) for name, run in runs.items()}


def assert_counts_from(row, started_at, length):
    """The two clocks are read a moment apart, which can only make the deadline later."""
    assert timedelta() <= row.scheduled_at - length - started_at < (row.created_at - started_at) / 2
    assert row.is_waiting


@pytest.mark.parametrize(
    ("dag_id", "wake"),
    [("was_deferred", fire_sensor), ("timed_out", time_out), ("was_poking", lambda *_: None)],
    ids=["its deadline", "its timeout", "its next poke"],
)
def test_a_sensor_that_comes_back_as_a_delay_waits_for_the_rest(airflow, sensors, dag_id, wake):
    run, started_at = sensors[dag_id]
    wake(airflow, run)
    row = armed_row(airflow, run)
    assert_counts_from(row, started_at, 2 * HOUR)
    run.await_task("wait", "deferred")
    assert airflow.records(run) == []
    airflow.act("resume", run)
    airflow.assert_resumed_once(run)
    assert run.tasks()["wait"]["try_number"] == 1


def test_an_outage_neither_fails_the_move_nor_restarts_the_wait(airflow, sensors):
    run, started_at = sensors["in_an_outage"]
    fire_sensor(airflow, run)
    wait_until(lambda: "until the ledger is back" in run.log("wait"), "the outage")
    run.await_task("wait", "deferred")
    airflow.edit_dag_file("moving_in.py", "HAS_NO_LEDGER = True", "HAS_NO_LEDGER = False")
    time_out(airflow, run)
    assert_counts_from(armed_row(airflow, run), started_at, 2 * HOUR)
    airflow.act("resume", run)
    airflow.assert_resumed_once(run)


def test_a_stated_time_that_has_passed_does_not_fail_the_task(airflow, sensors):
    run, _ = sensors["was_due"]
    fire_sensor(airflow, run)
    airflow.assert_resumed_once(run)


def test_time_at_the_start_check_does_not_count_as_waiting(airflow):
    run = airflow.trigger("put_off")
    run.await_task("first", "deferred")
    airflow.act("resume", run)
    # Its pool does not exist yet, which stands for busy workers.
    run.await_task("wait", "scheduled")
    hold = airflow.steer("/holds", key_prefix=run.run_id, duration="1h")
    airflow.call("POST", "/pools", {"name": "put_off", "slots": 1})
    run.await_task("wait", "up_for_reschedule")
    airflow.steer(f"/holds/{hold['id']}/release")
    run.await_task("wait", "deferred")
    _, second = airflow.rows(run)
    assert second.scheduled_at == second.created_at + HOUR


def test_a_delay_whose_row_is_lost_fails_rather_than_wait_less(airflow):
    run = airflow.park("loses_its_row")
    row = airflow.row(run)
    with airflow.ledger.connect() as connection:
        connection.execute(history.delete().where(history.c.delay_id == row.id))
        connection.execute(delays.delete().where(delays.c.id == row.id))
    time_out(airflow, run)
    run.await_task("wait", "failed")
    assert "lacks the task's row" in run.log("wait")
    assert (airflow.rows(run), airflow.records(run)) == ([], [])


def test_the_keeper_turns_sensors_into_delays_and_a_worker_that_is_behind_ends_none_early(airflow):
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

"""Looking at fired delays and their work, and the test of late cancels that every version of Airflow runs."""

from datetime import datetime

from airflow.utils.db import DBLocks

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.service import views
from devtools.airflow import Run
from devtools.processes import wait_until
from tests.support import arm, ids, steer


def set_slots(airflow, pool, slots):
    airflow.api.post("/api/v2/pools", json={"name": pool, "slots": slots})
    # On psycopg 3, Airflow's scheduler crashes when it meets a locked pool, so take its own lock first.
    airflow.sql(
        "UPDATE slot_pool SET slots = :slots FROM pg_advisory_xact_lock(:lock) WHERE pool = :pool",
        pool=pool,
        slots=slots,
        lock=DBLocks.SCHEDULER_CRITICAL_SECTION.value,
    )


def reload(airflow, row):
    return queries.get(airflow.ledger, row.id)


def run_of(airflow, row):
    return Run(airflow, row.target_dag_id, row.target_run_id)


def cancel(airflow, *rows):
    """Cancel over REST, and return the ids of the delays that it stopped."""
    return sorted(each["id"] for each in airflow.steer("/delays/cancel", ids=ids(rows))["delays"])


def await_rows(airflow, rows, what, is_done):
    wait_until(lambda: all(map(is_done, queries.get_many(airflow.ledger, ids(rows)))), what)


def assert_started_once(airflow, *rows):
    for row in rows:
        wait_until(
            lambda row=row: reload(airflow, row).status == "executed", f"delay {row.id} to be executed"
        )
        row, run = reload(airflow, row), run_of(airflow, row)
        assert run.await_end() == "success"
        (record,) = airflow.records(run)
        assert record["value"] == row.output(queries.data_of(airflow.ledger, [row.id])[row.id])
        assert datetime.fromisoformat(run.info()["logical_date"]) >= row.scheduled_at


def view(airflow, row):
    return next(views.of_delays(airflow.ledger, [reload(airflow, row)]))


def await_stall(airflow, row, cause):
    def has_stalled():
        return (shown := view(airflow, row))["stalled"] and cause in shown["waiting_because"]

    wait_until(has_stalled, f"delay {row.id} to stall with: {cause}", 45)


def fired(airflow, run):
    return wait_until(lambda: [row for row in airflow.rows(run) if row.executed_at], "the firing")[0]


def item_of(airflow, run, index):
    return next(row for row in airflow.rows(run) if row.map_index == index)


def assert_late_cancels_stop_work_behind_a_full_pool(airflow):
    set_slots(airflow, "gate", 0)
    airflow.await_dag("gated_target")
    plain = airflow.trigger("gated")
    expanded, waiting, group = (
        airflow.trigger(dag_id, {"lengths": ["1s", "1s", last]})
        for dag_id, last in [("gated_items", "1s"), ("gated_items", "1h"), ("gated_group", "1s")]
    )
    running, queued = (arm(airflow.ledger, seconds=ago, target_dag_id="gated_target") for ago in (-2, -1))
    plain.await_task("all_done", "scheduled")
    expanded.await_task("send[2]", "scheduled")
    waiting.await_task("wait[1]", "success")
    waiting.await_task("wait[2]", "deferred")
    group.await_task("each.send[1]", "scheduled")
    run_of(airflow, running).await_task("after", "scheduled")

    assert cancel(airflow, airflow.row(plain), queued) == sorted(ids([airflow.row(plain), queued]))
    rows = [running, *(item_of(airflow, run, 1) for run in (expanded, waiting, group))]
    assert cancel(airflow, *rows) == sorted(ids(rows))
    for row in queries.get_many(airflow.ledger, ids([*rows, queued, airflow.row(plain)])):
        assert (row.status, bool(row.executed_at)) == ("cancelled", True)

    set_slots(airflow, "gate", 9)
    steer(airflow.ledger, "resume", item_of(airflow, waiting, 2))
    targets = [run_of(airflow, row) for row in (running, queued)]
    assert {run.await_end() for run in (plain, expanded, waiting, group, *targets)} == {"success"}
    skipped = dict.fromkeys(("after", "later", "all_done"), "skipped")
    assert plain.states() == skipped | {"wait": "success", "tidy": "success"}
    assert [run.states() for run in targets] == [{"after": "skipped", "tidy": "skipped"}] * 2
    sends = [(run, name) for run in (expanded, waiting) for name in ("send", "log")]
    for run, name in [*sends, (group, "each.send"), (group, "each.late")]:
        assert sorted(record["value"] for record in airflow.records(run, name)) == [0, 2], (run.path, name)

    await_rows(airflow, rows, "the keeper to let the rows go", lambda row: not row.review_at)
    plain.clear("all_done")
    assert (plain.await_end(), plain.states()["all_done"]) == ("success", "skipped")
    assert not any(airflow.records(run, name) for run in (plain, *targets) for name in ("after", "all_done"))

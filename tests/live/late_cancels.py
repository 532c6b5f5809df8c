"""Cancels that come after the firing. They lean on Airflow's internals, so every version runs them."""

from airflow_delay_provider.ledger.reading import queries
from tests.live.fired_delays import await_rows, cancel, run_of, set_slots
from tests.support import arm, ids, steer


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

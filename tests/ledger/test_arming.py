"""Writing rows, on each database. The servers' zone is +05:30."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pendulum
import pytest

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger import arming, firing, queries, steering
from airflow_delay_provider.ledger.model import Status, utcnow
from airflow_delay_provider.values import MAX_DATA_BYTES, encode_data
from tests.support import RUN_AFTER, arm, attempt, clear_of, retry_of


def actions(ledger, row):
    return [event.action for event in queries.history_of(ledger, row.id)]


@pytest.mark.parametrize(
    "deadline",
    [
        datetime(2031, 3, 4, 5, 6, 7, 999_999, tzinfo=UTC),
        datetime(2126, 1, 1, 0, 0, 0, 1, tzinfo=UTC),
        pendulum.datetime(2040, 7, 1, 9, 30, 0, 500, tz="America/New_York"),
    ],
)
def test_a_deadline_comes_back_to_the_microsecond(ledger, deadline):
    row = arm(ledger, scheduled_at=deadline)
    assert queries.get(ledger, row.id).scheduled_at == deadline


def test_the_longest_ids_are_stored_whole(ledger):
    by = attempt(dag_id="d" * 250, run_id="\N{ROCKET}" * 250, task_id="t" * 250, map_index=2**31 - 1)
    row = queries.get(ledger, arm(ledger, by, key="\N{ROCKET}" * 255, client_id=2**63 - 1).id)
    assert row.workflow_id == f"{by.dag_id}/{by.run_id}"
    assert row.delay_node_id == f"{by.task_id}[2147483647]"
    assert (row.key, row.client_id) == ("\N{ROCKET}" * 255, 2**63 - 1)


def test_ids_and_keys_that_differ_only_in_case_or_accent_are_different(ledger):
    rows = [arm(ledger, attempt(run_id=a, task_id=b), key=a) for a in ("run", "RUN", "rún") for b in "tT"]
    assert len({row.id for row in rows}) == 6
    assert queries.search(ledger, queries.Filter(key="RUN"), order_by="id") == rows[2:4]


@pytest.mark.parametrize(
    "data",
    [
        {"emoji": "\N{ROCKET}", "big": 2**63 - 1, "null": None, "sql": "'); DROP TABLE x; -- %s :a \\"},
        {"text": "x" * 70_000},
        {"text": "'" * (MAX_DATA_BYTES - len('{"text":""}'))},
    ],
    ids=["awkward", "70 kB", "1 MiB"],
)
def test_data_comes_back_equal(ledger, data):
    row = arm(ledger, continuation_data=encode_data(data))
    assert json.loads(queries.data_of(ledger, [row.id])[row.id]) == data


def test_a_retry_keeps_the_deadline_and_fences_the_old_try(ledger):
    first = attempt()
    row = arm(ledger, first, seconds=-1)
    kept = arm(ledger, retry_of(first), seconds=500)
    assert (kept.id, kept.scheduled_at, kept.try_number) == (row.id, row.scheduled_at, 2)
    assert firing.fire(ledger, [firing.Claim.of(row)], utcnow())[row.id].is_waiting
    assert actions(ledger, row) == ["armed"]


def test_a_retry_keeps_a_cancellation(ledger):
    first = attempt()
    steering.cancel(ledger, [arm(ledger, first).id], utcnow(), "admin", None)
    assert arming.adopt(ledger, retry_of(first), utcnow()).status == "cancelled"


@pytest.mark.parametrize(
    "again",
    [clear_of, lambda _: attempt(run_after=RUN_AFTER + timedelta(hours=1)), lambda _: attempt()],
    ids=["cleared", "run re-created", "scheduled run re-created"],
)
def test_a_clear_or_a_new_run_replaces_even_an_executed_row(ledger, again):
    first = attempt()
    row = arm(ledger, first, seconds=-1)
    firing.fire(ledger, [firing.Claim.of(row)], utcnow())
    second = again(first)
    assert arming.adopt(ledger, second, utcnow()) is None
    new = arm(ledger, second, continuation_data='{"new":1}')
    assert new == queries.get(ledger, row.id)
    assert (new.status, new.executed_at, new.ti_id) == ("waiting", None, second.ti_id)
    assert queries.data_of(ledger, [row.id]) == {row.id: '{"new":1}'}
    replaced = queries.history_of(ledger, row.id)[-1]
    assert (replaced.action, *replaced[-2:]) == ("replaced", row.scheduled_at, new.scheduled_at)


def test_a_retry_in_a_re_created_run_does_not_inherit_the_old_runs_firing(ledger):
    row = arm(ledger, attempt(run_started_at=RUN_AFTER), seconds=-1)
    firing.fire(ledger, [firing.Claim.of(row)], utcnow())
    second_try = retry_of(attempt(run_started_at=utcnow()))
    assert arming.adopt(ledger, second_try, utcnow()) is None
    new = arm(ledger, second_try)
    assert arming.adopt(ledger, retry_of(second_try), utcnow()).scheduled_at == new.scheduled_at > utcnow()


@pytest.mark.parametrize("target", [None, "target"])
@pytest.mark.parametrize(("seconds_after_clear", "status"), [(-5, "waiting"), (5, "cancelled")])
def test_a_clear_undoes_only_a_cancel_that_came_before_it(ledger, target, seconds_after_clear, status):
    first = attempt()
    row, cleared = arm(ledger, first, target_dag_id=target), clear_of(first)
    steering.cancel(ledger, [row.id], utcnow() + timedelta(seconds=seconds_after_clear), "admin", None)
    assert arm(ledger, cleared, target_dag_id=target).status == status


def test_a_clear_arms_again_though_the_failed_tasks_row_is_closed_after_it(ledger):
    first = attempt()
    row, cleared = arm(ledger, first), clear_of(first)
    late = utcnow() + timedelta(seconds=5)
    firing.settle(ledger, {row.id: row.ti_id}, Status.CANCELLED, late, "monitor", "Marked as failed.")
    assert arm(ledger, cleared).is_waiting


@pytest.mark.parametrize(("seconds_after_clear", "holds"), [(-5, False), (5, True)])
def test_a_clear_undoes_only_a_reschedule_that_came_before_it(ledger, seconds_after_clear, holds):
    first = attempt()
    row, cleared = arm(ledger, first), clear_of(first)
    at = utcnow() + timedelta(seconds=seconds_after_clear)
    (moved,) = steering.reschedule(ledger, row.id, timedelta(days=1), at, "admin", None)
    assert (arm(ledger, cleared, continuation_data='{"new":1}').scheduled_at == moved.scheduled_at) == holds
    assert queries.data_of(ledger, [row.id]) == {row.id: '{"new":1}'}


@pytest.mark.parametrize("successor", [retry_of, clear_of])
def test_a_superseded_try_cannot_take_the_row_back(ledger, successor):
    stale = attempt()
    row = arm(ledger, successor(stale))
    with pytest.raises(DelayConflict):
        arm(ledger, stale)
    assert queries.get(ledger, row.id) == row


def test_a_backfill_keeps_the_deadline_and_the_next_clear_replaces_it(ledger):
    first = attempt()
    row = arm(ledger, first, seconds=-60)
    assert firing.stamp(ledger, row, utcnow())
    backfill = clear_of(first)
    assert arm(ledger, backfill).scheduled_at == row.scheduled_at
    assert arm(ledger, retry_of(backfill)).scheduled_at == row.scheduled_at
    assert arm(ledger, clear_of(retry_of(backfill))).scheduled_at > utcnow()
    assert actions(ledger, row) == ["armed", "backfilled", "replaced"]


def test_racing_writers_leave_one_row_for_each_task(ledger):
    attempts = [attempt(map_index=index) for index in range(10)]
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda by: arm(ledger, by), [by for by in attempts for _ in range(8)]))
    assert len(set(rows)) == 10
    assert [actions(ledger, row) for row in set(rows)] == [["armed"]] * 10


def test_debounce_keeps_the_newest_run_when_all_arm_at_once(ledger):
    def arm_and_debounce(key, minute):
        by = attempt(run_id=f"{key}{minute}", run_after=RUN_AFTER + timedelta(minutes=minute))
        steering.debounce(ledger, arm(ledger, by, key=key), utcnow())

    for key in "abcdefgh":
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(arm_and_debounce, key * 5, [2, 4, 0, 3, 1]))
    waiting = queries.search(ledger, queries.Filter(status="waiting"))
    assert [row.run_id for row in waiting] == [f"{key}4" for key in "abcdefgh"]


def test_debounce_leaves_other_tasks_dags_keys_and_clients_alone(ledger):
    arm(ledger, attempt(task_id="other"), key="k")
    arm(ledger, attempt(dag_id="other"), key="k")
    arm(ledger, key="K")
    arm(ledger, key="k", client_id=7)
    older = arm(ledger, key="k")
    newest = arm(ledger, attempt(run_id="new", run_after=RUN_AFTER + timedelta(seconds=1)), key="k")
    assert [row.id for row in steering.debounce(ledger, newest, utcnow())] == [older.id]

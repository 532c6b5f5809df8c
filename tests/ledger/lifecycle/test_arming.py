"""Writing rows, on each database. The servers' zone is +05:30."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pendulum
import pytest

from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.values import MAX_DATA_BYTES, encode_data
from tests.support import REPLACE, RUN_AFTER, actions_of, arm, attempt, ids, lease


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
    assert queries.search(ledger, Filter(key="RUN"), order_by="id") == rows[2:4]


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


def test_racing_writers_leave_one_row_for_each_task(ledger):
    attempts = [attempt(map_index=index) for index in range(10)]
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda by: arm(ledger, by), [by for by in attempts for _ in range(8)]))
    assert len(set(rows)) == 10
    assert [actions_of(ledger, row) for row in set(rows)] == [["armed"]] * 10


def test_debounce_keeps_the_newest_run_when_all_arm_at_once(ledger):
    def arm_and_debounce(key, minute):
        by = attempt(run_id=f"{key}{minute}", run_after=RUN_AFTER + timedelta(minutes=minute))
        arm(ledger, by, key=key, rule=REPLACE)

    for key in "abcdefgh":
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(arm_and_debounce, key * 5, [2, 4, 0, 3, 1]))
    waiting = queries.search(ledger, Filter(status="waiting"))
    assert [row.run_id for row in waiting] == [f"{key}4" for key in "abcdefgh"]


def test_debounce_leaves_other_tasks_dags_keys_and_clients_alone(ledger):
    arm(ledger, attempt(task_id="other"), key="k")
    arm(ledger, attempt(dag_id="other"), key="k")
    arm(ledger, key="K")
    arm(ledger, key="k", client_id=7)
    older = arm(ledger, key="k")
    arm(ledger, attempt(run_id="new", run_after=RUN_AFTER + timedelta(seconds=1)), key="k", rule=REPLACE)
    assert ids(queries.search(ledger, Filter(status="cancelled"))) == [older.id]


def test_debounce_also_cancels_a_run_that_is_just_being_made(ledger):
    (older,) = lease(ledger, arm(ledger, seconds=-1, key="k", target_dag_id="target"))
    newer = arm(
        ledger, attempt(run_after=utcnow()), seconds=-1, key="k", target_dag_id="target", rule=REPLACE
    )
    assert delayed_runs.complete(ledger, [older], utcnow()) == []
    assert queries.get(ledger, older.id).is_cancelled_late
    assert ids(delayed_runs.due(ledger, "target", utcnow(), 10)) == [newer.id]


def test_each_pass_of_a_loop_has_a_row(ledger):
    assert (
        len({arm(ledger, attempt(task_id="t" * 250, loop_pass=f"{n}.{'0' * 30}")).id for n in range(3)}) == 3
    )

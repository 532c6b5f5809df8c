"""Bulk arming and leases."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, timedelta

import pytest
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time.comms import ErrorResponse

from airflow_delay_provider import DelayedRun, DelayError, DelayHook
from airflow_delay_provider.dispatcher.starting import Starter
from airflow_delay_provider.ledger import leases, queries
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.service import runs
from tests.support import arm, attempt, clear_of, retry_of

hook = DelayHook("admin")


@pytest.fixture
def schedule(ledger, monkeypatch):
    # There is no Airflow in this tier to ask for the target. The live tests do ask.
    monkeypatch.setattr(supervisor, "require_dispatch", lambda _: None)
    return lambda by, items: runs.schedule_runs(ledger, by, items, UTC)


def run(key, hours=1, dag_id="target", data=None):
    return DelayedRun(dag_id=dag_id, key=key, at=utcnow() + timedelta(hours=hours), data=data)


def due_row(ledger, seconds=-1, target="target"):
    return arm(ledger, seconds=seconds, target_dag_id=target)


def test_a_repeated_key_replaces_the_earlier_one_of_the_same_target(schedule):
    by = attempt()
    schedule(by, [run("a", data=1), run("b", data=1), run("a", data=2), run("a", dag_id="other", data=3)])
    schedule(by, [run("b", data=4)])
    found = {(row.target_dag_id, row.key): hook.data(row.id)["value"] for row in hook.list()}
    assert found == {("target", "a"): 2, ("target", "b"): 4, ("other", "a"): 3}


def test_long_keys_that_differ_only_at_the_end_are_different(schedule):
    assert schedule(attempt(task_id="t" * 250), [run("k" * 254 + end, dag_id="d" * 250) for end in "ab"]) == 2


def test_a_retry_adds_what_is_missing_and_fires_nothing_again(ledger, schedule):
    by = attempt()
    schedule(by, [run("fired", -1), run("cancelled"), run("waiting")])
    leases.complete(ledger, leases.due(ledger, utcnow(), 10), utcnow())
    hook.cancel(key="cancelled")
    before = {row.key: (row.status, row.scheduled_at, row.token) for row in hook.list()}
    assert schedule(retry_of(by), [run(key, 5) for key in [*before, "fired", "new"]]) == 1
    assert {row.key: (row.status, row.scheduled_at, row.token) for row in hook.list()[:3]} == before


def test_a_clear_arms_again_under_a_new_run_id(ledger, schedule):
    by = attempt()
    schedule(by, [run("a", -1)])
    (old,) = leases.take(ledger, hook.list(), utcnow())
    schedule(clear_of(by), [run("a")])
    assert leases.complete(ledger, [old], utcnow()) == []
    assert hook.get(old.id).target_run_id != old.target_run_id


def test_large_data_is_split_into_batches_that_the_server_takes(schedule):
    assert schedule(attempt(), (run(f"k{number}", data="'" * 1_000_000) for number in range(20))) == 20


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_memory_does_not_grow_with_the_number_of_runs(schedule):
    def peak(count):
        tracemalloc.start()
        schedule(attempt(run_id=str(count)), (run(f"k{number}") for number in range(count)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1500) * 1.5 > peak(7500)


def test_a_bad_run_is_named_by_its_position(schedule):
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: run number 2: key is empty"):
        schedule(attempt(), [run("a"), run(" ")])


def test_due_rows_come_oldest_first_without_held_targets_or_paused_tasks(ledger):
    newer, older = due_row(ledger, -1), due_row(ledger, -9)
    due_row(ledger, -20, "held"), due_row(ledger, 60), arm(ledger, seconds=-30)
    assert leases.due(ledger, utcnow(), 10, ["held"]) == [older, newer]


def test_of_racing_dispatchers_one_gets_each_lease(ledger):
    rows = [due_row(ledger) for _ in range(20)]
    with ThreadPoolExecutor(4) as pool:
        taken = pool.map(lambda _: leases.take(ledger, rows, utcnow()), range(4))
    assert sorted(row.id for batch in taken for row in batch) == [row.id for row in rows]


def test_a_leased_row_refuses_actions_even_after_its_lease_has_expired(ledger):
    long_ago = utcnow() - 2 * leases.LEASE
    (row,) = leases.take(ledger, [due_row(ledger, -3600)], long_ago)
    with pytest.raises(DelayError, match=r"^DELAY_CONFLICT: .*being started"):
        hook.cancel(row.id)
    assert leases.due(ledger, long_ago, 10) == []
    (again,) = leases.take(ledger, leases.due(ledger, utcnow(), 10), utcnow())
    assert again.target_run_id == row.target_run_id
    leases.release(ledger, [row])
    assert hook.get(row.id).lease_until == again.lease_until


def test_a_row_that_was_cancelled_since_it_was_read_is_not_leased(ledger):
    row = due_row(ledger)
    hook.cancel(row.id)
    assert leases.take(ledger, [row], utcnow()) == []


def test_a_missing_target_is_tried_for_a_day_and_resume_tries_again(ledger):
    row, other, first = due_row(ledger, -10 * 86400), due_row(ledger, target="other"), utcnow()
    for waited, status in [(0, "waiting"), (86399, "waiting"), (86400, "error")]:
        leases.note_missing_target(ledger, "target", first + timedelta(seconds=waited), "It is missing.")
        assert (hook.get(row.id).status, hook.get(row.id).error_message) == (status, "It is missing.")
    assert queries.get(ledger, other.id) == other
    (resumed,) = hook.resume(row.id)
    assert resumed in leases.due(ledger, utcnow(), 10)
    assert (resumed.failing_since, resumed.token) == (None, row.token)


def test_a_request_with_no_clear_answer_is_tried_less_and_less_often_for_a_day(ledger):
    row, now, pauses = due_row(ledger), utcnow(), []
    while row.is_waiting:
        (row,) = leases.take(ledger, leases.due(ledger, now, 1), now)
        leases.note_unknown_outcome(ledger, row, now, "No answer.")
        row = hook.get(row.id)
        if row.lease_until:
            pauses.append((row.lease_until - now).total_seconds())
            now = row.lease_until
    assert pauses[:7] == [30, 30, 60, 120, 240, 480, 600]
    assert (row.status, timedelta(seconds=sum(pauses)).days) == ("error", 1)


def test_rows_that_get_no_clear_answer_starve_neither_their_own_target_nor_another(ledger, mocker):
    bad = {due_row(ledger, -9).target_run_id for _ in range(60)}
    good, other = due_row(ledger, -2), due_row(ledger, -1, "other")

    def answer(dag_id, run_id, conf, note):
        if run_id in bad:
            raise AirflowRuntimeError(ErrorResponse(detail={"status_code": 500}))

    requests = mocker.patch.object(supervisor, "start_run", side_effect=answer)
    mocker.patch.object(supervisor, "count_runs", return_value=0)
    starter = Starter(ledger, max_queued_runs=100)
    while starter.start_due():
        pass
    assert [row.id for row in hook.list(status="executed")] == [good.id, other.id]
    assert [call.args[0] for call in requests.mock_calls[:3]] == ["target", "other", "target"]

"""What a new try does to its task's row, for both operators."""

from datetime import UTC

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.lifecycle import arming, pauses
from airflow_delay_provider.ledger.store.model import Status, utcnow
from airflow_delay_provider.service import operator_arming
from airflow_delay_provider.timing.deadline import TimeRules
from tests.support import (
    DAY,
    HOUR,
    RUN_AFTER,
    actions_of,
    arm,
    attempt,
    clear_of,
    end_task,
    fire,
    lease,
    on_sqlite,
    retry_of,
    start,
)

hook = DelayHook("admin")
both_operators = pytest.mark.parametrize("target", [None, "target"])


def unsure_of(earlier):
    """A retry after another task was cleared, or a clear that left max_tries as it was."""
    return retry_of(earlier)._replace(clear_number=earlier.clear_number + 1)


def requeued_of(earlier):
    return retry_of(earlier)._replace(run_started_at=utcnow())


def test_a_retry_keeps_the_deadline_and_fences_the_old_try(ledger):
    first = attempt()
    row = arm(ledger, first, seconds=-1)
    kept = arm(ledger, retry_of(first), seconds=500)
    assert (kept.id, kept.scheduled_at, kept.owner.try_number) == (row.id, row.scheduled_at, 2)
    assert fire(ledger, row).is_waiting
    assert actions_of(ledger, row) == ["armed"]


@both_operators
def test_no_try_that_may_be_a_retry_undoes_a_cancel(ledger, target):
    by = attempt(run_started_at=RUN_AFTER)
    hook.cancel(arm(ledger, by, target_dag_id=target).id)
    for successor in (retry_of, unsure_of, requeued_of):
        by = successor(by)
        assert arming.adopt(ledger, by)[0].status == "cancelled"


def test_a_clear_or_a_new_run_replaces_even_an_executed_row(ledger):
    for number, again in enumerate(
        [
            clear_of,
            lambda by: attempt(run_id=by.run_id, run_after=RUN_AFTER + HOUR),
            lambda by: attempt(run_id=by.run_id),
        ]
    ):
        first = attempt(run_id=f"run{number}")
        row, second = fire(ledger, arm(ledger, first, seconds=-1)), again(first)
        assert arming.adopt(ledger, second)[0] is None
        new = arm(ledger, second, continuation_data='{"new":1}')
        assert new == hook.get(row.id)
        assert (new.status, new.executed_at, new.ti_id) == ("waiting", None, second.ti_id)
        assert hook.data(row.id) == {"new": 1}
        _, fired, replaced = hook.history(row.id)
        assert (fired.action, fired.happened_at) == ("executed", row.executed_at)
        assert (replaced.old_scheduled_at, replaced.new_scheduled_at) == (row.scheduled_at, new.scheduled_at)


def test_a_retry_in_a_re_created_run_does_not_inherit_the_old_runs_firing(ledger):
    fire(ledger, arm(ledger, attempt(run_started_at=RUN_AFTER), seconds=-1))
    second_try = retry_of(attempt(run_started_at=utcnow()))
    assert arming.adopt(ledger, second_try)[0] is None
    new = arm(ledger, second_try)
    assert arming.adopt(ledger, retry_of(second_try))[0].scheduled_at == new.scheduled_at > utcnow()


def test_a_clear_that_leaves_max_tries_as_it_was_waits_again(ledger):
    by = attempt()
    end_task(ledger, fire(ledger, arm(ledger, by, seconds=-1)))
    assert arm(ledger, retry_of(by), seconds=30).scheduled_at > utcnow()


@both_operators
def test_a_try_that_may_be_a_clear_waits_again_but_never_less(ledger, target):
    first = attempt()
    second = unsure_of(first)
    arm(ledger, first, seconds=14, target_dag_id=target)
    again = arm(ledger, second, seconds=60, target_dag_id=target)
    assert (again.scheduled_at - again.created_at).total_seconds() == 60
    assert arm(ledger, unsure_of(second), seconds=5, target_dag_id=target).scheduled_at == again.scheduled_at


@pytest.mark.parametrize("begin", [lease, start])
def test_a_try_that_may_be_a_retry_starts_no_second_run(ledger, begin):
    first = attempt()
    second = unsure_of(first)
    (row,) = begin(ledger, arm(ledger, first, seconds=-1, target_dag_id="target"))
    again = arm(ledger, second, seconds=-1, target_dag_id="target")
    assert (again.status, again.target_run_id) == (row.status, row.target_run_id)
    assert arm(ledger, clear_of(second), target_dag_id="target").target_run_id != row.target_run_id


@both_operators
def test_an_action_between_a_clear_and_the_new_try_holds_though_that_try_fails_early(ledger, target):
    cancelled, moved = attempt(run_id="cancelled"), attempt(run_id="moved")
    hook.cancel(arm(ledger, cancelled, target_dag_id=target).id)
    (row,) = hook.reschedule(arm(ledger, moved, target_dag_id=target).id, duration=DAY)
    assert arm(ledger, retry_of(clear_of(cancelled)), target_dag_id=target).status == "cancelled"
    new = arm(ledger, retry_of(clear_of(moved)), target_dag_id=target, continuation_data='{"new":1}')
    assert (new.scheduled_at, hook.data(row.id)) == (row.scheduled_at, {"new": 1})


@both_operators
def test_a_clear_undoes_the_actions_that_came_before_it(ledger, target):
    for name, act in [("cancel", hook.cancel), ("move", lambda row: hook.reschedule(row, duration=DAY))]:
        by = attempt(run_id=name)
        (row,) = act(arm(ledger, by, target_dag_id=target).id)
        # A pause's task follows the action. The keeper sees that a delayed run's task has ended.
        end_task(ledger, row) if target else pauses.catch_up(ledger, by)
        new = arm(ledger, clear_of(by), target_dag_id=target)
        assert (new.status, new.scheduled_at) == ("waiting", new.created_at + HOUR)


def test_a_signal_between_a_clear_and_the_new_try_holds(ledger):
    by, waits = attempt(), {"key": "k", "on_signal": "go"}
    arm(ledger, by, **waits)
    hook.signal(key="k", data={"ok": True})
    assert fire(ledger, arm(ledger, clear_of(by), **waits)).firing().actor == "signal"


def test_a_clear_arms_again_though_the_failed_tasks_row_is_closed_after_it(ledger):
    first = attempt()
    row = arm(ledger, first)
    pauses.settle(ledger, {row.id: row.ti_id}, utcnow(), "monitor", (Status.CANCELLED, "Failed."), True)
    assert arm(ledger, clear_of(first)).is_waiting


@pytest.mark.parametrize("successor", [retry_of, clear_of])
def test_a_superseded_try_cannot_take_the_row_back(ledger, successor):
    stale = attempt()
    row = arm(ledger, successor(stale))
    with pytest.raises(DelayError, match=r"^DELAY_CONFLICT: "):
        arm(ledger, stale)
    assert hook.get(row.id) == row


@on_sqlite
def test_a_retry_forgives_only_a_time_that_was_ahead_when_the_run_began(ledger):
    by = retry_of(attempt(triggered_at=utcnow() - 2 * HOUR))

    def arm_until(until):
        terms = operator_arming.Terms(TimeRules(until=until), UTC, None, 0, None)
        return operator_arming.arm(ledger, by, lambda: terms, is_retry=True).delay

    with pytest.raises(DelayError, match=r"^INVALID_EXECUTION_TIME: "):
        arm_until(utcnow() - DAY)
    assert fire(ledger, arm_until(utcnow() - HOUR)).status == "executed"

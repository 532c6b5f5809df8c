"""The three actions, as every surface reaches them."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger import database, firing, leases
from airflow_delay_provider.ledger.model import utcnow
from tests.support import arm, attempt

hook = DelayHook("admin")


def test_each_action_leaves_who_when_why_and_both_deadlines(ledger):
    row, start = arm(ledger), utcnow()
    (extended,) = hook.reschedule(
        row.id, delay_amount="1,5", delay_unit="Hours", extend=True, reason=" soak "
    )
    (moved,) = hook.reschedule(str(row.id), until="2040-01-02 03:04")
    (soon,) = hook.reschedule(row.id, delay_amount=2, delay_unit="days")
    (resumed,) = hook.resume(row.id)
    hook.cancel(row.id, reason="they replied")

    assert extended.scheduled_at == row.scheduled_at + timedelta(minutes=90)
    assert moved.scheduled_at == datetime(2040, 1, 2, 3, 4, tzinfo=UTC)
    assert start <= soon.scheduled_at - timedelta(days=2) <= resumed.scheduled_at <= utcnow()
    armed, *events = hook.history(row.id)
    assert armed.actor == f"task dag/{row.run_id}/wait"
    deadlines = [delay.scheduled_at for delay in (row, extended, moved, soon, resumed)]
    assert [event.old_scheduled_at for event in events] == deadlines
    assert [event.new_scheduled_at for event in events] == [*deadlines[1:], None]
    assert [(event.action, event.reason) for event in events] == [
        ("moved", "soak"),
        ("moved", None),
        ("moved", None),
        ("resumed", None),
        ("cancelled", "they replied"),
    ]
    assert all(event.actor == "admin" and event.happened_at >= start for event in events)


def test_a_change_whose_history_cannot_be_written_does_not_happen(ledger, mocker):
    row = arm(ledger)
    mocker.patch.object(database.Transaction, "record", side_effect=OSError)
    with pytest.raises(OSError):  # noqa: PT011
        hook.cancel(row.id)
    assert hook.get(row.id) == row


def test_an_action_by_key_says_which_delays_changed(ledger):
    a, b = arm(ledger, key="k"), arm(ledger, key="k", client_id=7)
    c, d = arm(ledger, attempt(dag_id="other"), key="k"), arm(ledger, attempt(dag_id="secret"), key="k")
    arm(ledger, key="k2")
    assert [row.id for row in hook.resume(key=" k ", client_id="7")] == [b.id]
    assert [row.id for row in hook.cancel(key="k", dag_id="other")] == [c.id]
    limited = DelayHook("limited", may_steer=lambda row: row.dag_id != "secret")
    assert [row.id for row in limited.cancel(key="k")] == [a.id, b.id]
    assert hook.cancel(key="%") == []
    assert [row.id for row in hook.list(status=" Waiting", key="k")] == [d.id]


def test_an_action_by_key_changes_the_rest_and_says_that_it_missed_a_leased_delay(ledger):
    leased, free = (arm(ledger, seconds=-1, key="k", target_dag_id="target") for _ in range(2))
    leases.take(ledger, [leased], utcnow())
    with pytest.raises(DelayError, match=rf"^DELAY_CONFLICT: delay {leased.id} is being .*\[{free.id}\]"):
        hook.cancel(key="k")
    assert [hook.get(row.id).status for row in (leased, free)] == ["waiting", "cancelled"]


def test_a_persons_choice_overrides_the_window(ledger):
    rows = [arm(ledger, time_window="{}") for _ in range(2)]
    hook.resume(rows[0].id)
    hook.reschedule(rows[1].id, delay_amount=1, delay_unit="hours")
    assert [hook.get(row.id).time_window for row in rows] == [None, None]


def test_a_mistaken_action_names_its_cause_and_changes_nothing(ledger):
    row, ended = arm(ledger, key="k", seconds=-7200), arm(ledger, seconds=-1)
    firing.fire(ledger, [firing.Claim.of(ended)], utcnow())
    hour = {"delay_amount": 1, "delay_unit": "hours"}
    mistakes = [
        ("INVALID_ARGUMENT", lambda: hook.cancel()),
        ("INVALID_ARGUMENT", lambda: hook.cancel(dag_id="dag")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(key=" ")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(key="k", dag_id="")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(row.id, key="k")),
        ("INVALID_ARGUMENT", lambda: hook.cancel("k")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(row.id, reason="x" * 1001)),
        ("DELAY_NOT_FOUND", lambda: hook.cancel(10**30)),
        ("DELAY_CONFLICT", lambda: hook.resume(ended.id)),
        ("DELAY_CONFLICT", lambda: hook.reschedule(ended.id, **hour)),
        ("INVALID_DELAY_AMOUNT", lambda: hook.reschedule(row.id)),
        ("INVALID_DELAY_AMOUNT", lambda: hook.reschedule(row.id, until="2040-01-01", **hour)),
        ("INVALID_DELAY_UNIT", lambda: hook.reschedule(row.id, delay_amount=1)),
        ("INVALID_EXECUTION_TIME", lambda: hook.reschedule(row.id, until="2020-01-01")),
        ("INVALID_EXECUTION_TIME", lambda: hook.reschedule(row.id, until="2999-01-01")),
        ("INVALID_EXECUTION_TIME", lambda: hook.reschedule(row.id, **hour, extend=True)),
    ]
    for code, mistake in mistakes:
        with pytest.raises(DelayError, match=f"^{code}: "):
            mistake()
    assert hook.get(row.id) == row


def test_metrics_count_each_arming_and_ending_once(ledger, mocker):
    stats = mocker.patch("airflow_delay_provider.runtime.metrics.Stats")
    rows = [arm(ledger, seconds=-5) for _ in range(3)]
    hook.cancel(rows[0].id)
    for _ in range(2):
        firing.fire(ledger, [firing.Claim.of(row) for row in rows], utcnow())
    assert [call.args for call in stats.incr.mock_calls] == [
        *[("delay.armed", 1)] * 3,
        ("delay.ended.cancelled", 1),
        ("delay.ended.executed", 2),
    ]
    assert [call.args for call in stats.timing.mock_calls] == [
        ("delay.lateness", hook.get(row.id).lateness) for row in rows[1:]
    ]

"""The three actions, as every surface reaches them."""

import copy
import json
import pickle
from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.lifecycle import firing
from airflow_delay_provider.ledger.reading.filters import Scope
from airflow_delay_provider.ledger.store import database
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import actions
from airflow_delay_provider.service.callers import Caller
from tests.support import (
    DAY,
    GRACE,
    HOUR,
    OFFICE_HOURS,
    arm,
    attempt,
    end,
    end_task,
    fire,
    ids,
    lease,
    on_sqlite,
)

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
    limited = Caller("limited", Scope(dags=frozenset({"dag"})))
    outcome = actions.steer(ledger, "cancel", {"key": "k"}, limited, Scope())
    assert (set(ids(outcome.changed)), outcome.missed_ids) == ({a.id, b.id}, {d.id: "forbidden"})
    assert hook.cancel(key="%") == []
    assert [row.id for row in hook.list(status=" Waiting", key="k")] == [d.id]


def test_an_action_by_key_changes_the_rest_and_says_that_it_missed_a_leased_delay(ledger):
    leased, free = (arm(ledger, seconds=-1, key="k", target_dag_id="target") for _ in range(2))
    lease(ledger, leased)
    with pytest.raises(DelayError, match=rf"^DELAY_CONFLICT: delay {leased.id} is being .*\[{free.id}\]"):
        hook.reschedule(key="k", duration="1h")
    assert [hook.get(row.id).scheduled_at > utcnow() for row in (leased, free)] == [False, True]


def test_a_mistaken_action_names_its_cause_and_changes_nothing(ledger):
    row, ended = arm(ledger, key="k", seconds=-7200), arm(ledger, seconds=-1)
    end(ledger, ended)
    hour = {"delay_amount": 1, "delay_unit": "hours"}
    mistakes = [
        ("INVALID_ARGUMENT", lambda: hook.cancel()),
        ("INVALID_ARGUMENT", lambda: hook.cancel(dag_id="dag")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(key=" ")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(key="k", dag_id="")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(row.id, key="k")),
        ("INVALID_ARGUMENT", lambda: hook.cancel("k")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(row.id, reason="x" * 1001)),
        ("INVALID_ARGUMENT", lambda: hook.cancel(all=True)),
        ("INVALID_ARGUMENT", lambda: hook.cancel(all=True, key=None, status="waiting")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(all=True, status="all")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(all=True, key_prefix="")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(all="no", dag_id="dag")),
        ("INVALID_ARGUMENT", lambda: hook.cancel(all=True, dag_id="dag", client=5)),
        ("INVALID_ARGUMENT", lambda: hook.list(map_index="first")),
        ("INVALID_ARGUMENT", lambda: hook.list(map_index=2**63)),
        ("INVALID_ARGUMENT", lambda: hook.list(limit=-1)),
        ("INVALID_ARGUMENT", lambda: hook.list(offset="next")),
        ("INVALID_ARGUMENT", lambda: hook.reschedule(row.id, duration="3h", request_id="r" * 256)),
        ("INVALID_ARGUMENT", lambda: hook.signal(key=None)),
        ("INVALID_DATA", lambda: hook.signal(key="k", data={"n": 2**64})),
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


@on_sqlite
def test_metrics_count_each_arming_and_ending_once(ledger, mocker):
    stats = mocker.patch("airflow_delay_provider.airflow_internals.stats.delay_metrics.Stats")
    rows = [arm(ledger, seconds=-5) for _ in range(3)]
    hook.cancel(rows[0].id)
    for _ in range(2):
        firing.fire(ledger, [firing.Claim.of(row) for row in rows], utcnow(), GRACE)
    lateness = [hook.get(row.id).lateness for row in rows[1:]]
    end_task(ledger, rows[1], has_failed=True)
    assert [call.args for call in stats.incr.mock_calls] == [
        *[("delay.armed", 1)] * 3,
        ("delay.ended.cancelled", 1),
        ("delay.ended.executed", 2),
        ("delay.ended.error", 1),
    ]
    assert [call.args for call in stats.timing.mock_calls] == [("delay.lateness", each) for each in lateness]


def test_an_extension_keeps_the_window_and_a_stated_time_overrides_it(ledger):
    friday = datetime(2031, 3, 7, 16, tzinfo=UTC)
    rows = [arm(ledger, scheduled_at=friday, time_window=OFFICE_HOURS, key=key) for key in "abcd"]
    hook.reschedule(key="a", duration="30m", extend=True)
    hook.reschedule(key="b", duration="2h", extend=True)
    hook.reschedule(key="c", until=friday + DAY)
    (resumed,) = hook.resume(key="d")
    assert [(now.scheduled_at, now.options.time_window) for now in map(hook.get, ids(rows))] == [
        (friday + HOUR / 2, OFFICE_HOURS),
        (datetime(2031, 3, 10, 9, tzinfo=UTC), OFFICE_HOURS),
        (friday + DAY, None),
        (resumed.scheduled_at, None),
    ]


def test_a_delay_whose_task_was_just_marked_takes_no_action(ledger, task_states):
    row = arm(ledger)
    task_states[row.id] = "success"
    with pytest.raises(DelayError, match=r"^DELAY_CONFLICT: "):
        hook.cancel(row.id)
    assert hook.get(row.id).error_message == "Its task was marked as succeeded."


def test_a_task_reaches_only_the_delays_of_its_team(ledger, in_task, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__MULTI_TEAM", "True")

    def arm_for(team, run_id):
        return arm(ledger, attempt(dag_id=f"of_{team}", run_id=run_id, team=team), seconds=-1, key="k")

    ours, theirs, shared = (arm_for(team, "first") for team in ("a", "b", None))
    with in_task(team="b"):
        their_hold = hook.hold(key_prefix="k", duration="1h")
    with in_task(team=None):
        assert ids(hook.list()) == [shared.id]
    with in_task(team="a"):
        assert (ids(hook.list()), hook.holds()) == ([ours.id], [])
        for reach in (hook.get, hook.data, hook.history, hook.cancel, hook.resume):
            with pytest.raises(DelayError, match=r"^DELAY_NOT_FOUND: "):
                reach(theirs.id)
        with pytest.raises(DelayError, match=r"^HOLD_NOT_FOUND: "):
            hook.release(their_hold.id)
        assert ids(hook.cancel(key="k")) == [ours.id]
    later = [fire(ledger, arm_for(team, "second")).status for team in ("a", "b", None)]
    assert later == ["cancelled", "waiting", "executed"]


@on_sqlite
def test_what_an_action_on_all_matches_returns_is_a_real_list(ledger):
    rows = [arm(ledger, client_id=client_id) for client_id in (1, 1, 2)]
    first, second = hook.cancel(client_id=1, all=True), hook.cancel(client_id=2, all=True)
    assert ids(first + second) == ids(rows)
    for same in (first.copy(), first * 1, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert ids(same) == ids(rows[:2])
    assert [each["id"] for each in json.loads(json.dumps(first, default=str))] == ids(rows[:2])
    first.sort(key=lambda delay: -delay.id)
    assert (first.pop().id, len(first), first.repeat) == (rows[0].id, 1, False)

"""The queues and leases of delayed runs."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.monitor.reconcile import reconcile
from airflow_delay_provider.service import views
from tests.support import DAY, GRACE, HOUR, OFFICE_HOURS, arm, attempt, clear_of, ids, lease, start, steer

hook = DelayHook("admin")


def due_row(ledger, seconds=-1, target="target", **changes):
    return arm(ledger, seconds=seconds, target_dag_id=target, **changes)


def due(ledger, target="target"):
    return delayed_runs.due(ledger, target, utcnow(), 10)


def fail_at(ledger, now):
    blocked_targets.note(ledger, "target", Cause.BROKEN, "It is missing.", now)
    delayed_runs.give_up(ledger, "target", blocked_targets.current(ledger)["target"], now)


def test_each_target_has_a_queue_of_its_due_rows_oldest_first(ledger):
    assert delayed_runs.deadlines_around(ledger, utcnow()) == (False, None)
    coming, _ = due_row(ledger, 60), due_row(ledger, 90, "later")
    assert delayed_runs.deadlines_around(ledger, utcnow()) == (False, coming.scheduled_at)
    newer, older, other = due_row(ledger, -1), due_row(ledger, -9), due_row(ledger, -20, "Zed")
    arm(ledger, seconds=-30)
    assert delayed_runs.deadlines_around(ledger, utcnow()) == (True, coming.scheduled_at)
    heads = sorted(delayed_runs.due_targets(ledger, utcnow()))
    assert heads == [(other.scheduled_at, "Zed"), (older.scheduled_at, "target")]
    assert [due(ledger, target) for target in ("target", "Zed", "later")] == [[older, newer], [other], []]


def test_of_racing_keepers_one_gets_each_lease(ledger):
    rows = [due_row(ledger) for _ in range(20)]
    with ThreadPoolExecutor(4) as pool:
        taken = pool.map(lambda _: lease(ledger, *rows), range(4))
    assert sorted(row.id for batch in taken for row in batch) == ids(rows)


def test_a_lease_takes_the_oldest_rows_that_there_is_room_for(ledger):
    rows = [due_row(ledger, seconds) for seconds in (-1, -3, -2)]
    leased, moved_on = delayed_runs.lease(ledger, rows, utcnow(), GRACE, 2)
    assert (ids(leased), moved_on, due(ledger)) == (ids(rows[1:]), 2, rows[:1])


def test_a_leased_row_refuses_actions_until_a_keeper_has_settled_it(ledger):
    long_ago = utcnow() - 2 * delayed_runs.LEASE
    (row,) = lease(ledger, due_row(ledger, -3600), now=long_ago)
    with pytest.raises(DelayError, match=r"^DELAY_CONFLICT: .*being started"):
        hook.resume(row.id)
    assert (due(ledger), delayed_runs.abandoned(ledger, long_ago)) == ([], [])
    delayed_runs.release(ledger, delayed_runs.abandoned(ledger, utcnow()), utcnow())
    (again,) = lease(ledger, *due(ledger))
    assert again.target_run_id == row.target_run_id
    delayed_runs.release(ledger, [row], utcnow())
    assert hook.get(row.id).lease_until == again.lease_until


def test_a_row_that_was_cancelled_since_it_was_read_is_not_leased(ledger):
    row = due_row(ledger)
    hook.cancel(row.id)
    assert lease(ledger, row) == []


def test_a_clear_arms_again_under_a_new_run_id(ledger):
    by = attempt()
    (old,) = lease(ledger, due_row(ledger, by=by))
    due_row(ledger, by=clear_of(by))
    assert delayed_runs.complete(ledger, [old], utcnow()) == []
    assert hook.get(old.id).target_run_id != old.target_run_id


def test_the_history_names_the_run_of_each_firing(ledger):
    by = attempt()
    fired = [start(ledger, due_row(ledger, by=each))[0] for each in (by, clear_of(by))]
    assert [(event.action, event.target_run_id) for event in hook.history(fired[0].id)] == [
        ("armed", None),
        ("executed", fired[0].target_run_id),
        ("replaced", None),
        ("executed", fired[1].target_run_id),
    ]


def test_a_missing_target_is_tried_for_a_day_and_resume_tries_again(ledger):
    row, other, first = due_row(ledger, -10 * 86400), due_row(ledger, target="other"), utcnow()
    for waited, status in [(0, "waiting"), (86399, "waiting"), (86400, "error")]:
        fail_at(ledger, first + timedelta(seconds=waited))
        (view,) = views.of_delays(ledger, [hook.get(row.id)])
        assert (view["status"], view["waiting_because"] or view["error_message"]) == (
            status,
            "It is missing.",
        )
    assert hook.get(other.id) == other
    (resumed,) = hook.resume(row.id)
    assert due(ledger) == [resumed]
    fail_at(ledger, first + DAY)
    assert (hook.get(row.id).status, resumed.token) == ("waiting", row.token)


def test_the_overdue_gauge_leaves_out_runs_that_wait_for_a_paused_target(ledger, mocker):
    stats = mocker.patch("airflow_delay_provider.airflow_internals.stats.delay_metrics.Stats")
    for target in ("paused", "failing", "forgotten"):
        arm(ledger, seconds=-600, target_dag_id=target)
    blocked_targets.note(ledger, "paused", Cause.PAUSED, "Paused.", utcnow())
    blocked_targets.note(ledger, "failing", Cause.BROKEN, "It is missing.", utcnow())
    reconcile()
    assert [call.args for call in stats.gauge.mock_calls] == [("delay.waiting", 3), ("delay.overdue", 2)]


@pytest.mark.parametrize("cause", [Cause.PAUSED, Cause.FULL, Cause.OUTAGE])
def test_the_rows_of_a_blocked_target_are_stalled_unwritten_and_never_fail(ledger, cause):
    rows, _ = [due_row(ledger, -99) for _ in range(3)], due_row(ledger, -1)
    blocked_targets.note(ledger, "target", cause, "Blocked.", utcnow())
    assert not delayed_runs.give_up(
        ledger, "target", blocked_targets.current(ledger)["target"], utcnow() + 9 * DAY
    )
    assert hook.list(status="stalled") == hook.list(status="stalled", limit=9) == rows
    assert {(view["stalled"], view["waiting_because"]) for view in views.of_delays(ledger, rows)} == {
        (True, "Blocked.")
    }
    blocked_targets.note(ledger, "target", None, None, utcnow())
    assert hook.list(status="stalled") == []


def test_the_days_patience_starts_again_after_a_postponement(ledger):
    friday, monday = datetime(2031, 3, 7, 16, tzinfo=UTC), datetime(2031, 3, 10, 9, tzinfo=UTC)
    row = due_row(ledger, scheduled_at=friday, time_window=OFFICE_HOURS)
    fail_at(ledger, friday)
    assert lease(ledger, row, now=friday + 2 * HOUR) == []
    fail_at(ledger, monday)
    row = hook.get(row.id)
    assert (row.status, row.scheduled_at) == ("waiting", monday)


def test_a_delayed_run_that_failed_can_be_cancelled_by_id_key_or_filter(ledger):
    rows = [due_row(ledger, key=key) for key in "abc"]
    delayed_runs.release(ledger, lease(ledger, *rows), utcnow(), refusal="No.")
    assert ids(hook.list(status="error")) == ids(rows)
    answers = [hook.cancel(rows[0].id), hook.cancel(key="b"), hook.cancel(dag_id="target", all=True)]
    assert [ids(answer) for answer in answers] == [[row.id] for row in rows]
    assert ids(hook.list(status="cancelled")) == ids(rows)


def test_resuming_an_overdue_run_keeps_its_place_in_the_queue(ledger):
    older, newer = due_row(ledger, -90), due_row(ledger, -60)
    assert hook.resume(older.id)[0].scheduled_at == older.scheduled_at
    assert ids(due(ledger)) == ids([older, newer])


def test_a_lease_is_renewed_unless_it_was_settled_or_a_cancel_has_come(ledger):
    long_ago = utcnow() - 2 * delayed_runs.LEASE
    slow, settled, cancelled = lease(ledger, *(due_row(ledger, -99) for _ in range(3)), now=long_ago)
    delayed_runs.release(ledger, [settled], utcnow())
    lease(ledger, settled)
    steer(ledger, "cancel", cancelled)
    renewed, *refused = (delayed_runs.renew(ledger, row, utcnow()) for row in (slow, settled, cancelled))
    assert (refused, ids(delayed_runs.abandoned(ledger, utcnow()))) == ([None, None], [])
    # A rival that found no run before the renewal.
    delayed_runs.release(ledger, [slow], utcnow())
    assert hook.get(slow.id) == renewed

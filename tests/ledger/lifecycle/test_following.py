"""The ledger's side of following a fired delay until its work starts."""

from datetime import timedelta

import pytest

from airflow_delay_provider import DelayHook
from airflow_delay_provider.airflow_internals.metadata import dag_runs
from airflow_delay_provider.keeper import start_runs
from airflow_delay_provider.keeper.follow_fired_delays import Follower
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.lifecycle import delayed_runs, following, pauses, starts
from airflow_delay_provider.ledger.lifecycle.following import FIRST_LOOK, Look
from airflow_delay_provider.ledger.store.database import BATCH_SIZE
from airflow_delay_provider.ledger.store.model import Status, utcnow
from tests.support import (
    DAY,
    HOUR,
    arm,
    arm_many,
    attempt,
    clear_of,
    end_task,
    fire,
    ids,
    lease,
    locked,
    on_sqlite,
    steer,
)

hook = DelayHook("admin")
on_servers = pytest.mark.parametrize("database", ["mariadb", "postgres"], indirect=True)
SECOND = timedelta(seconds=1)


def fired(ledger, **changes):
    return fire(ledger, arm(ledger, seconds=-1, **changes))


def started_run(ledger, **changes):
    row = arm(ledger, seconds=-1, target_dag_id="target", **changes)
    return delayed_runs.complete(ledger, lease(ledger, row), utcnow())[0]


def due(ledger, after=timedelta()):
    return following.due(ledger, utcnow() + after)[0]


both_kinds = pytest.mark.parametrize("make", [fired, started_run])


@both_kinds
def test_a_fired_row_is_followed_until_no_work_is_left(ledger, make):
    row = make(ledger)
    assert (following.next_look(ledger), following.count(ledger)) == (row.executed_at + FIRST_LOOK, 1)
    assert (following.due(ledger, row.executed_at), ids(due(ledger, FIRST_LOOK))) == (([], False), [row.id])
    following.finish(ledger, [row])
    assert (following.next_look(ledger), following.count(ledger), due(ledger, DAY)) == (None, 0, [])
    steer(ledger, "cancel", row)
    assert hook.get(row.id).status == "executed"


@both_kinds
def test_a_cancelled_row_is_followed_until_its_tasks_have_skipped_and_keeps_its_reason(ledger, make):
    (row,) = hook.cancel(make(ledger).id, reason="Converted.")
    following.go_on(ledger, {row: Look(utcnow() + HOUR, "Paused.")})
    assert (due(ledger), ids(due(ledger, 2 * HOUR))) == ([], [row.id])
    following.finish(ledger, [hook.get(row.id)])
    assert (due(ledger, DAY), hook.get(row.id).error_message) == ([], "Converted.")


def test_a_cancel_that_comes_during_a_look_is_not_put_off(ledger):
    row = fired(ledger)
    steer(ledger, "cancel", row)
    following.go_on(ledger, {row: Look(utcnow() + HOUR)})
    assert ids(due(ledger)) == [row.id]


def test_a_task_that_a_late_cancel_has_skipped_does_not_make_its_row_an_error(ledger):
    row = fired(ledger)
    steer(ledger, "cancel", row)
    assert end_task(ledger, row, has_failed=True) == []
    assert hook.get(row.id).status == "cancelled"


@both_kinds
def test_a_row_expires_after_it_has_fired_however_far_off_its_next_look(ledger, make):
    row = make(ledger, expires_after=HOUR)
    following.go_on(ledger, {row: Look(utcnow() + DAY)})
    assert following.due(ledger, row.expires_at - SECOND) == ([], False)
    assert ids(following.due(ledger, row.expires_at)[0]) == [row.id]
    row = hook.get(row.id)
    assert (row.status, hook.history(row.id)[-1].actor) == ("cancelled", "expiry")


def test_a_waiting_row_expires_without_being_followed(ledger):
    row = arm(ledger, seconds=-60, expires_after=SECOND)
    assert (following.count(ledger), due(ledger), hook.get(row.id).status) == (0, [], "cancelled")


def test_a_verdict_on_an_earlier_firing_does_not_touch_the_next(ledger):
    old = fired(ledger, by=(by := attempt()))
    new = fired(ledger, by=clear_of(by))
    following.go_on(ledger, {old: Look(utcnow() + DAY, "Stale.")})
    following.finish(ledger, [old])
    assert hook.get(old.id) == new


def test_a_stall_shows_in_the_filter_and_the_gauge_until_its_cause_is_gone(ledger, mocker):
    stats = mocker.patch("airflow_delay_provider.airflow_internals.stats.delay_metrics.Stats")
    mended, begun, well = (fired(ledger) for _ in range(3))
    blocked, later = arm(ledger, seconds=-99, target_dag_id="target"), utcnow() + HOUR
    blocked_targets.note(ledger, "target", Cause.PAUSED, "Paused.", utcnow())
    following.go_on(ledger, {mended: Look(later, "Paused."), begun: Look(later, "Full."), well: Look(later)})
    assert ids(hook.list(status="stalled")) == ids([blocked, mended, begun])
    Follower().count()
    assert [call.args for call in stats.gauge.mock_calls] == [("delay.stalled", 3)]
    following.go_on(ledger, {hook.get(mended.id): Look(later)})
    starts.count_as_started(ledger, [begun], utcnow())
    assert ids(hook.list(status="stalled")) == [blocked.id]


@pytest.mark.parametrize(("crowd", "most_looks"), [(10, 17_300), (100_000, 60)])
def test_the_larger_the_crowd_the_fewer_looks_each_row_gets_in_a_day(crowd, most_looks):
    looks = [(fired_at := utcnow()) + FIRST_LOOK]
    while looks[-1] < fired_at + DAY:
        looks.append(following.after_backoff(fired_at, looks[-1], crowd))
    assert looks[1] - fired_at <= 10 * SECOND
    assert most_looks / 2 < len(looks) <= most_looks


@on_sqlite
def test_more_rows_than_a_batch_say_so(ledger):
    arm_many(ledger, BATCH_SIZE + 1, seconds=-1)
    delayed_runs.complete(ledger, lease(ledger, *hook.list(limit=BATCH_SIZE + 1)), utcnow())
    rows, has_more = following.due(ledger, utcnow() + FIRST_LOOK)
    following.finish(ledger, rows)
    assert (len(rows), has_more, len(due(ledger, FIRST_LOOK))) == (BATCH_SIZE, True, 1)


@on_servers
def test_a_locked_row_keeps_no_other_from_being_settled(ledger, monkeypatch):
    over, ended = [fired(ledger) for _ in range(2)], [arm(ledger) for _ in range(2)]
    runs = [arm(ledger, seconds=-99, target_dag_id="target") for _ in range(4)]
    lease(ledger, *runs, now=utcnow() - delayed_runs.LEASE)
    monkeypatch.setattr(dag_runs, "started", lambda rows: [row for row in rows if row.id in ids(runs[:2])])

    def settle():
        following.finish(ledger, over)
        owners = {row.id: row.ti_id for row in ended}
        pauses.settle(ledger, owners, utcnow(), "keeper", (Status.ERROR, "Gone."), has_failed=False)
        start_runs.settle_abandoned(ledger, utcnow())
        rows = (hook.get(row.id) for row in [*over, *ended, *runs])
        return ["leased" if row.lease_until else (row.status, row.is_followed) for row in rows]

    with locked(ledger, over[0], ended[0], runs[0], runs[2]):
        found = settle()
    assert found[1::2] == [("executed", False), ("error", False), ("executed", True), ("waiting", False)]
    assert found[::2] == [("executed", True), ("waiting", False), "leased", "leased"]
    assert settle()[::2] == found[1::2]

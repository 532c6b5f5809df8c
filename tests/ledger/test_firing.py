"""Each arming leaves ``waiting`` once, whoever races for it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from airflow_delay_provider import DelayHook
from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger import firing, purging, queries
from airflow_delay_provider.ledger.firing import Claim
from airflow_delay_provider.ledger.model import Status, utcnow
from tests.support import arm, attempt, clear_of

MICROSECOND = timedelta(microseconds=1)


def fire(ledger, row, now=None):
    return firing.fire(ledger, [Claim.of(row)], now or utcnow())[row.id]


def test_a_row_fires_at_its_deadline_and_not_a_microsecond_before(ledger):
    row = arm(ledger)
    assert fire(ledger, row, row.scheduled_at - MICROSECOND).is_waiting
    assert fire(ledger, row, row.scheduled_at).status == "executed"
    assert queries.get(ledger, row.id).lateness == timedelta()


def test_of_racing_firers_one_wins(ledger):
    rows = [arm(ledger, seconds=-1) for _ in range(30)]
    fired = []
    ledger.observer = lambda _, delays: fired.extend(delay.id for delay in delays)
    batches = [random.Random(seed).sample([Claim.of(row) for row in rows], 30) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda claims: firing.fire(ledger, claims, utcnow()), batches))
    assert sorted(fired) == [row.id for row in rows]


@pytest.mark.parametrize("action", ["cancel", "extend"])
def test_an_action_that_races_the_deadline_is_never_acknowledged_and_then_ignored(ledger, action):
    hook, dice, acknowledged = DelayHook("admin"), random.Random(1), []

    def act(row, pause):
        time.sleep(pause)
        try:
            if action == "cancel":
                return hook.cancel(row.id)
            return hook.reschedule(row.id, delay_amount=1, delay_unit="hours", extend=True)
        except DelayConflict:
            return None

    with ThreadPoolExecutor(1) as pool:
        for _ in range(200):
            row = arm(ledger, seconds=0)
            head_start = dice.uniform(-0.01, 0.01)
            answer = pool.submit(act, row, max(head_start, 0))
            time.sleep(max(-head_start, 0))
            told_fired = fire(ledger, row).status == "executed"
            acknowledged.append(bool(answer.result()))
            assert told_fired != acknowledged[-1]
            stored = queries.get(ledger, row.id)
            assert stored.status == (
                "executed" if told_fired else "cancelled" if action == "cancel" else "waiting"
            )
    assert set(acknowledged) == {True, False}


def test_a_change_is_polled_until_its_task_has_seen_it(ledger):
    by = attempt()
    row, untouched = arm(ledger, by), arm(ledger)
    assert firing.changes(ledger) == {}
    DelayHook("admin").resume(row.id)
    assert set(firing.changes(ledger)) == {row.id}
    assert set(firing.changes(ledger, [untouched.id, 10**6])) == {row.id, untouched.id}
    firing.catch_up(ledger, clear_of(by))
    assert set(firing.changes(ledger)) == {row.id}
    firing.catch_up(ledger, by)
    assert firing.changes(ledger) == {}


def test_a_stamp_and_a_firing_exclude_each_other_until_the_stamp_is_old(ledger):
    by = attempt()
    fired, stamped, now = arm(ledger, seconds=-1), arm(ledger, by, seconds=-1), utcnow()
    fire(ledger, fired)
    assert not firing.stamp(ledger, fired, now)
    assert firing.stamp(ledger, stamped, now)
    assert fire(ledger, stamped).is_waiting
    assert fire(ledger, stamped, now + firing.BACKFILL_HOLD).status == "executed"
    assert arm(ledger, clear_of(by)).status == "executed"


def test_a_users_clear_after_the_firing_is_not_taken_for_a_backfill_that_never_came(ledger):
    by = attempt()
    row = arm(ledger, by, seconds=-300)
    firing.stamp(ledger, row, utcnow() - 2 * firing.BACKFILL_HOLD)
    assert fire(ledger, row).status == "executed"
    assert arm(ledger, clear_of(by)).is_waiting


def test_settling_spares_a_row_that_was_armed_again(ledger):
    by = attempt()
    old = arm(ledger, by)
    new = arm(ledger, clear_of(by))
    assert firing.settle(ledger, {old.id: old.ti_id}, Status.ERROR, utcnow(), "monitor", "Gone.") == []
    firing.settle(ledger, {new.id: new.ti_id}, Status.ERROR, utcnow(), "monitor", "Gone.")
    assert queries.get(ledger, new.id).error_message == "Gone."


def test_the_monitor_pages_through_rows_with_one_deadline_and_skips_delayed_runs(ledger, monkeypatch):
    monkeypatch.setattr(queries, "BATCH_SIZE", 2)
    deadline = utcnow()
    cancelled, *waiting = [arm(ledger, scheduled_at=deadline) for _ in range(6)]
    DelayHook("admin").cancel(cancelled.id)
    DelayHook("admin").cancel(arm(ledger, target_dag_id="target").id)
    arm(ledger, target_dag_id="target")
    seen = [row.id for page in queries.unsettled(ledger) for row in page]
    assert seen == [row.id for row in [*waiting, cancelled]]


def test_purge_deletes_only_old_closed_rows_that_no_task_needs(ledger, monkeypatch):
    monkeypatch.setattr(purging, "BATCH_SIZE", 2)
    old = [fire(ledger, arm(ledger, seconds=-1)) for _ in range(5)]
    waiting, unseen = arm(ledger, seconds=-1), arm(ledger)
    DelayHook("admin").cancel(unseen.id)
    cutoff = utcnow()
    recent = fire(ledger, arm(ledger, seconds=-1))
    assert purging.count_purgeable(ledger, cutoff) == purging.purge(ledger, cutoff) == 5
    assert [row.id for row in queries.search(ledger, queries.Filter(), order_by="id")] == [
        waiting.id,
        unseen.id,
        recent.id,
    ]
    assert queries.history_of(ledger, old[0].id) == []

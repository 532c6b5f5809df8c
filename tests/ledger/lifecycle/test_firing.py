"""Each arming leaves ``waiting`` once, whoever races for it."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider import DelayHook
from airflow_delay_provider.ledger.lifecycle import firing, pauses
from airflow_delay_provider.ledger.lifecycle.firing import Claim
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import utcnow
from tests.support import DAY, GRACE, HOUR, OFFICE_HOURS, arm, attempt, clear_of, end_task, fire, ids, lease

hook = DelayHook("admin")
MICROSECOND = timedelta(microseconds=1)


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
        list(pool.map(lambda claims: firing.fire(ledger, claims, utcnow(), GRACE), batches))
    assert sorted(fired) == [row.id for row in rows]


def test_a_change_is_polled_until_its_task_has_seen_it(ledger):
    by = attempt()
    row, untouched = arm(ledger, by), arm(ledger)
    assert pauses.steered(ledger) == {}
    hook.resume(row.id)
    assert set(pauses.steered(ledger)) == {row.id}
    assert set(pauses.steered(ledger, [untouched.id, 10**6])) == {row.id, untouched.id}
    pauses.catch_up(ledger, clear_of(by))
    assert set(pauses.steered(ledger)) == {row.id}
    pauses.catch_up(ledger, by)
    assert pauses.steered(ledger) == {}


def test_settling_spares_a_row_that_was_armed_again(ledger):
    by = attempt()
    old = arm(ledger, by)
    new = arm(ledger, clear_of(by))
    assert end_task(ledger, old) == []
    end_task(ledger, new)
    assert queries.get(ledger, new.id).error_message == "Gone."


def test_the_monitor_sees_waiting_pauses_and_rows_that_a_task_has_yet_to_follow(ledger):
    deadline = utcnow()
    cancelled, fired, followed, *waiting = [arm(ledger, scheduled_at=deadline) for _ in range(6)]
    hook.cancel(cancelled.id)
    fire(ledger, fired)
    end_task(ledger, fire(ledger, followed))
    arm(ledger, target_dag_id="target")
    assert ids(pauses.unsettled(ledger)) == ids([cancelled, fired, *waiting])
    assert pauses.changed(ledger) == ids([cancelled, fired])


def test_a_row_says_so_when_its_task_fails_after_the_firing(ledger):
    row = fire(ledger, arm(ledger, seconds=-1))
    (failed,) = end_task(ledger, row, has_failed=True)
    assert (failed.status, failed.executed_at) == ("error", row.executed_at)
    assert failed.error_message.startswith("Nothing followed")
    assert [event.action for event in hook.history(row.id)] == ["armed", "executed", "failed"]


def test_the_keeper_finds_the_oldest_pauses_and_no_delayed_run(ledger):
    assert pauses.next_deadline(ledger) is None
    arm(ledger, seconds=-99, target_dag_id="target")
    fire(ledger, arm(ledger, seconds=-50))
    newer, older, _ = (arm(ledger, seconds=seconds) for seconds in (-1, -9, 60))
    assert pauses.next_deadline(ledger) == older.scheduled_at
    assert pauses.due(ledger, utcnow()) == [older, newer]


def test_a_late_delay_whose_window_has_closed_moves_to_the_next_opening(ledger):
    friday = datetime(2031, 3, 7, 16, 59, 59, tzinfo=UTC)
    in_grace, late = (arm(ledger, scheduled_at=friday, time_window=OFFICE_HOURS) for _ in range(2))
    assert fire(ledger, in_grace, friday + GRACE).status == "executed"
    moved = fire(ledger, late, friday + HOUR)
    assert (moved.status, moved.scheduled_at) == ("waiting", datetime(2031, 3, 10, 9, tzinfo=UTC))
    assert fire(ledger, moved, moved.scheduled_at + DAY).status == "executed"


@pytest.mark.parametrize("target", [None, "target"])
def test_a_row_with_an_unreadable_window_alone_becomes_an_error(ledger, target):
    stored = json.loads(OFFICE_HOURS)
    windows = [
        "{",
        "{}",
        json.dumps(stored | {"holidays": ["XX-GONE"]}),
        json.dumps(stored | {"timezone": "A/B"}),
    ]
    rows = [arm(ledger, seconds=-99, time_window=window, target_dag_id=target) for window in [*windows, None]]
    if target:
        assert ids(lease(ledger, *rows)) == [rows[-1].id]
    else:
        assert firing.fire(ledger, [*map(Claim.of, rows)], utcnow(), GRACE)[rows[-1].id].status == "executed"
    assert [(row.id, row.error_message[:14]) for row in hook.list(status="error")] == [
        (row.id, "INVALID_WINDOW") for row in rows[:-1]
    ]

"""The ledger's side of the start check: a delay's conditions hold when its work starts."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.conditions import holds, throttles
from airflow_delay_provider.ledger.lifecycle import delayed_runs, following, purging, starts
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.service import filtering, views
from tests.support import (
    DAY,
    GRACE,
    HOUR,
    OFFICE_HOURS,
    RUN_AFTER,
    Race,
    arm,
    attempt,
    clear_of,
    end_task,
    fire,
    ids,
    lease,
    on_each_kind,
    on_sqlite,
    steer,
)

hook = DelayHook("admin")
SECOND, MINUTE = timedelta(seconds=1), timedelta(minutes=1)
# A start fills a slot of a throttle for this long, if its `per` is a minute.
TURN = MINUTE + SECOND / 4
MONDAY_16_59 = datetime(2026, 3, 2, 16, 59, tzinfo=UTC)
TUESDAY_9 = datetime(2026, 3, 3, 9, tzinfo=UTC)

both_kinds = pytest.mark.parametrize("target", [None, "target"], ids=["pause", "run"])


def fired(ledger, target=None, at=None, **changes):
    """Arm a delay, and fire it ``at`` its deadline."""
    at = at or utcnow() - SECOND
    row = arm(ledger, target_dag_id=target, scheduled_at=at, **changes)
    return (
        delayed_runs.complete(ledger, lease(ledger, row, now=at), at)[0] if target else fire(ledger, row, at)
    )


def backlog(ledger, count, target=None, limit=2):
    """Fire throttled delays minutes apart, whose tasks have all waited for a worker since."""
    terms = {"throttle": "mail", "rate": Rate(limit=limit, per=MINUTE)}
    return [fired(ledger, target, utcnow() - DAY + 2 * n * MINUTE, **terms) for n in range(count)]


def ask(ledger, *rows, now=None):
    """Return "runs", "skips", or until when the task is put off."""
    cancelled, waiting = starts.ask(ledger, ids(rows), lambda: now or utcnow(), GRACE, RUN_AFTER)
    return "skips" if cancelled else waiting.expected_at if waiting else "runs"


def view(ledger, row):
    return next(views.of_delays(ledger, [hook.get(row.id)]))


def woken(ledger, now=None):
    """Return the ids of the rows whose tasks the keeper would wake."""
    now = now or utcnow()
    return [row.id for row in following.due(ledger, now)[0] if row.expected_at and row.expected_at <= now]


@both_kinds
def test_once_its_work_has_started_a_delay_is_over(ledger, target, mocker):
    stats = mocker.patch("airflow_delay_provider.airflow_internals.stats.delay_metrics.Stats")
    row, now = fired(ledger, target, expires_after=HOUR), utcnow()
    assert ask(ledger, row, now=now) == "runs"
    assert (hook.get(row.id).started_at, following.next_look(ledger)) == (now, None)
    stats.timing.assert_called_with("delay.start_lateness", now - row.scheduled_at)
    hook.hold(client_id=0, duration="2d")
    with pytest.raises(DelayError, match="has already ended as executed"):
        hook.cancel(row.id)
    assert (ask(ledger, row, now=now + DAY), hook.get(row.id).started_at) == ("runs", now)


@both_kinds
def test_a_cancel_after_the_firing_is_final_at_once_and_the_task_skips(ledger, target):
    row = fired(ledger, target, key="k")
    (cancelled,) = hook.cancel(key="k")
    assert (cancelled.status, cancelled.executed_at) == ("cancelled", row.executed_at)
    assert [ask(ledger, row), ask(ledger, row), woken(ledger)] == ["skips", "skips", [row.id]]
    assert [event.action for event in hook.history(row.id)] == ["armed", "executed", "cancelled"]


def test_the_task_after_a_delay_that_never_fired_runs(ledger):
    marked, waiting = arm(ledger), arm(ledger)
    steer(ledger, "cancel", marked)
    assert (ask(ledger, marked, waiting), hook.get(waiting.id).started_at) == ("runs", None)


@on_sqlite
def test_a_cancel_of_an_earlier_run_with_the_same_id_stops_nothing(ledger):
    row = fired(ledger, by=attempt(run_after=RUN_AFTER - DAY))
    hook.cancel(row.id)
    assert ask(ledger, row) == "runs"


@both_kinds
def test_a_delay_expires_at_the_check_even_with_no_keeper(ledger, target):
    in_time, late = (fired(ledger, target, expires_after=MINUTE) for _ in range(2))
    assert ask(ledger, in_time, now=in_time.expires_at - SECOND) == "runs"
    assert (ask(ledger, late, now=late.expires_at), hook.history(late.id)[-1].actor) == ("skips", "expiry")


@both_kinds
def test_a_hold_puts_the_task_off_until_it_is_released(ledger, target):
    row, other = fired(ledger, target, client_id=5), fired(ledger, target)
    hold = hook.hold(client_id=5, duration="2h", reason="The mail provider is down")
    assert (ask(ledger, row), ask(ledger, other)) == (hold.ends_at, "runs")
    assert (ids(hook.list(status="held")), hook.list(status="stalled")) == ([row.id], [])
    assert view(ledger, row)["waiting_because"] == "It is held by admin: The mail provider is down"
    assert following.next_look(ledger) == hold.ends_at
    hook.release(hold.id)
    holds.put_back(ledger, utcnow())
    assert (hook.list(status="held"), woken(ledger), ask(ledger, row)) == ([], [row.id], "runs")
    assert [event.action for event in hook.history(row.id)] == ["armed", "executed", "held"]


@both_kinds
def test_a_closed_window_puts_the_task_off_but_not_within_the_grace(ledger, target):
    at = MONDAY_16_59 + 50 * SECOND
    prompt, late = (fired(ledger, target, at, time_window=OFFICE_HOURS) for _ in range(2))
    assert ask(ledger, prompt, now=at + GRACE) == "runs"
    assert ask(ledger, late, now=at + GRACE + SECOND) == TUESDAY_9
    shown = view(ledger, late)
    assert (shown["waiting_because"], shown["stalled"]) == ("It waits for its window to open.", False)
    assert ids(hook.list(dag_id=target or "dag", ids=[late.id])) == [late.id]
    assert [ask(ledger, late, now=TUESDAY_9 + each) for each in (-SECOND, HOUR)] == [TUESDAY_9, "runs"]
    assert hook.get(late.id).scheduled_at == at


@on_sqlite
def test_a_task_skips_at_once_if_its_delay_would_expire_before_the_window_opens(ledger):
    row = fired(ledger, at=MONDAY_16_59, time_window=OFFICE_HOURS, expires_after=2 * HOUR)
    assert ask(ledger, row, now=MONDAY_16_59 + HOUR) == "skips"


@on_sqlite
def test_resume_now_overrides_what_has_put_a_task_off(ledger):
    terms = {"time_window": OFFICE_HOURS, "throttle": "mail", "rate": Rate(limit=1, per=DAY), "key": "k"}
    row, hold = fired(ledger, at=MONDAY_16_59, **terms), hook.hold(client_id=0, duration="2h")
    starts.count_as_started(
        ledger, [fired(ledger, throttle="mail", rate=terms["rate"], client_id=1)], utcnow()
    )
    assert (hook.resume(key="k"), ask(ledger, row)) == ([], hold.ends_at)
    assert (ids(hook.resume(key="k")), woken(ledger), ask(ledger, row)) == ([row.id], [row.id], "runs")


@both_kinds
def test_a_throttle_counts_starts_and_gives_each_task_of_a_backlog_its_own_turn(ledger, target):
    rows, now = backlog(ledger, 6, target), utcnow()
    answers = [ask(ledger, row, now=now + n * SECOND) for n, row in enumerate(rows)]
    turns = [now + TURN, now + SECOND + TURN, now + 2 * TURN, now + SECOND + 2 * TURN]
    assert answers == ["runs", "runs", *turns]
    assert (ids(hook.list(status="throttled")), hook.list(status="stalled")) == (ids(rows[2:]), [])
    assert filtering.queues(ledger, Filter()) == {"mail": 4}
    assert ask(ledger, rows[2], now=turns[0] - SECOND) == turns[0]
    assert [ask(ledger, row, now=turn) for row, turn in zip(rows[2:], turns, strict=True)] == ["runs"] * 4


def test_a_newcomer_does_not_take_a_turn_that_is_given_but_takes_one_that_is_missed(ledger):
    first, booked, newcomer, other = backlog(ledger, 4, limit=1)
    now = utcnow()
    assert [ask(ledger, row, now=now) for row in (first, booked)] == ["runs", now + TURN]
    assert ask(ledger, newcomer, now=now + TURN + SECOND) == now + 2 * TURN + SECOND
    assert ask(ledger, other, now=now + TURN + 6 * SECOND) == "runs"


def test_the_turn_of_a_cancelled_delay_goes_to_the_next_task_in_line(ledger):
    rows, now = backlog(ledger, 4, limit=1), utcnow()
    assert [ask(ledger, row, now=now) for row in rows][1:] == [now + n * TURN for n in (1, 2, 3)]
    following.finish(ledger, hook.cancel(rows[1].id))
    assert throttles.put_back(ledger, now + SECOND) == now + TURN
    throttles.put_back(ledger, now + TURN)
    assert (woken(ledger, now + TURN), ask(ledger, rows[2], now=now + TURN)) == ([rows[2].id], "runs")


@on_each_kind
def test_tasks_that_ask_together_do_not_pass_the_limit(ledger):
    rows = backlog(ledger, 12, limit=3)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda row: ask(ledger, row), rows)).count("runs") == 3


def test_a_task_behind_two_delays_starts_both_or_neither(ledger):
    free, held = fired(ledger), fired(ledger, client_id=5)
    hold = hook.hold(client_id=5, duration="2h")
    assert ask(ledger, free, held) == hold.ends_at
    assert (hook.get(free.id).started_at, following.next_look(ledger)) == (None, hold.ends_at)
    hook.cancel(free.id)
    assert (ask(ledger, free, held), hook.get(held.id).started_at) == ("skips", None)


def test_one_task_takes_one_turn_however_many_throttled_delays_it_follows(ledger):
    *items, other, last = backlog(ledger, 5)
    assert [ask(ledger, *items), ask(ledger, other)] == ["runs", "runs"]
    assert ask(ledger, last) > utcnow()


def test_a_run_that_is_being_made_can_be_cancelled_or_start_before_the_keeper_records_it(ledger):
    cancelled, quick = leased = lease(ledger, *(arm(ledger, seconds=-1, target_dag_id="t") for _ in range(2)))
    assert ids(hook.cancel(cancelled.id)) == [cancelled.id]
    assert [ids(starts.of_delayed_run(ledger, row.token)) for row in leased] == [[cancelled.id], [quick.id]]
    assert [ask(ledger, row) for row in leased] == ["skips", "runs"]
    assert delayed_runs.complete(ledger, leased, utcnow()) == []
    assert [(row.status, bool(row.started_at)) for row in hook.list()] == [
        ("cancelled", False),
        ("executed", True),
    ]


def test_the_cancel_of_a_run_outlives_its_row(ledger):
    row = fired(ledger, "target", by=(by := attempt()))
    hook.cancel(row.id)
    end_task(ledger, row)
    assert purging.purge(ledger, Filter(), utcnow()).delays == 0
    assert arm(ledger, clear_of(by), target_dag_id="target").is_waiting
    assert (starts.of_delayed_run(ledger, row.token), starts.was_cancelled(ledger, row.token)) == ([], True)


def test_work_that_cannot_ask_is_either_cancelled_or_counted_as_started(ledger):
    cancelled, pause = fired(ledger), fired(ledger)
    (run,) = lease(ledger, arm(ledger, seconds=-1, target_dag_id="target"))
    hook.cancel(cancelled.id)
    assert ids(starts.count_as_started(ledger, [cancelled, pause, run], utcnow())) == [pause.id, run.id]
    assert steer(ledger, "cancel", pause, run) == []
    # The run was not made after all.
    delayed_runs.release(ledger, [run], utcnow())
    assert ids(hook.cancel(run.id)) == [run.id]


@on_sqlite
def test_the_outputs_of_a_mapped_delay_are_matched_to_its_items(ledger):
    early = arm(ledger, attempt(map_index=0))
    late, kept = (fired(ledger, by=attempt(map_index=index)) for index in (1, 2))
    steer(ledger, "cancel", early, late)
    items = starts.of_task(ledger, "dag/run", "wait")
    assert [ids(starts.with_an_output(items, outputs)) for outputs in (2, 1)] == [
        ids([late, kept]),
        [kept.id],
    ]


def test_a_purge_does_not_shift_the_items_whose_work_is_still_to_start(ledger):
    first, second = (fired(ledger, by=attempt(map_index=index)) for index in range(2))
    for row in (first, second):
        end_task(ledger, row)
    purged = []
    for row in (first, second):
        ask(ledger, row)
        purged.append(purging.purge(ledger, Filter(), utcnow()).delays)
    assert purged == [0, 2]


@on_each_kind
def test_of_a_cancel_and_a_start_that_race_one_wins_and_both_are_told_the_truth(ledger):
    race = Race()
    for _ in range(40):
        row = fired(ledger)
        cancelled, answer = race.run(
            lambda row=row: steer(ledger, "cancel", row), lambda row=row: ask(ledger, row)
        )
        assert (answer, hook.get(row.id).status) == (
            ("skips", "cancelled") if cancelled else ("runs", "executed")
        )
        race.note(first_won=bool(cancelled))
    assert race.winners == {"first", "second"}

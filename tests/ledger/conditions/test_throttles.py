"""At most ``limit`` delays of a throttle end within any span of ``per``, in order, and none is dropped."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from airflow_delay_provider import DelayHook
from airflow_delay_provider.ledger.conditions import blocked_targets, holds, throttles
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.lifecycle import delayed_runs, firing, following, pauses, purging
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.options import Rate
from tests.support import (
    DAY,
    GRACE,
    OFFICE_HOURS,
    arm,
    attempt,
    begin_work,
    clear_of,
    end,
    fire,
    ids,
    lease,
    on_sqlite,
    steer,
)

hook = DelayHook("admin")
SECOND, MINUTE = timedelta(seconds=1), timedelta(minutes=1)


def queue(ledger, *targets, limit=2, name="mail", **changes):
    """Arm a delay that is due for each target, or a pause for ``None``, each due after the one before."""
    rate = Rate(limit=limit, per=MINUTE)
    return [
        arm(ledger, seconds=0, target_dag_id=each, throttle=name, rate=rate, **changes) for each in targets
    ]


def keep(ledger, now):
    """Do what the keeper does in a second, and return the ids of the rows that end."""
    ended = []
    for moment in (now, now + SECOND / 2):
        holds.put_back(ledger, moment)
        throttles.put_back(ledger, moment)
        found = firing.fire(ledger, [*map(firing.Claim.of, pauses.due(ledger, moment))], moment, GRACE)
        ended += [row for row in found.values() if row.executed_at]
        for _, target in list(delayed_runs.due_targets(ledger, moment)):
            rows = (
                []
                if target in blocked_targets.current(ledger)
                else delayed_runs.due(ledger, target, moment, 99)
            )
            ended += delayed_runs.complete(ledger, lease(ledger, *rows, now=moment), moment)
    return sorted(ids(ended))


def test_both_kinds_share_a_throttle_and_go_in_the_order_in_which_they_came_due(ledger):
    rows, now = ids(queue(ledger, "b", None, "a", None, "b")), utcnow()
    free = arm(ledger, seconds=-1)
    assert keep(ledger, now) == [*rows[:2], free.id]
    assert (ids(hook.list(status="throttled")), pauses.next_deadline(ledger)) == (rows[2:], None)
    assert now + MINUTE <= throttles.put_back(ledger, now + SECOND) <= now + MINUTE + SECOND
    assert [keep(ledger, now + seconds * SECOND) for seconds in (59, 61, 120, 122)] == [
        [],
        rows[2:4],
        [],
        rows[4:],
    ]
    assert throttles.put_back(ledger, now + 9 * MINUTE) is None


def test_a_later_delay_does_not_pass_an_earlier_one_that_nobody_has_fired_yet(ledger):
    first, second = queue(ledger, None, None, limit=1)
    assert [fire(ledger, row).status for row in (second, first)] == ["waiting", "executed"]


def test_the_rate_holds_after_a_hold_and_a_held_delay_holds_up_no_other(ledger):
    hold, held, free = (
        hook.hold(client_id=5, duration="10m"),
        queue(ledger, *[None] * 5, client_id=5),
        queue(ledger, None),
    )
    assert (keep(ledger, utcnow()), len(hook.list(status="held"))) == (ids(free), 5)
    assert [keep(ledger, hold.ends_at + n * 61 * SECOND) for n in range(3)] == [
        ids(held[n : n + 2]) for n in (0, 2, 4)
    ]


def test_a_blocked_target_holds_up_no_other_and_its_runs_then_keep_the_rate(ledger):
    *blocked, other = ids(queue(ledger, "paused", "paused", "paused", "other"))
    blocked_targets.note(ledger, "paused", Cause.PAUSED, "Paused.", now := utcnow())
    assert keep(ledger, now) == [other]
    blocked_targets.note(ledger, "paused", None, None, now)
    assert [keep(ledger, now + n * 61 * SECOND) for n in (1, 2)] == [blocked[:2], blocked[2:]]


def test_a_delay_that_nobody_fires_loses_its_turn_until_it_asks_again(ledger):
    cleared, second, third = queue(ledger, None, None, None, limit=1)
    # Its task was cleared in a paused DAG, so the keeper leaves the moved row for a try that does not come.
    now = utcnow()
    steer(ledger, "reschedule", cleared, to=now - SECOND, now=now - MINUTE)
    assert [keep(ledger, now + seconds * SECOND) for seconds in (0, 5)] == [[], [second.id]]
    assert fire(ledger, hook.get(cleared.id), now + 6 * SECOND).is_waiting
    throttles.put_back(ledger, now + 70 * SECOND)
    assert [fire(ledger, hook.get(row.id), now + 70 * SECOND).status for row in (third, cleared)] == [
        "waiting",
        "executed",
    ]


@on_sqlite
def test_a_queue_whose_window_has_closed_leaves_together_and_takes_no_turn(ledger):
    closing = datetime(2026, 3, 2, 17, tzinfo=UTC)
    office = queue(ledger, *[None] * 40, limit=1, scheduled_at=closing - SECOND, time_window=OFFICE_HOURS)
    (any_time,) = queue(ledger, None, limit=1, scheduled_at=closing)
    assert [keep(ledger, closing), keep(ledger, closing + 61 * SECOND)] == [[office[0].id], [any_time.id]]
    assert {row.scheduled_at for row in hook.list(status="waiting")} == {closing + timedelta(hours=16)}


def test_a_signal_after_the_deadline_does_not_turn_a_delay_that_waits_for_its_turn(ledger):
    _, queued = queue(ledger, None, None, limit=1, key="k", on_signal="approve")
    keep(ledger, now := utcnow())
    assert hook.signal(key="k").missed == {"timed_out": 1}
    throttles.put_back(ledger, now + 61 * SECOND)
    assert hook.signal(key="k").missed == {"timed_out": 1}
    assert (keep(ledger, now + 61 * SECOND), hook.get(queued.id).signalled_at) == ([queued.id], None)


def test_resume_now_jumps_the_queue_and_counts(ledger):
    first, second, last = queue(ledger, None, None, None, limit=1)
    now = utcnow()
    assert keep(ledger, now) == [first.id]
    assert fire(ledger, hook.resume(last.id)[0], now + 30 * SECOND).status == "executed"
    assert [keep(ledger, now + seconds * SECOND) for seconds in (61, 91)] == [[], [second.id]]


def test_a_cancel_in_mid_queue_gives_its_turn_to_the_next(ledger):
    first, second, third = queue(ledger, None, "target", None, limit=1)
    now = utcnow()
    assert keep(ledger, now) == [first.id]
    hook.cancel(second.id)
    assert keep(ledger, now + 61 * SECOND) == [third.id]


def test_the_limit_that_was_given_last_holds_for_the_whole_queue(ledger):
    rows = queue(ledger, None, None, None, limit=1)
    assert keep(ledger, utcnow()) == ids(rows[:1])
    rows += queue(ledger, None, limit=3)
    assert keep(ledger, utcnow()) == ids(rows[1:3])


def test_neither_a_clear_nor_a_purge_makes_room(ledger):
    by = attempt()
    cleared, purged = (end(ledger, queue(ledger, None, by=each)[0]) for each in (by, None))
    queue(ledger, None, by=clear_of(by))
    assert purging.purge(ledger, Filter(), utcnow(), utcnow()).delays == 1
    assert [keep(ledger, purged.executed_at + seconds * SECOND) for seconds in (1, 61)] == [[], [cleared.id]]


def test_a_run_that_is_being_started_takes_room_until_it_is_known_not_to_exist(ledger):
    run, pause = queue(ledger, "target", None, limit=1)
    leased = lease(ledger, run)
    assert fire(ledger, pause).is_waiting
    delayed_runs.release(ledger, leased, utcnow(), refusal="No.")
    assert keep(ledger, utcnow()) == [pause.id]


def test_a_delay_expires_in_the_queue(ledger):
    first, second = queue(ledger, None, None, limit=1, expires_after=30 * SECOND)
    now = utcnow()
    assert keep(ledger, now) == [first.id]
    begin_work(ledger, first)
    following.due(ledger, now + 31 * SECOND)
    assert [row.status for row in hook.list()] == ["executed", "cancelled"]
    assert hook.history(second.id)[-1].actor == "expiry"


def test_racing_firers_of_several_throttles_exceed_no_limit(ledger):
    rows = [row for _ in range(10) for name in "ab" for row in queue(ledger, None, name=name, limit=4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: fire(ledger, row), rows[::-1] + rows))
    keep(ledger, utcnow() + SECOND)
    assert sorted(ids(hook.list(status="executed"))) == ids(rows[:8])


@on_sqlite
def test_with_an_expiry_a_throttle_drops_the_excess_and_counts_from_the_last_that_went(ledger):
    def offer(at):
        terms = {"throttle": "offer/17", "rate": Rate(limit=1, per=7 * DAY), "expires_after": 10 * MINUTE}
        return fire(ledger, arm(ledger, created_at=at, scheduled_at=at, **terms), at)

    start = utcnow()
    begin_work(ledger, first := offer(start))
    too_soon = offer(start + 6 * DAY)
    assert (first.status, too_soon.status) == ("executed", "waiting")
    assert fire(ledger, too_soon, too_soon.expires_at).status == "cancelled"
    assert offer(start + 7 * DAY + MINUTE).status == "executed"

"""``fires_at`` against what then happens on the real ledger, and the reads that go by it."""

import json
import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from airflow_delay_provider import DelayHook
from airflow_delay_provider.ledger.conditions import blocked_targets, holds, stopped_clocks, throttles
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.lifecycle import firing, following, pauses, starts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import EVERYTHING, IS_UNSEEN, Filter
from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service import filtering, throttle_queues, views
from airflow_delay_provider.service.forecast import reading
from tests.support import (
    DAY,
    GRACE,
    HOUR,
    RUN_AFTER,
    arm,
    arm_many,
    fire,
    ids,
    on_each_kind,
    on_sqlite,
    steer,
)

hook = DelayHook("admin")
SECOND, MINUTE = timedelta(seconds=1), timedelta(minutes=1)
NINE = datetime(2081, 3, 3, 9, tzinfo=UTC)
MAIL = {"throttle": "mail", "rate": Rate(limit=2, per=MINUTE)}


def window(hours, jitter=0.0, draw=0):
    fields = {"days": "mon-sun", "hours": hours, "timezone": "UTC", "holidays": []}
    return json.dumps(fields | {"jitter": jitter, "draw": draw})


@pytest.fixture
def clock(ledger, monkeypatch):
    """The ledger's time, which stands at nine until a test sets ``clock[0]``."""
    time = [NINE]
    monkeypatch.setattr(ledger, "now", lambda: time[0])
    return time


def shown(ledger, *rows):
    found = queries.get_many(ledger, ids(rows)) if rows else queries.search(ledger, Filter(), order_by="id")
    return list(views.of_delays(ledger, found))


def keep(ledger, now):
    """Do all that the keeper has to do at one moment, with workers that start at once. Say when to go on."""
    while True:
        following.due(ledger, now)
        stopped_clocks.restart_ended(ledger, now)
        holds.put_back(ledger, now)
        next_turn = throttles.put_back(ledger, now)
        # A row that has been moved is left to its task, until that has seen the new deadline.
        with ledger.connect() as connection:
            connection.execute(delays.update().where(IS_UNSEEN).values(unseen_since=None))
        if not (due := pauses.due(ledger, now)):
            break
        fired = firing.fire(ledger, [*map(firing.Claim.of, due)], now, GRACE)
        starts.count_as_started(ledger, list(fired.values()), now)
    ends = [hold.ends_at for hold in holds.active(ledger, now)]
    coming = [each for each in (next_turn, pauses.next_deadline(ledger), following.next_look(ledger)) if each]
    return max(now, min(coming + ends)) + SECOND / 1000 if coming + ends else None


def run(ledger, clock, until=None):
    while (moment := keep(ledger, clock[0])) and (until is None or moment < until):
        clock[0] = moment


def mixed_queue(ledger, seed):
    """Arm 45 delays, most in one throttle, with two holds, two windows, jitter and expiries among them."""
    dice = random.Random(seed)
    for _ in range(45):
        short = window("09:00-09:06, 09:15-09:19, 09:30-12:00")
        spread = window("09:00-09:07, 09:21-12:00", jitter=300.0, draw=dice.randrange(2**32))
        arm(
            ledger,
            scheduled_at=NINE + dice.choice([0, 0, dice.uniform(0, 350)]) * SECOND,
            client_id=(client_id := dice.choice([0, 0, 0, 1, 2])),
            key=f"client/{client_id}",
            time_window=dice.choice([None, short, short, spread]),
            expires_after=dice.choice([None, None, 500 * SECOND, 1000 * SECOND]),
            **(MAIL if dice.random() < 0.8 else {}),
        )
    hook.hold(key="client/1", until=NINE + 200 * SECOND)
    hook.hold(client_id=2, until=NINE + 620 * SECOND)


def misses(forecasts, ledger):
    """Return the delays that did not go within a second of their forecast, or did not expire as forecast."""
    wrong = []
    for forecast, end in zip(forecasts, shown(ledger), strict=True):
        if forecast["status"] != "waiting":
            continue
        if forecast["will_expire"]:
            came_true = end["expired"] and forecast["fires_at"] is None
        else:
            came_true = end["executed_at"] and abs(end["executed_at"] - forecast["fires_at"]) < SECOND
        if not came_true:
            wrong.append((forecast["id"], forecast["fires_at"], end["executed_at"]))
    return wrong


@pytest.mark.parametrize(
    ("database", "seed"),
    [("mariadb", 1), ("postgres", 2), *(("sqlite", seed) for seed in (3, 4))],
    indirect=["database"],
)
def test_each_delay_of_a_throttled_held_and_windowed_queue_goes_as_forecast(ledger, clock, seed):
    mixed_queue(ledger, seed)
    at_first = shown(ledger)
    run(ledger, clock, until=NINE + 270 * SECOND)
    midway, (queue,) = shown(ledger), throttle_queues.of(ledger, Filter())
    run(ledger, clock)

    assert (misses(at_first, ledger), misses(midway, ledger)) == ([], [])
    assert sum(view["will_expire"] for view in at_first) >= 3
    assert sum(bool(view["fires_at"] and view["fires_at"] > NINE + 14 * MINUTE) for view in at_first) >= 5
    ends = {view["id"]: view["closed_at"] for view in shown(ledger)}
    queued = [view for view in midway if view["throttled"]]
    assert abs(queue.empty_at - max(ends[view["id"]] for view in queued)) < SECOND
    by_place = sorted((view["place_in_throttle"], view["id"]) for view in queued if not view["will_expire"])
    assert [place for place, _ in by_place] == list(range(1, len(by_place) + 1))
    assert [ends[each] for _, each in by_place] == sorted(ends[each] for _, each in by_place)


@on_sqlite
def test_a_delay_whose_clock_is_stopped_takes_its_turn_at_the_deadline_that_it_will_have(ledger, clock):
    for number in range(8):
        terms = {"client_id": number % 2, "expires_after": 4 * MINUTE, **MAIL}
        arm(ledger, scheduled_at=NINE + 10 * number * SECOND + MINUTE, clock_since=NINE, **terms)
    hook.hold(client_id=1, duration="45s", stop_clock=True)
    forecasts = shown(ledger)
    run(ledger, clock)
    assert misses(forecasts, ledger) == []
    by_forecast = sorted(forecasts, key=lambda view: view["fires_at"])
    assert [view["client_id"] for view in by_forecast] == [0, 0, 0, 1, 0, 1, 1, 1]


@on_each_kind
def test_the_chart_the_filters_and_a_single_row_all_have_the_lists_forecast(ledger, clock, monkeypatch):
    mixed_queue(ledger, seed=7)
    run(ledger, clock, until=NINE + 100 * SECOND)
    waiting = [view for view in shown(ledger) if view["status"] == "waiting"]
    edges = [NINE + minutes * MINUTE for minutes in (2, 4, 9, 16, 22, 60)]
    for narrowing in ({}, {"client_id": 2}, {"throttle": "mail"}):
        matches = [view for view in waiting if narrowing.items() <= view.items() and view["fires_at"]]
        spans = [{v["id"] for v in matches if start <= v["fires_at"] < end} for start, end in pairwise(edges)]
        assert filtering.falling_due(ledger, Filter(**narrowing), edges) == list(map(len, spans))
        for (start, end), expected in zip(pairwise(edges), spans, strict=True):
            assert set(ids(hook.list(fires_from=start, fires_before=end, **narrowing))) == expected
        from_second_to_fourth = {"fires_from": edges[1], "fires_before": edges[3], **narrowing}
        in_chart = filtering.chart(ledger, from_second_to_fourth, EVERYTHING, edges)
        assert in_chart == [0, len(spans[1]), len(spans[2]), 0, 0]
        later = set(ids(hook.list(fires_from=edges[2], **narrowing)))
        sooner = set(ids(hook.list(fires_before=edges[2], status="waiting", **narrowing)))
        assert (later, sooner) == (set().union(*spans[2:]), {view["id"] for view in matches} - later)
    # So short that only some of the rows are answered from the head of the queue.
    monkeypatch.setattr(reading, "_HEAD", 12)
    for view in waiting:
        assert shown(ledger, hook.get(view["id"])) == [view]


@on_each_kind
@pytest.mark.parametrize("minutes", [3, 6])
def test_the_head_of_a_queue_answers_for_a_short_span_as_the_whole_queue_does(
    ledger, clock, monkeypatch, minutes
):
    mixed_queue(ledger, seed=7)
    run(ledger, clock, until=NINE + 30 * SECOND)
    start, end = NINE + MINUTE, NINE + minutes * MINUTE
    spans = [{"fires_before": end}, {"fires_from": start, "fires_before": end}]

    def answers():
        found = [
            ids(hook.list(**span, **narrowing)) for span in spans for narrowing in ({}, {"client_id": 0})
        ]
        return found, filtering.falling_due(ledger, Filter(), [start, start + MINUTE, end])

    of_the_whole = answers()
    # The first heads end before the span does, and the later ones reach past it.
    for head in range(9, 36, 6):
        monkeypatch.setattr(reading, "_HEAD", head)
        assert answers() == of_the_whole


@on_sqlite
def test_a_delay_that_is_not_due_yet_promises_no_time_that_its_throttle_cannot_keep(ledger, clock):
    rows = [arm(ledger, scheduled_at=NINE + HOUR, next_module="send", **MAIL) for _ in range(5)]
    first, *_, last = shown(ledger, *rows)
    assert (first["fires_at"], last["fires_at"]) == (NINE + HOUR, NINE + HOUR + 2 * MINUTE)
    assert (last["shown_status"], last["place_in_throttle"]) == ("waiting", None)
    assert last["what_next"] == (
        "It is due at 2081-03-03T10:00:00.000Z, but others are ahead of it in the throttle `mail`. "
        "So `send` runs at about 2081-03-03T10:02:00.000Z."
    )


@on_each_kind
def test_the_place_counts_no_delay_that_will_be_passed(ledger, clock):
    hourly = {"throttle": "mail", "rate": Rate(limit=1, per=HOUR)}
    fire(ledger, arm(ledger, scheduled_at=NINE - 9 * MINUTE, **hourly), NINE - 9 * MINUTE)
    terms = [{"target_dag_id": "paused"}, {"client_id": 5}, {"expires_after": 20 * MINUTE}, {}, {}]
    rows = [arm(ledger, scheduled_at=NINE - 5 * MINUTE, **hourly, **each) for each in terms]
    blocked_targets.note(ledger, "paused", Cause.PAUSED, "Paused.", NINE)
    hook.hold(client_id=5, duration="1d")
    # Its task was cleared in a paused DAG, so nobody has taken up its new deadline.
    steer(ledger, "reschedule", rows[3], to=NINE - 6 * MINUTE, now=NINE - 7 * MINUTE)
    *passed, last = shown(ledger, *rows)
    assert [view["place_in_throttle"] for view in passed] == [None] * 4
    assert last["what_next"] == (
        "1st in the throttle `mail`. It goes at about 2081-03-03T09:51:00.000Z. Resume it to jump the queue."
    )


@on_each_kind
def test_a_queue_has_its_whole_length_under_any_filter(ledger, clock):
    for number in range(28):
        arm(ledger, scheduled_at=NINE, key=f"k{number}", **MAIL)
    keep(ledger, NINE)
    for where, matching in ((Filter(), 26), (Filter(key="k9"), 1)):
        (queue,) = throttle_queues.of(ledger, where)
        assert (queue.queued, queue.matching, queue.rate) == (26, matching, "2 a minute")
        assert abs(queue.empty_at - (NINE + 13 * MINUTE)) < SECOND
    assert throttle_queues.of(ledger, Filter(key="k0")) == []


@on_sqlite
def test_the_chart_counts_the_throttled_delays_whose_turn_has_come(ledger, clock):
    rows = [arm(ledger, scheduled_at=NINE - 49 * SECOND, **MAIL) for _ in range(5)]
    edges = [NINE + minutes * MINUTE for minutes in range(4)]
    assert filtering.falling_due(ledger, Filter(), edges) == [2, 2, 1]
    assert ids(hook.list(fires_from=NINE, fires_before=edges[1])) == ids(rows[:2])
    (second,) = shown(ledger, rows[1])
    assert (second["fires_at"], second["what_next"]) == (
        NINE,
        "2nd in the throttle `mail`. Its turn has come.",
    )


def test_a_rate_is_said_in_words():
    rates = [Rate(limit=1500, per=per) for per in (SECOND, HOUR, 10 * MINUTE, DAY + HOUR)]
    expected = ["1,500 a second", "1,500 an hour", "1,500 every 10 minutes", "1,500 every 1 day 1 hour"]
    assert list(map(throttle_queues.in_words, rates)) == expected


@on_each_kind
def test_a_task_that_waits_at_the_start_check_has_a_forecast_too(ledger, clock):
    def fired(minutes_ago, **terms):
        at = NINE - minutes_ago * MINUTE
        return fire(ledger, arm(ledger, scheduled_at=at, **terms), at)

    throttled = [fired(minutes, **MAIL) for minutes in (9, 7, 5)]
    closed = fired(70, time_window=window("07:00-08:00"))
    held, doomed = fired(1, client_id=5), fired(1, client_id=5, expires_after=HOUR)
    hook.hold(client_id=5, duration="2h")
    for row in (*throttled, closed, held, doomed):
        starts.ask(ledger, [row.id], ledger.now, GRACE, RUN_AFTER)
    turn = hook.get(throttled[2].id).expected_at
    forecasts = [
        (view["fires_at"], view["will_expire"])
        for view in shown(ledger, *throttled[1:], closed, held, doomed)
    ]
    assert forecasts == [
        (None, False),
        (turn, False),
        (NINE + 22 * HOUR, False),
        (NINE + 2 * HOUR, False),
        (None, True),
    ]
    statuses = [view["shown_status"] for view in shown(ledger, *throttled[1:], closed, held)]
    assert statuses == ["executed", "throttled", "awaiting_window", "held"]
    edges = [NINE - DAY, NINE, NINE + HOUR, NINE + 3 * HOUR, NINE + DAY]
    assert filtering.falling_due(ledger, Filter(), edges) == [0, 1, 1, 1]
    assert ids(hook.list(fires_from=edges[2], fires_before=edges[3])) == [held.id]
    assert throttle_queues.of(ledger, Filter())[0].empty_at == turn
    clock[0] = turn + SECOND
    assert filtering.falling_due(ledger, Filter(), [clock[0], clock[0] + MINUTE]) == [1]


@on_sqlite
def test_a_long_queue_is_forecast_across_many_closings_and_batches(ledger, clock):
    office = window("09:00-10:00")
    arm_many(ledger, 1300, scheduled_at=NINE, time_window=office, **MAIL)
    expected = [NINE + (n // 120) * DAY + (n % 120 // 2) * MINUTE for n in range(1300)]
    assert [view["fires_at"] for view in shown(ledger)] == expected


@on_sqlite
def test_a_turn_that_is_centuries_away_and_a_damaged_window_break_no_list(ledger, clock):
    rare = {"throttle": "rare", "rate": Rate(limit=1, per=365 * 60 * DAY)}
    rows = [arm(ledger, scheduled_at=NINE, time_window=text, **rare) for text in ("{", "[]", '{"draw": 1}')]
    assert [view["fires_at"] for view in shown(ledger, *rows)] == [NINE, NINE + rare["rate"].per, None]
    assert "over 100 years" in shown(ledger, rows[2])[0]["what_next"]
    assert throttle_queues.of(ledger, Filter())[0].empty_at is None

"""A request counts once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
import sqlalchemy as sa
from airflow.sdk.serde import deserialize, serialize

from airflow_delay_provider import DelayedRun, DelayError, DelayHook
from airflow_delay_provider.ledger.lifecycle import delayed_runs, pauses, purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import actions
from airflow_delay_provider.service.callers import Caller
from tests.support import (
    DAY,
    HOUR,
    arm,
    arm_as_task,
    arm_many,
    attempt,
    begin_work,
    book,
    clear_of,
    end,
    end_task,
    ids,
    lease,
    on_sqlite,
    retry_of,
    start,
)

pytestmark = pytest.mark.usefixtures("any_target")
hook = DelayHook("admin")


def gates(ledger):
    return [arm_as_task(ledger, attempt(task_id=name), on_signal="go") for name in ("first", "second")]


def passed():
    return [row.task_id for row in hook.list() if row.signalled_at]


def purge(ledger, where=None, days_on=0, **options):
    now = utcnow() + days_on * DAY
    return purging.purge(ledger, where or Filter(), now, now, **options)


def test_one_signal_sent_twice_passes_one_gate(ledger):
    first, _ = gates(ledger)
    answers = [
        hook.signal(key="k", data=data, request_id="event 1", reason=reason)
        for data, reason in [({"by": "Ana", "ok": True}, "One"), ({"ok": True, "by": "Ana"}, "Two")]
    ]
    assert [(ids(each), each.repeat, each.remembered) for each in answers] == [
        ([first.id], repeat, True) for repeat in (False, True)
    ]
    with pytest.raises(DelayError, match=r"^DELAY_CONFLICT: "):
        hook.signal(key="k", data={"by": "Bo"}, request_id="event 1")
    assert passed() == ["first"]


def test_the_same_request_from_many_senders_at_once_counts_once(ledger):
    row, _ = arm(ledger, key="other"), gates(ledger)
    requests = [
        lambda: hook.signal(key="k", request_id="1").repeat,
        lambda: hook.reschedule(row.id, duration="1h", extend=True, request_id="1").repeat,
        lambda: book(ledger, key="run", duration="1h", if_waiting="add", request_id="1").repeat,
        lambda: hook.hold(client_id=5, duration="1h", request_id="1").repeat,
    ]
    with ThreadPoolExecutor(4) as pool:
        for request in requests:
            assert sorted(pool.map(lambda _, request=request: request(), range(4))) == [
                False,
                True,
                True,
                True,
            ]
    assert (passed(), hook.get(row.id).scheduled_at - row.scheduled_at) == (["first"], HOUR)
    assert (len(hook.list(key="run")), len(hook.holds())) == (1, 1)


def test_a_retry_repeats_nothing_and_a_second_call_or_a_clear_is_new(ledger, in_task):
    row = arm(ledger, key="k")

    def hours_after(*keys, **attempt):
        with in_task(**attempt):
            for key in keys:
                DelayHook().reschedule(key=key, duration="1h", extend=True)
        return (hook.get(row.id).scheduled_at - row.scheduled_at) / HOUR

    assert hours_after("other", "k", "k") == 2
    assert hours_after("k", "k", try_number=2) == 2
    assert hours_after("k", "k", "k", try_number=3) == 3
    assert hours_after("k", try_number=4, clears=1) == 4
    assert hours_after("k", try_number=5, clears=1) == 4
    assert hours_after("k", run_id="another") == 5


def test_a_task_that_signals_fails_and_is_retried_passes_one_gate(ledger, in_task):
    gates(ledger)
    for number in (1, 2):
        with in_task(run_id="sender", try_number=number):
            assert hook.signal(key="k", data={"by": "Ana"}).repeat == (number == 2)
    with in_task(run_id="sender", try_number=3), pytest.raises(DelayError, match="pass a request_id"):
        hook.signal(key="k", data={"by": "Bo"})
    assert passed() == ["first"]


def test_a_signal_that_a_cleared_gate_had_used_passes_no_other(ledger):
    by = attempt(task_id="first")
    hook.signal(key="k")
    end(ledger, arm_as_task(ledger, by, on_signal="go"))
    arm_as_task(ledger, clear_of(by)._replace(triggered_at=utcnow()), on_signal="go")
    arm_as_task(ledger, attempt(task_id="second"), on_signal="go")
    assert passed() == []


def test_a_try_that_may_be_a_retry_keeps_its_signal(ledger):
    by = attempt()
    hook.signal(key="k", data={"by": "Ana"})
    first = arm_as_task(ledger, by, on_signal="go")
    pauses.catch_up(ledger, by)
    again = arm_as_task(ledger, retry_of(by)._replace(clear_number=1), on_signal="go")
    assert (again.scheduled_at, queries.output_of(ledger, again)["signal"]) == (
        first.scheduled_at,
        {"by": "Ana"},
    )


def test_a_bulk_action_that_was_cut_short_goes_on_where_it_stopped(ledger):
    arm_many(ledger, 1200, client_id=5)
    before, given = (
        hook.list(),
        {"client_id": 5, "all": True, "duration": DAY, "extend": True, "request_id": "1"},
    )

    def die(done, total):
        raise ConnectionError

    with suppress(ConnectionError):
        actions.steer(ledger, "reschedule", given, Caller("admin"), progress=die)
    later = arm(ledger, client_id=5)
    for _ in range(2):
        answer = hook.reschedule(**given)
        assert (answer.repeat, sorted(ids(answer))) == (True, sorted(ids(before)))
    moved = {row.id: row.scheduled_at - DAY for row in hook.list() if row != later}
    assert moved == {row.id: row.scheduled_at for row in before}


def test_a_repeat_gives_its_first_answer_when_the_request_would_now_be_refused(ledger, monkeypatch):
    row, soon, hold = arm(ledger), utcnow() + HOUR, hook.hold(client_id=5, duration="1h")
    for _ in range(2):
        assert ids(hook.reschedule(row.id, until=soon, request_id="1")) == [row.id]
        assert ids(hook.cancel(row.id, request_id="1")) == [row.id]
        assert hook.release(hold.id, request_id="1").released_by == "admin"
        monkeypatch.setattr(ledger, "now", lambda: soon + DAY)


def test_a_duration_that_has_fired_is_not_scheduled_again_even_after_a_purge(ledger):
    first = book(ledger, duration="2s", request_id="1")
    assert first.delay.delay_amount == 2
    start(ledger, *hook.resume(first.id))
    assert book(ledger, duration="2 seconds", request_id="1")[:2] == ("armed", first.id)
    assert purge(ledger, days_on=29).delays == 1
    assert (book(ledger, duration="2s", request_id="1"), hook.list()) == (("armed", first.id, None, True), [])
    purge(ledger, days_on=31)
    assert not book(ledger, duration="2s", request_id="1").repeat


def test_receipts_and_identities_hold_no_key_no_data_and_no_request_id(ledger, in_task):
    gates(ledger)
    hook.signal(key="k", data={"secret": "secret"}, request_id="secret", reason="secret")
    book(ledger, key="secret", at=utcnow(), data="secret", request_id="secret")
    with in_task():
        hook.schedule_runs([DelayedRun(dag_id="target", key="secret", at=utcnow(), data="secret")])
        hook.hold(key_prefix="secret/", duration="1h")
    start(ledger, *hook.list(key="secret"))
    purge(ledger)
    stored = [*ledger.read(sa.select(schema.receipts)), *ledger.read(sa.select(schema.identities))]
    assert (len(stored) > 8, "secret" in str(stored)) == (True, False)


def test_a_booking_that_was_cancelled_can_be_made_again(ledger):
    at = utcnow() + DAY
    for is_purged in (False, True, False):
        assert book(ledger, at=at).outcome == "armed"
        assert len(hook.cancel(key="k")) == 1
        assert not is_purged or purge(ledger).delays == 2


def test_a_retry_after_another_run_has_scheduled_the_key_starts_nothing(ledger, schedule):
    def now():
        return [DelayedRun(dag_id="target", key="k", at=utcnow())]

    by = attempt()
    for each in (by, None, retry_of(by)):
        schedule(now(), each)
        start(ledger, *hook.list(status="waiting"))
    assert len(hook.list(status="executed")) == 2


def test_one_try_may_schedule_a_key_again_after_it_has_fired(ledger, schedule):
    by = attempt()
    for each in (by, by, retried := retry_of(by), retried):
        schedule([DelayedRun(dag_id="target", key="k", at=utcnow())], each)
        start(ledger, *hook.list(status="waiting"))
    assert len(hook.list(status="executed")) == 2


def test_a_time_that_is_asked_for_again_while_its_run_is_being_started_starts_once(ledger):
    at = utcnow()
    leased = lease(ledger, book(ledger, at=at).delay)
    assert [book(ledger, at=each).outcome for each in (at + DAY, at)] == ["armed", "replaced"]
    assert delayed_runs.complete(ledger, leased, utcnow()) == []
    start(ledger, *hook.list(status="waiting"))
    assert [(row.status, bool(row.started_at)) for row in hook.list()] == [
        ("cancelled", False),
        ("executed", True),
    ]


def test_no_time_that_was_kept_or_rescheduled_fires_again_after_a_purge(ledger):
    stated, declined, moved = (utcnow() + n * DAY for n in (1, 2, 3))
    row = book(ledger, at=stated).delay
    assert book(ledger, at=declined, if_waiting="keep").outcome == "kept"
    leased = lease(ledger, *hook.reschedule(row.id, until=moved), now=moved)
    begin_work(ledger, *delayed_runs.complete(ledger, leased, moved))
    assert purge(ledger, days_on=400).delays == 1
    assert [book(ledger, at=at).outcome for at in (stated, declined, moved)] == ["same"] * 3
    assert hook.list() == []


def test_a_list_with_an_id_is_carried_out_once_and_refuses_other_content(ledger, schedule):
    at = utcnow()
    runs = [DelayedRun(dag_id="target", key=key, at=at) for key in "abc"]
    assert schedule(runs[:2], request_id="1") == 2
    schedule([DelayedRun(dag_id="target", key="a", at=at + DAY)])
    before = hook.list()
    assert schedule(runs[1::-1], request_id="1") == 2
    for other in (runs, runs[:1], [runs[0], DelayedRun(dag_id="target", key="b", at=at, data=1)]):
        with pytest.raises(DelayError, match=r"^DELAY_CONFLICT: "):
            schedule(other, request_id="1")
    assert hook.list() == before


def test_a_purge_of_one_dag_deletes_what_it_counted_and_no_other_dags_cancel(ledger):
    row = arm(ledger, attempt(dag_id="ours"), key="k")
    for dag_id in ("ours", "theirs", None):
        hook.cancel(key="k", dag_id=dag_id)
    end_task(ledger, row)
    for dry_run in (True, False):
        assert purging.purge(ledger, Filter(dag_id="ours"), utcnow(), dry_run=dry_run) == (1, 1, 0, 0, None)
    assert [arm_as_task(ledger, attempt(dag_id=name)).status for name in ("theirs", "third")] == [
        "cancelled"
    ] * 2


def test_a_notice_stays_while_a_live_run_or_a_lookback_could_meet_it(ledger):
    by = attempt(run_after=utcnow())
    hook.cancel(key="k")
    for before in (utcnow(), None):
        assert (
            purging.purge(ledger, Filter(key="k"), utcnow(), before, oldest_live_run=by.run_after).notices
            == 0
        )
    assert arm_as_task(ledger, by).status == "cancelled"
    arm(ledger, lookback=timedelta(days=30))
    assert [purge(ledger, days_on=days).notices for days in (29, 31)] == [0, 1]


@on_sqlite
def test_a_task_can_return_what_the_hook_returns(ledger):
    arm_many(ledger, 3, client_id=5)
    answers = [hook.list(key="k0"), hook.resume(key="k0"), hook.cancel(client_id=5, all=True)]
    received = deserialize(serialize(answers))
    assert [[row["key"] for row in rows] for rows in received] == [["k0"], ["k0"], ["k0", "k1", "k2"]]
    assert received[0][0]["scheduled_at"] == answers[0][0].scheduled_at
    assert deserialize(serialize(hook.hold(client_id=5, duration="1h")))["repeat"] is False

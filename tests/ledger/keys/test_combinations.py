"""Where features meet: digests, caps, added runs and holds, with retries, clears, purges and steering."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from airflow_delay_provider import Debounce, DelayedRun, DelayError, DelayHook, Throttle
from airflow_delay_provider.ledger.conditions import holds, throttles
from airflow_delay_provider.ledger.lifecycle import delayed_runs, following, starts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from tests.ledger.keys.test_flow import DIGEST, MINUTE, digests, run, wait
from tests.support import DAY, HOUR, arm, attempt, book, clear_of, end, fire, ids, lease, retry_of, start

pytestmark = pytest.mark.usefixtures("any_target")
hook = DelayHook("admin")


def entry(key="k", **more):
    return DelayedRun(dag_id="target", key=key, **more)


def waiting():
    return hook.list(status="waiting")


def night(name):
    return attempt(run_id=name, run_after=utcnow())


def test_a_digest_whose_lease_was_given_back_survives_the_next_item(ledger):
    at = utcnow()
    leased = lease(ledger, book(ledger, at=at, data=1, debounce=DIGEST).delay)
    book(ledger, duration="2m", data=2, debounce=DIGEST)
    delayed_runs.release(ledger, leased, utcnow())
    book(ledger, duration="2m", data=3, debounce=DIGEST)
    assert sorted(chain(*digests(ledger))) == [1, 2, 3]


def test_a_failed_digest_that_is_resumed_survives_the_next_item(ledger):
    first = book(ledger, at=utcnow(), data=1, debounce=DIGEST).delay
    delayed_runs.release(ledger, lease(ledger, first), utcnow(), "The params refuse it.")
    book(ledger, duration="2m", data=2, debounce=DIGEST)
    hook.resume(first.id)
    book(ledger, duration="2m", data=3, debounce=DIGEST)
    assert sorted(chain(*digests(ledger))) == [1, 2, 3]


@pytest.mark.parametrize("second_try", [[2, 1], [2]])
def test_a_retry_that_names_other_items_loses_none_of_a_digest(ledger, schedule, second_try):
    by, at = night("n"), utcnow() + HOUR
    schedule([entry(at=at, data=1, debounce=DIGEST)], by)
    schedule([entry(at=at, data=n, debounce=DIGEST) for n in second_try], retry_of(by))
    assert sorted(chain(*digests(ledger))) == [1, 2]


def test_a_retry_in_another_order_loses_no_added_run(ledger, schedule):
    by, runs = night("n"), [entry(at=utcnow() + n * DAY) for n in (1, 2)]
    schedule(runs[:1], by, if_waiting="add")
    schedule(runs[::-1], retry_of(by), if_waiting="add")
    assert len(waiting()) == 2


@pytest.mark.parametrize("when", [{"throttle": Throttle("mail", 5, "1m")}, {"time_of_day": "09:00"}])
def test_added_runs_of_one_key_that_state_no_time_all_go(ledger, schedule, when):
    schedule([entry(data=n, **when) for n in (1, 2, 3)], if_waiting="add")
    assert [hook.data(row.id)["value"] for row in waiting()] == [1, 2, 3]


def test_a_time_of_day_can_be_booked_after_resume_now(ledger, cli):
    line = "schedule --target-dag-id target --key k --time-of-day 09:00 -o json"
    cli(line, "--request-id", "one")
    start(ledger, *queries.get_many(ledger, ids(hook.resume(key="k"))))
    cli(line, "--request-id", "two")
    assert len(waiting()) == 1


def test_a_retry_that_holds_again_after_its_release_is_held(ledger, in_task):
    with in_task():
        DelayHook().release(DelayHook().hold(client_id=0, duration="1h").id)
    with in_task(try_number=2):
        DelayHook().hold(client_id=0, duration="1h")
    assert fire(ledger, arm(ledger, seconds=-1)).is_waiting


def test_a_retry_does_not_cancel_what_a_later_run_scheduled(ledger, schedule):
    by, at = night("old"), utcnow() + DAY
    schedule([entry("a", at=at)], by, cancel_missing=True)
    schedule([entry("a", at=at), entry("b", at=at)], cancel_missing=True)
    schedule([entry("a", at=at)], retry_of(by), cancel_missing=True)
    assert [row.key for row in waiting()] == ["a", "b"]


@pytest.mark.parametrize("more", [{}, {"debounce": DIGEST}])
def test_a_cancelled_run_takes_nothing_from_a_run_after_the_cancel(ledger, schedule, more):
    old = night("old")
    hook.cancel(key="k")
    schedule([entry(at=utcnow() + DAY, data="new", **more)])
    schedule([entry(at=utcnow() + HOUR, data="old", **more)], old)
    assert [hook.data(row.id)["value"] for row in waiting()] == ["new"]


def test_max_wait_caps_a_mapped_task(ledger, monkeypatch):
    began = ledger.now()
    for number, minutes in enumerate((0, 40, 80)):
        monkeypatch.setattr(ledger, "now", lambda minutes=minutes: began + minutes * MINUTE)
        rows = [wait(ledger, run(number, map_index=i), debounce=Debounce(max_wait="90m")) for i in range(2)]
    assert [(row.scheduled_at - began) / MINUTE for row in rows] == [90, 90]


@pytest.mark.parametrize("collect", [False, True])
def test_max_wait_caps_a_cleared_task(ledger, collect):
    capped = Debounce(max_wait="10m", collect=collect)
    wait(ledger, by := run(0), 0, debounce=capped)
    assert wait(ledger, clear_of(by), 0, debounce=capped).scheduled_at <= utcnow() + 11 * MINUTE


def test_keep_refuses_a_cleared_run_while_another_has_the_key(ledger, live_runs):
    first = wait(ledger, by := run(0), if_waiting="keep")
    end(ledger, first, first.scheduled_at)
    live_runs.update({"run1"})
    wait(ledger, run(1), if_waiting="keep")
    live_runs.update({"run0"})
    wait(ledger, clear_of(by), if_waiting="keep")
    assert len(waiting()) == 1


def test_a_purge_without_an_age_spares_a_cancel_within_the_lookback(ledger, cli):
    wait(ledger, run(0, dag_id="other", task_id="x"), lookback="30d")
    hook.cancel(key="k", dag_id="dag")
    assert cli("purge --dag-id dag --yes").code == 0
    assert wait(ledger, night("later"), lookback="30d").status == "cancelled"


def test_short_lookbacks_do_not_hide_a_longer_one_from_a_purge(ledger, schedule, cli):
    wait(ledger, run(0, dag_id="other", task_id="x"), lookback="30d")
    schedule([entry(f"r/{n}", at=utcnow() + DAY, lookback="1ms") for n in range(2001)])
    hook.cancel(key="k", dag_id="dag")
    assert cli("purge --key k --yes").code == 0
    assert wait(ledger, night("later"), lookback="30d").status == "cancelled"


def test_an_erasure_says_which_cancels_stay_and_takes_them_later(ledger, schedule, cli, monkeypatch):
    schedule([entry("other", at=utcnow() + DAY, lookback="30d"), entry(at=utcnow() + DAY, client_id=7)])
    hook.cancel(key="k", reason="Ana left")
    first = cli("purge --client-id 7 --yes -o json")
    assert (json.loads(first.out)["deleted"], json.loads(first.out)["remembered"]) == (1, 0)
    assert "cancels and signals stay (1)" in first.err
    monkeypatch.setattr(ledger, "now", lambda: utcnow() + 31 * DAY)
    second = cli("purge --client-id 7 --yes -o json")
    assert (json.loads(second.out)["remembered"], "stay" in second.err) == (1, False)


@pytest.mark.parametrize("purges", [False, True])
def test_a_list_that_comes_back_to_a_cancelled_time_asks_anew(ledger, schedule, cli, purges):
    one, two = (entry(at=utcnow() + n * DAY) for n in (1, 2))
    schedule([one])
    hook.cancel(waiting()[0].id)
    schedule([two])
    if purges:
        cli("purge --key k --yes")
    schedule([one])
    assert [row.scheduled_at for row in waiting()] == [one.at]


def test_a_time_that_was_cancelled_as_its_run_was_being_made_can_be_booked_again(ledger):
    at = utcnow()
    (leased,) = lease(ledger, book(ledger, at=at).delay)
    hook.cancel(key="k")
    again = book(ledger, at=at).delay
    assert (len(waiting()), again.token != leased.token) == (1, True)
    assert starts.was_cancelled(ledger, leased.token)


def test_a_failed_time_that_was_booked_again_fires_once(ledger):
    at = utcnow()
    first = book(ledger, at=at).delay
    delayed_runs.release(ledger, lease(ledger, first), utcnow(), "The params refuse it.")
    start(ledger, book(ledger, at=at).delay)
    with pytest.raises(DelayError, match="already ended as cancelled"):
        hook.resume(first.id)
    assert waiting() == []


def test_a_new_item_does_not_expire_a_digest_that_was_put_off(ledger, monkeypatch):
    began, terms = ledger.now(), {"debounce": Debounce(max_wait="10m", collect=True), "expires_after": "10m"}
    hook.reschedule(book(ledger, duration="2m", data=1, **terms).delay.id, duration="2h")
    monkeypatch.setattr(ledger, "now", lambda: began + HOUR)
    book(ledger, duration="2m", data=2, **terms)
    following.due(ledger, began + HOUR)
    assert digests(ledger) == [[1, 2]]


def test_a_new_item_does_not_undo_resume_now(ledger):
    hook.resume(book(ledger, duration="1d", data=1, debounce=DIGEST).delay.id)
    book(ledger, duration="1d", data=2, debounce=DIGEST)
    assert waiting()[0].scheduled_at <= utcnow()


def test_a_key_that_found_no_value_is_refused_in_a_series(ledger, cli):
    assert cli("schedule --target-dag-id target --key order/None --duration 1h --debounce").code == 1


def test_repeats_that_race_count_once_in_throttles_digests_signals_and_bookings(ledger):
    rate = Throttle("mail", 3, "1h")
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda n: wait(ledger, run(n, task_id=f"t{n}"), throttle=rate), range(12)))
        for _ in range(3):
            list(pool.map(lambda row: fire(ledger, row, utcnow() + 61 * MINUTE), rows))
        assert len(hook.list(status="executed")) == 3
        list(
            pool.map(
                lambda n: book(
                    ledger, key="d", duration="1h", data=n // 2, debounce=DIGEST, request_id=str(n // 2)
                ),
                range(20),
            )
        )
        (row,) = queries.search(ledger, Filter(key="d"))
        assert sorted(i["value"] for i in queries.output_of(ledger, row)["collected"]) == list(range(10))
        gate = wait(ledger, run(50), on_signal="go", signals=5)
        list(pool.map(lambda n: hook.signal(key="k", data={"n": n // 4}, request_id=str(n // 4)), range(16)))
        assert queries.get(ledger, gate.id).signals_received == 4
        at = utcnow() + DAY
        list(pool.map(lambda n: book(ledger, key="s", at=at, if_waiting="add"), range(8)))
        assert len(hook.list(key="s")) == 1


def test_throttles_that_differ_in_case_are_apart(ledger):
    rows = [
        wait(ledger, run(n), throttle=Throttle(name, 1, "1h"))
        for n, name in enumerate(["mail", "Mail", "maíl", " mail "])
    ]
    assert [fire(ledger, row, row.scheduled_at).status for row in rows] == ["executed"] * 3 + ["waiting"]


def test_time_in_a_hold_and_a_throttle_counts_toward_expiry(ledger):
    rows = [wait(ledger, run(n), throttle=Throttle("m", 1, "6m"), expires_after="10m") for n in range(3)]
    hold, due = hook.hold(client_id=0, duration="1d"), rows[-1].scheduled_at
    assert all(fire(ledger, row, due).is_waiting for row in rows)
    hook.release(hold.id)
    holds.put_back(ledger, due)
    for minutes in (1, 8, 15):
        throttles.put_back(ledger, due + minutes * MINUTE)
        states = [fire(ledger, row, due + minutes * MINUTE).status for row in rows]
    assert states == ["executed", "executed", "cancelled"]

"""A burst closes when it comes due, or when it has ``max_items``."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_delay_provider import Debounce, DelayedRun, DelayHook, Throttle
from airflow_delay_provider.ledger.lifecycle import following
from airflow_delay_provider.ledger.store.model import utcnow
from tests.ledger.keys.test_flow import DIGEST, MINUTE, digests, run, wait
from tests.support import DAY, HOUR, book, fire, lease, locked, start

pytestmark = pytest.mark.usefixtures("any_target")
hook = DelayHook("admin")


def test_a_daily_digest_that_waits_for_its_throttle_is_not_moved_to_tomorrow(ledger, monkeypatch):
    terms = {"time_of_day": "09:00 UTC", "debounce": DIGEST, "throttle": Throttle("mail", 1, "3d")}
    start(ledger, book(ledger, key="ahead in the queue", throttle=terms["throttle"]).delay)
    first = book(ledger, data=1, **terms).delay
    assert lease(ledger, first, now=first.scheduled_at) == []
    monkeypatch.setattr(ledger, "now", lambda: first.scheduled_at + 5 * MINUTE)
    assert book(ledger, data=2, **terms).outcome == "armed"
    assert [row.scheduled_at - first.scheduled_at for row in hook.list(key="k")] == [0 * DAY, DAY]
    assert digests(ledger) == [[1], [2]]


def test_a_fresh_item_under_a_hold_inherits_no_deadline_that_has_passed(ledger, monkeypatch):
    terms = {"debounce": Debounce(max_wait="10m", collect=True), "expires_after": "30m"}
    hook.hold(client_id=0, duration="1d")
    first = wait(ledger, run(0), 1, **terms)
    assert fire(ledger, first, first.scheduled_at).is_waiting
    later = first.scheduled_at + 24 * MINUTE
    monkeypatch.setattr(ledger, "now", lambda: later)
    assert wait(ledger, run(1), 2, **terms).scheduled_at == later + 10 * MINUTE
    following.due(ledger, later + 7 * MINUTE)
    assert digests(ledger) == [[2]]


@pytest.mark.parametrize("database", ["mariadb", "postgres"], indirect=True)
def test_senders_leave_a_due_burst_unlocked_for_whoever_fires_it(ledger, monkeypatch):
    capped = Debounce(max_wait="2s", collect=True)
    due = wait(ledger, run(0), 0, debounce=capped), book(ledger, duration="1h", data=0, debounce=capped).delay
    monkeypatch.setattr(ledger, "now", lambda: utcnow() + MINUTE)
    with locked(ledger, *due):
        wait(ledger, run(1), 1, debounce=capped)
        book(ledger, duration="1h", data=1, debounce=capped)
    assert digests(ledger) == [[0], [0], [1], [1]]


def test_a_list_does_not_miss_the_due_digest_that_it_can_no_longer_name(ledger, schedule):
    for data, at in [(1, utcnow() - HOUR), (2, utcnow() + HOUR)]:
        schedule(
            [DelayedRun(dag_id="target", key="k", at=at, data=data, debounce=DIGEST)], cancel_missing=True
        )
    assert digests(ledger) == [[1], [2]]


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [1, 0, 3, 2, 4]])
def test_max_items_makes_an_operators_burst_due_in_whatever_order_the_runs_arm(ledger, order):
    for number in order:
        wait(ledger, run(number), number, debounce=Debounce(collect=True, max_items=2))
    assert digests(ledger) == [[0, 1], [2, 3], [4]]
    rows = hook.list(status="waiting")
    assert [fire(ledger, row).status for row in rows] == ["executed", "executed", "waiting"]


def test_senders_at_once_fill_each_digest_to_max_items_and_no_further(ledger):
    def send(number):
        book(ledger, duration="1h", data=number, debounce=Debounce(collect=True, max_items=5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(22)))
    found = digests(ledger)
    assert [len(each) for each in found] == [5, 5, 5, 5, 2]
    assert sorted(item for each in found for item in each) == list(range(22))


def test_max_items_counts_requests_without_a_digest_too(ledger):
    rows = [book(ledger, duration="1h", debounce=Debounce(max_items=3)).delay for _ in range(4)]
    assert [(row.scheduled_at - row.created_at) / HOUR for row in rows] == [1, 1, 0, 1]
    assert len(hook.list(status="waiting")) == 2


def test_a_digest_that_is_already_past_a_lower_max_items_ends_at_once(ledger):
    for number in range(4):
        book(
            ledger,
            duration="1h",
            data=number,
            debounce=Debounce(collect=True, max_items=9 if number < 3 else 2),
        )
    assert digests(ledger) == [[0, 1, 2], [3]]
    assert hook.list()[0].scheduled_at <= utcnow()

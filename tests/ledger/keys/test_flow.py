"""Caps and digests, expiry, several signals, lookback, the first run that wins, and a time of day."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider import Debounce, DelayedRun, DelayError, DelayHook, Throttle, flow
from airflow_delay_provider.ledger.lifecycle import delayed_runs, following, purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.timing.deadline import TimeRules
from tests.support import (
    DAY,
    HOUR,
    OFFICE_HOURS,
    RUN_AFTER,
    arm,
    arm_as_task,
    attempt,
    book,
    clear_of,
    end,
    end_task,
    fire,
    ids,
    lease,
    on_sqlite,
    retry_of,
)

pytestmark = pytest.mark.usefixtures("any_target")
hook = DelayHook("admin")
MINUTE = timedelta(minutes=1)
DIGEST = Debounce(collect=True)


def run(number, **names):
    return attempt(run_id=f"run{number}", run_after=RUN_AFTER + number * MINUTE, **names)


def wait(ledger, by, data=None, on_signal=None, target_dag_id=None, **arguments):
    terms = {"data": data, "on_signal": on_signal, "target_dag_id": target_dag_id}
    return arm_as_task(ledger, by, flow=flow.read(arguments, "add"), **terms)


def digests(ledger, status="waiting"):
    rows = queries.search(ledger, Filter(status=status))
    return [[item["value"] for item in queries.output_of(ledger, row)["collected"]] for row in rows]


def test_max_wait_caps_the_wait_from_the_first_delay_of_the_burst(ledger, monkeypatch):
    began, capped = ledger.now(), Debounce(max_wait="90m")
    deadlines = []
    for number, minutes in enumerate((0, 20, 50, 80)):
        monkeypatch.setattr(ledger, "now", lambda minutes=minutes: began + minutes * MINUTE)
        rows = wait(ledger, run(number), debounce=capped), book(ledger, duration="1h", debounce=capped).delay
        deadlines += [(row.scheduled_at - began) / MINUTE for row in rows]
    assert deadlines == [60, 60, 80, 80, 90, 90, 90, 90]
    end(ledger, rows[0], rows[0].scheduled_at)
    assert wait(ledger, run(9), debounce=capped).scheduled_at == began + 140 * MINUTE


@pytest.mark.parametrize("target", [None, "target"])
def test_a_digest_lists_every_run_oldest_first_in_whatever_order_they_arm(ledger, target):
    def comment(number):
        by = run(number)
        for each in (by, retry_of(by)):
            wait(ledger, each, number, target_dag_id=target, debounce=DIGEST)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(comment, [3, 9, 1, 7, 0, 5, 8, 2, 6, 4]))
    assert (digests(ledger), [row.run_id for row in hook.list(status="waiting")]) == (
        [list(range(10))],
        ["run9"],
    )


def test_a_digest_that_would_outgrow_the_limit_ends_at_once_and_the_next_begins(ledger):
    for number in range(5):
        wait(ledger, run(number), str(number) * 400_000, debounce=DIGEST)
    assert [[item[0] for item in each] for each in digests(ledger)] == [["0", "1"], ["2", "3"], ["4"]]
    assert [fire(ledger, row).status for row in hook.list(status="waiting")] == [
        "executed",
        "executed",
        "waiting",
    ]


def test_a_request_that_comes_while_a_digest_is_being_started_begins_the_next(ledger):
    at = utcnow() + HOUR
    for data in (1, 2):
        first = book(ledger, at=at, data=data, debounce=DIGEST)
    leased = lease(ledger, first.delay, now=at)
    book(ledger, at=at, data=3, debounce=DIGEST)
    delayed_runs.release(ledger, leased, utcnow())
    assert digests(ledger) == [[1, 2], [3]]


def test_the_items_of_a_mapped_task_all_go_on_and_a_newer_run_takes_their_digests(ledger):
    for index in range(2):
        wait(ledger, run(0, map_index=index), index, debounce=DIGEST)
    assert digests(ledger) == [[0], [1]]
    for index in range(2):
        wait(ledger, run(1, map_index=index), 2 + index, debounce=DIGEST)
    assert digests(ledger) == [[0, 1, 2], [3]]


def test_the_entries_of_a_list_share_a_digest(ledger, schedule):
    schedule(
        [DelayedRun(dag_id="target", key="k", at=utcnow() + DAY, data=n, debounce=DIGEST) for n in (5, 6)]
    )
    assert digests(ledger) == [[5, 6]]


def test_a_cleared_task_waits_again_with_its_digest_and_adds_nothing(ledger):
    wait(ledger, run(0), 0, debounce=DIGEST)
    wait(ledger, by := run(1), 1, debounce=DIGEST)
    row = wait(ledger, by := clear_of(by), 1, debounce=DIGEST)
    end(ledger, row, row.scheduled_at)
    wait(ledger, run(2), 2, debounce=DIGEST)
    wait(ledger, clear_of(by), 1, debounce=DIGEST)
    wait(ledger, run(3), 3, debounce=DIGEST)
    assert digests(ledger) == [[0, 1], [2, 3]]


def test_a_cancel_ends_a_digest_and_a_purge_takes_items_only_with_the_last_delay(ledger):
    rows = [wait(ledger, run(number), number, debounce=DIGEST) for number in range(2)]
    end_task(ledger, rows[0])
    assert (purging.purge(ledger, Filter(key="k"), utcnow()).delays, digests(ledger)) == (1, [[0, 1]])
    end_task(ledger, hook.cancel(key="k")[0])
    wait(ledger, attempt(run_id="later", run_after=utcnow()), 2, debounce=DIGEST)
    assert wait(ledger, run(5), 5, debounce=DIGEST).status == "cancelled"
    purging.purge(ledger, Filter(key="k"), utcnow())
    assert (digests(ledger), len(ledger.read(schema.items.select()))) == ([[2]], 1)


def test_a_delay_expires_in_a_hold_or_an_outage_and_an_extension_moves_its_expiry(ledger):
    held, late, extended = (arm(ledger, seconds=-1, client_id=n, expires_after=10 * MINUTE) for n in range(3))
    hook.hold(client_id=0, duration="1h")
    (extended,) = hook.reschedule(extended.id, duration="1h", extend=True)
    assert fire(ledger, late, late.expires_at).status == "cancelled"
    following.due(ledger, held.expires_at - timedelta(microseconds=1))
    assert hook.get(held.id).is_waiting
    following.due(ledger, utcnow() + 30 * MINUTE)
    assert (
        hook.get(held.id).error_message
        == "It expired: its work had not started 10 minutes after the deadline."
    )
    assert fire(ledger, extended, extended.scheduled_at + 9 * MINUTE).status == "executed"


@pytest.mark.parametrize(("minutes_ago", "status"), [(9, "executed"), (11, "cancelled")])
def test_a_time_that_had_passed_at_arming_counts_toward_the_expiry(ledger, minutes_ago, status):
    rules = TimeRules(until=utcnow() - minutes_ago * MINUTE, if_past="continue", expires_after="10m")
    row = arm_as_task(ledger, attempt(), rules=rules, flow=flow.read(vars(rules), "add"))
    assert fire(ledger, row).status == status


def test_a_late_delay_expires_rather_than_wait_for_a_window_that_opens_too_late(ledger):
    friday = datetime(2031, 3, 7, 16, tzinfo=UTC)
    rows = [arm(ledger, scheduled_at=friday, time_window=OFFICE_HOURS, expires_after=n * DAY) for n in (1, 5)]
    assert [fire(ledger, row, friday + 2 * HOUR).status for row in rows] == ["cancelled", "waiting"]


def test_two_signals_take_the_branch_and_one_is_listed_at_the_deadline(ledger):
    hook.signal(key="k", data={"by": "Ana"}, request_id="ana")
    agreed, timed_out = (wait(ledger, run(n), on_signal="go", signals=n) for n in (2, 3))
    hook.signal(key="k", data={"by": "Ana"}, request_id="ana")
    assert fire(ledger, agreed).is_waiting
    assert ids(hook.signal(key="k", data={"by": "Bo"}, request_id="bo")) == [agreed.id, timed_out.id]
    rows = [fire(ledger, row, row.scheduled_at) for row in hook.list()]
    outputs = [queries.output_of(ledger, row) for row in rows]
    assert [(each["signal"], each["delayInfo"]["endedBy"]) for each in outputs] == [
        ({"by": "Bo"}, "signal"),
        (None, "deadline"),
    ]
    assert [each["signals"] for each in outputs] == [[{"by": "Ana"}, {"by": "Bo"}]] * 2


def test_lookback_reaches_back_just_so_far(ledger):
    hook.signal(key="k")
    later = [attempt(run_id=str(days), run_after=utcnow() + days * DAY) for days in (29, 31)]
    assert [bool(wait(ledger, by, on_signal="go", lookback="30d").signalled_at) for by in later] == [
        True,
        False,
    ]
    hook.cancel(key="k")
    assert [wait(ledger, by._replace(task_id="next"), lookback="30d").status for by in later] == [
        "cancelled",
        "waiting",
    ]
    assert [book(ledger, duration="1h", **more).delay.status for more in ({"lookback": "1h"}, {})] == [
        "cancelled",
        "waiting",
    ]


def test_the_first_run_wins_also_between_its_waits_and_until_it_ends(ledger, live_runs):
    live_runs.update(f"run{number}" for number in range(9))
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda number: wait(ledger, run(number), if_waiting="keep"), range(4)))
    (first,) = [row for row in rows if row.is_waiting]
    end(ledger, first, first.scheduled_at)
    assert (
        f"the run {first.run_id} armed the same key" in wait(ledger, run(4), if_waiting="keep").error_message
    )
    assert wait(ledger, run(5, dag_id="other"), if_waiting="keep").is_waiting
    second = wait(ledger, run(int(first.run_id[-1]), task_id="second"), if_waiting="keep")
    assert end(ledger, second, second.scheduled_at).status == "executed"
    live_runs.remove(first.run_id)
    assert wait(ledger, run(6), if_waiting="keep").is_waiting


def test_a_delayed_run_that_waits_is_kept_although_its_run_has_ended(ledger, live_runs):
    rows = [wait(ledger, run(number), target_dag_id="target", if_waiting="keep") for number in range(2)]
    assert [row.status for row in rows] == ["waiting", "cancelled"]


def test_a_time_of_day_on_a_past_date_is_the_same_every_night(ledger, schedule):
    runs = [DelayedRun(dag_id="target", key="k", at="2026-03-04", time_of_day="9am Europe/Madrid")]
    assert [schedule(runs) for _ in range(2)] == [1, 0]
    assert hook.list()[0].scheduled_at == datetime(2026, 3, 4, 8, tzinfo=UTC)
    booked = book(ledger, duration="2d", time_of_day="09:00", timezone="UTC").delay
    assert booked.scheduled_at == (booked.created_at + 2 * DAY).replace(
        hour=9, minute=0, second=0, microsecond=0
    )


@on_sqlite
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "there is no time"),
        ({"at": "2081-01-01", "duration": "1h"}, "give one of"),
        ({"throttle": "mail"}, r"Pass Throttle\("),
        ({"throttle": Throttle("mail/None", 5, "1m")}, "found no value"),
        ({"throttle": Throttle("mail", 0, "1m")}, "from 1 to 100000"),
        ({"throttle": Throttle("mail", 100_001, "1m")}, "from 1 to 100000"),
        ({"throttle": Throttle("mail", 5, "0s")}, "greater than zero"),
        ({"throttle": {"name": "mail", "rate": 5}}, "has no field 'rate'"),
        ({"duration": "1h", "debounce": True, "if_waiting": "keep"}, "debounce means"),
        ({"duration": "1h", "debounce": "2m"}, r"Pass True, False or Debounce\("),
        ({"duration": "1h", "debounce": DIGEST, "data": {"collected": 1}}, "would overwrite"),
        ({"duration": "1h", "expires_after": "soon"}, "expires_after"),
        ({"time_of_day": "25:00"}, "25:00"),
    ],
)
def test_a_mistake_names_its_fix_and_arms_nothing(ledger, fields, message):
    with pytest.raises(DelayError, match=message):
        book(ledger, **fields)
    assert hook.list() == []

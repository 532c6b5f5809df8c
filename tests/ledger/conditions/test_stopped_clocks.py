"""Holds by key, holds that stop the clock, and business time after the arming."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider import DelayError, DelayHook, Window
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.conditions import holds, stopped_clocks
from airflow_delay_provider.ledger.lifecycle import following, purging
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.service import views
from airflow_delay_provider.timing.deadline import TimeRules
from tests.support import DAY, HOUR, arm, arm_as_task, attempt, book, fire, ids, on_sqlite

hook = DelayHook("admin")
MONDAY = datetime(2031, 3, 3, tzinfo=UTC)
OFFICE = Window(days="mon-fri", hours="09:00-17:00", timezone="UTC")
SLA = {"duration": "8h", "window": OFFICE, "business_time": True}


def at(day, hour):
    """Return a time of the week that begins with the day 0, a Monday."""
    return MONDAY + day * DAY + hour * HOUR


@pytest.fixture
def travel(ledger):
    """Set the ledger's clock."""

    def to(day, hour):
        ledger.now = lambda: at(day, hour)

    to(0, 9)
    return to


def wait(ledger, key="ticket/7", flow=None, on_signal=None, **rules):
    terms = {"rules": TimeRules(**rules), "flow": flow or Flow("add"), "on_signal": on_signal}
    return arm_as_task(ledger, attempt(run_id=f"{key} {rules}"), key=key, **terms)


def stop(duration="14d", **where):
    return hook.hold(**where or {"key": "ticket/7"}, duration=duration, stop_clock=True)


def test_a_hold_by_key_covers_no_longer_key(ledger):
    one, ten = (arm(ledger, seconds=-1, key=key, client_id=5) for key in ("sla/1", "sla/10"))
    for more in ({}, {"client_id": 5}):
        hold = hook.hold(key="sla/1", duration="1h", **more)
        assert (hold.key, ids(hook.list(status="held"))) == ("sla/1", [one.id])
        assert [fire(ledger, row).status for row in (one, ten)] == ["waiting", "executed"]
        hook.release(hold.id)


@on_sqlite
@pytest.mark.parametrize(
    ("length", "expected"),
    [
        ({"duration": "4h"}, at(1, 12)),
        ({"duration": "24h"}, at(3, 16)),
        ({"duration": "1d"}, at(1, 16)),
        ({"delay_amount": 5, "delay_unit": "days"}, at(7, 16)),
    ],
)
def test_an_extension_of_a_business_time_delay_counts_open_time(ledger, travel, length, expected):
    row = wait(ledger, **SLA | {"duration": "7h"})
    assert row.scheduled_at == at(0, 16)
    assert hook.reschedule(row.id, extend=True, **length)[0].scheduled_at == expected


@on_sqlite
def test_an_extension_that_is_ambiguous_in_business_time_is_refused(ledger, travel):
    business, plain = wait(ledger, **SLA), wait(ledger, duration="7h", window=OFFICE)
    with pytest.raises(DelayError, match="a week of business time is ambiguous"):
        hook.reschedule(business.id, duration="1w", extend=True)
    assert hook.reschedule(plain.id, duration="4h", extend=True)[0].scheduled_at == at(1, 9)


def test_an_sla_stops_and_goes_on_in_open_time(ledger, travel):
    row = wait(ledger, **SLA)
    travel(0, 12)
    hold = stop()
    travel(2, 14)
    assert (fire(ledger, row, at(2, 14)).is_waiting, hook.get(row.id).remaining) == (True, 5 * HOUR)
    hook.release(hold.id)
    assert (hook.get(row.id).scheduled_at, hook.get(row.id).remaining) == (at(3, 11), 5 * HOUR)
    assert hook.history(row.id)[-1].reason == f"Its clock was stopped by hold {hold.id}."
    travel(2, 20)
    assert hook.get(row.id).remaining == 2 * HOUR


def test_the_forecast_counts_a_stop_that_ends_before_the_deadline(ledger, travel):
    row = wait(ledger, duration="10h")
    stop(duration="2h")
    (shown,) = views.of_delays(ledger, hook.list(status="held", fires_from=at(0, 21)))
    assert (shown["id"], shown["scheduled_at"], shown["fires_at"]) == (row.id, at(0, 19), at(0, 21))


def test_a_stopped_clock_is_extended_after_its_stored_deadline_has_passed(ledger, travel):
    row, overdue = wait(ledger, **SLA), wait(ledger, key="other", **SLA)
    travel(0, 12)
    stop()
    travel(3, 12)
    for _ in range(2):
        hook.reschedule(row.id, duration="2h", extend=True)
    assert hook.get(row.id).remaining == 9 * HOUR
    with pytest.raises(DelayError, match="the new deadline has passed"):
        hook.reschedule(overdue.id, duration="2h", extend=True)


def test_time_under_two_holds_counts_once_even_if_the_first_is_purged(ledger, travel):
    row = wait(ledger, duration="10h")
    travel(0, 10)
    first = stop()
    travel(0, 12)
    second = stop(key_prefix="ticket/")
    travel(0, 15)
    hook.release(first.id)
    assert purging.purge(ledger, Filter(), at(0, 15), at(0, 15)).holds == 1
    travel(0, 16)
    hook.release(second.id)
    assert hook.get(row.id).scheduled_at == at(0, 19) + 6 * HOUR


@on_sqlite
def test_only_a_delay_that_counts_a_length_and_has_time_left_is_moved(ledger, travel, any_target):
    unmoved = [wait(ledger, until=at(0, 15)), wait(ledger, time_of_day="15:00"), wait(ledger, duration="1h")]
    stated, counted = (wait(ledger, duration=length) for length in ("2h", "3h"))
    unmoved += hook.reschedule(stated.id, until=at(0, 15))
    run = book(ledger, key="ticket/7", duration="6h").delay
    travel(0, 11)
    hook.reschedule(counted.id, duration="4h")
    hold = stop()
    travel(0, 12)
    meanwhile = wait(ledger, duration="30m")
    travel(0, 13)
    hook.release(hold.id)
    assert [hook.get(row.id).scheduled_at for row in unmoved] == [row.scheduled_at for row in unmoved]
    assert [hook.get(row.id).scheduled_at for row in (run, counted, meanwhile)] == [
        at(0, 17),
        at(0, 17),
        at(0, 13.5),
    ]


@pytest.mark.parametrize("has_keeper", [True, False])
def test_a_delay_is_not_early_when_its_hold_runs_out(ledger, travel, has_keeper):
    row, _ = wait(ledger, duration="2h"), stop("5h")
    travel(0, 14)
    assert purging.purge(ledger, Filter(), at(0, 14), at(0, 14)).holds == 0
    if has_keeper:
        stopped_clocks.restart_ended(ledger, at(0, 14))
        holds.put_back(ledger, at(0, 14))
    row = fire(ledger, row, at(0, 14))
    assert (row.status, row.scheduled_at) == ("waiting", at(0, 16))
    assert fire(ledger, row, at(0, 16)).status == "executed"


@on_sqlite
def test_a_stopped_delay_does_not_expire_and_can_be_extended_or_answered(ledger, travel):
    expiring = wait(ledger, duration="1h", flow=Flow("add", expires_after=timedelta(minutes=5)))
    answered, hold = wait(ledger, duration="2h", on_signal="solved"), stop()
    travel(1, 9)
    following.due(ledger, at(1, 9))
    assert following.next_look(ledger) == hold.ends_at
    assert hook.reschedule(expiring.id, duration="1h", extend=True)[0].remaining == 2 * HOUR
    hook.signal(answered.id)
    hook.release(hold.id)
    assert hook.get(expiring.id).scheduled_at == at(1, 11)
    assert fire(ledger, hook.get(answered.id), at(1, 9)).status == "executed"

"""Holding delays back, and letting them go."""

from datetime import UTC, datetime

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.lifecycle import delayed_runs, pauses, starts
from airflow_delay_provider.ledger.reading.filters import Filter, Scope
from airflow_delay_provider.ledger.store.database import transactional
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import filtering, hold_commands, views
from airflow_delay_provider.service.callers import Caller
from tests.support import GRACE, HOUR, OFFICE_HOURS, actions_of, arm, attempt, fire, ids, lease, on_sqlite

hook = DelayHook("admin")


def limited_to(*dags):
    return Caller("limited", Scope(dags=frozenset(dags)))


def test_a_hold_stops_both_kinds_of_delay_also_those_armed_later(ledger):
    def arm_both():
        return [arm(ledger, seconds=-99, client_id=5, target_dag_id=target) for target in (None, "target")]

    earlier = arm_both()
    hook.hold(client_id=5, duration="2h", reason="The mail is down")
    later, free = arm_both(), arm(ledger, seconds=-99)
    for pause, run in (earlier, later):
        assert (fire(ledger, pause).status, lease(ledger, run)) == ("waiting", [])
        assert actions_of(ledger, pause) == actions_of(ledger, run) == ["armed", "held"]
    assert (pauses.due(ledger, utcnow()), list(delayed_runs.due_targets(ledger, utcnow()))) == ([free], [])
    assert (ids(hook.list(status="held")), hook.list(status="overdue")) == (ids(earlier + later), [free])
    counts = filtering.counts(ledger, Filter())
    assert (counts["waiting"], counts["overdue"], counts["held"]) == (5, 1, 4)
    (view,) = views.of_delays(ledger, [hook.get(later[0].id)])
    assert (view["held"], view["overdue"]) == (True, False)
    assert "The mail is down" in view["waiting_because"]


def test_a_hold_covers_the_same_rows_in_a_list_and_at_firing(ledger):
    keys = ["a/1", "a/", "A/1", "a", "a0", "a/\N{ROCKET}", "a/\t1", "a_%", None]
    rows = [arm(ledger, key=key) for key in keys]
    rows += [arm(ledger, attempt(dag_id="x"), client_id=5), arm(ledger, target_dag_id="x", key="a/2")]
    rows.append(arm(ledger, key="a b"))
    for matching, positions in [
        ({"key_prefix": "a/"}, [0, 1, 5, 6, 10]),
        ({"key_prefix": "a_"}, [7]),
        ({"key_prefix": "a "}, [11]),
        ({"key_prefix": "a/", "dag_id": "x", "client_id": 0}, [10]),
        ({"dag_id": "x"}, [9, 10]),
        ({"dag_id": "x", "client_id": 0}, [10]),
    ]:
        hold, expected = hook.hold(**matching, duration="1h"), [rows[n] for n in positions]
        assert (
            hook.list(status="held")
            == [row for row in rows if holds.holding(row, CoverageIndex([hold]))]
            == expected
        )
        assert hook.list(**matching) == expected
        hook.release(hold.id)


def test_cancel_and_resume_now_work_during_a_hold_but_a_later_hold_holds(ledger):
    cancelled, resumed, held_again = (arm(ledger, seconds=-1) for _ in range(3))
    hook.hold(dag_id="dag", duration="1h")
    assert hook.cancel(cancelled.id)[0].status == "cancelled"
    hook.resume(ids=[resumed.id, held_again.id])
    assert [hook.get(row.id).set_aside_by for row in (resumed, held_again)] == [0, 0]
    assert {resumed.id, held_again.id} <= set(pauses.changed(ledger))
    assert fire(ledger, resumed).status == "executed"
    hook.hold(dag_id="dag", duration="1h")
    assert fire(ledger, held_again).is_waiting


def test_a_signal_is_kept_until_the_hold_ends(ledger):
    arm(ledger, key="k", on_signal="go")
    hold = hook.hold(key_prefix="k", duration="1h")
    (row,) = hook.signal(key="k")
    assert fire(ledger, row).is_waiting
    assert fire(ledger, row, hold.ends_at).firing().actor == "signal"


@pytest.mark.parametrize("end", ["release", "expiry"])
def test_at_its_end_the_rows_that_are_due_come_back_oldest_first(ledger, monkeypatch, end):
    monkeypatch.setattr(holds, "BULK_SIZE", 2)
    kinds = ["b", None, "a", "b", None]
    rows = [arm(ledger, seconds=n - 9, target_dag_id=kinds[n]) for n in (3, 1, 4, 0, 2)]
    oldest_first = ids(sorted(rows, key=lambda row: row.scheduled_at))
    hold = hook.hold(dag_id="dag", duration="1h")
    assert not holds.put_back(ledger, utcnow())
    now = hook.release(hold.id).ends_at if end == "release" else hold.ends_at
    for count in (2, 4, 5):
        assert holds.put_back(ledger, now)
        assert [row.id for row in hook.list() if not row.set_aside_by] == oldest_first[:count]
    assert not holds.put_back(ledger, now)
    assert len(lease(ledger, *delayed_runs.due(ledger, "b", now, 9), now=now)) == 2
    assert [fire(ledger, row, now).status for row in pauses.due(ledger, now)] == ["executed"] * 2


def test_a_row_under_two_holds_waits_for_both(ledger):
    row = arm(ledger, seconds=-1)
    longer, shorter = (hook.hold(dag_id="dag", duration=length) for length in ("2h", "1h"))
    hook.release(longer.id)
    holds.put_back(ledger, utcnow())
    assert fire(ledger, row).set_aside_by == shorter.id
    assert fire(ledger, row, shorter.ends_at).status == "executed"


def test_a_delay_that_was_held_past_its_window_waits_for_the_next(ledger):
    friday = datetime(2031, 3, 7, 16, tzinfo=UTC)
    row = arm(ledger, scheduled_at=friday, time_window=OFFICE_HOURS)
    hold = hook.hold(dag_id="dag", until=friday + 2 * HOUR)
    assert fire(ledger, row, friday).set_aside_by == hold.id
    moved = fire(ledger, row, hold.ends_at)
    assert (moved.status, moved.scheduled_at) == ("waiting", datetime(2031, 3, 10, 9, tzinfo=UTC))
    assert pauses.next_deadline(ledger) == moved.scheduled_at


def test_a_hold_catches_a_run_that_is_just_being_made_at_its_start(ledger):
    (leased,) = lease(ledger, arm(ledger, seconds=-1, target_dag_id="target"))
    hold = hook.hold(dag_id="target", duration="1h")
    assert starts.ask(ledger, [leased.id], utcnow, GRACE).waiting.set_aside_by == hold.id


def test_a_hold_reaches_only_what_its_maker_may_steer(ledger):
    ours, theirs = (arm(ledger, attempt(dag_id=dag_id), seconds=-1) for dag_id in "ab")
    an_hour = {"client_id": 0, "duration": HOUR}
    own = hold_commands.hold(ledger, an_hour, limited_to("a")).hold
    assert [fire(ledger, row).status for row in (ours, theirs)] == ["waiting", "executed"]
    wide = hook.hold(client_id=0, duration="1h")
    assert hold_commands.visible(ledger, limited_to("b").scope) == [wide]
    for refused in (
        lambda: hold_commands.release(ledger, wide.id, {}, limited_to("a")),
        lambda: hold_commands.release(ledger, own.id, {}, limited_to("b")),
        lambda: hold_commands.hold(ledger, an_hour, limited_to()),
    ):
        with pytest.raises(DelayError, match=r"^FORBIDDEN: "):
            refused()
    assert hold_commands.release(ledger, own.id, {}, limited_to("a")).hold.released_by == "limited"


def test_thousands_of_holds_of_every_shape_are_read_and_applied(ledger):
    @transactional
    def place(tx):
        for n in range(1, 1500):
            reach = [
                (n, None, None),
                (None, f"dag{n}", None),
                (None, None, f"k{n}/"),
                (n, "dag", "x" * (n % 40)),
            ][n % 4]
            holds.insert(
                tx,
                holds.Hold(0, *reach[:2], reach[2] or None, None, "admin", None, utcnow(), utcnow() + HOUR),
            )

    held = [
        arm(ledger, seconds=-1, **each)
        for each in ({"client_id": 1000}, {"key": "k1002/a"}, {"client_id": 3, "key": "xxxx"})
    ]
    free = [
        arm(ledger, seconds=-1, **each)
        for each in ({"client_id": 1001}, {"key": "k1002"}, {"client_id": 3, "key": "xx"})
    ]
    place(ledger)
    assert (hook.list(status="held"), filtering.counts(ledger, Filter())["held"]) == (held, 3)
    assert [fire(ledger, row).is_waiting for row in held + free] == [True] * 3 + [False] * 3


@on_sqlite
def test_a_mistaken_hold_names_its_cause(ledger):
    ended = hook.release(hook.hold(client_id=5, duration="1h").id)
    for code, mistake in [
        ("INVALID_ARGUMENT", lambda: hook.hold(duration="1h")),
        ("INVALID_ARGUMENT", lambda: hook.hold(key_prefix=" ", duration="1h")),
        ("INVALID_DELAY_AMOUNT", lambda: hook.hold(client_id=5)),
        ("INVALID_DELAY_AMOUNT", lambda: hook.hold(client_id=5, duration="0s")),
        ("INVALID_EXECUTION_TIME", lambda: hook.hold(client_id=5, until="2020-01-01")),
        ("HOLD_NOT_FOUND", lambda: hook.release(10**30)),
        ("DELAY_CONFLICT", lambda: hook.release(ended.id)),
    ]:
        with pytest.raises(DelayError, match=f"^{code}: "):
            mistake()
    assert (hook.holds(), hook.holds(ended=True)) == ([], [ended])

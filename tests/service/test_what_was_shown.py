"""The hook and the CLI get the page's sentence about a delay, and can act on just what they saw."""

from datetime import timedelta

import pytest

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.hooks.delay import DelayHook
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.lifecycle import following
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import iso, utcnow
from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.service import views
from tests.support import HOUR, arm, end, fire, lease, on_sqlite, steer

hook = DelayHook()


def what_next(ledger, *rows):
    current = queries.get_many(ledger, [row.id for row in rows])
    return [view["what_next"] for view in views.of_delays(ledger, current)]


@on_sqlite
def test_each_stage_of_a_delay_has_its_sentence(ledger):
    named, gate = arm(ledger, next_module="send"), arm(ledger, key="k", on_signal="approve")
    held = arm(ledger, client_id=5, expires_after=HOUR)
    hold = hook.hold(client_id=5, duration="3h")
    blocked, starting = (arm(ledger, seconds=-1, target_dag_id=dag_id) for dag_id in ("full", "free"))
    blocked_targets.note(ledger, "full", Cause.FULL, "The DAG full has 9 runs queued.", utcnow())
    lease(ledger, starting)
    fired, stopping = (fire(ledger, arm(ledger, seconds=-1)) for _ in range(2))
    steer(ledger, "cancel", stopping, cancelled := arm(ledger))
    expected = {
        named: f"At {iso(named.scheduled_at)}, `send` runs.",
        gate: "On a signal, `approve` runs. "
        f"Otherwise, at {iso(gate.scheduled_at)}, its time-out branch runs.",
        held: f"Held until {iso(hold.ends_at)}, so it will expire at {iso(held.expires_at)} and not go. "
        f"Release hold {hold.id}, or resume it, to let it go in time.",
        blocked: "The DAG full has 9 runs queued. This run waits for that.",
        starting: "Its run of `free` is being started.",
        fired: "Fired, so the tasks after it run next.",
        stopping: "Cancelled, so nothing follows it.",
        cancelled: "Cancelled, so nothing follows it.",
        end(ledger, arm(ledger, seconds=-1)): "Fired, and the delay is over.",
    }
    assert what_next(ledger, *expected) == list(expected.values())


def test_a_throttles_queue_is_numbered_in_the_order_of_its_deadlines(ledger):
    rate = Rate(limit=1, per=HOUR)
    rows = [arm(ledger, seconds=-1 - n, throttle="mail", rate=rate) for n in range(23)][::-1]
    places = [sentence.split()[0] for sentence in what_next(ledger, *rows)]
    assert (
        " ".join(places[:4] + places[10:13] + places[20:]) == "1st 2nd 3rd 4th 11th 12th 13th 21st 22nd 23rd"
    )


def test_a_signal_by_id_reaches_that_delay_alone_and_once(ledger):
    chosen, other = (arm(ledger, key="k", on_signal="go") for _ in range(2))
    changed = hook.signal(chosen.id, data={"by": "Ana"})
    assert ([row.signals_received for row in changed], changed.remembered) == ([1], False)
    assert queries.output_of(ledger, queries.get(ledger, chosen.id))["signal"] == {"by": "Ana"}
    assert hook.get(other.id) == other
    with pytest.raises(DelayConflict, match="has got its signal"):
        hook.signal(chosen.id)


def test_each_delay_is_held_to_its_own_deadline_although_another_has_it_now(ledger):
    first = arm(ledger)
    second = arm(ledger, scheduled_at=first.scheduled_at + HOUR)
    seen = {"ids": [second.id, first.id], "if_due_at": [second.scheduled_at, first.scheduled_at]}
    hook.reschedule(first.id, duration="1h", extend=True)
    changed = hook.reschedule(**seen, duration=timedelta(days=1), extend=True)
    assert ([row.id for row in changed], changed.missed) == ([second.id], {"moved": 1})


@on_sqlite
def test_a_delay_that_stalls_just_after_it_was_read_is_not_shown_as_stalled_without_a_cause(ledger):
    row = fire(ledger, arm(ledger, seconds=-600))
    following.go_on(ledger, {row: following.Look(at=utcnow() + HOUR, cause="The pool mail is full.")})
    as_read, as_it_is = (next(views.of_delays(ledger, [each])) for each in (row, queries.get(ledger, row.id)))
    assert (as_read["stalled"], as_it_is["stalled"]) == (False, True)
    assert as_it_is["waiting_because"] == "The pool mail is full."

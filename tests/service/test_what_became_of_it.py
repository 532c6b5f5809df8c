"""What the view and the exports say of a delay that has expired, or whose item went into a digest."""

import csv
from datetime import UTC, datetime

from airflow_delay_provider import Debounce, DelayHook
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.lifecycle import following
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import iso, utcnow
from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.service import export, views
from tests.ledger.keys.test_flow import DIGEST, run, wait
from tests.support import DAY, HOUR, OFFICE_HOURS, arm, book, end, fire, ids, on_each_kind, steer

hook = DelayHook("admin")
pytestmark = on_each_kind


def shown(ledger, *rows):
    return list(views.of_delays(ledger, queries.get_many(ledger, ids(rows))))


def records(lines):
    return list(csv.DictReader("".join(lines).removeprefix(export.BYTE_ORDER_MARK).splitlines()))


def test_an_expired_delay_keeps_the_cause_of_its_wait_and_is_not_late(ledger):
    hook.hold(client_id=5, duration="1d", reason="Bad template")
    mail = {"throttle": "mail", "rate": Rate(limit=1, per=DAY)}
    end(ledger, arm(ledger, seconds=0, **mail))
    held, throttled, unstarted = (
        fire(ledger, arm(ledger, seconds=0, expires_after=HOUR, **terms))
        for terms in ({"client_id": 5}, mail, {})
    )
    monday = datetime(2081, 3, 3, 16, 50, tzinfo=UTC)
    late = arm(ledger, scheduled_at=monday, expires_after=HOUR, time_window=OFFICE_HOURS)
    fire(ledger, late, monday + HOUR / 2)
    steer(ledger, "cancel", by_hand := arm(ledger, expires_after=HOUR))
    following.due(ledger, utcnow() + 2 * HOUR)

    *expired, cancelled = shown(ledger, held, throttled, unstarted, late, by_hand)
    assert [view["waiting_because"] for view in expired] == [
        "It was held by admin: Bad template",
        "It waited for its turn in the throttle mail.",
        "It had fired, but its work had not started.",
        "Its window would not have opened in time.",
    ]
    assert {(v["shown_status"], v["expired"], v["lateness_seconds"]) for v in expired} == {
        ("expired", True, None)
    }
    assert expired[0]["what_next"] == "It expired, so nothing follows it. It was held by admin: Bad template"
    assert (cancelled["shown_status"], cancelled["expired"]) == ("cancelled", False)


def test_an_item_is_traced_to_the_delay_that_has_its_digest_now(ledger):
    terms = {"debounce": Debounce(collect=True, max_items=4)}
    # The run of minute 0 arms late, and the fourth item closes the burst.
    first_burst = [wait(ledger, run(minute), minute, **terms) for minute in (1, 2, 0, 3)]
    second_burst = [wait(ledger, run(minute), minute, **terms) for minute in (4, 5)]
    for *merged, carrier in (shown(ledger, *first_burst), shown(ledger, *second_burst)):
        assert {view["merged_into_id"] for view in merged} == {carrier["id"]}
        assert (carrier["merged_into_id"], carrier["digest_count"]) == (None, len(merged) + 1)
    assert merged[0]["what_next"].startswith(f"Its item went into the digest of delay {carrier['id']}")
    assert carrier["what_next"].endswith("Its digest has 2 of at most 4 items.")


def test_a_digest_shows_its_caps(ledger):
    terms = {"debounce": Debounce(collect=True, max_items=50, max_wait="1d")}
    first, second = (wait(ledger, run(minute), minute, **terms) for minute in (0, 1))
    (view,) = shown(ledger, second)
    assert (view["digest_max_items"], view["digest_cap_at"]) == (50, first.created_at + DAY)
    assert view["what_next"].endswith(f"More can put it off until {iso(first.created_at + DAY)}.")


def test_a_stalled_delay_that_expires_keeps_the_cause_of_its_stall(ledger):
    blocked = arm(ledger, seconds=0, expires_after=HOUR, target_dag_id="paused")
    blocked_targets.note(ledger, "paused", blocked_targets.Cause.PAUSED, "Its DAG is paused.", utcnow())
    fired = fire(ledger, arm(ledger, seconds=0, expires_after=HOUR))
    following.go_on(ledger, {fired: following.Look(utcnow(), "Its pool is full. Give it more slots.")})
    following.due(ledger, utcnow() + 2 * HOUR)
    causes = [view["waiting_because"] for view in shown(ledger, blocked, fired)]
    assert causes == ["Its DAG is paused.", "Its pool is full. Give it more slots."]


def test_a_plain_debounce_and_a_cancelled_digest_have_merged_into_nothing(ledger):
    replaced, newer = (wait(ledger, run(minute), minute, debounce=True) for minute in (0, 1))
    steer(ledger, "cancel", newer)
    steer(ledger, "cancel", digest := wait(ledger, run(2), 2, debounce=DIGEST))
    assert [view["merged_into_id"] for view in shown(ledger, replaced, digest)] == [None, None]


def test_the_export_has_the_shown_status_the_throttle_the_expiry_and_the_forecast(ledger):
    hold = hook.hold(client_id=5, duration="2h")
    mail = {"throttle": "mail", "rate": Rate(limit=1, per=DAY), "client_id": 5}
    goes, expires = (arm(ledger, expires_after=limit, **mail) for limit in (DAY, HOUR / 2))
    names = ("shown_status", "throttle", "expires_at", "fires_at", "will_expire")
    assert [[record[name] for name in names] for record in records(export.as_csv(ledger, Filter()))] == [
        ["held", "mail", iso(goes.expires_at), iso(hold.ends_at), "False"],
        ["held", "mail", iso(expires.expires_at), "", "True"],
    ]


def test_the_history_is_exported_with_each_firing_and_its_texts_stay_text(ledger):
    fired, cancelled, _ = (arm(ledger, seconds=-1, key=key) for key in ("a/1", "a/2", "b/1"))
    end(ledger, fired)
    hook.cancel(cancelled.id, reason="=1+1")
    lines = records(export.history_as_csv(ledger, Filter(key_prefix="a/")))
    assert [(int(line["delay_id"]), line["key"], line["action"], line["reason"]) for line in lines] == [
        (fired.id, "a/1", "armed", ""),
        (fired.id, "a/1", "executed", ""),
        (cancelled.id, "a/2", "armed", ""),
        (cancelled.id, "a/2", "cancelled", "'=1+1"),
    ]


def test_a_run_that_was_scheduled_for_the_past_does_not_blame_the_keeper(ledger, any_target):
    row = book(ledger, key="k", at=utcnow() - DAY).delay
    (view,) = shown(ledger, row)
    assert view["waiting_because"].startswith("It was scheduled for a time that had passed.")

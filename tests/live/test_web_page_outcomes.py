"""The page tells what happened, and what comes next.

The ledger is on Postgres. With no keeper, no row changes by itself.
"""

import json
import re
from contextlib import contextmanager
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.options import Rate
from devtools.processes import wait_until
from tests.live.web import failed_run, insert_many, stalled_pause
from tests.live.web_browser import *  # noqa: F403
from tests.live.web_browser import button, heading, line_of, local, previewed
from tests.support import HOUR, arm, attempt, end, fire, lease, start

pytestmark = pytest.mark.shared_airflow("api_only_on_postgres", "web_page.py", "web_links.py")


@contextmanager
def paused(airflow, dag_id):
    airflow.call("PATCH", f"/dags/{dag_id}", {"is_paused": True})
    try:
        yield
    finally:
        airflow.call("PATCH", f"/dags/{dag_id}", {"is_paused": False})


def lose_the_answer(page, path):
    page.route(f"**/{path}?", lambda route: (route.fetch(), route.abort()), times=1)


def in_queue(ledger, key, seconds):
    return arm(ledger, seconds=seconds, key=key, throttle=key, rate=Rate(limit=5, per=timedelta(minutes=1)))


def test_an_extension_counts_once_after_a_lost_answer_and_a_deliberate_one_counts_too(
    ledger, page, visit, dialog, told, key
):
    row = arm(ledger, key=key)

    def extend_and_lose_the_answer(hours):
        before, after = (local(row.scheduled_at + each * HOUR) for each in (hours - 1, hours))
        expect(line_of(page, row)).to_contain_text(before)
        button(page, "Reschedule").click()
        expect(dialog).to_contain_text(f"Due {before} → {after}")
        lose_the_answer(page, "delays/reschedule")
        button(page, "Reschedule delay").click()
        expect(dialog).to_contain_text("The outcome is unknown")
        return f"#{row.id} is due {after}"

    visit(f"key={key}")
    outcome = extend_and_lose_the_answer(1)
    page.get_by_label("Reason").fill("Another reason")
    button(page, "Reschedule delay").click()
    expect(told("good")).to_contain_text(outcome)
    extend_and_lose_the_answer(2)
    button(page, "Close").click()
    outcome = extend_and_lose_the_answer(3)
    button(page, "Close").click()
    button(page, "Send again").last.click()
    expect(told("good")).to_contain_text(outcome)
    assert queries.get(ledger, row.id).scheduled_at == row.scheduled_at + 3 * HOUR


def test_a_cancel_that_is_cut_short_accounts_for_all_is_audited_and_goes_on(
    airflow, ledger, page, visit, dialog, told, key
):
    def audited():
        found = airflow.call("GET", "/eventLogs", event="delays.cancel", order_by="event_log_id")[
            "event_logs"
        ]
        lines = [json.loads(line["extra"]) for line in found]
        # A line about many delays holds no key, so this test's are known by the delays that they name.
        own = {row.id for row in queries.search(ledger, Filter(key_prefix=key))}
        return [(line["count"], "cut_short" in line) for line in lines if own & set(line["changed_ids"])]

    insert_many(ledger, 2000, key)
    visit(f"key_prefix={key}")
    page.get_by_label("Select all on this page").check()
    button(page, "Select all 2,000 matching").click()
    button(page.locator("#selection"), "Cancel").click()
    previewed(page, "Cancel all 2,000 matching")
    # The server's disk is full when the third batch comes.
    fault = f"""CREATE FUNCTION fault() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER fault BEFORE UPDATE ON workflow_delays FOR EACH ROW
        WHEN (OLD.delay_key = '{key}/1000') EXECUTE FUNCTION fault()"""
    with ledger.connect() as connection:
        connection.exec_driver_sql(fault)
        button(page, "Cancel all 2,000 matching").click()
        expect(dialog).to_contain_text("1,000 changed, 0 missed and 1,000 not reached")
        connection.exec_driver_sql("DROP FUNCTION fault CASCADE")
    assert page.locator("#confirm-status").inner_text().lower().count("cannot be used") == 1
    assert audited() == [(1000, True)]
    button(page, "Cancel all 2,000 matching").click()
    expect(told("good")).to_contain_text("2,000 cancelled")
    assert audited() == [(1000, True), (2000, False)]


def test_resume_and_signal_name_what_is_next_what_that_also_needs_and_what_is_overridden(
    airflow, ledger, page, visit, dialog, told, hold, key
):
    run = airflow.trigger("two_gates")
    by = attempt(dag_id="two_gates", run_id=run.run_id, task_id="security")
    row = arm(ledger, by._replace(ti_id=run.tasks()["security"]["id"]), key=key, on_signal="deploy")
    hold_id = hold(key_prefix=key)
    visit(f"key={key}")
    button(page, "Resume").click()
    for text in ("and escalate is next.", "time-out branch: deploy is skipped", f"overrides hold #{hold_id}"):
        expect(dialog).to_contain_text(text)
    button(page, "Close").click()
    button(line_of(page, row), "Signal").click()
    effect = "The wait ends, and deploy is next. deploy still waits for legal."
    expect(dialog).to_contain_text(effect)
    button(page, "Signal delay").click()
    expect(told("warning")).to_contain_text(effect)


def test_a_paused_dag_is_named_with_what_to_do(airflow, ledger, page, visit, dialog, told, key):
    due, later = (arm(ledger, seconds=n, key=key, target_dag_id="remind") for n in (-600, 600))
    fired = stalled_pause(ledger, attempt(dag_id="remind", run_id=key), key=key)
    with paused(airflow, "remind"):
        visit(f"key={key}&status=all")
        expect(line_of(page, due)).to_contain_text("Unpause remind, and this run starts.")
        expect(line_of(page, fired)).to_contain_text("Fired, but its DAG is paused. Unpause remind")
        button(line_of(page, later), "Resume").click()
        expect(dialog).to_contain_text("remind is paused, so nothing starts")
        button(page, "Resume delay").click()
        expect(told("warning")).to_contain_text("1 resumedUnpause remind, and this run starts.")


def test_failed_runs_show_their_cause_and_whether_trying_again_worked(ledger, page, visit, told, key):
    rows = [failed_run(ledger, key) for _ in range(2)]

    def try_again():
        page.get_by_label("Select all on this page").check()
        button(page.locator("#selection"), "Try again").click()
        button(page, "Try 2 delays again").click()
        return wait_until(lambda: queries.search(ledger, Filter(key=key, status="waiting")), "the resume")

    visit(f"key={key}")
    expect(line_of(page, rows[0])).to_contain_text("The conf was refused.")
    delayed_runs.release(ledger, lease(ledger, *try_again()), utcnow(), "It was refused again.")
    expect(told("bad")).to_contain_text(f"2 failed again#{rows[0].id}: It was refused again.")
    expect(line_of(page, rows[0])).to_contain_text("It was refused again.")
    start(ledger, *try_again())
    expect(told("good")).to_contain_text("2 runs started")


def test_a_hold_says_how_many_it_covers_and_a_mistyped_one_is_a_warning(
    ledger, page, visit, dialog, told, key
):
    arm(ledger, attempt(dag_id=key), key=key)
    visit(f"key={key}")
    for dag_id, tone, words in [(f"{key}x", "warning", "no delay"), (key, "good", "1 waiting delay")]:
        button(page, "Hold…").click()
        dialog.get_by_label("DAG", exact=True).fill(dag_id)
        expect(dialog).to_contain_text(f"It covers {words}")
        button(page, "Hold delays").click()
        expect(told(tone)).to_contain_text(f"It covers {words}")
    expect(page.locator("#holds")).to_contain_text(f"DAG {key}, key {key} covers 1 delay")
    for left in (1, 0):
        button(page, "Release").first.click()
        button(page, "Release hold").click()
        expect(button(page, "Release")).to_have_count(left)


def test_a_hold_on_a_key_can_stop_its_clock(ledger, page, visit, dialog, key):
    row, longer_key = arm(ledger, key=key, clock_since=utcnow()), arm(ledger, key=f"{key}/other")
    visit(f"key={key}")
    button(page, "Hold…").click()
    expect(dialog).to_contain_text("It covers 1 waiting delay")
    page.get_by_label("Stop the clock").check()
    button(page, "Hold delays").click()
    expect(page.locator("#holds")).to_contain_text(re.compile(f"key {key} covers 1 delay.*the clock stopped"))
    button(page, f"#{row.id}").click()
    expect(page.locator("#detail")).to_contain_text(re.compile("Time left(59 minutes|1 hour)"))
    page.keyboard.press("Escape")
    button(page, "Release").click()
    button(page, "Release hold").click()
    expect(button(page, "Release")).to_have_count(0)
    assert queries.get(ledger, row.id).scheduled_at > row.scheduled_at
    assert queries.get(ledger, longer_key.id) == longer_key


def test_a_release_names_what_another_hold_keeps_and_may_be_sent_twice(
    ledger, page, visit, dialog, told, hold, key
):
    for seconds, ending in [(-1, "a"), (-1, "b"), (600, "c")]:
        arm(ledger, seconds=seconds, key=key + ending)
    first, _ = hold(key_prefix=key), hold(key_prefix=f"{key}a")
    visit(f"key_prefix={key}")
    page.locator(f"#release-{first}").click()
    words = "Of its 3 delays: 1 due now, to fire oldest first; 1 kept by another hold; 1 not due yet."
    expect(dialog).to_contain_text(words)
    lose_the_answer(page, f"holds/{first}/release")
    button(page, "Release hold").click()
    expect(dialog).to_contain_text("The outcome is unknown")
    button(page, "Release hold").click()
    expect(told("warning")).to_contain_text(f"Hold #{first} released{words}")


def test_a_tab_shows_the_holds_that_concern_it_and_a_task_offers_release(ledger, page, visit, hold, key):
    arm(ledger, attempt(dag_id=key), client_id=41)
    own, _, _ = hold(client_id=41), hold(client_id=42), hold(dag_id="other")
    for query in (f"dag_id={key}", f"dag_id={key}&run_id=run&task_id=wait"):
        visit(query)
        expect(page.locator("#holds strong")).to_have_text([f"Hold #{own} on client 41 covers 1 delay here"])
    expect(page.locator("#only")).to_contain_text(f"Release hold {own} to let it go sooner")
    expect(button(page, "Release")).to_be_visible()


def test_the_chart_and_the_due_filters_go_by_the_end_of_a_hold(ledger, page, visit, hold, key):
    held = [arm(ledger, seconds=seconds, key=key) for seconds in (-600, 600)]
    after_it = arm(ledger, seconds=10 * 3600, key=key)
    hold("5h", key_prefix=key)
    visit(f"key={key}&status=waiting")
    expect(page.locator("#status-held strong")).to_have_text("2")
    expect(line_of(page, after_it).locator(".badge")).to_have_text("waiting")
    expect(line_of(page, held[0])).to_contain_text("in 4h 59m")
    expect(page.locator("#bars button")).to_have_text(["2", "1"])
    page.locator("#bars button").first.click()
    expect(page.get_by_title("Show details")).to_have_text([f"#{row.id}" for row in held])
    day, time = local(utcnow() + HOUR)[:16].split()
    page.get_by_label("Due until").fill(day)
    page.get_by_label("Until this time").fill(time)
    expect(heading(page, "0 waiting delays")).to_be_visible()


def test_stalled_delays_and_a_throttles_queue_are_counted_listed_and_explained(ledger, page, visit, key):
    stalled, queue = stalled_pause(ledger, key=key), [in_queue(ledger, key, n - 99) for n in range(14)]
    visit(f"key={key}")
    page.locator("#status-stalled").click()
    expect(heading(page, "1 stalled delay")).to_be_visible()
    expect(line_of(page, stalled)).to_contain_text(
        "Fired, but its work has not started. The pool mail is full."
    )
    expect(line_of(page, stalled)).not_to_contain_text("late")
    page.get_by_role("button", name="14 queued · 5 a minute").click()
    expect(heading(page, "14 throttled delays")).to_be_visible()
    for row, place in [(queue[0], "1st"), (queue[13], "14th")]:
        expect(line_of(page, row)).to_contain_text(f"{place} in the throttle {key}")
    button(line_of(page, queue[13]), "Resume").click()
    expect(page.locator("#confirm")).to_contain_text("This jumps the queue")


def test_signals_a_digest_and_an_expiry_are_shown(airflow, ledger, page, visit, dialog, told, key):
    vote = arm(ledger, key=key, on_signal="approve", signals=2, expires_after=HOUR)
    for n in (1, 2):
        run = {"target_dag_id": "remind", "duration": "1h", "debounce": {"collect": True}}
        digest = airflow.steer("/delays", **run, key=key, data={"comment": n})
    visit(f"key={key}")
    button(page, "Signal").click()
    expect(dialog).to_contain_text("That makes 1 of 2 signals, so the wait goes on.")
    page.get_by_label("Data (JSON").fill('{"by": "Ana"}')
    button(page, "Signal delay").click()
    expect(told("good")).to_contain_text("1 signalledThat makes 1 of 2 signals")
    expect(line_of(page, vote)).to_contain_text("1 of 2 signalsexpires in 1h 59m")
    for delay_id, texts in [
        (vote.id, ['"by": "Ana"', "Signalled byadmin", f"Expires{local(vote.expires_at)}"]),
        (digest["id"], ['Digest of 2 items, oldest first{"comment":1} {"comment":2}']),
    ]:
        button(page, f"#{delay_id}").click()
        for text in texts:
            expect(page.locator("#detail")).to_contain_text(text)
        page.keyboard.press("Escape")


def test_sorting_by_status_groups_the_statuses_that_are_shown(ledger, page, visit, hold, key):
    for seconds in (-900, -300):
        arm(ledger, seconds=seconds, key=f"{key}/held")
        arm(ledger, seconds=seconds, key=key)
        in_queue(ledger, key, seconds)
        arm(ledger, seconds=-seconds, key=key)
    end(ledger, arm(ledger, seconds=-1, key=key))
    stalled_pause(ledger, key=key)
    hold(key_prefix=f"{key}/held")
    visit(f"key_prefix={key}&status=all")
    pairs = [name for name in ("overdue", "throttled", "held", "waiting") for _ in range(2)]
    for step in (1, -1):
        button(page, "Status").click()
        expect(page.locator("td .badge")).to_have_text(["executed", "stalled", *pairs][::step])


def test_a_throttled_delay_says_when_it_goes_and_one_that_will_expire_does_not_count_down(
    ledger, page, visit, hold, key
):
    queue = [in_queue(ledger, key, n - 99) for n in range(14)]
    doomed = arm(ledger, seconds=600, key=f"{key}/held", expires_after=HOUR)
    hold("5h", key_prefix=f"{key}/held", reason="Mail is down")
    visit(f"key_prefix={key}")
    expect(line_of(page, queue[13]).locator(".due")).to_contain_text(re.compile(r"in about [12]m"))
    expect(page.locator("#throttles")).to_contain_text(re.compile(r"5 a minute · empty in [12]m"))
    expect(page.locator("#chart-total")).to_have_text("14 delays")
    expect(line_of(page, doomed).locator(".due")).to_contain_text("expires in 1h 9m")
    expect(line_of(page, doomed)).to_contain_text("It is held by admin: Mail is down")


def test_an_ended_delay_says_what_became_of_it(airflow, ledger, page, visit, key):
    late = arm(ledger, seconds=-7200, key=key, expires_after=HOUR)
    fire(ledger, late)
    collect = Rule("replace", collect=True)
    merged, digest = (arm(ledger, key=key, rule=collect) for _ in range(2))
    (ran,) = start(ledger, arm(ledger, seconds=-1, key=key, target_dag_id="remind"))
    airflow.trigger("remind", run_id=ran.target_run_id)
    airflow.call("PATCH", f"/dags/remind/dagRuns/{ran.target_run_id}", {"state": "failed"})

    visit(f"key={key}")
    expect(line_of(page, late).locator(".badge")).to_have_text("expired")
    button(line_of(page, merged), f"delay #{digest.id}").click()
    expect(page.locator("#detail")).to_contain_text("Digest2 items")
    page.keyboard.press("Escape")
    button(page, f"#{ran.id}").click()
    expect(page.locator("#detail")).to_contain_text("What became of itFired, but its run of remind failed.")
    page.keyboard.press("Escape")
    with page.expect_download() as download:
        button(page, "Export history").click()
    assert f"{late.id},{key}" in download.value.path().read_text().replace("'", "")

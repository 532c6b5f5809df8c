"""The page acts on what it showed, and tells what happened and what comes next.

The ledger is on Postgres. With no keeper, no row changes by itself.
"""

import json
from contextlib import contextmanager
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.lifecycle import delayed_runs, following
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.options import Rate
from devtools.processes import wait_until
from tests.live.web import insert_many
from tests.live.web_browser import *  # noqa: F403
from tests.live.web_browser import button, heading, line_of, local
from tests.support import HOUR, arm, attempt, end, fire, lease, start, steer

pytestmark = pytest.mark.shared_airflow("api_only_on_postgres", "web_page.py", "web_links.py")


@pytest.fixture
def dialog(page):
    return page.locator("#confirm")


@pytest.fixture
def told(page):
    """The latest message of a tone."""
    return lambda tone: page.locator(f"#outcomes > .{tone}").last


@pytest.fixture
def hold(airflow):
    placed = []

    def place(duration="2h", **fields):
        placed.append(airflow.steer("/holds", duration=duration, **fields)["id"])
        return placed[-1]

    yield place
    for each in placed:
        airflow.api.post(f"/delays/api/v1/holds/{each}/release")


@contextmanager
def paused(airflow, dag_id):
    airflow.call("PATCH", f"/dags/{dag_id}", {"is_paused": True})
    try:
        yield
    finally:
        airflow.call("PATCH", f"/dags/{dag_id}", {"is_paused": False})


def lose_the_answer(page, path):
    page.route(f"**/{path}?", lambda route: (route.fetch(), route.abort()), times=1)


def failed_run(ledger, key):
    row = arm(ledger, seconds=-1, key=key, target_dag_id="remind")
    delayed_runs.release(ledger, lease(ledger, row), utcnow(), "The conf was refused.")
    return row


def stalled_pause(ledger, by=None, **changes):
    row = fire(ledger, arm(ledger, by, seconds=-600, **changes))
    following.go_on(ledger, {row: following.Look(at=utcnow() + HOUR, cause="The pool mail is full.")})
    return row


def in_queue(ledger, key, seconds):
    return arm(ledger, seconds=seconds, key=key, throttle=key, rate=Rate(limit=5, per=timedelta(minutes=1)))


def test_a_signal_goes_to_the_gate_that_was_chosen_and_to_no_later_one(
    airflow, ledger, page, visit, told, key
):
    first = arm(ledger, attempt(run_id=key, task_id="first"), key=key, on_signal="go")
    visit(f"key={key}")
    button(page, "Signal").click()
    airflow.steer("/delays/signal", key=key)
    end(ledger, queries.get(ledger, first.id))
    second = arm(ledger, attempt(run_id=key, task_id="second"), key=key, on_signal="go")
    button(page, "Signal delay").click()
    expect(told("warning")).to_contain_text(f"It came too late#{first.id} had already been answered.")
    assert notices.collect(ledger, [queries.get(ledger, second.id)], utcnow()) == [second]


@pytest.mark.parametrize("ending", ["run", "been cancelled"])
def test_a_signal_after_the_deadline_or_a_cancel_came_too_late(ledger, page, visit, told, key, ending):
    row = arm(ledger, key=key, on_signal="go")
    visit(f"key={key}")
    button(page, "Signal").click()
    fire(ledger, row, row.scheduled_at) if ending == "run" else steer(ledger, "cancel", row)
    button(page, "Signal delay").click()
    expect(told("warning")).to_contain_text(f"It came too late#{row.id} had already {ending}.")
    button(page, "Signal a key…").click()
    button(page, "Send signal").click()
    expect(told("warning")).to_contain_text(f"It came too late for #{row.id}, which had already {ending}")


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


def test_an_extension_leaves_a_deadline_that_has_moved_and_names_one_that_stays_past(
    ledger, page, visit, dialog, told, key
):
    moved, late = arm(ledger, key=key), arm(ledger, seconds=-7200, key=key)
    visit(f"key={key}")
    button(line_of(page, late), "Reschedule").click()
    expect(dialog).to_contain_text("It would still be due in the past. Extend by more")
    button(page, "Close").click()
    button(line_of(page, moved), "Reschedule").click()
    steer(ledger, "reschedule", moved, to=HOUR)
    button(page, "Reschedule delay").click()
    expect(told("warning")).to_contain_text(f"#{moved.id} had been moved since this dialog opened.")
    assert queries.get(ledger, moved.id).scheduled_at == moved.scheduled_at + HOUR


@pytest.mark.parametrize("reaches_later", [False, True])
def test_a_cancel_of_all_takes_what_it_counted_unless_later_ones_are_chosen_too(
    ledger, page, visit, dialog, told, key, reaches_later
):
    insert_many(ledger, 52, key, seconds=-60)
    failed = failed_run(ledger, f"{key}/failed")
    visit(f"key_prefix={key}&status=all")
    page.get_by_label("Select all on this page").check()
    button(page, "Select all 52 waiting").click()
    button(page.locator("#selection"), "Cancel").click()
    expect(dialog).to_contain_text("and 49 more. Delays armed after")
    expect(dialog).not_to_contain_text(failed.key)
    page.get_by_label("Also cancel").set_checked(reaches_later)
    steer(ledger, "cancel", *queries.search(ledger, Filter(key=f"{key}/7")))
    meanwhile = arm(ledger, key=f"{key}/meanwhile")
    button(page, "Cancel all 52 waiting").click()
    if reaches_later:
        expect(told("good")).to_contain_text("52 cancelledIt also reaches the delays")
    else:
        expect(told("warning")).to_contain_text("51 cancelled, 1 had ended or left the filter meanwhile")
    rows = notices.collect(
        ledger, [queries.get(ledger, meanwhile.id), arm(ledger, key=f"{key}/later")], utcnow()
    )
    assert [row.is_waiting for row in rows] == [not reaches_later] * 2
    assert queries.get(ledger, failed.id).status == "error"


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


def test_resume_names_what_runs_and_what_it_overrides(ledger, page, visit, dialog, hold, key):
    arm(ledger, attempt(dag_id="approval", run_id=key), seconds=86_400, key=key, on_signal="after")
    hold_id = hold(key_prefix=key)
    visit(f"key={key}")
    button(page, "Resume").click()
    for text in ("This runs escalate.", "time-out branch: after is skipped", f"overrides hold #{hold_id}"):
        expect(dialog).to_contain_text(text)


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


def test_a_failed_run_shows_its_cause_and_whether_trying_again_worked(ledger, page, visit, told, key):
    row = failed_run(ledger, key)

    def try_again():
        button(page, "Try again").click()
        button(page, "Try delay again").click()
        return wait_until(lambda: queries.search(ledger, Filter(key=key, status="waiting")), "the resume")

    visit(f"key={key}&status=all")
    expect(line_of(page, row)).to_contain_text("The conf was refused.")
    delayed_runs.release(ledger, lease(ledger, *try_again()), utcnow(), "It was refused again.")
    expect(told("bad")).to_contain_text(f"#{row.id} failed againIt was refused again.")
    start(ledger, *try_again())
    expect(told("good")).to_contain_text("It worked")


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
    expect(page.locator("#holds")).to_contain_text(f"DAG {key} covers 1 delay")
    for left in (1, 0):
        button(page, "Release").first.click()
        button(page, "Release hold").click()
        expect(button(page, "Release")).to_have_count(left)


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
    visit(f"key={key}")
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
    page.get_by_role("button", name="14 queued · 5 per 1 minute").click()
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
    expect(dialog).to_contain_text("It goes on waiting, for 1 more signal.")
    page.get_by_label("Data (JSON").fill('{"by": "Ana"}')
    button(page, "Signal delay").click()
    expect(told("good")).to_contain_text("It has 1 of 2 signals")
    expect(line_of(page, vote)).to_contain_text("1 of 2 signalsexpires in 1h 59m")
    for delay_id, texts in [
        (vote.id, ['"by": "Ana"', f"Expires{local(vote.expires_at)}"]),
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


def test_a_run_is_scheduled_and_one_that_waits_is_named_before_it_is_replaced(
    ledger, page, visit, dialog, told, key
):
    visit(f"key={key}")
    button(page, "Schedule a run…").click()
    page.get_by_label("DAG to run").fill("typo")
    button(page, "Schedule run").click()
    expect(dialog).to_contain_text("The DAG 'typo' does not exist")
    page.get_by_label("DAG to run").fill("remind")
    page.get_by_label("Data (JSON").fill('{"seats": 2}')
    button(page, "Schedule run").click()
    expect(told("good")).to_contain_text("a run of remind starts")
    (row,) = queries.search(ledger, Filter(key=key))
    assert json.loads(queries.data_of(ledger, [row.id])[row.id]) == {"seats": 2}
    button(page, "Schedule a run…").click()
    page.get_by_label("DAG to run").fill("remind")
    expect(dialog).to_contain_text(f"#{row.id} {key}")
    page.get_by_label("At a time").check()
    dialog.locator("[name=until]").fill("2090-03-04T09:00")
    button(page, "Schedule run").click()
    expect(told("good")).to_contain_text(f"#{row.id} has been movedAt 2090-03-04 09:00:00")


@pytest.mark.parametrize("action", ["cancel", "signal"])
def test_a_key_that_nothing_waits_on_yet_takes_a_cancel_or_a_signal(
    ledger, page, visit, dialog, told, key, action
):
    visit(f"key={key}")
    button(page, f"{action.capitalize()} a key…").click()
    expect(dialog).to_contain_text("Nothing waits on this key now.")
    button(page, f"Send {action}").click()
    expect(told("warning")).to_contain_text(f"Nothing waits for this {action} yetIt is remembered")
    (row,) = notices.collect(ledger, [arm(ledger, key=key, on_signal="go")], utcnow())
    assert (row.status, row.signals_received) == (("cancelled", 0) if action == "cancel" else ("waiting", 1))

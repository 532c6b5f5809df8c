"""Each dialog changes no more than it showed, whatever happens between its preview and its confirmation.

The ledger is on Postgres. With no keeper, no row changes by itself.
"""

import json

import pytest
from playwright.sync_api import expect

from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.lifecycle import following
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from tests.live.web import failed_run, insert_many, stalled_pause
from tests.live.web_browser import *  # noqa: F403
from tests.live.web_browser import button, line_of, previewed
from tests.support import HOUR, arm, attempt, end, fire, steer

pytestmark = pytest.mark.shared_airflow("api_only_on_postgres", "web_page.py", "web_links.py")


def current(ledger, *rows):
    """Read rows again, once every remembered cancel and signal has reached them."""
    return notices.collect(ledger, queries.get_many(ledger, [row.id for row in rows]), utcnow())


def gate(ledger, key, task_id):
    return arm(ledger, attempt(run_id=key, task_id=task_id), key=key, on_signal="go")


def open_for_all(page, verb, offer):
    page.get_by_label("Select all on this page").check()
    button(page, offer).click()
    button(page.locator("#selection"), verb).click()


def open_schedule(page, at):
    button(page, "Schedule a run…").click()
    page.get_by_label("DAG to run").fill("remind")
    page.get_by_label("At a time").check()
    page.locator("#confirm [name=until]").fill(at)


def test_a_cancel_of_all_stalled_spares_one_that_stalls_meanwhile(airflow, ledger, page, visit, told, key):
    shown = [stalled_pause(ledger, key=key) for _ in range(51)]
    on_its_way = fire(ledger, arm(ledger, seconds=-600, key=key))
    visit(f"key={key}&status=stalled")
    open_for_all(page, "Cancel", "Select all 51 matching")
    confirm = previewed(page, "Cancel all 51 matching")
    following.go_on(ledger, {on_its_way: following.Look(at=utcnow() + HOUR, cause="The pool is full.")})
    assert airflow.api.get(f"/delays/api/v1/counts?key={key}").json()["stalled"] == 52
    page.get_by_label("Reason").fill("Typing this does not renew the preview")
    confirm.click()
    expect(told("good")).to_contain_text("51 cancelled")
    assert [row.status for row in current(ledger, shown[0], on_its_way)] == ["cancelled", "executed"]


@pytest.mark.parametrize(("verb", "done"), [("Reschedule", "rescheduled"), ("Resume", "resumed")])
def test_an_action_on_all_leaves_a_deadline_that_has_moved_and_a_new_delay(
    ledger, page, visit, told, key, verb, done
):
    insert_many(ledger, 52, key)
    visit(f"key_prefix={key}")
    open_for_all(page, verb, "Select all 52 matching")
    confirm = previewed(page, f"{verb} all 52 matching")
    (moved,) = steer(ledger, "reschedule", *queries.search(ledger, Filter(key=f"{key}/7")), to=HOUR)
    new = arm(ledger, key=f"{key}/new")
    confirm.click()
    expect(told("warning")).to_contain_text(f"51 {done}, 1 not#{moved.id} had changed since the preview.")
    assert current(ledger, moved, new) == [moved, new]


@pytest.mark.parametrize("reaches_later", [False, True])
def test_a_cancel_of_all_takes_what_it_counted_unless_later_ones_are_chosen_too(
    ledger, page, visit, dialog, told, key, reaches_later
):
    insert_many(ledger, 52, key, seconds=-60)
    failed = failed_run(ledger, f"{key}/failed")
    visit(f"key_prefix={key}&status=all")
    open_for_all(page, "Cancel", "Select all 52 waiting")
    expect(dialog).to_contain_text("and 49 more.")
    page.get_by_label("Also reach").set_checked(reaches_later)
    (gone,) = steer(ledger, "cancel", *queries.search(ledger, Filter(key=f"{key}/7")))
    meanwhile = arm(ledger, key=f"{key}/meanwhile")
    button(page, "Cancel all 52 waiting").click()
    if reaches_later:
        expect(told("good")).to_contain_text("52 cancelledIt also reaches the delays")
    else:
        expect(told("warning")).to_contain_text(f"51 cancelled, 1 not#{gone.id} had already been cancelled.")
    rows = current(ledger, meanwhile, arm(ledger, key=f"{key}/later"))
    assert [row.is_waiting for row in rows] == [not reaches_later] * 2
    assert queries.get(ledger, failed.id).status == "error"


def test_an_extension_leaves_a_deadline_that_has_moved_and_names_one_that_stays_past(
    ledger, page, visit, dialog, told, key
):
    row, late = arm(ledger, key=key), arm(ledger, seconds=-7200, key=key)
    visit(f"key={key}")
    button(line_of(page, late), "Reschedule").click()
    expect(dialog).to_contain_text(f"Left out: #{late.id} would still be due in the past")
    expect(button(page, "Reschedule delay")).to_be_disabled()
    button(page, "Close").click()
    button(line_of(page, row), "Reschedule").click()
    confirm = previewed(page, "Reschedule delay")
    moved = steer(ledger, "reschedule", row, to=HOUR)
    confirm.click()
    expect(told("warning")).to_contain_text(f"#{row.id} had changed since the preview.")
    assert current(ledger, row) == moved


@pytest.mark.parametrize(("opener", "label"), [("Signal", "Signal delay"), ("Signal a key…", "Send signal")])
def test_a_signal_goes_to_the_gate_that_was_shown_and_to_no_later_one(
    airflow, ledger, page, visit, told, key, opener, label
):
    first = gate(ledger, key, "first")
    visit(f"key={key}")
    button(page, opener).click()
    confirm = previewed(page, label)
    airflow.steer("/delays/signal", key=key)
    end(ledger, queries.get(ledger, first.id))
    second = gate(ledger, key, "second")
    page.get_by_label("Data (JSON").fill('{"approved": true}')
    confirm.click()
    expect(told("warning")).to_contain_text(f"It came too late#{first.id} had already been answered.")
    assert current(ledger, second) == [second]


@pytest.mark.parametrize("ending", ["fired", "been cancelled"])
def test_a_signal_after_the_deadline_or_a_cancel_came_too_late(
    ledger, page, visit, dialog, told, key, ending
):
    row = gate(ledger, key, "wait")
    visit(f"key={key}")
    button(page, "Signal").click()
    confirm = previewed(page, "Signal delay")
    fire(ledger, row, row.scheduled_at) if ending == "fired" else steer(ledger, "cancel", row)
    confirm.click()
    expect(told("warning")).to_contain_text(f"It came too late#{row.id} had already {ending}.")
    button(page, "Signal a key…").click()
    expect(dialog).to_contain_text(f"Nothing waits for a signal on this key now.The latest was #{row.id}")


def test_of_two_parallel_gates_a_signal_says_which_it_passes(ledger, page, visit, dialog, told, key):
    first, second = gate(ledger, key, "first"), gate(ledger, key, "second")
    visit(f"key={key}")
    button(page, "Signal a key…").click()
    expect(dialog).to_contain_text(f"Left out: #{second.id} will go on waiting")
    button(page, "Send signal").click()
    expect(told("good")).to_contain_text("1 signalled")
    assert [row.signals_received for row in current(ledger, first, second)] == [1, 0]


def test_a_cancel_by_key_shows_a_stalled_delay_and_spares_a_new_one(ledger, page, visit, dialog, told, key):
    stalled = stalled_pause(ledger, key=key)
    visit(f"key={key}")
    expect(line_of(page, stalled)).to_be_visible()
    button(page, "Cancel a key…").click()
    expect(dialog).to_contain_text("It has fired, but its work has not started.")
    new = arm(ledger, key=key)
    button(page, "Send cancel").click()
    expect(told("good")).to_contain_text("1 cancelled")
    assert [row.status for row in current(ledger, stalled, new)] == ["cancelled", "waiting"]


@pytest.mark.parametrize("action", ["cancel", "signal"])
def test_a_key_that_nothing_waits_on_yet_takes_a_cancel_or_a_signal_for_later(
    ledger, page, visit, dialog, told, key, action
):
    visit(f"key={key}")
    button(page, f"{action.capitalize()} a key…").click()
    expect(dialog).to_contain_text(f"Nothing waits for a {action} on this key now.")
    expect(button(page, f"Send {action}")).to_be_disabled()
    page.get_by_label("Also reach").check()
    button(page, f"Send {action}").click()
    expect(told("warning")).to_contain_text(f"Nothing waits for this {action} yetIt also reaches")
    (row,) = current(ledger, arm(ledger, key=key, on_signal="go"))
    assert (row.status, row.signals_received) == (("cancelled", 0) if action == "cancel" else ("waiting", 1))


def test_scheduling_replaces_no_run_that_it_has_not_shown(airflow, ledger, page, visit, dialog, told, key):
    of_task = arm(ledger, key=key, target_dag_id="remind")
    visit(f"key={key}")
    open_schedule(page, "2090-03-04T09:00")
    expect(dialog).to_contain_text(f"A new run is scheduled for 2090-03-04 09:00:00.#{of_task.id}")
    expect(dialog).to_contain_text("It stays as it is.")
    confirm = previewed(page, "Schedule run")
    colleagues = airflow.steer("/delays", target_dag_id="remind", key=key, duration="1h")["id"]
    before = queries.search(ledger, Filter(key=key))
    confirm.click()
    expect(dialog).to_contain_text("have changed since the preview, so nothing was scheduled")
    assert queries.search(ledger, Filter(key=key)) == before

    expect(dialog).to_contain_text(f"#{colleagues} moves to 2090-03-04 09:00:00")
    confirm.click()
    expect(told("good")).to_contain_text(f"#{colleagues} has been movedAt 2090-03-04 09:00:00")
    assert current(ledger, of_task) == [of_task]


def test_scheduling_warns_of_a_wrong_dag_of_a_past_time_and_of_overwriting(
    ledger, page, visit, dialog, told, key
):
    visit(f"key={key}")
    open_schedule(page, "2020-03-04T09:00")
    page.get_by_label("DAG to run").fill("typo")
    expect(dialog).to_contain_text("The DAG 'typo' does not exist")
    page.get_by_label("DAG to run").fill("remind")
    page.get_by_label("Data (JSON").fill('{"seats": 2}')
    expect(dialog).to_contain_text("That time has passed, so the run starts at once.")
    expect(dialog).not_to_contain_text("typo")
    button(page, "Schedule run").click()
    expect(told("good")).to_contain_text("Its time has passed, so its run starts now.")
    (row,) = queries.search(ledger, Filter(key=key))
    assert json.loads(queries.data_of(ledger, [row.id])[row.id]) == {"seats": 2}

    open_schedule(page, "2020-03-04T09:00")
    page.get_by_label("If a run with this key waits").select_option("add")
    expect(dialog).to_contain_text(f"this overwrites the data and options of #{row.id}")


def test_a_resume_does_not_override_a_hold_that_came_after_its_preview(ledger, page, visit, told, hold, key):
    row = arm(ledger, key=key)
    visit(f"key={key}")
    button(page, "Resume").click()
    confirm = previewed(page, "Resume delay")
    hold(key=key)
    confirm.click()
    expect(told("warning")).to_contain_text(f"#{row.id} had been put on hold since the preview.")
    assert current(ledger, row) == [row]


def test_a_release_asks_again_if_the_hold_that_it_counted_on_has_ended(
    airflow, ledger, page, visit, dialog, told, hold, key
):
    row = arm(ledger, seconds=-1, key=key)
    wide, narrow = hold(key_prefix=key), hold(key=key)
    visit(f"key={key}")
    page.locator(f"#release-{wide}").click()
    expect(dialog).to_contain_text("1 kept by another hold")
    airflow.steer(f"/holds/{narrow}/release")
    button(page, "Release hold").click()
    expect(dialog).to_contain_text("Another hold has ended since the preview")
    expect(dialog).to_contain_text(f"1 due now, to fire oldest first.#{row.id}")
    button(page, "Release hold").click()
    expect(told("good")).to_contain_text(f"Hold #{wide} released")

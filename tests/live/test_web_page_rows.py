"""The page in Chromium, on rows that the tests write. With no keeper, no row changes by itself."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from airflow_delay_provider.ledger.lifecycle import arming
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import atomic
from devtools.processes import wait_until
from tests.live.web import insert_many, outage
from tests.live.web_browser import *  # noqa: F403
from tests.live.web_browser import ZONE, button, heading, line_of, log_in, previewed
from tests.support import arm, attempt, clear_of, end, end_task, fire, request_for, start

HOUR = timedelta(hours=1)


pytestmark = pytest.mark.shared_airflow("api_only")


def cancelled(ledger, prefix):
    return queries.count(ledger, Filter(status="cancelled", key_prefix=prefix))


def spoil_the_login(airflow, page):
    page.context.clear_cookies()
    page.context.add_cookies([{"name": "_token", "value": "invalid", "url": airflow.url}])


def expect_on_top(locator):
    """A trial click fails if anything covers the element."""
    expect(locator).to_be_in_viewport(ratio=1)
    locator.click(trial=True)


def test_a_selection_outlasts_a_refresh_and_its_outcome_accounts_for_each_delay(ledger, page, visit, key):
    rows = [arm(ledger, key=key) for _ in range(3)]
    visit(f"key={key}")
    page.get_by_label("Select all on this page").check()
    page.get_by_label(f"Select delay {rows[1].id}").focus()
    rows.append(arm(ledger, seconds=1800, key=key))
    expect(line_of(page, rows[3])).to_be_visible()
    expect(page.get_by_label(f"Select delay {rows[1].id}")).to_be_focused()
    button(page.locator("#selection"), "Cancel").click()
    confirm = previewed(page, "Cancel 3 delays")
    end(ledger, rows[0], rows[0].scheduled_at)
    confirm.click()
    expect(page.locator("#outcomes")).to_contain_text(f"2 cancelled, 1 not#{rows[0].id} had already run.")
    assert [queries.get(ledger, row.id).status for row in rows] == [
        "executed",
        "cancelled",
        "cancelled",
        "waiting",
    ]


def test_fifty_are_cancelled_by_one_request_although_the_page_is_left(ledger, page, visit, key):
    insert_many(ledger, 50, key)
    visit(f"key_prefix={key}")
    posts = []
    page.on(
        "request",
        lambda sent: sent.method == "POST" and "dry_run" not in sent.post_data and posts.append(sent),
    )
    page.get_by_label("Select all on this page").check()
    button(page.locator("#selection"), "Cancel").click()
    button(page, "Cancel 50 delays").click()
    page.goto("about:blank")
    wait_until(lambda: cancelled(ledger, key) == 50, "all 50 to be cancelled", 20)
    assert len(posts) == 1


def test_all_5000_matching_are_cancelled_with_progress(ledger, page, visit, key):
    insert_many(ledger, 5000, key)
    other = arm(ledger)
    visit(f"key_prefix={key}")
    page.get_by_label("Select all on this page").check()
    button(page, "Select all 5,000 matching").click()
    button(page.locator("#selection"), "Cancel").click()
    page.evaluate(
        "window.told = []; new MutationObserver((changes) => told.push(...changes.map((c) => c.addedNodes[0]"
        "?.textContent))).observe(document.getElementById('confirm-status'), {childList: true})"
    )
    button(page, "Cancel all 5,000 matching").click()
    expect(page.locator("#outcomes")).to_contain_text("5,000 cancelled")
    assert " 2,500 of 5,000 done" in page.evaluate("told")
    assert (cancelled(ledger, key), queries.get(ledger, other.id)) == (5000, other)


def test_a_slow_failure_is_reported_apart_from_the_next_dialog(ledger, page, visit, key):
    first, second = arm(ledger, key=key), arm(ledger, key=key)
    visit(f"key={key}")
    slow = []
    button(line_of(page, first), "Cancel").click()
    confirm = previewed(page, "Cancel delay")
    page.route("**/delays/cancel?", lambda route: slow.append(route), times=1)
    confirm.click()
    button(page, "Close").click()
    button(line_of(page, second), "Reschedule").click()
    page.get_by_label("Amount").fill("7")
    slow[0].abort()
    expect(page.locator("#outcomes")).to_contain_text(f"Cancel delay #{first.id}The outcome is unknown")
    button(page, "Send again").click()
    expect(page.locator("#outcomes")).to_contain_text("1 cancelled")
    expect(heading(page, "Reschedule delay?")).to_be_visible()
    expect(page.get_by_label("Amount")).to_have_value("7")


def test_enter_twice_cancels_nothing(ledger, page, visit, key):
    row = arm(ledger, key=key)
    visit(f"key={key}")
    button(page, "Cancel").press("Enter")
    expect(button(page, "Close")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert queries.get(ledger, row.id) == row


def test_row_51_of_a_task_is_a_row_at_the_top_and_the_key_filter_finds_another(ledger, page, visit, key):
    insert_many(ledger, 51, key)
    visit(f"dag_id=dag&run_id={key}&task_id=wait&map_index={{MAP_INDEX}}")
    button(page, "Next ›").click()  # noqa: RUF001
    expect(page.get_by_text("51 to 51")).to_be_visible()
    page.reload()
    button(page, "‹ Previous").click()  # noqa: RUF001
    expect(page.get_by_text("1 to 50", exact=True)).to_be_visible()
    page.get_by_role("searchbox", name="Key", exact=True).fill(f"{key}/7")
    expect(heading(page, "1 delay")).to_be_visible()


def test_page_two_starts_at_its_top_and_messages_stay_in_sight(ledger, page, visit, key):
    insert_many(ledger, 100, key)
    visit(f"key_prefix={key}")
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_text("51 to 100")).to_be_attached()
    expect(page.get_by_role("row").nth(1)).to_be_in_viewport(ratio=1)
    button(page, "Cancel").last.click()
    button(page, "Cancel delay").click()
    expect_on_top(page.get_by_text("1 cancelled"))
    expect(page.get_by_text("51 to 99")).to_be_attached()

    page.get_by_title("Show details").last.click()
    button(page.get_by_role("dialog"), "Cancel").click()
    button(page, "Cancel delay").click()
    expect(page.locator("#detail .badge")).to_have_text("cancelled")
    expect_on_top(page.get_by_text("1 cancelled").last)
    with outage(ledger):
        expect_on_top(page.get_by_role("alert"))


def test_an_outage_is_explained_by_the_page_and_its_health_and_passes_by_itself(ledger, page, visit):
    with outage(ledger):
        visit("")
        expect(page.get_by_role("alert")).to_contain_text("airflow delays migrate")
        page.get_by_text("Health: fault in ledger").click()
        expect(page.get_by_text("airflow triggerer")).to_be_visible()
        expect(page.locator("body")).not_to_contain_text("`")
    expect(heading(page, "Expected to fire")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_text("Reachable and writable")).to_be_visible()


def test_the_address_wins_over_the_last_search_and_takes_any_status(ledger, page, visit, key):
    a, b = arm(ledger, key=f"{key}a"), arm(ledger, key=f"{key}b")
    visit(f"key={a.key}")
    page.get_by_role("searchbox", name="Key", exact=True).fill(b.key)
    expect(line_of(page, b)).to_be_visible()
    visit(f"key={a.key}")
    expect(line_of(page, a)).to_be_visible()
    fire(ledger, a, a.scheduled_at)
    for status, total in [("Executed", "1 executed delay"), ("ALL", "2 delays")]:
        visit(f"key_prefix={key}&status={status}")
        expect(heading(page, total)).to_be_visible()


def test_a_date_with_no_time_is_that_day_and_the_empty_state_names_its_cause(ledger, page, visit, key):
    midnight = datetime(2090, 3, 4, tzinfo=ZoneInfo(ZONE))
    for minutes in (-1, 0, 1439, 1440):
        arm(ledger, key=key, scheduled_at=midnight + timedelta(minutes=minutes))
    visit(f"key={key}&status=waiting")
    page.get_by_label("Due from").fill("2090-03-04")
    expect(heading(page, "3 waiting delays")).to_be_visible()
    page.get_by_label("Due until").fill("2090-03-04")
    expect(heading(page, "2 waiting delays")).to_be_visible()
    page.get_by_role("search").get_by_label("DAG").fill("dag")
    expect(page).to_have_url(re.compile("dag=dag&fires_from=2090-03-03T18.*&fires_before=2090-03-04T18"))
    passed_on = page.url
    page.goto("about:blank")
    page.goto(passed_on)
    expect(heading(page, "2 waiting delays")).to_be_visible()
    expect(page.get_by_role("search").get_by_label("DAG")).to_have_value("dag")
    page.get_by_role("search").get_by_label("Client").fill("404")
    expect(heading(page, "No delays match the filter Client")).to_be_visible()
    button(page, "Show without Client").click()
    page.get_by_label("Due until").press("Backspace")
    expect(page.get_by_text("Due until is incomplete")).to_be_visible()


def test_bars_total_and_list_agree_on_the_night_that_clocks_go_back(ledger, page, visit, key):
    begins = datetime(2037, 10, 24, 20, 30, tzinfo=UTC)
    # 02:30 in Madrid twice, and then just before the 24 hours and just after them.
    for hours in [4] * 4 + [5] * 4 + [-0.25, 24.25]:
        arm(ledger, key=key, scheduled_at=begins + hours * HOUR)
    page.add_init_script("localStorage.setItem('timezone', '\"Europe/Madrid\"')")
    page.route("**/chart?*", lambda route: route.continue_(url=f"{route.request.url}&start={begins:%FT%TZ}"))
    visit(f"key={key}")
    expect(page.locator("#chart-total")).to_have_text("8 delays")
    for offset in ("GMT+2", "GMT+1"):
        expect(page.get_by_role("table").get_by_text(f"2037-10-25 02:30:00 {offset}")).to_have_count(4)
    page.get_by_role("button", name="4 delays due from 2037-10-25 02:00 GMT+2").click()
    expect(heading(page, "4 waiting delays")).to_be_visible()


def test_the_history_has_each_firing_and_no_deleted_run_is_linked(ledger, page, visit, key):
    by = attempt(run_id=key)
    request = request_for(-1, target_dag_id="target", delay_amount=145_148.502)
    runs = [
        start(ledger, arming.arm(ledger, each, request, "Friday is a holiday"))[0].target_run_id
        for each in (by, clear_of(by))
    ]
    visit(f"run_id={key}&task_id=wait")
    main = page.get_by_role("main")
    expect(main.get_by_text("Started target")).to_have_text([f"Started target, run {run}" for run in runs])
    for text in ("for 1 day 16 hours", "Why the deadline movedFriday is a holiday", f"{key} (deleted)"):
        expect(main).to_contain_text(text)
    assert page.locator("a[href*='/runs/'], a[href*=undefined]").count() == 0


def test_a_row_says_why_it_is_late_and_when_nothing_followed_it(ledger, page, visit, key):
    late, fired = arm(ledger, seconds=-600, key=key), fire(ledger, arm(ledger, seconds=-1, key=key))
    end_task(ledger, fired, has_failed=True)
    visit(f"key={key}&status=all")
    expect(line_of(page, late)).to_contain_text("Neither a triggerer nor the keeper has fired it")
    expect(line_of(page, fired)).to_contain_text("It fired, but nothing followed. Clear its task")
    expect(page.locator("#health-summary")).to_contain_text("warning in tasks")


def test_a_mistake_is_worded_in_the_pages_own_names_and_zone(ledger, page, visit, key):
    arm(ledger, key=key)
    visit(f"key={key}")
    button(page, "Reschedule").click()
    page.get_by_label("Amount").fill("0")
    expect(page.locator("#confirm-status")).to_contain_text("Amount is '0'")
    page.get_by_label("Amount").fill("2")
    expect(page.locator("#confirm-status")).to_be_empty()
    page.get_by_label("At a time").check()
    page.get_by_label(re.compile(r"^Time \(")).fill("2020-03-04T09:00")
    expect(page.locator("#confirm-status")).to_contain_text("The new deadline 2020-03-04 09:00:00 has passed")


def test_a_locked_ledger_is_named_while_an_action_waits_for_it(ledger, page, visit, key):
    arm(ledger, key=key)
    visit(f"key={key}")
    button(page, "Cancel").click()
    confirm = previewed(page, "Cancel delay")
    with ledger.connect() as connection, atomic(connection):
        confirm.click()
        expect(page.locator("#confirm-status")).to_contain_text("Another program may have it locked")
    expect(page.locator("#outcomes")).to_contain_text("1 cancelled")


def test_an_expired_login_keeps_the_search_and_the_dialog_and_says_that_nothing_was_sent(
    airflow, ledger, page, key
):
    row = arm(ledger, key=key, on_signal="go")
    page.goto(f"{airflow.url}/plugin/delays")
    frame = page.frame_locator("iframe")
    expect(button(frame, "Schedule a run…")).to_be_visible()
    frame.get_by_role("searchbox", name="Key", exact=True).fill(key)
    expect(heading(frame, "1 waiting delay")).to_be_visible()
    button(frame, "Signal").click()
    frame.get_by_label("Data (JSON").fill('{"approved": true}')
    confirm = previewed(frame, "Signal delay")
    spoil_the_login(airflow, page)
    confirm.click()
    expect(frame.locator("#confirm-status")).to_contain_text("This has not been sent.")
    button(frame.locator("#confirm-status"), "Log in").click()
    log_in(airflow, page)

    expect(frame.locator("#confirm-status")).to_contain_text("This has not been sent")
    expect(frame.locator("#filters [name=key]")).to_have_value(key)
    assert queries.get(ledger, row.id) == row
    button(frame, "Signal delay").click()
    expect(frame.locator("#outcomes")).to_contain_text("1 signalled")
    assert queries.output_of(ledger, queries.get(ledger, row.id))["signal"] == {"approved": True}


def test_a_link_leads_to_the_login_if_its_cookie_is_invalid(airflow, page, visit):
    spoil_the_login(airflow, page)
    visit("")
    expect(page.locator("input[name=username]")).to_be_visible()


def test_a_filter_in_error_says_so_and_exports_nothing(ledger, page, visit, key):
    arm(ledger, key=key)
    visit(f"key={key}")
    expect(button(page, "Export CSV")).to_be_enabled()
    page.get_by_role("search").get_by_label("Client").fill("five")
    expect(page.get_by_role("alert")).to_contain_text("Client")
    expect(button(page, "Export CSV")).to_be_disabled()
    page.get_by_role("textbox", name="Due from").fill("2090-03-05")
    page.get_by_label("Due until").fill("2090-03-03")
    expect(page.get_by_text("Due until is not after Due from")).to_be_visible()


def test_back_and_a_reload_keep_the_search_the_scroll_position_and_the_detail(
    airflow, ledger, page, visit, key
):
    insert_many(ledger, 40, key)
    visit("key=another&status=waiting")
    search = page.get_by_role("searchbox", name="Key prefix")
    search.fill(key)
    page.get_by_role("searchbox", name="Key", exact=True).fill("")
    page.get_by_title("Show details").last.click()
    title, scrolled = page.locator("#detail h2").inner_text(), page.evaluate("scrollY")
    assert scrolled > 500
    assert page.url == f"{airflow.url}/delays/?status=waiting&key_prefix={key}"
    page.locator("#detail-target").click()
    page.wait_for_url("**/dags/remind")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(page.locator("#detail h2")).to_have_text(title)
        expect(page.locator("#total")).to_have_text("40 waiting delays")
        expect(page.locator("#filters [name=key_prefix]")).to_have_value(key)
        expect(page.locator("#filters [name=key]")).to_have_value("")
        assert page.evaluate("scrollY") == scrolled


@pytest.mark.parametrize("width", [1200, 900, 375])
def test_the_buttons_fit_and_the_charts_labels_do_not_overlap(ledger, page, visit, key, width):
    by = attempt(dag_id="customer_onboarding_mails", run_id=f"scheduled__2031-03-04T09:00:00.{width}00+00:00")
    arm(ledger, by, seconds=-600, key=f"{key}/{key}", on_signal="go", client_id=123456)
    page.set_viewport_size({"width": width, "height": 800})
    visit(f"key_prefix={key}")
    box = button(page, "Cancel").bounding_box()
    assert box["x"] + box["width"] <= width
    expect(page.locator("#bars small").first).to_be_attached()
    for span in ("Next 7 days", "Next 30 days", "Next hour", "Next 24 hours"):
        before = page.locator("#bars").inner_text()
        page.get_by_label("The chart's span").select_option(label=span)
        expect(page.locator("#bars")).not_to_have_text(before, use_inner_text=True)
        boxes = [label.bounding_box() for label in page.locator("#bars small:visible").all()]
        ends = [x for box in boxes for x in (box["x"], box["x"] + box["width"])] + [width]
        assert len(boxes) >= 3
        assert ends == sorted(ends)

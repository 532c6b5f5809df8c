"""The page in Chromium, inside a whole Airflow that is served under a path prefix."""

import re
import shutil
from datetime import timedelta
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect, sync_playwright

from airflow_delay_provider.ledger import arming, leases, queries, steering
from airflow_delay_provider.ledger.model import utcnow
from tests.support import arm, attempt, request_for, require

HOSTILE = '<img src=x onerror="parent.hacked=1"> \'&amp; --'
ZONE = "Asia/Kolkata"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "Chromium (Debian: chromium)")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture(scope="module")
def airflow(browser, install):
    with install("plain.py") as airflow:
        airflow.url += "/team/airflow"
        airflow.api.base_url = airflow.url
        airflow.configure(
            {"api.base_url": airflow.url, "core.execution_api_server_url": f"{airflow.url}/execution/"}
        )
        airflow.start()
        yield airflow


@pytest.fixture(scope="module")
def login(browser, airflow):
    page = browser.new_page()
    page.goto(f"{airflow.url}/")
    page.locator("input[name=username]").fill("admin")
    page.locator("input[name=password]").fill(airflow.password)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Delays")).to_be_visible()
    yield page.context.storage_state()
    page.close()


@pytest.fixture
def page(browser, airflow, login):
    """A logged-in page, on which no script of ours may fail and nothing may load from elsewhere."""
    page = browser.new_page(storage_state=login, timezone_id=ZONE, viewport={"width": 1440, "height": 900})
    faults = []
    page.on("pageerror", lambda error: "/delays/" in error.stack and faults.append(error))
    page.on("request", lambda sent: is_foreign(sent, airflow) and faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


def is_foreign(request, airflow):
    return request.frame.url.startswith(f"{airflow.url}/delays/") and not request.url.startswith(airflow.url)


def line_of(frame, row):
    return frame.get_by_role("row").filter(has=frame.get_by_role("button", name=f"#{row.id}", exact=True))


def test_a_user_finds_extends_resumes_and_cancels_delays_and_the_tasks_follow(airflow, page):
    confs = [{"amount": 1, "unit": "hours", "key": key} for key in ("soak", "promote", HOSTILE)]
    runs = airflow.park_all("plain", *confs)
    soak, promote, hostile = map(airflow.row, runs)
    page.goto(f"{airflow.url}/")
    page.get_by_role("link", name="Delays").click()
    frame = page.frame_locator("iframe")
    expect(frame.get_by_text(re.compile("Times are in Asia/(Kolkata|Calcutta)"))).to_be_visible()
    expect(line_of(frame, soak)).to_contain_text(f"{soak.scheduled_at.astimezone(ZoneInfo(ZONE)):%F %T}")
    expect(line_of(frame, soak)).to_contain_text(re.compile(r"in 5\dm \d+s"))

    frame.get_by_role("searchbox", name="Key").fill("soak")
    expect(frame.get_by_role("heading", name="1 waiting delay")).to_be_visible()
    line_of(frame, soak).get_by_role("button", name="Reschedule").click()
    frame.get_by_label("Amount").fill("2")
    frame.get_by_label("Reason").fill(HOSTILE)
    frame.get_by_role("button", name="Reschedule delay").click()
    expect(line_of(frame, soak)).to_contain_text("in 2h 5")
    assert airflow.row(runs[0]).scheduled_at == soak.scheduled_at + timedelta(hours=2)
    line_of(frame, soak).get_by_role("button", name=f"#{soak.id}").click()
    expect(frame.get_by_role("dialog")).to_contain_text(f"Why the deadline moved{HOSTILE}")
    expect(frame.get_by_role("dialog")).to_contain_text("moved by admin")
    page.keyboard.press("Escape")

    frame.get_by_role("button", name="Clear filters").click()
    line_of(frame, promote).get_by_role("button", name="Resume").press("Enter")
    page.keyboard.type("By keyboard\n")
    airflow.assert_resumed_once(runs[1])

    expect(line_of(frame, hostile)).to_contain_text(HOSTILE)
    line_of(frame, hostile).get_by_role("button", name="Cancel").click()
    frame.get_by_role("button", name="Cancel delay").click()
    runs[2].await_end()
    assert runs[2].states() == {"wait": "skipped", "after": "skipped"}
    assert runs[0].states()["after"] is None
    assert frame.locator("img").count() == 0


def test_a_dag_a_run_and_a_task_each_have_a_tab_of_their_own_delays(airflow, page):
    run = airflow.trigger("plain", {"amount": 1, "unit": "days"}, run_id="manual__2031-03-04T09:00:00+00:00")
    run.await_task("wait", "deferred")
    row, sibling, stranger = (
        airflow.row(run),
        arm(airflow.ledger, attempt(dag_id="plain")),
        arm(airflow.ledger),
    )
    frame = page.frame_locator("iframe")
    page.goto(f"{airflow.url}/dags/plain/plugin/dag_delays")
    expect(line_of(frame, sibling)).to_be_visible()
    expect(line_of(frame, stranger)).to_have_count(0)

    line_of(frame, row).get_by_role("link", name=run.run_id).click()
    page.locator("a[href$='/plugin/dag_run_delays']").click()
    expect(frame.get_by_role("heading", name="1 delay")).to_be_visible()

    line_of(frame, row).get_by_role("link", name="wait").click()
    page.locator("a[href$='/plugin/task_instance_delays']").click()
    expect(frame.get_by_role("heading", name=f"Delay #{row.id}")).to_be_visible()

    page.goto(f"{airflow.url}{run.path.replace('dagRuns', 'runs')}/tasks/after/plugin/task_instance_delays")
    expect(frame.get_by_text("This task has no delays")).to_be_visible()


def test_a_selection_outlasts_a_refresh_and_a_lost_race_is_reported(airflow, page):
    key = uuid4().hex
    first, second = (arm(airflow.ledger, key=key) for _ in range(2))
    page.goto(f"{airflow.url}/delays/?key={key}")
    page.get_by_label("Select all on this page").check()
    page.get_by_label(f"Select delay {second.id}").focus()
    newcomer = arm(airflow.ledger, seconds=60 * 30, key=key)
    expect(line_of(page, newcomer)).to_be_visible()
    expect(page.get_by_label(f"Select delay {second.id}")).to_be_focused()

    page.locator("#selection").get_by_role("button", name="Cancel").click()
    steering.cancel(airflow.ledger, [first.id], utcnow(), "a rival", None)
    page.get_by_role("button", name="Cancel 2 delays").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"Delay {first.id} has already ended as cancelled")
    assert [queries.get(airflow.ledger, row.id).status for row in (second, newcomer)] == [
        "cancelled",
        "waiting",
    ]


def test_rows_are_paged_sorted_and_found_from_the_chart(airflow, page):
    key = uuid4().hex
    rows = [arm(airflow.ledger, seconds=7200 if n else 36_000, key=key) for n in range(52)]
    page.goto(f"{airflow.url}/delays/?key={key}")
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_text("51 to 52")).to_be_visible()
    page.get_by_role("button", name="Due", exact=True).click()
    expect(page.get_by_role("row").nth(1)).to_contain_text(f"#{rows[0].id}")
    page.get_by_role("button", name="1 delay due from").last.click()
    expect(page.get_by_role("heading", name="1 waiting delay", exact=True)).to_be_visible()


def test_a_delayed_run_links_both_runs_and_says_why_its_deadline_moved(airflow, page):
    by = attempt(dag_id="source")
    request = request_for(by, -1, target_dag_id="target", continuation_data=f'{{"id":{2**60 + 1}}}')
    row = arming.arm(airflow.ledger, by, request, "Friday is Independence Day")
    leases.complete(airflow.ledger, [row], utcnow())
    page.goto(f"{airflow.url}/delays/?dag_id=source&run_id=run&task_id=wait&map_index=-1")
    for dag_id, run_id in [("source", "run"), ("target", row.target_run_id)]:
        link = page.get_by_role("link", name=run_id, exact=True).last
        expect(link).to_have_attribute("href", f"/team/airflow/dags/{dag_id}/runs/{run_id}")
    expect(page.get_by_role("main")).to_contain_text("Why the deadline movedFriday is Independence Day")
    expect(page.get_by_role("main")).to_contain_text(str(2**60 + 1))


def test_the_page_follows_airflows_theme_and_time_zone(airflow, page):
    page.goto(f"{airflow.url}/plugin/delays")
    frame = page.frame_locator("iframe")
    expect(frame.locator("html")).to_have_css("color-scheme", "light")
    page.emulate_media(color_scheme="dark")
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    page.evaluate("localStorage.setItem('timezone', '\"Europe/Madrid\"')")
    expect(frame.get_by_text("Times are in Europe/Madrid")).to_be_visible()


def test_an_outage_of_the_ledger_is_explained_and_passes_by_itself(airflow, page):
    def rename(old, new):
        with airflow.ledger.connect() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    rename("workflow_delays", "away")
    page.goto(f"{airflow.url}/delays/")
    expect(page.get_by_role("alert")).to_contain_text("airflow delays migrate")
    rename("away", "workflow_delays")
    expect(page.get_by_role("heading", name="Falling due")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)

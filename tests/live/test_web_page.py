"""The page in Chromium, inside a whole Airflow that is served under a path prefix."""

import re
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from devtools.processes import wait_until
from tests.live.web_browser import *  # noqa: F403
from tests.live.web_browser import ZONE, button, heading, line_of, previewed

pytestmark = [pytest.mark.shared_airflow("customized", "web_page.py"), pytest.mark.together]
HOSTILE = '<img src=x onerror="parent.hacked=1"> \'&amp; --'


@pytest.fixture
def frame(page):
    return page.frame_locator("iframe")


def test_a_user_finds_extends_resumes_and_cancels_delays_and_the_tasks_follow(airflow, page, frame):
    runs = airflow.park_all("soak", *({"duration": "1h", "key": key} for key in ("soak", "promote", HOSTILE)))
    soak, promote, hostile = map(airflow.row, runs)
    page.goto(f"{airflow.url}/")
    page.get_by_role("link", name="Delays").click()
    expect(frame.get_by_text(re.compile("Times are in Asia/(Kolkata|Calcutta)"))).to_be_visible()
    expect(line_of(frame, soak)).to_contain_text(f"{soak.scheduled_at.astimezone(ZoneInfo(ZONE)):%F %T}")
    expect(line_of(frame, soak)).to_contain_text(re.compile(r"in 5\dm \d+s"))

    frame.get_by_role("searchbox", name="Key prefix").fill("so")
    expect(heading(frame, "1 waiting delay")).to_be_visible()
    with page.expect_download() as download:
        button(frame, "Export CSV").click()
    assert [line.split(",")[4] for line in download.value.path().read_text().splitlines()] == ["key", "soak"]
    button(line_of(frame, soak), "Reschedule").click()
    frame.get_by_label("Amount").fill("2")
    frame.get_by_label("Reason").fill(HOSTILE)
    button(frame, "Reschedule delay").click()
    expect(line_of(frame, soak)).to_contain_text("in 2h 5")
    assert airflow.row(runs[0]).scheduled_at == soak.scheduled_at + timedelta(hours=2)
    button(frame, f"#{soak.id}").click()
    expect(frame.get_by_role("dialog")).to_contain_text(f"Why the deadline moved{HOSTILE}")
    expect(frame.get_by_role("dialog")).to_contain_text("moved by admin")
    page.keyboard.press("Escape")

    button(frame, "Clear filters").click()
    button(line_of(frame, promote), "Resume").press("Enter")
    previewed(frame, "Resume delay")
    page.keyboard.press("Shift+Tab")
    page.keyboard.type("By keyboard\n")
    expect(line_of(frame, hostile)).to_contain_text(HOSTILE)
    button(line_of(frame, hostile), "Cancel").click()
    button(frame, "Cancel delay").click()
    assert [run.await_end() for run in runs[1:]] == ["success", "success"]
    assert [run.states()["after"] for run in runs] == [None, "success", "skipped"]
    assert frame.locator("img").count() == 0
    assert airflow.call("GET", "/eventLogs", event="delays.cancel")["event_logs"][0]["owner"] == "admin"


def test_a_hold_keeps_a_later_delay_from_firing_until_it_is_released(airflow, page, key):
    page.goto(f"{airflow.url}/delays/?key_prefix={key}")
    button(page, "Hold…").click()
    page.get_by_label("Reason").fill("Mail is down")
    button(page, "Hold delays").click()
    expect(page.get_by_role("region", name="Holds")).to_contain_text(f"keys that start with {key}")
    run = airflow.trigger("soak", {"duration": "3s", "key": f"{key}/1"})
    row = wait_until(lambda: [row for row in airflow.rows(run) if row.set_aside_by], "the delay to be held")[
        0
    ]
    expect(line_of(page, row)).to_contain_text("Held until")
    expect(page.locator("#status-held")).to_contain_text("1")
    assert airflow.records(run) == []
    button(page, "Release").click()
    button(page, "Release hold").click()
    assert run.await_end() == "success"
    assert len(airflow.records(run)) == 1
    expect(button(page, "Release")).to_have_count(0)


def test_a_signal_takes_its_branch_and_shows_in_the_history(airflow, page, key):
    run = airflow.park("approval", duration="1h", key=key)
    page.goto(f"{airflow.url}/delays/?dag_id=approval&run_id={run.run_id}&task_id=wait")
    button(page, "Signal").click()
    page.get_by_label("Data (JSON").fill("yes")
    button(page, "Signal delay").click()
    expect(page.get_by_role("dialog")).to_contain_text("Data is not JSON")
    page.get_by_label("Data (JSON").fill(f'{{"by": {2**60 + 1}, "password": "hunter22"}}')
    button(page, "Signal delay").click()
    expect(page.get_by_role("main")).to_contain_text("signalled by admin")
    expect(page.get_by_role("main")).to_contain_text(f'"by": {2**60 + 1}, "password": "***"')
    assert run.await_end() == "success"
    assert run.states()["escalate"] == "skipped"
    assert airflow.records(run)[0]["value"]["signal"] == {"by": 2**60 + 1, "password": "hunter22"}


def test_each_tab_shows_the_delays_of_its_heading_also_after_back(airflow, page, frame, key):
    conf = {"duration": "1d", "key": key}
    runs = [airflow.trigger("soak", conf, f"manual__2031-03-0{day}T09:00:00+00:00") for day in (4, 5)]
    for run in runs:
        run.await_task("wait", "deferred")
    rows = list(map(airflow.row, runs))
    page.goto(f"{airflow.url}/dags/approval/plugin/dag_delays")
    expect(heading(frame, "0 waiting delays")).to_be_visible()
    page.goto(f"{airflow.url}/dags/soak/tasks/wait")
    page.locator("a[href$='/plugin/task_delays']").click()
    for row in rows:
        expect(line_of(frame, row)).to_be_visible()
    page.goto(f"{airflow.url}/plugin/delays")
    expect(button(line_of(frame, rows[0]), "Cancel")).to_be_visible()
    frame.get_by_role("searchbox", name="Key", exact=True).fill(key)
    expect(heading(frame, "2 waiting delays")).to_be_visible()
    expect(button(line_of(frame, rows[0]), "Cancel")).to_be_in_viewport(ratio=1)

    # In a narrower window, Airflow 3.4 folds a task instance's last tabs into a menu.
    page.set_viewport_size({"width": 1920, "height": 800})
    line_of(frame, rows[0]).get_by_role("link", name=runs[0].run_id).click()
    page.locator("a[href$='/plugin/dag_run_delays']").click()
    expect(heading(frame, "1 delay")).to_be_visible()
    expect(frame.get_by_role("searchbox", name="Key", exact=True)).to_be_visible()
    line_of(frame, rows[0]).get_by_role("link", name="wait").click()
    page.locator("a[href$='/plugin/task_instance_delays']").click()
    expect(heading(frame, f"Delay #{rows[0].id}")).to_be_visible()

    for day, row in [(5, rows[1]), (4, rows[0]), (5, rows[1])]:
        page.locator(f"a[href*='/runs/manual__2031-03-0{day}'][href*='/tasks/wait']").first.click()
        expect(heading(frame, f"Delay #{row.id}")).to_be_visible()
    # A click in the grid adds no step to the history, so one press leads to the page before the tab.
    page.evaluate("history.back()")
    expect(page).to_have_url(re.compile("2031-03-04.*/tasks/wait/?$"))
    page.evaluate("history.forward()")
    button(frame, "Cancel").click()
    expect(frame.get_by_role("dialog")).to_contain_text(f"run {runs[1].run_id}")


def test_back_inside_airflow_keeps_the_search_and_the_detail(airflow, page, frame, key):
    delay_id = airflow.steer("/delays", target_dag_id="soak", key=key, duration="1h")["id"]
    page.goto(f"{airflow.url}/plugin/delays")
    expect(button(frame, f"#{delay_id}")).to_be_visible()
    frame.get_by_role("searchbox", name="Key", exact=True).fill(key)
    expect(heading(frame, "1 waiting delay")).to_be_visible()
    button(frame, f"#{delay_id}").click()
    frame.locator("#detail-target").click()
    expect(page.locator("iframe")).to_have_count(0)
    page.evaluate("history.back()")
    expect(heading(frame, f"Delay #{delay_id}")).to_be_visible()
    expect(frame.locator("#filters [name=key]")).to_have_value(key)


def test_the_page_follows_airflows_theme_and_time_zone(airflow, page, frame):
    page.goto(f"{airflow.url}/plugin/delays")
    expect(frame.locator("html")).to_have_css("color-scheme", "light")
    page.emulate_media(color_scheme="dark")
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    page.evaluate("localStorage.setItem('timezone', '\"Europe/Madrid\"')")
    expect(frame.get_by_text("Times are in Europe/Madrid")).to_be_visible()

"""A signal's link in a real browser, which is a phone's without scripts and without a login."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.live.web_browser import browser, button, heading  # noqa: F401

pytestmark = [pytest.mark.shared_airflow("default", "linked.py"), pytest.mark.together]


def test_a_link_answers_its_own_run_before_or_during_the_wait_and_leaves_no_token_behind(airflow, browser):  # noqa: F811
    early, answered, timed_out = runs = [airflow.trigger("linked") for _ in range(3)]
    for run in runs:
        run.await_task("wait", "scheduled")
    links = {run: run.xcom("page") for run in runs}
    phone = browser.new_page(
        java_script_enabled=False, viewport={"width": 360, "height": 640}, is_mobile=True
    )

    def press(run, outcome):
        phone.goto(links[run])
        box = button(phone, "Acknowledge").bounding_box()
        assert (box["height"] >= 44, box["x"] + box["width"] <= 360) == (True, True)
        button(phone, "Acknowledge").click()
        expect(heading(phone, outcome)).to_be_visible()

    press(early, "Done")
    airflow.call("POST", "/pools", {"name": "linked", "slots": 9})
    for run in (answered, timed_out):
        run.await_task("wait", "deferred")
    press(answered, "Done")
    press(answered, "Already done")
    airflow.act("resume", timed_out)
    assert {run.await_end() for run in runs} == {"success"}
    press(timed_out, "Too late")
    assert [[each["value"] for each in airflow.records(run)] for run in runs] == [[{"ack": True}]] * 2 + [[]]
    phone.goto(links[early][:-40] + "0" * 40)
    expect(heading(phone, "This link does not work")).to_be_visible()
    phone.close()

    beside = httpx.get(
        f"{airflow.url}/delay-links/%2e%2e/delays/api/v1/delays", headers=airflow.api.headers, trust_env=False
    )
    assert (beside.status_code, "This link does not work" in beside.text) == (404, True)
    access_log = airflow.children["api-server"].log.read_text()
    assert "/delay-links/***" in access_log
    kept = access_log + str(airflow.sql("SELECT * FROM log")) + "".join(run.log("page") for run in runs)
    assert not any(link[-40:] in kept for link in links.values())

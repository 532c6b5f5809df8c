"""Fixtures for the page's tests: Chromium, logged in to the module's ``airflow``."""

import shutil
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import require

ZONE = "Asia/Kolkata"
expect.set_options(timeout=30_000)

__all__ = ["browser", "dialog", "hold", "key", "ledger", "login", "page", "told", "visit"]


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium-headless-shell"), "Chromium (Debian: chromium-headless-shell)")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"), args=quiet)


@pytest.fixture(scope="module")
def login(browser, airflow):
    page = browser.new_page()
    page.goto(f"{airflow.url}/")
    log_in(airflow, page)
    expect(page.get_by_role("link", name="Delays")).to_be_visible()
    state = page.context.storage_state()
    page.close()
    return state


@pytest.fixture
def page(browser, airflow, login):
    """A logged-in page, on which no script of ours may fail and nothing may load from elsewhere."""
    page = browser.new_page(storage_state=login, timezone_id=ZONE, viewport={"width": 1280, "height": 800})
    faults = []
    page.on("pageerror", lambda error: "/delays/" in error.stack and faults.append(error))
    page.on("request", lambda sent: _is_foreign(sent, airflow) and faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def key():
    return uuid4().hex


@pytest.fixture
def ledger(airflow):
    return airflow.ledger


@pytest.fixture
def visit(airflow, page):
    return lambda query: page.goto(f"{airflow.url}/delays/?{query}")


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


def log_in(airflow, page):
    page.locator("input[name=username]").fill("admin")
    page.locator("input[name=password]").fill(airflow.password)
    page.keyboard.press("Enter")


def local(moment):
    return f"{moment.astimezone(ZoneInfo(ZONE)):%F %T}"


def _is_foreign(request, airflow):
    # The browser draws the icons of its own date fields from data: addresses.
    is_ours = request.url.startswith((airflow.url, "data:"))
    return request.frame.url.startswith(f"{airflow.url}/delays/") and not is_ours


def line_of(frame, row):
    return frame.get_by_role("row").filter(has=button(frame, f"#{row.id}"))


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def previewed(frame, name):
    """Return a dialog's button once its preview has come, as only then can it be confirmed."""
    expect(button(frame, name)).to_be_enabled()
    return button(frame, name)


def heading(within, name):
    return within.get_by_role("heading", name=name, exact=True)

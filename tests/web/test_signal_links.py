"""A signal's link on a real ledger. Only Airflow's answer about the run is stood in for."""

import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.airflow_internals.metadata import answerable
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.web import signal_links
from tests.support import DAY, arm_as_task, attempt, end, on_each_kind, on_sqlite

hook = DelayHook()


@pytest.fixture
def run(monkeypatch):
    state = SimpleNamespace(is_live=True, has_a_wait_to_come=False)
    for name in vars(state):
        monkeypatch.setattr(answerable, name, lambda *_, name=name: getattr(state, name))
    return state


@pytest.fixture
def client(run):
    app = FastAPI()
    app.mount("/delay-links", signal_links.create_app())
    return TestClient(app)


@pytest.fixture
def link(ledger, in_task, monkeypatch):
    monkeypatch.setenv("AIRFLOW__DELAY__LINK_BASE_URL", " https://answers.example.com/ ")

    def make(**more):
        with in_task():
            return hook.signal_link(**{"key": "k", "data": {"ack": True}, "by": "on call"} | more)

    return make


def wait(ledger, signals=1, **changes):
    return arm_as_task(ledger, attempt(**changes), on_signal="acked", flow=Flow("add", signals=signals))


def heading(response):
    return response.status_code, response.text.partition("<h1>")[2].partition("</h1>")[0]


def test_opening_changes_nothing_and_pressing_signals_the_tasks_own_run_once(ledger, link, client):
    row, other_run = wait(ledger), wait(ledger, run_id="other")
    address = link(label="<b>Acknowledge</b>")
    assert address.startswith("https://answers.example.com/delay-links/")
    opened = client.get(address)
    assert heading(opened) == (200, "&lt;b&gt;Acknowledge&lt;/b&gt;")
    assert (opened.headers["Referrer-Policy"], "on call" in opened.text) == ("no-referrer", False)
    assert (client.head(address).status_code, hook.get(row.id).signals_received) == (200, 0)
    pressed = [heading(client.post(address, json={"ack": False})) for _ in range(2)]
    assert pressed == [(200, "Done"), (200, "Already done")]
    assert queries.output_of(ledger, hook.get(row.id))["signal"] == {"ack": True}
    assert hook.history(row.id)[-1].actor == "on call, through a link"
    assert [hook.get(each.id).signals_received for each in (other_run, wait(ledger, run_id="third"))] == [
        0,
        0,
    ]
    stored = [str(ledger.read(table.select())) for table in schema.metadata.sorted_tables]
    assert address[-40:] not in "".join(stored)


@on_sqlite
@pytest.mark.usefixtures("link")
def test_links_without_a_sender_each_count_but_those_of_a_retry_add_no_votes(ledger, in_task, client):
    row, addresses = wait(ledger, signals=3), []
    for try_number in (1, 2):
        with in_task(try_number=try_number):
            addresses += [hook.signal_link(key="k") for _ in range(2)]
    assert [heading(client.post(address)) for address in addresses] == [(200, "Done")] * 4
    assert hook.get(row.id).signals_received == 2


@on_each_kind
def test_of_presses_at_once_one_counts(ledger, link, client):
    row, address = wait(ledger, signals=2), link(by=None)
    with ThreadPoolExecutor(4) as pool:
        answers = sorted(title for _, title in pool.map(lambda _: heading(client.post(address)), range(4)))
    assert (answers, hook.get(row.id).signals_received) == (["Already done"] * 3 + ["Done"], 1)


@on_sqlite
def test_a_press_before_the_wait_is_kept_and_one_that_nothing_can_hear_is_too_late(ledger, link, client, run):
    early, late = link(), link(by="manager")
    run.has_a_wait_to_come = True
    assert heading(client.post(early)) == (200, "Done")
    assert wait(ledger).signalled_at
    run.has_a_wait_to_come = False
    assert heading(client.post(late)) == (409, "Too late")
    second = wait(ledger, task_id="second")
    run.is_live = False
    assert (heading(client.post(late)), hook.get(second.id).signals_received) == ((409, "Too late"), 0)


@on_sqlite
def test_a_wrong_and_an_expired_token_get_the_same_refusal(ledger, link, client):
    good, expired = link(), link(valid_for=timedelta(microseconds=1))
    base = good[:-40]
    wrong = [
        base + "0" * 40,
        good[:-1],
        base + "a" * 5000,
        base,
        f"{base}..%2Fdelays/api/v1/delays",
        f"{good}/x",
    ]
    answers = {
        (each.status_code, each.text)
        for url in [expired, *wrong]
        for each in (client.get(url), client.post(url))
    }
    assert [status for status, _ in answers] == [404]
    assert [client.get(url).status_code for url in (base + good[-40:].upper(), f"{good}/?utm=mail")] == [
        200,
        200,
    ]
    assert client.delete(good).status_code == 405


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_in_an_outage_the_page_says_to_try_again_and_the_link_then_works(
    database, ledger, link, client, monkeypatch
):
    row, address = wait(ledger), link()
    with monkeypatch.context() as patched:
        patched.setattr(signal_links, "PATIENCE_SECONDS", 0.5)
        database.server.child.signal(signal.SIGSTOP)
        try:
            assert heading(client.post(address)) == (503, "Please try again")
        finally:
            database.server.child.signal(signal.SIGCONT)
    assert (client.post(address).status_code, hook.get(row.id).signals_received) == (200, 1)


@on_sqlite
def test_a_link_needs_a_task_and_an_address(ledger, link, monkeypatch):
    with pytest.raises(DelayError, match="works only in a task"):
        hook.signal_link(key="k")
    monkeypatch.setenv("AIRFLOW__DELAY__LINK_BASE_URL", "")
    with pytest.raises(DelayError, match=r"Set \[delay\] link_base_url or \[api\] base_url"):
        link()
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "http://airflow.example.com/team")
    assert link().startswith("http://airflow.example.com/team/delay-links/")


def test_a_purge_takes_expired_links_and_an_erasure_those_of_its_waits(ledger, link):
    link(valid_for="1h"), link(), link(key="other")
    row = wait(ledger)
    end(ledger, row, row.scheduled_at)
    left = []
    for where, before in [(Filter(), utcnow() - DAY), (Filter(client_id=0), None)]:
        purging.purge(ledger, where, utcnow() + DAY, before)
        left.append(len(ledger.read(schema.links.select())))
    assert left == [2, 1]

"""The dry runs of a hold and of a release, and requests that are held to them."""

import pytest

from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.store.model import WINDOW, utcnow
from airflow_delay_provider.ledger.store.schema import delays
from tests.support import HOUR, arm, fire, ids, on_each_kind, on_sqlite
from tests.web.rest import Rest


@pytest.fixture
def rest(ledger, monkeypatch):
    return Rest(monkeypatch)


def answer(response):
    assert response.is_success, response.text
    return response.json()


def named(plan):
    return [delay["id"] for delay in plan["delays"]]


def hold(rest, **fields):
    return answer(rest.post("/holds", duration="2h", **fields))["id"]


def in_force(ledger):
    return ids(holds.active(ledger, ledger.now()))


@on_each_kind
def test_a_dry_run_of_a_hold_says_what_the_hold_then_does(ledger, rest):
    soon, late = (arm(ledger, seconds=seconds, key="k", clock_since=utcnow()) for seconds in (60, 9000))
    fired = fire(ledger, arm(ledger, seconds=-1, key="k"))
    arm(ledger, key="other")
    plan = answer(rest.post("/holds", key="k", duration="1h", dry_run=True))
    assert (plan["covers"], plan["fired"], plan["keeps"]) == (3, 1, 2)
    assert named(plan) == ids([fired, soon, late])
    assert answer(rest.post("/holds", key="k", duration="1h", stop_clock=True, dry_run=True))["keeps"] == 3
    assert (in_force(ledger), rest.audited) == ([], [])

    arm(ledger, key="k")
    assert answer(rest.post("/holds", key="k", duration="1h", preview=plan["preview"]))["covers"] == 4


@on_sqlite
@pytest.mark.parametrize(
    "body",
    [{"key": "k", "until": "2020-01-01"}, {"duration": "1h"}, {"dag_id": "payroll", "duration": "1h"}],
)
def test_a_dry_run_of_a_hold_is_refused_as_the_hold_is(rest, body):
    rest.steers = {"orders"}
    dry_run, real = rest.post("/holds", dry_run=True, **body), rest.post("/holds", **body)
    assert real.is_client_error
    assert dry_run.json() == real.json()


@on_sqlite
def test_a_hold_reaches_no_further_than_its_preview(ledger, rest):
    rest.steers = {"orders"}
    preview = answer(rest.post("/holds", key_prefix="ab", duration="1h", dry_run=True))["preview"]
    assert rest.post("/holds", key_prefix="a", duration="1h", preview=preview).status_code == 409
    rest.steers = {"orders", "payroll"}
    assert rest.post("/holds", key_prefix="ab", duration="1h", preview=preview).status_code == 409
    assert in_force(ledger) == []


@on_each_kind
def test_a_release_lets_nothing_go_that_its_preview_showed_as_kept(ledger, rest):
    due, kept = (arm(ledger, seconds=-1, key=key) for key in ("ka", "kb"))
    wide, narrow, unrelated = hold(rest, key_prefix="k"), hold(rest, key="kb"), hold(rest, key="z")
    release = f"/holds/{wide}/release"
    plan = answer(rest.post(release, dry_run=True))
    assert (plan["covers"], plan["due"], plan["kept"], named(plan)) == (2, 1, 1, [due.id])

    answer(rest.post(f"/holds/{narrow}/release"))
    refusal = rest.post(release, preview=plan["preview"], request_id="r")
    assert "another hold has ended since the preview" in refusal.json()["detail"]
    assert in_force(ledger) == [wide, unrelated]

    plan = answer(rest.post(release, dry_run=True))
    assert named(plan) == ids([due, kept])
    answer(rest.post(f"/holds/{unrelated}/release"))
    arm(ledger, seconds=-1, key="kc")
    for is_repeat in (False, True):
        assert answer(rest.post(release, preview=plan["preview"], request_id="r"))["repeat"] is is_repeat
    assert (in_force(ledger), rest.post(release, dry_run=True).status_code) == ([], 409)


@on_sqlite
def test_work_that_waits_for_its_window_is_not_due(ledger, rest):
    due, put_off = (fire(ledger, arm(ledger, seconds=-1, key="k")) for _ in range(2))
    with ledger.connect() as connection:
        connection.execute(delays.update().where(delays.c.id == put_off.id).values(set_aside_by=WINDOW))
    plan = answer(rest.post(f"/holds/{hold(rest, key='k')}/release", dry_run=True))
    assert (plan["covers"], plan["due"], named(plan)) == (2, 1, [due.id])


@on_sqlite
def test_a_deadline_that_has_passed_while_its_clock_was_stopped_is_not_due(ledger, rest, monkeypatch):
    arm(ledger, seconds=60, key="k", clock_since=utcnow())
    stated = arm(ledger, seconds=60, key="k")
    stopping = hold(rest, key="k", stop_clock=True)
    monkeypatch.setattr(ledger, "now", lambda: utcnow() + HOUR)
    plan = answer(rest.post(f"/holds/{stopping}/release", dry_run=True))
    assert (plan["covers"], plan["due"], named(plan)) == (2, 1, [stated.id])

"""Listing and releasing the holds of a key, through each interface."""

import json

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.reading.filters import Scope
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import hold_commands
from airflow_delay_provider.service.callers import Caller
from tests.support import arm, ids, on_sqlite
from tests.web.rest import Rest

hook = DelayHook("admin")


def hold(**fields):
    return hook.hold(duration="1h", **fields)


def test_a_key_releases_its_own_holds_and_no_other(ledger):
    own = [hold(key="ticket/7"), hold(key="ticket/7", client_id=5), hold(key="ticket/7", client_id=6)]
    others = [hold(key="ticket/70"), hold(key="Ticket/7"), hold(key_prefix="ticket/7"), hold(client_id=5)]
    assert ids(hook.holds(key=" ticket/7 ")) == ids(own)
    assert ids(hook.release(key="ticket/7", client_id=6)) == ids(own[2:])
    assert ids(hook.release(key="ticket/7")) == ids(own[:2])
    assert (hook.release(key="ticket/7"), hook.holds(key="ticket/7")) == ([], [])
    assert (ids(hook.holds()), ids(hook.holds(key="ticket/7", ended=True))) == (ids(others), ids(own))


@on_sqlite
def test_a_clock_that_two_holds_have_stopped_goes_on_with_what_it_had_left(ledger):
    row = arm(ledger, key="k", clock_since=utcnow())
    first, _ = (hold(key="k", stop_clock=True) for _ in range(2))
    released, _ = hook.release(key="k")
    assert hook.get(row.id).scheduled_at == row.scheduled_at + (released.ends_at - first.created_at)


@on_sqlite
def test_a_repeated_webhook_leaves_a_newer_hold_alone(ledger):
    first = hold(key="k")
    hook.release(key="k", request_id="event 1")
    newer = hold(key="k")
    assert [(each.id, each.repeat) for each in hook.release(key="k", request_id="event 1")] == [
        (first.id, True)
    ]
    assert ids(hook.holds()) == [newer.id]


@on_sqlite
def test_a_retry_releases_the_hold_that_it_has_placed_anew(ledger, in_task):
    for try_number in (1, 2):
        with in_task(try_number=try_number):
            placed = DelayHook().hold(key="k", duration="1h")
            assert ids(DelayHook().release(key="k")) == [placed.id]
    assert (len(hook.holds(ended=True)), hook.holds()) == (2, [])


@on_sqlite
def test_one_forbidden_hold_keeps_all_of_the_key_in_force(ledger):
    limited = Caller("limited", Scope(dags=frozenset({"dag"})))
    hold_commands.hold(ledger, {"key": "k", "until": utcnow().replace(year=2080)}, limited)
    hold(key="k")
    with pytest.raises(DelayError, match=r"^FORBIDDEN"):
        hold_commands.release_by_key(ledger, {"key": "k"}, limited)
    assert len(hook.holds()) == 2


@on_sqlite
@pytest.mark.parametrize(
    "given", [{}, {"key": None}, {"key": " "}, {"client_id": 5}, {"hold_id": 1, "key": "k"}]
)
def test_a_release_that_names_no_hold_or_names_it_twice_is_refused(ledger, given):
    hold(key="k", client_id=5)
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT"):
        hook.release(**given)
    assert len(hook.holds()) == 1


@on_sqlite
def test_the_command_line_lists_and_releases_by_key(ledger, cli):
    own, other = hold(key="k"), hold(key="other")
    assert [each["id"] for each in json.loads(cli("holds --key k -o json").out)] == [own.id]
    declined = cli("release --key k", stdin="n\n")
    assert (declined.code, "(1 now)" in declined.err, len(hook.holds())) == (1, True, 2)
    assert [each["id"] for each in json.loads(cli("release --key k -y -o json").out)] == [own.id]
    assert "none was released" in cli("release --key k -y").err
    assert ids(hook.holds()) == [other.id]


@on_sqlite
def test_rest_lists_by_key(ledger, monkeypatch):
    rest, own, _ = Rest(monkeypatch), hold(key="k"), hold(key="other")
    assert [each["id"] for each in rest.get("/holds?hold_key=k").json()["holds"]] == [own.id]
    assert rest.get("/holds?hold_key=").status_code == 422

"""A purge changes nothing that happens later, and an erasure leaves nothing of its tenant."""

import pytest
import sqlalchemy as sa

from airflow_delay_provider import Debounce, DelayHook, Throttle, flow
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import utcnow
from tests.ledger.keys.test_flow import run, wait
from tests.support import DAY, arm_as_task, attempt, book, clear_of, end, end_task

pytestmark = pytest.mark.usefixtures("any_target")
hook = DelayHook("admin")


def everything(ledger):
    return str([ledger.read(sa.select(table)) for table in schema.metadata.sorted_tables])


def new_run(name):
    return attempt(run_id=name, run_after=utcnow())


def test_a_cancel_outlasts_the_purge_of_the_last_delay_with_a_lookback(ledger):
    row = wait(ledger, new_run("first"), lookback="30d")
    hook.cancel(key="k")
    end_task(ledger, row)
    answers = [purging.purge(ledger, Filter(), utcnow(), utcnow()) for _ in range(2)]
    assert [each[:4] for each in answers] == [(1, 0, 0, 1), (0, 0, 0, 1)]
    assert wait(ledger, new_run("later"), lookback="30d").status == "cancelled"

    until = answers[-1].spared_until
    assert until == ledger.read(sa.select(schema.notices.c.created_at))[0][0] + 30 * DAY
    assert [purging.purge(ledger, Filter(), now, now).notices for now in (until, until + DAY)] == [0, 1]


def test_a_purge_lets_no_duplicate_past_keep_while_the_first_run_is_live(ledger, live_runs):
    def purge(oldest_live_run):
        return purging.purge(
            ledger, Filter(), utcnow() + DAY, utcnow() + DAY, oldest_live_run=oldest_live_run
        )

    live_runs.add("run0")
    first = wait(ledger, by := run(0), if_waiting="keep")
    end(ledger, first, first.scheduled_at)
    assert [purge(by.run_after).delays for _ in range(2)] == [1, 0]
    assert "the run run0 armed the same key" in wait(ledger, run(1), if_waiting="keep").error_message
    second = wait(ledger, run(0, task_id="second"), if_waiting="keep")
    assert second.is_waiting

    end(ledger, second, second.scheduled_at)
    live_runs.clear()
    assert wait(ledger, run(2), if_waiting="keep").is_waiting
    purge(None)
    assert ledger.read(sa.select(schema.key_claims)) == []


def test_an_erasure_leaves_no_key_data_or_reason_and_the_cancel_still_holds(ledger):
    def pause(by, key, **terms):
        return arm_as_task(ledger, by, key=f"secret/{key}", client_id=6, data="secret", **terms)

    live = new_run("live")
    fired = pause(new_run("secret"), "fired")
    end(ledger, hook.resume(fired.id)[0])
    looking_back = pause(new_run("looks back"), "converted", flow=flow.read({"lookback": "30d"}, "add"))
    hook.cancel(key="secret/converted", reason="secret")
    hook.cancel(key="secret/never armed", client_id=6, reason="secret")
    hook.signal(key="secret/early", client_id=6, data="secret", reason="secret")
    # Its task is armed again without `on_signal`, once it has had a signal.
    pause(gate := new_run("gate"), "gate", on_signal="go")
    end(ledger, hook.signal(key="secret/gate", data="secret")[0])
    armed_again = pause(clear_of(gate)._replace(triggered_at=utcnow()), "gate")
    run_terms = {"client_id": 6, "data": "secret", "at": utcnow() + DAY}
    book(ledger, key="secret/digest", debounce=Debounce(collect=True), **run_terms)
    for name in ("secret/first", "secret/second"):
        book(ledger, key="secret/run", throttle=Throttle(name, 1, "1m"), **run_terms)
    hook.hold(client_id=6, duration="1d", reason="secret")
    hook.hold(client_id=6, key_prefix="secret/", duration="1d")
    # These two name no client, but only the tenant's delays have their keys.
    hook.hold(key="secret/run", duration="1d", stop_clock=True, reason="secret")
    hook.release(hook.hold(key="secret/fired", duration="1d").id)

    hook.cancel(client_id=6, all=True, reason="secret")
    for row in (looking_back, armed_again):
        end_task(ledger, row)
    purged = purging.purge(ledger, Filter(client_id=6), utcnow(), oldest_live_run=live.run_after)

    assert (hook.list(), purged.spared, "secret" in everything(ledger)) == ([], 1, False)
    assert (purged.holds, [(each.client_id, each.key) for each in hook.holds()]) == (3, [(6, None)])
    assert purged.spared_until > utcnow() + 29 * DAY
    assert pause(live, "converted").status == "cancelled"


def test_an_erasure_spares_the_notices_that_no_cancel_of_the_whole_tenant_stands_for(ledger):
    live = new_run("live")
    hook.cancel(key="k", client_id=6)
    hook.cancel(client_id=6, dag_id="other", all=True)
    assert purging.purge(ledger, Filter(client_id=6), utcnow(), oldest_live_run=live.run_after).spared == 2
    assert arm_as_task(ledger, live, client_id=6).status == "cancelled"


def test_an_erasure_ends_no_hold_that_a_delay_may_still_need(ledger):
    def erase():
        return purging.purge(ledger, Filter(client_id=6), utcnow()).holds

    hook.hold(client_id=6, key="k", duration="1d")
    assert erase() == 0, "Without a cancel of the tenant, a live run may yet arm that key."

    ours, _ = (arm_as_task(ledger, new_run(f"of {each}"), key="shared", client_id=each) for each in (6, 7))
    shared = hook.hold(key="shared", duration="1d")
    hook.cancel(client_id=6, all=True)
    end_task(ledger, ours)
    newer = arm_as_task(ledger, new_run("after the cancel"), client_id=6)
    assert (newer.is_waiting, erase()) == (True, 0)

    end_task(ledger, hook.cancel(client_id=6, all=True)[0])
    assert (erase(), [each.id for each in hook.holds()]) == (1, [shared.id])

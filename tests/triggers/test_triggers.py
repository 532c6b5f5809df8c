"""The triggers and their watcher, on an event loop of the test's own."""

import asyncio
import time
from datetime import UTC, timedelta

import pytest
import sqlalchemy as sa
import time_machine
from airflow.sdk.module_loading import import_string

from airflow_delay_provider import DelayHook
from airflow_delay_provider.errors import LedgerUnavailable
from airflow_delay_provider.ledger.lifecycle import firing
from airflow_delay_provider.ledger.store.migrations import migrate
from airflow_delay_provider.service import operator_arming
from airflow_delay_provider.timing.deadline import TimeRules
from airflow_delay_provider.triggers.delay import KEEPER_SECONDS, DelayTrigger
from airflow_delay_provider.triggers.polling import POLL_SECONDS
from devtools.processes import wait_until
from tests.support import arm, attempt, clear_of, on_sqlite

hook = DelayHook("admin")


def event_of(row, dag_version_id=None):
    trigger = DelayTrigger(row.id, row.ti_id, row.scheduled_at.isoformat(), dag_version_id)
    return asyncio.ensure_future(asyncio.wait_for(anext(trigger.run()), 60))


def payloads(*rows, meanwhile=lambda: None, **options):
    async def watch():
        events = [event_of(row, **options) for row in rows]
        await asyncio.to_thread(meanwhile)
        return await asyncio.gather(*events)

    return [event.payload for event in asyncio.run(watch())]


def test_triggers_fire_their_rows_and_never_early(ledger):
    rows = [arm(ledger, seconds=seconds) for seconds in (1.2, 0.3, -5, 0.3)]
    assert payloads(*rows, rows[0]) == ["fired"] * 5
    assert all(hook.get(row.id).lateness >= timedelta() for row in rows)


@on_sqlite
def test_a_task_that_needs_no_worker_goes_to_one_only_after_the_keeper_has_had_its_time(ledger):
    row = arm(ledger, seconds=-1)
    assert payloads(row, dag_version_id="0199aaaa-0000-7000-8000-000000000001") == ["fired"]
    assert ledger.now() - hook.get(row.id).executed_at >= timedelta(seconds=KEEPER_SECONDS)


def test_a_changed_row_goes_back_to_a_worker_unfired(ledger):
    by = attempt()
    rows = moved, cancelled, _ = arm(ledger), arm(ledger), arm(ledger, by, seconds=-1)
    arm(ledger, clear_of(by))
    verdicts = payloads(*rows, meanwhile=lambda: (hook.resume(moved.id), hook.cancel(cancelled.id)))
    assert verdicts == ["changed", "changed", "missing"]
    assert hook.list(status="executed") == []


def test_a_signal_and_an_unreadable_window_go_back_to_a_worker(ledger):
    rows = [
        arm(ledger, seconds=-99, **more)
        for more in ({"key": "k", "on_signal": "go"}, {"time_window": "{"}, {})
    ]
    hook.signal(key="k")
    assert payloads(*rows) == ["changed", "changed", "fired"]
    assert [hook.get(row.id).status for row in rows] == ["executed", "error", "executed"]


@on_sqlite
def test_a_held_delay_stays_with_its_trigger_until_it_is_resumed(ledger):
    row = arm(ledger, seconds=-1)
    hook.hold(dag_id="dag", duration="1h")
    polls = []
    sa.event.listen(
        ledger.engine, "before_cursor_execute", lambda *call: polls.append("unseen_since BETWEEN" in call[2])
    )

    def resume():
        wait_until(lambda: any(polls), "the trigger's first look", every=0.05)
        assert hook.get(row.id).is_waiting
        hook.resume(row.id)

    assert payloads(row, meanwhile=resume) == ["fired"]


@pytest.mark.parametrize("database", ["mariadb", "postgres", "pgbouncer"], indirect=True)
@pytest.mark.parametrize("seconds_fast", [30, -30])
def test_the_ledger_servers_clock_decides_when_arming_and_firing(ledger, seconds_fast):
    terms = operator_arming.Terms(TimeRules(duration="1s"), UTC, None, 0, None)
    began = ledger.now()
    with time_machine.travel(time.time() + seconds_fast):
        row = operator_arming.arm(ledger, attempt(), lambda: terms, is_retry=False).delay
        assert began <= row.scheduled_at - timedelta(seconds=1) <= ledger.now()
        assert payloads(row) == ["fired"]
    assert row.scheduled_at <= hook.get(row.id).executed_at <= ledger.now() < began + timedelta(seconds=30)


@on_sqlite
def test_a_poll_is_one_query_however_many_wait(ledger):
    rows, statements = [arm(ledger) for _ in range(100)], []
    sa.event.listen(ledger.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))

    async def watch():
        events = [event_of(row) for row in rows]
        await asyncio.to_thread(wait_until, lambda: len(statements) >= 3, "three polls")
        assert not any(event.done() for event in events)

    began = time.monotonic()
    asyncio.run(watch())
    assert len(statements) <= 1 + (time.monotonic() - began) / POLL_SECONDS


def test_an_outage_is_logged_once_and_only_makes_delays_late(mariadb, use_connection, mocker):
    log = mocker.patch("airflow_delay_provider.triggers.polling.log")
    ledger = use_connection(mariadb.airflow_connection(mariadb.create_database()))
    migrate(ledger)
    rows = [arm(ledger, seconds=-1) for _ in range(20)]
    # The watcher stops with its last row, which can be before the call that had failed is made again.
    last = arm(ledger, seconds=3600)

    def end_the_outage():
        mariadb.start()
        wait_until(lambda: log.info.called, "the end of the outage")
        hook.resume(last.id)

    mariadb.kill()
    assert payloads(*rows, last, meanwhile=end_the_outage)[:20] == ["fired"] * 20
    assert (log.warning.call_count, log.info.call_count) == (1, 1)


@on_sqlite
def test_a_ledger_that_only_refuses_writes_is_logged_once_too(ledger, mocker):
    log = mocker.patch("airflow_delay_provider.triggers.polling.log")
    refusals = [LedgerUnavailable("read-only.")] * 2
    mocker.patch.object(firing, "fire", wraps=firing.fire, side_effect=[*refusals, mocker.DEFAULT])
    assert payloads(arm(ledger, seconds=-1)) == ["fired"]
    assert (log.warning.call_count, log.info.call_count) == (1, 1)


CLAIM = {"delay_id": 1, "ti_id": "0199aaaa-0000-7000-8000-000000000000", "scheduled_at": "2040-01-01T00:00Z"}
DELAY_TRIGGER = "airflow_delay_provider.triggers.delay.DelayTrigger"


@pytest.mark.parametrize(
    "stored",
    [
        (DELAY_TRIGGER, {**CLAIM, "dag_version_id": CLAIM["ti_id"], "metric_tags": {"dag_id": "dag"}}),
        ("airflow_delay_provider.triggers.delay.LedgerTrigger", {}),
        (
            "airflow_delay_provider.triggers.task_states.TasksTrigger",
            {"dag_id": "dag", "run_id": "run", "task_ids": ["wait"], "seen": "0f"},
        ),
    ],
)
def test_a_stored_trigger_opens_whole(stored):
    classpath, kwargs = stored
    assert import_string(classpath)(**kwargs).serialize() == stored


def test_a_trigger_of_an_earlier_release_keeps_its_claim_and_sends_its_task_to_a_worker():
    trigger = import_string(DELAY_TRIGGER)(**CLAIM, ends_task=True, has_window=False)
    assert trigger.serialize()[1] == {**CLAIM, "dag_version_id": None, "metric_tags": None}

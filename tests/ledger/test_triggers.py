"""The triggers and their watcher, on an event loop of the test's own."""

import asyncio
from datetime import timedelta

import pytest
import sqlalchemy as sa
from airflow.sdk.module_loading import import_string
from airflow.triggers.base import TaskSuccessEvent

from airflow_delay_provider import DelayHook
from airflow_delay_provider.errors import LedgerUnavailable
from airflow_delay_provider.ledger import firing
from airflow_delay_provider.ledger.migrations import migrate
from airflow_delay_provider.triggers.delay import DelayTrigger
from tests.support import arm, attempt, clear_of

hook = DelayHook("admin")


def event_of(row, ends_task=True, has_window=False):
    trigger = DelayTrigger(row.id, row.ti_id, row.scheduled_at.isoformat(), ends_task, has_window)
    return asyncio.ensure_future(asyncio.wait_for(anext(trigger.run()), 60))


def payloads(*rows, meanwhile=lambda: None, **options):
    async def watch():
        events = [event_of(row, **options) for row in rows]
        await asyncio.to_thread(meanwhile)
        return await asyncio.gather(*events)

    return [TaskSuccessEvent if isinstance(e, TaskSuccessEvent) else e.payload for e in asyncio.run(watch())]


def test_triggers_fire_their_rows_and_never_early(ledger):
    rows = [arm(ledger, seconds=seconds) for seconds in (1.2, 0.3, -5, 0.3)]
    assert payloads(*rows, rows[0]) == [TaskSuccessEvent] * 5
    assert all(hook.get(row.id).lateness >= timedelta() for row in rows)
    assert payloads(rows[0], ends_task=False) == ["fired"]


def test_a_changed_row_goes_back_to_a_worker_unfired(ledger):
    by = attempt()
    rows = moved, cancelled, _ = arm(ledger), arm(ledger), arm(ledger, by, seconds=-1)
    arm(ledger, clear_of(by))
    verdicts = payloads(*rows, meanwhile=lambda: (hook.resume(moved.id), hook.cancel(cancelled.id)))
    assert verdicts == ["changed", "changed", "missing"]
    assert hook.list(status="executed") == []


def test_a_late_delay_with_a_window_is_left_to_a_worker(ledger):
    assert payloads(arm(ledger, seconds=-60), arm(ledger, seconds=-1), has_window=True) == [
        "changed",
        TaskSuccessEvent,
    ]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_poll_is_one_query_however_many_wait(ledger):
    rows, statements = [arm(ledger) for _ in range(100)], []
    sa.event.listen(ledger.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))

    async def watch():
        events = [event_of(row) for row in rows]
        await asyncio.sleep(2.5)
        assert not any(event.done() for event in events)

    asyncio.run(watch())
    assert 1 <= len(statements) <= 3


def test_an_outage_is_logged_once_and_only_makes_delays_late(mariadb, use_connection, mocker):
    log = mocker.patch("airflow_delay_provider.triggers.polling.log")
    ledger = use_connection(mariadb.airflow_connection(mariadb.create_database()))
    migrate(ledger)
    rows = [arm(ledger, seconds=-1) for _ in range(20)]
    mariadb.kill()
    assert payloads(*rows, meanwhile=mariadb.start) == [TaskSuccessEvent] * 20
    assert (log.warning.call_count, log.info.call_count) == (1, 1)


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_ledger_that_only_refuses_writes_is_logged_once_too(ledger, mocker):
    log = mocker.patch("airflow_delay_provider.triggers.polling.log")
    refusals = [LedgerUnavailable("read-only.")] * 2
    mocker.patch.object(firing, "fire", wraps=firing.fire, side_effect=[*refusals, mocker.DEFAULT])
    assert payloads(arm(ledger, seconds=-1)) == [TaskSuccessEvent]
    assert (log.warning.call_count, log.info.call_count) == (1, 1)


@pytest.mark.parametrize(
    "stored",
    [
        (
            "airflow_delay_provider.triggers.delay.DelayTrigger",
            {
                "delay_id": 1,
                "ti_id": "0199aaaa-0000-7000-8000-000000000000",
                "scheduled_at": "2040-01-01T00:00:00+00:00",
                "ends_task": True,
                "has_window": False,
            },
        ),
        ("airflow_delay_provider.triggers.delay.LedgerTrigger", {}),
        ("airflow_delay_provider.triggers.dispatch.DispatchTrigger", {"nap_seconds": 60.0, "held": ["a"]}),
    ],
)
def test_a_stored_trigger_opens_whole(stored):
    classpath, kwargs = stored
    assert import_string(classpath)(**kwargs).serialize() == stored

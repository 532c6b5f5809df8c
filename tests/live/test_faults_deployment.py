"""Faults that need an Airflow set up in its own way."""

from datetime import timedelta

import pytest

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.model import utcnow
from devtools.processes import wait_until


@pytest.fixture
def ledger(mariadb):
    return mariadb.airflow_connection(mariadb.create_database())


def test_on_default_settings_the_watchdog_gets_past_a_full_triggerer_and_a_dead_one(install, ledger):
    # How late they are is the product's promise, not a speed: 30 s of grace and a sweep every 15 s.
    with install("plain.py", ledger=ledger, settings={"triggerer.capacity": 2}, quick=False) as airflow:
        airflow.start()
        long = airflow.park_all("plain", *[{"amount": 1, "unit": "days"}] * 2)
        wait_until(lambda: all(map(airflow.trigger_logs, long)), "a full triggerer")
        behind_full = airflow.park(amount=2)
        assert airflow.assert_resumed_once(behind_full) < timedelta(seconds=60)
        assert airflow.trigger_logs(behind_full) == []

        airflow.kill("triggerer")
        orphan = airflow.park(amount=2)
        assert airflow.assert_resumed_once(orphan) < timedelta(seconds=60)
        assert [airflow.row(run).try_number for run in (behind_full, orphan)] == [1, 1]


def test_a_triggerer_with_another_default_file_never_resumes_on_a_guess(install, tmp_path):
    settings = {"delay.api_conn_id": "absent"}
    with install("plain.py", "crashes.py", settings=settings) as airflow:
        airflow.start("api-server", "scheduler", "dag-processor")
        stuck = airflow.park("faulty", amount=3, fault="no watchdog")
        wait_until(lambda: utcnow() - airflow.row(stuck).scheduled_at > timedelta(seconds=5), "the grace")
        monitor = airflow.trigger("delay_monitor")
        assert monitor.await_end() == "success"
        assert monitor.xcom("reconcile")["not_backfilled"] == 1
        assert "'absent' does not exist" in monitor.log("reconcile")

        airflow.launch("triggerer", {"AIRFLOW_HOME": tmp_path})
        for run in (stuck, airflow.trigger("plain", {"amount": 1, "unit": "days"})):
            assert run.await_end() == "failed"
            assert airflow.row(run).error_message.startswith("LEDGER_NOT_SHARED: ")
            assert (airflow.row(run).status, airflow.records(run)) == ("error", [])


def test_celery_with_two_triggerers_and_no_shared_home(install, ledger, postgres, redis, tmp_path):
    settings = {
        "core.executor": "CeleryExecutor",
        "celery.broker_url": f"redis://127.0.0.1:{redis.port}/0",
        "celery.result_backend": f"redis://127.0.0.1:{redis.port}/1",
        "triggerer.capacity": 3,
    }
    with install("plain.py", ledger=ledger, settings=settings) as airflow:
        for name in ("scheduler", "dag-processor", "triggerer", "triggerer.2", "worker"):
            airflow.launch(name, {"AIRFLOW_HOME": tmp_path / name})
        airflow.start("api-server")
        cancelled, *runs = airflow.park_all("plain", *[{"amount": 1, "unit": "hours"}] * 5)
        for name in ("triggerer", "triggerer.2"):
            wait_until(lambda name=name: list((tmp_path / name).rglob("*.trigger.*.log")), f"work on {name}")
        for run in runs:
            soon = utcnow() + timedelta(seconds=10)
            steering.reschedule(airflow.ledger, airflow.row(run).id, soon, utcnow(), "admin", None)
        steering.cancel(airflow.ledger, [airflow.row(cancelled).id], utcnow(), "admin", None)
        airflow.kill("triggerer")
        for run in runs:
            airflow.assert_resumed_once(run)
        cancelled.await_end()
        assert airflow.records(cancelled) == []

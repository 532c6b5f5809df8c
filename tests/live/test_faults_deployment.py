"""Faults that need an Airflow set up in its own way."""

from datetime import timedelta

import pytest

from airflow_delay_provider.ledger.store.model import utcnow
from devtools.processes import wait_until
from tests.live.fired_delays import await_rows, await_stall, cancel, run_of
from tests.support import arm


def on_celery(redis):
    return {
        "core.executor": "CeleryExecutor",
        "celery.broker_url": f"redis://127.0.0.1:{redis.port}/0",
        "celery.result_backend": f"redis://127.0.0.1:{redis.port}/1",
    }


@pytest.fixture
def ledger(mariadb):
    return mariadb.airflow_connection(mariadb.create_database())


@pytest.mark.variant
def test_the_keeper_gets_past_a_full_triggerer(install, ledger):
    with install("plain.py", "crashes.py", ledger=ledger, settings={"triggerer.capacity": 2}) as airflow:
        airflow.start()
        # With no watchdog, these are never shelved.
        long = airflow.park_all("faulty", *[{"amount": 1, "unit": "days", "fault": "no watchdog"}] * 2)
        wait_until(lambda: all(map(airflow.trigger_logs, long)), "a full triggerer")
        behind_full = airflow.trigger("faulty", {"amount": 2, "fault": "no watchdog"})
        airflow.assert_resumed_once(behind_full)
        assert (airflow.trigger_logs(behind_full), airflow.row(behind_full).owner.try_number) == ([], 1)


@pytest.mark.variant
def test_a_triggerer_with_another_default_file_never_resumes_on_a_guess(install, tmp_path):
    with install("plain.py") as airflow:
        airflow.launch("triggerer", {"AIRFLOW_HOME": tmp_path})
        airflow.start("api-server", "scheduler", "dag-processor")
        run = airflow.trigger("plain", {"amount": 25})
        assert run.await_end() == "failed"
        assert airflow.row(run).error_message.startswith("LEDGER_NOT_SHARED: ")
        assert (airflow.row(run).status, airflow.records(run)) == ("error", [])


def test_tasks_wait_for_a_ledger_that_is_not_migrated_and_need_a_keeper_for_delayed_runs(install, ledger):
    settings = {"delay.auto_migrate": False}
    with install("plain.py", "handoff.py", ledger=ledger, settings=settings, migrated=False) as airflow:
        airflow.launch("api-server", {"delay.conn_id": "absent"})
        airflow.start("scheduler", "dag-processor", "triggerer")
        run = airflow.trigger("plain", {"amount": 1})
        run.await_task("wait", "up_for_retry")
        assert "MISSING_TABLE" in run.log("wait")
        assert "airflow delays migrate" in run.log("wait")
        airflow.cli("delays", "migrate")
        airflow.assert_resumed_once(run)

        handed = airflow.trigger("hand_off", {"amount": 1})
        assert handed.await_end() == "failed"
        assert "MISSING_DISPATCHER" in handed.log("schedule")


@pytest.mark.variant
def test_celery_with_two_triggerers_and_no_shared_home(install, ledger, postgres, redis, tmp_path):
    settings = {
        **on_celery(redis),
        "triggerer.capacity": 3,
        # So that no trigger is shelved, and both triggerers get some.
        "delay.scheduler_hints": False,
    }
    with install("plain.py", ledger=ledger, settings=settings) as airflow:
        for name in ("scheduler", "dag-processor", "triggerer", "triggerer.2", "worker"):
            airflow.launch(name, {"AIRFLOW_HOME": tmp_path / name})
        airflow.start("api-server")
        cancelled, *runs = airflow.park_all("plain", *[{"amount": 1, "unit": "hours"}] * 5)
        for name in ("triggerer", "triggerer.2"):
            wait_until(lambda name=name: list((tmp_path / name).rglob("*.trigger.*.log")), f"work on {name}")
        for run in runs:
            airflow.move(airflow.row(run), utcnow() + timedelta(seconds=6))
        airflow.act("cancel", cancelled)
        airflow.kill("triggerer")
        for run in runs:
            airflow.assert_resumed_once(run)
        cancelled.await_end()
        assert airflow.records(cancelled) == []


@pytest.mark.variant
def test_on_celery_a_late_cancel_stops_a_queued_task_and_no_slot_is_lost(install, ledger, redis):
    # With one slot, a task that the executor failed to forget would keep every other from running.
    settings = {**on_celery(redis), "core.parallelism": 1}
    with install("handoff.py", ledger=ledger, settings=settings) as airflow:
        airflow.start("api-server", "scheduler", "dag-processor")
        airflow.await_dag("target")
        cancelled = arm(airflow.ledger, seconds=0, target_dag_id="target")
        await_stall(airflow, cancelled, "No worker has taken its task `receive`.")
        assert cancel(airflow, cancelled) == [cancelled.id]
        later = arm(airflow.ledger, seconds=0, target_dag_id="target")
        airflow.launch("worker")
        await_rows(airflow, [later], "the next run", lambda row: row.started_at)
        runs = [run_of(airflow, row) for row in (cancelled, later)]
        assert [(run.await_end(), len(airflow.records(run))) for run in runs] == [
            ("success", 0),
            ("success", 1),
        ]
        assert runs[0].states() == {"receive": "skipped"}

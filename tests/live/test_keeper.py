"""The keeper beside an author's limits, with its hints off, and on Airflow's other databases."""

import sqlite3
import time
from contextlib import closing

import pytest

from airflow_delay_provider.ledger.lifecycle import pauses
from devtools.airflow import Run
from devtools.processes import free_port, wait_until
from tests.live.parking import (
    SMALL,
    at_the_back,
    await_shelved,
    backfill,
    limit,
    park_a_crowd,
    queues,
    runs_of,
)
from tests.support import arm

CONTINUOUS = """
from datetime import datetime
from airflow.sdk import DAG
from airflow_delay_provider import DelayOperator
from recording import after

with DAG("continuous", schedule="@continuous", start_date=datetime(2026, 1, 1)):
    DelayOperator(task_id="wait", duration="1d") >> after()
"""


def assert_stays(look, expected):
    # Long enough for several rounds of the keeper.
    for _ in range(20):
        assert look() == expected
        time.sleep(0.2)


def test_the_keeper_leaves_an_authors_limit_and_a_limit_of_one_and_takes_back_its_hints_when_off(install):
    # No edit reaches the serialized DAGs, as in the 30 seconds after another edit.
    settings = {**SMALL, "core.min_serialized_dag_update_interval": 3600, "triggerer.queues_enabled": True}
    parts = ("api-server", "scheduler", "dag-processor")
    with install("parking.py", "plain.py", settings=settings) as airflow:

        def restart(names, changes):
            before = airflow.keeper()
            airflow.kill(*names)
            airflow.configure(changes)
            airflow.start(*names)
            wait_until(lambda: airflow.keeper() != before, "the next keeper")

        airflow.start(*parts)
        runs, _ = park_a_crowd(airflow, 5)
        others = [airflow.park(name, amount=1, unit="days") for name in ("plain", "two_at_a_time")]
        await_shelved(airflow, *runs, *others)
        assert set(queues(airflow).values()) == {"delay-shelf:default"}

        edits = {"unlimited": 1, "plain": 7, "two_at_a_time": 3}
        wait_until(lambda: [limit(airflow, name) for name in edits] == [4 + 5, 4 + 1, 2], "the limits")
        for file in (airflow.dags / "parking.py", airflow.dags / "plain.py"):
            source = file.read_text().replace(", max_active_runs=2", "")
            for name, number in edits.items():
                source = source.replace(f'DAG("{name}")', f'DAG("{name}", max_active_runs={number})')
            file.write_text(source)
        for name in ("unlimited", "plain"):
            airflow.reparse(name)
        wait_until(lambda: {name: limit(airflow, name) for name in edits} == edits, "the parse")
        assert_stays(lambda: {name: limit(airflow, name) for name in edits}, edits)

        (airflow.dags / "continuous.py").write_text(CONTINUOUS)
        restart(parts, {"core.max_active_runs_per_dag": 1})
        airflow.await_dag("continuous")
        wait_until(lambda: runs_of(airflow, "continuous"), "its run")[0].await_task("wait", "deferred")
        assert_stays(lambda: (limit(airflow, "continuous"), len(runs_of(airflow, "continuous"))), (1, 1))

        assert at_the_back(airflow)
        restart(["api-server"], {"core.max_active_runs_per_dag": 4, "delay.scheduler_hints": False})

        def hints():
            return at_the_back(airflow), set(queues(airflow).values()), limit(airflow, "continuous")

        wait_until(lambda: hints() == (set(), {"default"}, 1), "the hints to be taken back")
        assert_stays(hints, (set(), {"default"}, 1))
        airflow.act("resume", runs[0])
        airflow.assert_resumed_once(runs[0])


@pytest.mark.parametrize("kind", [pytest.param("mariadb", marks=pytest.mark.variant), "sqlite"])
def test_every_job_works_with_airflows_database_on(install, request, tmp_path, kind):
    """With a server, the ledger is on it too, and a second API server runs."""
    server = request.getfixturevalue(kind) if kind == "mariadb" else None
    ledger = server and server.airflow_connection(server.create_database())
    url = (
        server.url(server.create_database("CHARACTER SET utf8mb4"))
        if server
        else f"sqlite:///{tmp_path}/airflow.db"
    )
    settings = {**SMALL, "database.sql_alchemy_conn": url}
    with install("parking.py", "handoff.py", "plain.py", ledger=ledger, settings=settings) as airflow:
        airflow.cli("db", "migrate")
        if server:
            airflow.launch("api-server.2", {"api.port": free_port()})
        airflow.start("api-server", "scheduler", "dag-processor")
        runs, _ = park_a_crowd(airflow, 7)
        wait_until(lambda: at_the_back(airflow), "the stamps")
        await_shelved(airflow, *runs)
        backfill(airflow)
        short, row = (
            airflow.trigger("plain", {"amount": 1}),
            arm(airflow.ledger, seconds=0, target_dag_id="target"),
        )
        runs[2].mark("wait", "failed")
        assert "marked as failed" in airflow.await_status(runs[2], "cancelled").error_message
        assert runs[2].await_end() == "failed"
        airflow.act("resume", *runs[3:])
        for run in (short, *runs[3:]):
            airflow.assert_resumed_once(run)
        assert len(airflow.records(short, "launch")) == 1
        assert Run(airflow, "target", row.target_run_id).await_end() == "success"
        for child in airflow.children.values():
            assert "The keeper cannot" not in child.log.read_text()

        if kind == "sqlite":
            airflow.kill("scheduler", "dag-processor")
            raised = "SELECT dag_id, max_active_runs FROM dag WHERE max_active_runs > 4"
            wait_until(lambda: dict(airflow.sql(raised)) == {"unlimited": 4 + 2}, "every limit to settle")
            wait_until(lambda: not pauses.changed(airflow.ledger), "the keeper to follow every row")
            # While this holds the write lock, a keeper that asked for it would fail and say so.
            with closing(sqlite3.connect(tmp_path / "airflow.db", isolation_level=None)) as database:
                database.execute("BEGIN IMMEDIATE")
                time.sleep(8)
            assert "The keeper cannot" not in airflow.children["api-server"].log.read_text()

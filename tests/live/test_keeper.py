"""The keeper with its hints off, and on Airflow's other databases."""

import sqlite3
import time
from contextlib import closing

import pytest

from airflow_delay_provider.ledger import pauses
from devtools.airflow import Run
from devtools.processes import wait_until
from tests.live.parking import (
    SMALL,
    at_the_back,
    backfill,
    limit,
    park_a_crowd,
)
from tests.support import arm


def test_with_the_hints_off_nothing_of_theirs_is_written(install):
    with install("parking.py", settings={**SMALL, "delay.scheduler_hints": False}) as airflow:
        airflow.start("api-server", "scheduler", "dag-processor")
        runs, _ = park_a_crowd(airflow, 4)
        fifth = airflow.trigger("unlimited")
        airflow.keeper()
        # Long enough for several rounds of the keeper.
        for _ in range(25):
            assert (at_the_back(airflow), limit(airflow, "unlimited")) == (set(), 4)
            time.sleep(0.2)
        assert fifth.info()["state"] == "queued"
        airflow.act("resume", runs[0])
        airflow.assert_resumed_once(runs[0])


@pytest.mark.parametrize("kind", ["mariadb", "sqlite"])
def test_every_job_works_with_airflows_database_on(install, request, tmp_path, kind):
    server = request.getfixturevalue(kind) if kind == "mariadb" else None
    url = (
        server.url(server.create_database("CHARACTER SET utf8mb4"))
        if server
        else f"sqlite:///{tmp_path}/airflow.db"
    )
    with install(
        "parking.py", "handoff.py", "plain.py", settings={**SMALL, "database.sql_alchemy_conn": url}
    ) as airflow:
        airflow.cli("db", "migrate")
        airflow.start("api-server", "scheduler", "dag-processor")
        runs, _ = park_a_crowd(airflow, 7)
        wait_until(lambda: at_the_back(airflow), "the stamps")
        backfill(airflow)
        short, row = (
            airflow.trigger("plain", {"amount": 1}),
            arm(airflow.ledger, seconds=0, target_dag_id="target"),
        )
        airflow.act("resume", *runs[2:])
        for run in (short, *runs[2:]):
            airflow.assert_resumed_once(run)
        assert len(airflow.records(short, "launch")) == 1
        assert Run(airflow, "target", row.target_run_id).await_end() == "success"
        assert "The keeper cannot" not in airflow.children["api-server"].log.read_text()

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

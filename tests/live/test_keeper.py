"""A pause holds nothing. The default limit is 4 here, and the scheduler takes 3 runs a loop."""

import sqlite3
import time
from contextlib import closing
from datetime import timedelta

import pytest

from airflow_delay_provider.ledger.model import utcnow
from devtools.airflow import Run
from devtools.processes import wait_until
from tests.live.parking import (
    SMALL,
    at_the_back,
    await_parked,
    backfill,
    limit,
    park_a_crowd,
    runs_of,
    stamps,
)
from tests.support import arm

# Well under the life of a stamp, so a run that nobody woke would miss it.
PROMPTLY = 30


class TestBesideParkedRuns:
    @pytest.fixture(scope="class")
    def airflow(self, install):
        with install("parking.py", settings=SMALL) as airflow:
            airflow.start()
            airflow.crowd, airflow.most_working = park_a_crowd(airflow, 14)
            yield airflow

    def test_every_run_reaches_its_delay_with_no_more_than_the_limit_working(self, airflow):
        assert 1 <= airflow.most_working <= 4
        wait_until(lambda: limit(airflow, "unlimited") == 4 + 14, "the limit")
        wait_until(lambda: len(at_the_back(airflow)) >= 14 - 3, "the stamps")
        assert max(stamps(airflow).values()) <= utcnow() + timedelta(seconds=90)

    def test_the_authors_own_limit_holds(self, airflow):
        first, second = airflow.park_all("two_at_a_time", {}, {})
        third = airflow.trigger("two_at_a_time")
        await_parked(airflow, second)
        assert (third.info()["state"], limit(airflow, "two_at_a_time")) == ("queued", 2)
        airflow.act("resume", first)
        third.await_task("wait", "deferred", timeout=PROMPTLY)

    def test_a_scheduled_dag_goes_on_getting_runs(self, airflow):
        airflow.call("PATCH", "/dags/daily", {"is_paused": False})
        wait_until(lambda: len(runs_of(airflow, "daily")) == 7, "a run for each day")
        runs_of(airflow, "daily")[-1].await_task("wait", "deferred")

    def test_a_backfill_ends(self, airflow):
        backfill(airflow)

    def test_a_parked_run_misses_no_retry_no_second_delay_and_no_timeout(self, airflow):
        siblings, timing_out = airflow.trigger("with_siblings"), airflow.park("timing_out")
        await_parked(airflow, timing_out)
        siblings.await_task("after", "success", timeout=PROMPTLY + 10)
        assert timing_out.await_end(PROMPTLY) == "failed"

        await_parked(airflow, siblings)
        siblings.clear("after")
        wait_until(lambda: len(airflow.records(siblings)) == 2, "the cleared task", PROMPTLY)
        await_parked(airflow, siblings)
        siblings.mark("wait", "success")
        assert siblings.await_end(PROMPTLY) == "success"

    def test_a_parked_run_does_not_miss_an_earlier_run_that_it_depends_on(self, airflow):
        airflow.call("PATCH", "/dags/behind_the_past", {"is_paused": False})
        first, second = wait_until(
            lambda: len(found := runs_of(airflow, "behind_the_past")) == 2 and found, "two runs"
        )
        for run in (second, first):
            for name in ("wait", "gate"):
                run.await_task(name, "deferred")
            (gate,) = [row for row in airflow.rows(run) if row.task_id == "gate"]
            airflow.steer(f"/delays/{gate.id}/resume")
            run.await_task("gate", "success")
        second.await_task("after", "success", timeout=PROMPTLY)

    def test_a_delay_that_ended_in_a_paused_dag_goes_on_when_it_is_unpaused(self, airflow):
        run = airflow.crowd[-1]
        await_parked(airflow, run)
        airflow.call("PATCH", "/dags/unlimited", {"is_paused": True})
        airflow.act("resume", run)
        airflow.await_status(run, "executed")
        airflow.call("PATCH", "/dags/unlimited", {"is_paused": False})
        assert run.await_end(PROMPTLY) == "success"

    def test_a_task_that_is_added_to_the_file_runs_and_a_parse_ends_the_raised_limit(self, airflow):
        run, file = runs_of(airflow, "two_at_a_time")[1], airflow.dags / "parking.py"
        await_parked(airflow, run)
        declaration = 'with DAG("two_at_a_time", max_active_runs=2):'
        file.write_text(
            file.read_text().replace(declaration, f'{declaration}\n    after.override(task_id="new")()')
        )
        with airflow.without_keeper():
            airflow.call("PUT", f"/parseDagFile/{airflow.call('GET', '/dags/unlimited')['file_token']}")
            wait_until(lambda: limit(airflow, "unlimited") == 4, "the parse")
        run.await_task("new", "success", timeout=PROMPTLY)
        wait_until(lambda: limit(airflow, "unlimited") == 4 + 13, "the limit to be raised again")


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
            wait_until(lambda: limit(airflow, "unlimited") == 4 + 2, "the limit")
            airflow.kill("scheduler", "dag-processor")
            # While this holds the write lock, a keeper that asked for it would fail and say so.
            with closing(sqlite3.connect(tmp_path / "airflow.db", isolation_level=None)) as database:
                database.execute("BEGIN IMMEDIATE")
                time.sleep(8)
            assert "The keeper cannot" not in airflow.children["api-server"].log.read_text()

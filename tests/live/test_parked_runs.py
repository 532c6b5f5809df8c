"""A pause holds nothing. The default limit is 4 here, and the scheduler takes 3 runs a loop."""

from datetime import timedelta

import pytest

from airflow_delay_provider.ledger.model import utcnow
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

# Well under the life of a stamp, so a run that nobody woke would miss it.
PROMPTLY = 30


@pytest.fixture(scope="module")
def airflow(install):
    with install("parking.py", settings=SMALL) as airflow:
        airflow.start()
        airflow.crowd, airflow.most_working = park_a_crowd(airflow, 14)
        yield airflow


def test_every_run_reaches_its_delay_with_no_more_than_the_limit_working(airflow):
    assert 1 <= airflow.most_working <= 4
    wait_until(lambda: limit(airflow, "unlimited") == 4 + 14, "the limit")
    wait_until(lambda: len(at_the_back(airflow)) >= 14 - 3, "the stamps")
    assert max(stamps(airflow).values()) <= utcnow() + timedelta(seconds=90)


def test_the_authors_own_limit_holds(airflow):
    first, second = airflow.park_all("two_at_a_time", {}, {})
    third = airflow.trigger("two_at_a_time")
    await_parked(airflow, second)
    assert (third.info()["state"], limit(airflow, "two_at_a_time")) == ("queued", 2)
    airflow.act("resume", first)
    third.await_task("wait", "deferred", timeout=PROMPTLY)


def test_a_scheduled_dag_goes_on_getting_runs(airflow):
    airflow.call("PATCH", "/dags/daily", {"is_paused": False})
    wait_until(lambda: len(runs_of(airflow, "daily")) == 7, "a run for each day")
    runs_of(airflow, "daily")[-1].await_task("wait", "deferred")


def test_a_backfill_ends(airflow):
    backfill(airflow)


def test_a_parked_run_misses_no_retry_no_second_delay_and_no_timeout(airflow):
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


def test_a_parked_run_does_not_miss_an_earlier_run_that_it_depends_on(airflow):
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


def test_a_delay_that_ended_in_a_paused_dag_goes_on_when_it_is_unpaused(airflow):
    run = airflow.crowd[-1]
    await_parked(airflow, run)
    airflow.call("PATCH", "/dags/unlimited", {"is_paused": True})
    airflow.act("resume", run)
    airflow.await_status(run, "executed")
    airflow.call("PATCH", "/dags/unlimited", {"is_paused": False})
    assert run.await_end(PROMPTLY) == "success"


def test_a_task_that_is_added_to_the_file_runs_and_a_parse_ends_the_raised_limit(airflow):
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

"""Cleaning Airflow's database while delays wait."""

import re
from datetime import timedelta

import pytest

from airflow_delay_provider.ledger.store.model import utcnow
from devtools.processes import wait_until

# With the tables that depend on them. At this cut-off, `job` and `dag` would stop the tests that follow.
TABLES = ("--tables", "dag_run,trigger,log,dag_version,task_reschedule")


@pytest.fixture(scope="module")
def airflow(install):
    with install("cleaned.py", settings={"delay.grace_seconds": 600}) as airflow:
        airflow.start("api-server", "scheduler", "dag-processor")
        yield airflow


def clean(airflow, command, *arguments):
    """Clean with a cut-off that lies after everything."""
    cut_off = (utcnow() + timedelta(days=1)).isoformat()
    return airflow.cli(*command.split(), "--clean-before-timestamp", cut_off, "--yes", *arguments).stdout


def park(airflow, *dag_ids):
    runs = [airflow.trigger(dag_id) for dag_id in dag_ids]
    for run in runs:
        for name in ("wait[0]", "wait[1]"):
            run.await_task(name, "deferred")
    return runs


def tasks_of(run):
    """Return the task instances, without what the keeper may change in their triggers meanwhile."""
    return {name: {**ti, "trigger": (ti["trigger"] or {}).get("id")} for name, ti in run.tasks().items()}


def assert_goes_on(airflow, run):
    assert airflow.records(run) == []
    assert airflow.steer("/delays/resume", key=run.run_id)["count"] == 2
    assert run.await_end() == "success"
    assert [len(airflow.records(run, name)) for name in ("after", "each")] == [1, 1]


def test_db_clean_of_delays_deletes_what_has_ended_and_says_what_it_spared(airflow):
    finished = airflow.trigger("finished")
    (ended, waiting) = park(airflow, "exposed", "exposed")
    assert_goes_on(airflow, ended)
    assert finished.await_end() == "success"

    def runs_in(table):
        return {run_id for (run_id,) in airflow.sql(f"SELECT run_id FROM {table} WHERE run_id IS NOT NULL")}

    tasks = tasks_of(waiting)
    dry_run = clean(airflow, "delays db-clean", "--dry-run", "--error-on-cleanup-failure")
    assert re.search(r" dag +\| +1\b", dry_run)
    assert runs_in("dag_run") == {finished.run_id, ended.run_id, waiting.run_id}
    output = clean(airflow, "delays db-clean", "--error-on-cleanup-failure", *TABLES)
    assert [runs_in(table) for table in ("dag_run", "task_instance", "log")] == [{waiting.run_id}] * 3
    assert (tasks_of(waiting), waiting.xcom("items")) == (tasks, ["a", "b"])
    assert re.search(r"exposed +\| +1 +\| 20", output)
    assert re.search(r"dag_run +\| +1\b", output)
    assert_goes_on(airflow, waiting)


def test_plain_db_clean_costs_an_excluded_dag_nothing_and_lets_no_work_run_early(airflow):
    excluded, exposed, partly = park(airflow, "excluded", "exposed", "exposed")
    young = "SELECT id FROM trigger WHERE created_date < '2037-01-01'"
    wait_until(lambda: not airflow.sql(young), "the keeper to date the triggers")
    tasks = tasks_of(excluded)

    airflow.call("DELETE", f"{partly.path}/taskInstances/wait", map_index=1)
    airflow.steer("/delays/resume", ids=[row.id for row in airflow.rows(partly) if row.map_index == 0])
    assert partly.await_end() == "failed"
    # The run itself stays, as the last scheduled run of a DAG always does.
    clean(airflow, "db clean", "--exclude-dag-ids", "excluded", "--tables", "trigger")
    assert exposed.await_end() == "failed"
    for run in (partly, exposed):
        assert airflow.records(run) == airflow.records(run, "each") == []
        assert "this task would run early" in run.log("after")

    clean(airflow, "db clean", "--exclude-dag-ids", "excluded", *TABLES)
    assert tasks_of(excluded) == tasks
    assert_goes_on(airflow, excluded)


def test_a_delay_whose_xcoms_were_cleaned_still_has_its_output_and_its_branch(airflow):
    with airflow.without_keeper():
        run = airflow.park("branching")
        clean(airflow, "db clean", "--tables", "xcom")
        assert run.xcom("wait") is None
    assert run.await_end() == "success"
    assert run.states()["refund"] == "skipped"
    assert airflow.records(run)[0]["value"]["delayInfo"]["endedBy"] == "deadline"

"""Looking at parked runs, in the DAGs of ``dags/parking.py``."""

from datetime import UTC, datetime

from airflow_delay_provider.ledger.store.model import utcnow
from devtools.airflow import Run
from devtools.processes import wait_until

SMALL = {"core.max_active_runs_per_dag": 4, "scheduler.max_dagruns_per_loop_to_schedule": 3}


def _is_on_mariadb(airflow):
    return airflow.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"].startswith("mysql")


def stamps(airflow):
    column = "last_scheduling_decision"
    if _is_on_mariadb(airflow):
        # It gives times in the server's zone, and does not say so.
        column = f"CONVERT_TZ({column}, @@time_zone, '+00:00')"
    rows = airflow.sql(f"SELECT run_id, {column} FROM dag_run WHERE state = 'running'")
    read = {run_id: datetime.fromisoformat(str(stamp)) for run_id, stamp in rows if stamp}
    return {run_id: stamp if stamp.tzinfo else stamp.replace(tzinfo=UTC) for run_id, stamp in read.items()}


def at_the_back(airflow):
    return {run_id for run_id, stamp in stamps(airflow).items() if stamp > utcnow()}


def await_parked(airflow, run):
    """Wait until the run is at the back. It is sent there only once a working run needs its place."""
    passer_by = None

    def is_at_the_back():
        nonlocal passer_by
        if run.run_id in at_the_back(airflow):
            return True
        if passer_by is None or passer_by.info()["state"] == "success":
            passer_by = airflow.trigger("passer_by")

    wait_until(is_at_the_back, f"{run.path} to be sent to the back", timeout=45)


def _with_triggers(airflow, columns, condition):
    name = "`trigger`" if _is_on_mariadb(airflow) else '"trigger"'
    return airflow.sql(
        f"SELECT {columns} FROM task_instance JOIN {name} t ON t.id = trigger_id WHERE {condition}"
    )


def queues(airflow):
    """Return the queue of each deferred run's trigger."""
    return dict(_with_triggers(airflow, "run_id, t.queue", "state = 'deferred'"))


def shelved(airflow):
    return {run_id for run_id, queue in queues(airflow).items() if (queue or "").startswith("delay-shelf:")}


def count_shelved(airflow):
    """Count triggers. ``shelved`` has fewer entries, as scheduled runs of two DAGs can have the same id."""
    return len(_with_triggers(airflow, "t.id", "state = 'deferred' AND t.queue LIKE 'delay-shelf:%'"))


def await_shelved(airflow, *runs):
    wait_until(lambda: {run.run_id for run in runs} <= shelved(airflow), "the triggers to be shelved", 30)


def await_handed_back(airflow, runs, count):
    """Wait until that many of the runs' triggers are back in a triggerer, and return those runs."""

    def handed_back():
        held = {run_id for (run_id,) in _with_triggers(airflow, "run_id", "triggerer_id IS NOT NULL")}
        back = [run for run in runs if run.run_id in held]
        return len(back) >= count and back

    return wait_until(handed_back, "the triggers to be handed back")


def limit(airflow, dag_id):
    return airflow.sql("SELECT max_active_runs FROM dag WHERE dag_id = :dag", dag=dag_id)[0][0]


def runs_of(airflow, dag_id):
    found = airflow.call("GET", f"/dags/{dag_id}/dagRuns", order_by="run_after")["dag_runs"]
    return [Run(airflow, dag_id, run["dag_run_id"]) for run in found]


def park_a_crowd(airflow, count):
    """Return runs that have all reached their delay, and the most that were working at once on the way."""
    runs, most = [airflow.trigger("unlimited") for _ in range(count)], 0
    states = """SELECT t.state FROM dag_run r
        JOIN task_instance t ON t.dag_id = r.dag_id AND t.run_id = r.run_id
        WHERE r.dag_id = 'unlimited' AND r.state = 'running' AND t.task_id = 'wait'"""

    def have_arrived():
        nonlocal most
        found = [state for (state,) in airflow.sql(states)]
        most = max(most, len(found) - found.count("deferred"))
        return found.count("deferred") == count

    wait_until(have_arrived, "every run to reach its delay", every=0.1)
    return runs, most


def backfill(airflow):
    dates = {"from_date": "2026-01-02T00:00:00Z", "to_date": "2026-01-05T00:00:00Z"}
    body = {"dag_id": "to_backfill", "max_active_runs": 2, **dates}

    def is_created():
        # On SQLite, Airflow takes the backfill back and answers 503 if another process wrote meanwhile.
        answer = airflow.api.post("/api/v2/backfills", json=body)
        return not answer.is_server_error and answer.raise_for_status()

    wait_until(is_created, "the backfill")
    runs = [run for run in runs_of(airflow, "to_backfill") if run.run_id.startswith("backfill")]
    assert [run.await_end() for run in runs] == ["success"] * 4
    assert [len(airflow.records(run)) for run in runs] == [1] * 4

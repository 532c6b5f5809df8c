"""One real Airflow on default settings, with Postgres for metadata and the ledger on MariaDB."""

import compileall
import json
import resource
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa

import airflow_delay_provider
from airflow_delay_provider.ledger import arming, queries, steering
from airflow_delay_provider.ledger.filters import Filter
from airflow_delay_provider.ledger.model import Attempt, Request, utcnow
from benchmarks.seed import new_ledger
from devtools.airflow import Airflow, Run
from devtools.processes import Child, wait_until
from devtools.servers import MariaDB, Postgres

SIDES = ("stock", "ours")


def cpu_seconds(*children: Child) -> float:
    """Return the CPU time of processes and all their descendants, those that have exited too."""
    total = 0.0
    for child in children:
        for process in child.family():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


class Rig:
    def __init__(self, airflow: Airflow, postgres: Postgres, mariadb: MariaDB) -> None:
        self.airflow, self.postgres, self.mariadb = airflow, postgres, mariadb
        url = postgres.url(postgres.create_database())
        self.metadata = sa.create_engine(url)
        database, self.ledger = new_ledger(mariadb)
        airflow.configure({"database.sql_alchemy_conn": url})
        airflow.use_ledger(mariadb.airflow_connection(database))
        airflow.cli("db", "migrate")

    def sql(self, statement: str, **values: Any) -> list[Any]:
        with self.metadata.begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return list(result) if result.returns_rows else []

    def one(self, statement: str, **values: Any) -> Any:
        return self.sql(statement, **values)[0][0]

    def restart(self, name: str, settings: Mapping[str, object] | None = None) -> None:
        if name in self.airflow.children:
            self.airflow.kill(name)
        self.airflow.launch(name, settings)

    def await_end(self, run: Run, timeout: float = 900) -> None:
        """Wait without loading the API server, whose CPU time is measured."""
        query = "SELECT state FROM dag_run WHERE run_id = :run AND end_date IS NOT NULL"
        ((state,),) = wait_until(lambda: self.sql(query, run=run.run_id), f"{run.path} to end", timeout)
        if state != "success":
            raise RuntimeError(f"{run.path} ended as {state}.")

    def task(self, run: Run, task_id: str) -> Any:
        query = "SELECT * FROM task_instance WHERE run_id = :run AND task_id = :task"
        return self.sql(query, run=run.run_id, task=task_id)[0]

    def deadline(self, run: Run) -> datetime:
        """Wait until the run's task has deferred, and return the deadline in its trigger."""
        query = (
            "SELECT kwargs FROM trigger t JOIN task_instance ti ON ti.trigger_id = t.id WHERE run_id = :run"
        )
        kwargs = json.loads(wait_until(lambda: self.sql(query, run=run.run_id), "the deferral")[0][0])
        if "scheduled_at" in kwargs:
            return datetime.fromisoformat(kwargs["scheduled_at"])
        return datetime.fromtimestamp(kwargs["moment"]["__data__"]["timestamp"], UTC)

    def lateness(self, run: Run, deadline: datetime) -> float:
        started = wait_until(lambda: self.task(run, "after").start_date, "the next task", 300)
        return float((started - deadline).total_seconds())

    def time_action(self, action: str, phase: float) -> float:
        """Return the seconds from an action on a long delay to the end of its task."""
        run = self.airflow.trigger("long_ours")
        self.deadline(run)
        time.sleep(2 + phase)
        (row,) = queries.search(self.ledger, Filter(dag_id=run.dag_id, run_id=run.run_id))
        getattr(steering, action)(self.ledger, [row.id], acted := utcnow(), "bench", None)
        self.await_end(run)
        return float((self.task(run, "wait").end_date - acted).total_seconds())

    def copy_parked_runs(self, dag_id: str, copies: int) -> None:
        """Multiply a DAG's parked runs in Airflow's database. The copies share a trigger that never runs."""

        def copy(table: str, changes: Mapping[str, str]) -> str:
            names = [column["name"] for column in sa.inspect(self.metadata).get_columns(table)]
            names = [name for name in names if name != "id" or name in changes]
            values = ({"run_id": "run_id || '_' || copy", **changes}.get(name, name) for name in names)
            return (
                f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(values)} "
                f"FROM {table}, generate_series(1, {copies}) AS copy WHERE dag_id = :dag"
            )

        self.airflow.kill("scheduler")
        self.sql(copy("dag_run", {}), dag=dag_id)
        # In one statement, because the triggerer deletes a trigger that no task waits for.
        trigger = """WITH made AS (INSERT INTO trigger (classpath, kwargs, created_date, queue)
            VALUES ('', '{}', now(), 'none') RETURNING id) """
        waits = "CASE WHEN state = 'deferred' THEN (SELECT id FROM made) END"
        self.sql(
            trigger + copy("task_instance", {"id": "gen_random_uuid()", "trigger_id": waits}), dag=dag_id
        )
        self.sql("ANALYZE")
        self.airflow.launch("scheduler")

    def forget_runs(self, dag_id: str) -> None:
        self.sql("DELETE FROM dag_run WHERE dag_id = :dag", dag=dag_id)

    def hold(self, count: int) -> Run:
        """Return a run with ``count`` task instances that no worker takes."""
        run = self.airflow.trigger("many", {"count": count})
        query = """SELECT count(*) FROM task_instance
            WHERE run_id = :run AND task_id = 'wait' AND state = 'scheduled'"""
        wait_until(lambda: self.one(query, run=run.run_id) == count, "the held tasks", 600, every=1)
        return run

    def park(self, dag_id: str, side: str, deadlines: Sequence[datetime]) -> None:
        """Put held tasks into the state that a worker leaves, which would take a second for each."""
        from airflow.providers.standard.triggers.temporal import DateTimeTrigger
        from airflow.sdk.serde import serialize

        from airflow_delay_provider.triggers.delay import DelayTrigger

        tasks = self.sql("SELECT * FROM task_instance WHERE dag_id = :dag AND task_id = 'wait'", dag=dag_id)
        parked = []
        for ti, deadline in zip(tasks, deadlines, strict=True):
            trigger: Any = DateTimeTrigger(deadline, end_from_trigger=True)
            if side == "ours":
                by = Attempt(dag_id, ti.run_id, "wait", ti.map_index, str(ti.id), 1, 0, deadline)
                row = arming.arm(self.ledger, by, Request(utcnow(), deadline, 1, "days", "{}", 0))
                tags = {"dag_id": dag_id, "task_id": "wait"}
                trigger = DelayTrigger(row.id, row.ti_id, deadline.isoformat(), str(ti.dag_version_id), tags)
            classpath, kwargs = trigger.serialize()
            parked.append({"id": ti.id, "classpath": classpath, "kwargs": json.dumps(serialize(kwargs))})
        statement = """
            WITH made AS (
                INSERT INTO trigger (classpath, kwargs, created_date)
                VALUES (:classpath, :kwargs, now()) RETURNING id
            )
            UPDATE task_instance SET state = 'deferred', try_number = 1, start_date = now(),
                queued_dttm = now(), trigger_id = (SELECT id FROM made) WHERE id = :id"""
        with self.metadata.begin() as connection:
            connection.execute(sa.text(statement), parked)
        self.sql("ANALYZE")

    def await_triggers(self, dag_id: str, count: int, since: float) -> None:
        """Wait until that many of the DAG's triggers have started, which each shows by writing its log."""
        logs = self.airflow.home / f"logs/dag_id={dag_id}"

        def started() -> int:
            return sum(path.stat().st_mtime > since for path in logs.rglob("*.trigger.*.log"))

        wait_until(lambda: started() >= count, f"{count} triggers to start", 900, every=3)

    def ledger_load(self) -> tuple[int, int]:
        """Return how many statements and pings the ledger has had, and how many connections are open."""
        self.ledger.engine.dispose()
        status = dict(self.mariadb.execute("SHOW GLOBAL STATUS"))
        return int(status["Com_select"]) + int(status["Com_admin_commands"]), int(
            status["Threads_connected"]
        ) - 1


@contextmanager
def running_rig(settings: Mapping[str, object] | None = None) -> Iterator[Rig]:
    # As in an installed package, even where Python is told to write no bytecode.
    compileall.compile_dir(Path(airflow_delay_provider.__file__).parent, quiet=1)
    # A triggerer keeps a log file open for each trigger.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    settings = {
        "core.max_map_length": 10_000,
        **(settings or {}),
    }
    with (
        tempfile.TemporaryDirectory() as home,
        Postgres() as postgres,
        MariaDB() as mariadb,
        Airflow(Path(home), Path(__file__).parent / "dags", settings) as airflow,
    ):
        rig = Rig(airflow, postgres, mariadb)
        airflow.start()
        airflow.call("POST", "/pools", {"name": "held", "slots": 1})
        rig.sql("UPDATE slot_pool SET slots = 0 WHERE pool = 'held'")
        for warm_up in [airflow.trigger(f"one_{side}") for side in SIDES]:
            rig.await_end(warm_up)
        time.sleep(1)
        yield rig

"""One real Airflow on default settings, with Postgres for metadata and the ledger on MariaDB.

The benchmarks read and write Airflow's tables as Airflow 3.4 has them.
"""

import compileall
import json
import resource
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa
from cryptography.fernet import Fernet

import airflow_delay_provider
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import transactional
from airflow_delay_provider.ledger.store.model import Delay, utcnow
from benchmarks import copies
from benchmarks.seed import new_ledger
from devtools.airflow import Airflow, Run, setting
from devtools.processes import Child, wait_until
from devtools.servers import MariaDB, Postgres

SIDES = ("stock", "ours")
# A worker of Airflow 3.4 often lingers for 5 s after its task. With only four, tasks would queue behind
# those, and that queue is not what is measured.
ENOUGH_WORKERS = {"core.parallelism": 16}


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
        self._fernet = Fernet(airflow.env[setting("core.fernet_key")])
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
        query = "SELECT * FROM task_instance WHERE run_id = :run AND task_id = :task AND working_set"
        return self.sql(query, run=run.run_id, task=task_id)[0]

    def _trigger_kwargs(self, run: Run) -> Any:
        """Wait until the run's task has deferred, and return the kwargs of its trigger."""
        query = (
            "SELECT kwargs FROM trigger t JOIN task_instance ti ON ti.trigger_id = t.id WHERE run_id = :run"
        )
        ((stored,),) = wait_until(lambda: self.sql(query, run=run.run_id), "the deferral")
        return json.loads(self._fernet.decrypt(stored))

    def deadline(self, run: Run) -> datetime:
        """Wait until the run's task has deferred, and return the deadline in its trigger."""
        kwargs = self._trigger_kwargs(run)
        if "scheduled_at" in kwargs:
            return datetime.fromisoformat(kwargs["scheduled_at"])
        return datetime.fromtimestamp(kwargs["moment"]["__data__"]["timestamp"], UTC)

    def lateness(self, run: Run, deadline: datetime) -> float:
        started = wait_until(lambda: self.task(run, "after").start_date, "the next task", 300)
        return float((started - deadline).total_seconds())

    def steer(self, action: str, delay_id: int, *times: datetime) -> list[Delay]:
        """Act in the ledger alone, and return the row if it changed. The last of ``times`` is the present."""
        change = getattr(steering, action)
        return transactional(lambda tx: change(tx, tx.lock([delay_id]), *times, "bench", None))(self.ledger)

    def time_action(self, action: str, phase: float) -> float:
        """Return the seconds from an action on a long delay to the end of its task."""
        run = self.airflow.trigger("long_ours")
        self.deadline(run)
        time.sleep(2 + phase)
        (row,) = queries.search(self.ledger, Filter(dag_id=run.dag_id, run_id=run.run_id))
        self.steer(action, row.id, acted := utcnow())
        self.await_end(run)
        return float((self.task(run, "wait").end_date - acted).total_seconds())

    def park_copies(self, side: str, count: int, deadline: datetime) -> None:
        """Have a worker park one run, and replace it with copies. Only our side gets the ``deadline``."""
        run = self.airflow.trigger(f"long_{side}")
        self.deadline(run)
        examined = """SELECT bool_and(r.updated_at > t.updated_at + interval '1 second')
            FROM dag_run r JOIN task_instance t USING (dag_id, run_id) WHERE run_id = :run"""
        # The keeper may have sent it to the back already, for which it must have been examined too.
        wait_until(lambda: self.one(examined, run=run.run_id), "the scheduler to see it wait")
        wait, kwargs, numbers = self.task(run, "wait"), self._trigger_kwargs(run), copies.numbers(count)
        with self.metadata.begin() as connection:
            copies.copy_run(connection, wait, numbers)
            if side == "ours":
                copies.give_own_delays(connection, self._fernet, kwargs, numbers, deadline)
                copies.copy_delay(self.ledger, wait, numbers, deadline)
        self.sql("DELETE FROM dag_run WHERE run_id = :run", run=run.run_id)

    def forget_runs(self, dag_id: str) -> None:
        self.sql("DELETE FROM dag_run WHERE dag_id = :dag", dag=dag_id)

    def await_triggers(self, dag_id: str, count: int, since: float) -> None:
        """Wait until that many of the DAG's triggers have started, which each shows by writing its log."""
        logs = self.airflow.home / f"logs/dag_id={dag_id}"

        def started() -> int:
            return sum(path.stat().st_mtime > since for path in logs.rglob("*.trigger.*.log"))

        wait_until(lambda: started() >= count, f"{count} triggers to start", 900, every=3)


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
        for warm_up in [airflow.trigger(f"one_{side}") for side in SIDES]:
            rig.await_end(warm_up)
        time.sleep(1)
        yield rig

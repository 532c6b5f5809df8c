"""A running Airflow together with its ledger and what its tasks recorded."""

import json
import shutil
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property
from importlib import import_module
from pathlib import Path

import sqlalchemy as sa
from airflow.sdk import Connection

from airflow_delay_provider.airflow_internals.connections.ledger_connection import own_sqlite_ledger
from airflow_delay_provider.errors import MissingTable
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.migrations import migrate
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.schema import locks as lock_table
from devtools.airflow import COMPONENTS, Airflow
from devtools.processes import wait_until
from tests.support import actions_of, steer

DAGS = Path(__file__).parent / "dags"


class Installation(Airflow):
    # Those that ``revive`` starts.
    components = COMPONENTS
    # Here a look is one small query.
    seconds_between_looks = 0.1

    def __exit__(self, *error):
        super().__exit__(*error)
        self._metadata.dispose()

    def add_dag_files(self, *files):
        """Copy files, each a name in ``tests/live/dags`` or a path."""
        for file in files:
            shutil.copy(DAGS / file, self.dags)

    def edit_dag_file(self, name, old, new):
        """Replace text in one step, since another test's task may be reading the file."""
        file = self.dags / name
        source = file.read_text()
        assert old in source
        draft = file.with_suffix(".draft")
        draft.write_text(source.replace(old, new))
        draft.replace(file)

    def reparse(self, dag_id):
        """Ask for the DAG's file to be parsed, and do not wait for that."""
        self.call("PUT", f"/parseDagFile/{self.call('GET', f'/dags/{dag_id}')['file_token']}")

    def await_dag_files(self):
        """Wait until each file in the DAG folder has given its DAGs or an import error."""
        parsed = "SELECT relative_fileloc FROM dag UNION SELECT filename FROM import_error"
        files = {file.name for file in self.dags.glob("*.py")}
        wait_until(lambda: files <= {name for (name,) in self.sql(parsed)}, f"{files} to be parsed")

    def attach_ledger(self, connection, migrated=True):
        if connection is None:
            self.ledger = own_sqlite_ledger(self.home / "delays.db", lambda *_: None)
            return
        self.use_ledger(connection)
        driver = import_module(
            f"airflow_delay_provider.airflow_internals.connections.{connection['conn_type']}"
        )
        self.ledger = Ledger(
            driver.DIALECT, lambda: driver.connect(Connection(conn_id="ledger", **connection))
        )
        if migrated:
            migrate(self.ledger)

    @cached_property
    def _metadata(self):
        return sa.create_engine(self.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"])

    def sql(self, statement, **values):
        """Run a statement on Airflow's own database."""
        with self._metadata.begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return list(result) if result.returns_rows else []

    # Tests poll the next two all the time. Over REST that would take the API server's time from the workers.

    def state_of_run(self, run):
        query = "SELECT state FROM dag_run WHERE dag_id = :dag AND run_id = :run"
        ((state,),) = self.sql(query, dag=run.dag_id, run=run.run_id)
        return state

    def state_of_task(self, run, name):
        task_id, _, index = name.removesuffix("]").partition("[")
        query = f"""SELECT state FROM task_instance
            WHERE dag_id = :dag AND run_id = :run AND task_id = :task AND {self._is_latest_try_of_index}"""
        found = self.sql(query, dag=run.dag_id, run=run.run_id, task=task_id, index=int(index or -1))
        return found[0].state if found else None

    @cached_property
    def _is_latest_try_of_index(self):
        """Airflow 3.4 keeps a task's earlier tries in the same table, and has renamed ``map_index``."""
        columns = {column["name"] for column in sa.inspect(self._metadata).get_columns("task_instance")}
        return "working_set AND region_index = :index" if "working_set" in columns else "map_index = :index"

    def act(self, action, *runs):
        """Resume or cancel the delay of each run, in the ledger."""
        assert len(steer(self.ledger, action, *map(self.row, runs))) == len(runs)

    def move(self, row, to):
        (moved,) = steer(self.ledger, "reschedule", row, to=to)
        return moved

    def keeper(self):
        """Wait for a keeper to hold the lease, and return its name."""

        def holder():
            with suppress(MissingTable):
                lease = locks.look(self.ledger, locks.KEEPER)
                is_held = lease and lease.ends_at and lease.ends_at > utcnow()
                return is_held and lease.holder

        return wait_until(holder, "a keeper")

    def lease_keeper_until(self, moment):
        with self.ledger.connect() as connection:
            keeper = lock_table.update().where(lock_table.c.name == locks.KEEPER)
            connection.execute(keeper.values(holder="a test", ends_at=moment))

    @contextmanager
    def without_keeper(self):
        """Take the lease from the running keeper."""

        def times_stood_by():
            return self.children["api-server"].log.read_text().count("is standing by")

        self.keeper()
        before = times_stood_by()
        self.lease_keeper_until(utcnow() + timedelta(days=1))
        try:
            wait_until(lambda: times_stood_by() > before, "the keeper to stand by")
            yield
        finally:
            self.lease_keeper_until(utcnow())

    def await_time(self, moment, seconds=0.0):
        wait_until(lambda: utcnow() >= moment + timedelta(seconds=seconds), f"{moment}", every=0.02)

    def revive(self):
        """Start whichever of the components is not running."""
        if down := [name for name in self.components if name not in self.children]:
            self.start(*down)

    def end_every_run(self):
        """The scheduler looks at each run in every loop, which for 20 that wait takes half a core."""
        self.sql("UPDATE dag_run SET state = 'failed' WHERE state IN ('queued', 'running')")

    def trigger_logs(self, run):
        return sorted((self.home / f"logs/dag_id={run.dag_id}/run_id={run.run_id}").rglob("*.trigger.*.log"))

    def rows(self, run):
        return queries.search(self.ledger, Filter(dag_id=run.dag_id, run_id=run.run_id), order_by="id")

    def row(self, run):
        (row,) = self.rows(run)
        return row

    def park(self, dag_id="plain", **conf):
        """Start a run, and return it once its task ``wait`` is deferred."""
        return self.park_all(dag_id, conf)[0]

    def park_all(self, dag_id, *confs):
        runs = [self.trigger(dag_id, conf) for conf in confs]
        for run in runs:
            run.await_task("wait", "deferred")
        return runs

    def run_monitor(self):
        """Run the monitor DAG once, and return its counts."""
        run = self.trigger("delay_monitor")
        assert run.await_end() == "success"
        return run.xcom("reconcile")

    def await_status(self, run, status):
        wait_until(lambda: [row.status for row in self.rows(run)] == [status], f"a {status} row", 90)
        return self.row(run)

    def actions(self, row):
        return actions_of(self.ledger, row)

    def records(self, run, name="after"):
        """Return what ``recording.record`` wrote under a name in a run."""
        path = Path(self.env["RECORDS"])
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return [
            {**line, "at": datetime.fromisoformat(line["at"])}
            for line in lines
            if (line["dag_id"], line["run_id"], line["name"]) == (run.dag_id, run.run_id, name)
        ]

    def assert_resumed_once(self, run, data=None):
        """Check the promise: the next task ran exactly once, not early, and with its data."""
        assert run.await_end() == "success"
        row = self.row(run)
        (record,) = self.records(run)
        assert row.status == "executed"
        assert row.scheduled_at <= row.executed_at <= record["at"]
        assert record["value"] == row.output(json.dumps(data or {"run": run.run_id}))

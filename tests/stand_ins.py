"""Fixtures that stand in for Airflow in the tests that have only a ledger. ``live`` has a real one."""

import io
import shlex
from collections import defaultdict
from contextlib import contextmanager
from datetime import UTC
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from airflow.cli import cli_parser
from airflow.sdk.execution_time.context import set_current_context
from uuid6 import uuid7

from airflow_delay_provider.airflow_internals.metadata import dag_runs
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import reconciling, scheduling, targets
from airflow_delay_provider.service.callers import Caller
from tests.support import attempt


@pytest.fixture
def task_states(monkeypatch):
    """The state of each delay's task, by the delay's id."""
    states = defaultdict(lambda: "deferred")
    monkeypatch.setattr(reconciling, "task_states", lambda delays: {row.id: states[row.id] for row in delays})
    return states


@pytest.fixture
def no_live_run(monkeypatch):
    monkeypatch.setattr(dag_runs, "oldest_live", lambda: None)


@pytest.fixture
def any_target(monkeypatch):
    monkeypatch.setattr(targets, "require_startable", lambda *_: None)


@pytest.fixture
def schedule(ledger, any_target):
    """Call ``schedule_runs``. Without ``by``, in a run of its own that is triggered now."""

    def call(runs, by=None, **options):
        by = by or attempt(run_id=f"night_{uuid7()}", run_after=utcnow())
        return scheduling.schedule_runs(ledger, Caller(by.actor, attempt=by), runs, UTC, **options)

    return call


@pytest.fixture
def in_task():
    """Enter the context of a task, as its worker does."""
    runs = {}

    @contextmanager
    def enter(dag_id="dag", run_id="run", team=None, try_number=1, clears=0):
        names = {"dag_id": dag_id, "run_id": run_id, "task_id": "steer", "map_index": -1}
        ti = SimpleNamespace(
            **names, id=uuid7(), try_number=try_number, max_tries=3 + clears, task=SimpleNamespace(retries=3)
        )
        times = dict.fromkeys(("run_after", "start_date"), runs.setdefault((dag_id, run_id), utcnow()))
        run = SimpleNamespace(**times, clear_number=clears, run_type="manual", team_name=team)
        with set_current_context(
            {"ti": ti, "dag_run": run, "dag": SimpleNamespace(timetable=None, timezone=UTC)}
        ):
            yield

    return enter


@pytest.fixture
def live_runs(monkeypatch):
    """Stands in for Airflow, which the live tests ask."""
    live = set()
    monkeypatch.setattr(supervisor, "is_any_run_live", lambda _, run_ids: bool(live & run_ids))
    return live


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(line, *more, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        capsys.readouterr()
        code, message = 0, ""
        try:
            args = cli_parser.get_parser().parse_args(["delays", *shlex.split(line), *more])
            args.func(args)
        except SystemExit as end:
            code, message = (1, end.code) if isinstance(end.code, str) else (end.code, "")
        out, err = capsys.readouterr()
        return Result(code, out, err + message)

    return run

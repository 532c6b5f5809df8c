"""The keeper's jobs on Airflow's real tables, in a SQLite file, with none of Airflow's components running."""

import os
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from airflow import settings as airflow_settings
from airflow.models import DagRun, Log, TaskReschedule, Trigger
from airflow.models.dagbundle import DagBundleModel
from airflow.models.team import Team
from airflow.serialization.definitions.dag import SerializedDAG
from airflow.utils.session import create_session

from airflow_delay_provider import DelayHook
from airflow_delay_provider.airflow_internals import compat
from airflow_delay_provider.airflow_internals.metadata import airflow_db, pause_tasks, reschedules
from airflow_delay_provider.keeper import backfills, resume_tasks, start_runs
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.lifecycle import pauses
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.triggers.delay import DelayTrigger
from devtools.processes import wait_until
from tests.support import arm, attempt, on_sqlite

# Too slow for `make quick`, because Airflow's tables have to be made.
pytestmark = [pytest.mark.server, on_sqlite]

hook = DelayHook("admin")
DAGS = """
from airflow.sdk import DAG, Param, task

with DAG("dag", params={"size": Param(1, type="integer")}):
    task(lambda: None, task_id="wait")()
"""
SET_UP = """
from airflow.cli import cli_parser

for line in ("db migrate", "dags reserialize"):
    arguments = cli_parser.get_parser().parse_args(line.split())
    arguments.func(arguments)
"""


def reconnect():
    airflow_settings.configure_vars()
    airflow_settings.reconfigure_orm()


@pytest.fixture(scope="module", autouse=True)
def airflow_tables(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    (home / "dags/dag.py").write_text(DAGS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", f"sqlite:///{home}/airflow.db")
        patch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(home / "dags"))
        patch.setenv("AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION", "False")
        subprocess.run([sys.executable, "-c", SET_UP], check=True, capture_output=True)
        reconnect()
        yield
    reconnect()


def create_run(session, run_id, **arguments):
    row = airflow_db.dags(["dag"])["dag"]
    return airflow_db.definition(row.version_id, row.version_hash).dag.create_dagrun(
        run_id=run_id,
        run_after=utcnow() - timedelta(minutes=1),
        state="running",
        run_type="manual",
        triggered_by=None,
        session=session,
        **arguments,
    )


def defer(ledger, run_id, stored_kwargs=None, is_prepared=False):
    """Return a pause that is due, and whose task is deferred."""
    with create_session() as session:
        ti = create_run(session, run_id).get_task_instances(session=session)[0]
        row = arm(ledger, attempt(dag_id="dag", run_id=run_id, task_id="wait", ti_id=str(ti.id)), seconds=-5)
        tags = {"dag_id": "dag", "task_id": "wait"}
        ours = DelayTrigger(row.id, row.ti_id, row.scheduled_at.isoformat(), metric_tags=tags)
        if is_prepared:
            ours.dag_version_id, ti.queued_dttm = str(ti.dag_version_id), utcnow()
            ti.xcom_push("delay", {}, session=session)
        session.add(trigger := Trigger.from_object(ours))
        trigger.encrypted_kwargs = stored_kwargs or trigger.encrypted_kwargs
        session.flush()
        ti.state, ti.trigger_id = "deferred", trigger.id
    return row


def run_exists(row):
    return bool(airflow_db.read(sa.select(DagRun.id).where(DagRun.run_id == row.target_run_id)))


def start_due_runs(ledger):
    start_runs.Starter()._serve(ledger, "dag", SimpleNamespace(meets_held_rows=False))


def test_an_error_in_airflows_code_fails_no_delayed_run(ledger, monkeypatch):
    rows = [arm(ledger, seconds=-1, target_dag_id="dag") for _ in range(3)]
    with monkeypatch.context() as patch:
        # As if a release of Airflow had renamed the arguments.
        patch.setattr(SerializedDAG, "create_dagrun", lambda self, *, new_name: None)
        start_due_runs(ledger)
    assert [hook.get(row.id).status for row in rows] == ["waiting"] * 3
    cause, reason, _ = blocked_targets.current(ledger)["dag"]
    assert cause == blocked_targets.Cause.OUTAGE
    assert "TypeError" in reason
    assert "unexpected keyword argument 'run_id'" in reason

    start_runs.settle_abandoned(ledger, ledger.now() + timedelta(minutes=1))
    start_due_runs(ledger)
    assert [(hook.get(row.id).status, run_exists(row)) for row in rows] == [("executed", True)] * 3


def test_data_that_the_targets_params_refuse_fails_only_its_own_run(ledger):
    refused = arm(ledger, seconds=-2, target_dag_id="dag", continuation_data='{"size":"secret"}')
    sound = arm(ledger, seconds=-1, target_dag_id="dag")
    start_due_runs(ledger)
    assert hook.get(refused.id).error_message == (
        "RUN_REFUSED: the data does not fit the DAG 'dag'. Check its param 'size'."
    )
    assert (run_exists(refused), run_exists(sound)) == (False, True)


def test_a_trigger_that_cannot_be_decrypted_holds_up_neither_its_batch_nor_its_own_task(ledger):
    rows = [defer(ledger, "before"), defer(ledger, "unreadable", "under a lost key"), defer(ledger, "after")]
    resume_tasks.Resumer().work()
    assert [hook.get(row.id).status for row in rows] == ["executed"] * 3
    assert list(pause_tasks.states(rows).values()) == ["scheduled"] * 3


def test_the_round_that_ends_a_task_also_settles_its_row(ledger):
    row = defer(ledger, "prepared", is_prepared=True)
    resume_tasks.follow(ledger, [row], ledger.now())
    assert pause_tasks.states([row]) == {row.id: "success"}
    assert (hook.get(row.id).status, pauses.changed(ledger)) == ("executed", [])


@pytest.mark.parametrize(
    ("put_off_ago", "asked_for_in", "comes_back_in"), [(60, 600, 0), (1, 600, 8), (1, 7, 7), (60, -5, -5)]
)
def test_a_task_is_not_woken_while_its_last_worker_may_linger(
    ledger, put_off_ago, asked_for_in, comes_back_in
):
    now = utcnow()
    put_off_at, asked_for = now - timedelta(seconds=put_off_ago), now + timedelta(seconds=asked_for_in)
    with create_session() as session:
        ti_id = (
            create_run(session, f"put_off_{put_off_ago}_{asked_for_in}")
            .get_task_instances(session=session)[0]
            .id
        )
        session.add(TaskReschedule(ti_id, put_off_at, put_off_at, asked_for))
    reschedules.bring_forward([ti_id])
    ((date,),) = airflow_db.read(sa.select(TaskReschedule.reschedule_date).filter_by(ti_id=ti_id))
    assert now <= date - timedelta(seconds=comes_back_in) <= utcnow()


LISTENER = """
import os, pathlib
from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin

class Listener:
    @hookimpl
    def on_dag_run_success(self, dag_run, msg):
        pathlib.Path(__file__).with_name(dag_run.run_id).write_text(str(os.getpid()))

class Listening(AirflowPlugin):
    name, listeners = "listening", [Listener()]
"""


@pytest.mark.skipif(not compat.PUTS_BACKFILLS_LAST, reason="This Airflow needs no help with backfills.")
def test_the_backfill_step_tells_listeners_outside_the_keepers_process(database, monkeypatch, tmp_path):
    (tmp_path / "listening.py").write_text(LISTENER)
    monkeypatch.setenv("AIRFLOW__CORE__PLUGINS_FOLDER", str(tmp_path))
    steps = backfills.StepProcess()
    for name in ("first", "second"):
        with create_session() as session:
            run = create_run(session, name)
            run.get_task_instances(session=session)[0].state = "success"

        def has_ended(run_id=run.id):
            steps.advance([(run_id, None)])
            return airflow_db.read(sa.select(DagRun.state).where(DagRun.id == run_id)) == [("success",)]

        wait_until(has_ended, "the run to end")
    process, connection = steps._running
    assert {int((tmp_path / name).read_text()) for name in ("first", "second")} == {process.pid}
    assert process.pid != os.getpid()
    # As when the API server is killed.
    connection.close()
    assert process.wait(30) == 0


@pytest.mark.skipif(not compat.AUDIT_NAMES_INSTANCE_AND_TEAM, reason="This Airflow has no such columns.")
def test_our_audit_lines_name_the_task_instance_and_the_team(ledger, monkeypatch):
    row = defer(ledger, "audited")
    monkeypatch.setenv("AIRFLOW__CORE__MULTI_TEAM", "True")
    with create_session() as session:
        session.scalars(sa.select(DagBundleModel)).one().teams = [Team(name="team_a")]
    pause_tasks.succeed(list(pause_tasks.deferrals([row]).values()))
    airflow_db.audit("delays.resume", "ana", {}, row.ti_id, dag_id="dag", run_id="audited", task_id="wait")
    query = sa.select(Log.event, Log.task_instance_id, Log.team_name).where(Log.run_id == "audited")
    assert [(event, str(ti_id), team) for event, ti_id, team in airflow_db.read(query.order_by(Log.id))] == [
        ("success", row.ti_id, "team_a"),
        ("delays.resume", row.ti_id, "team_a"),
    ]
    assert pause_tasks.states([row]) == {row.id: "success"}

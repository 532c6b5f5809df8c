"""Every name of Airflow's that ``runtime`` leans on. When Airflow changes one, the test of that name fails.

The tests of other Airflow versions copy this file, so it stands alone.
"""

import ast
import inspect
import os
import re
import tempfile
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

import airflow_delay_provider

_home = tempfile.TemporaryDirectory()
os.environ.setdefault("AIRFLOW_HOME", _home.name)

RUNTIME = Path(airflow_delay_provider.__file__).parent / "runtime"
COMMS, OPERATOR = "airflow.sdk.execution_time.comms:", "airflow.sdk:BaseOperator."
DAG = "airflow.serialization.definitions.dag:SerializedDAG."
# What the source does not show as `Imported.attribute`, with the parameters or fields that are used.
USED = {
    f"{COMMS}GetTaskStates": "dag_id task_ids run_ids",
    f"{COMMS}TaskStatesResult": "task_states",
    f"{COMMS}SkipDownstreamTasks": "tasks",
    f"{COMMS}DeleteXCom": "key dag_id run_id task_id map_index",
    f"{COMMS}GetDag": "dag_id",
    "airflow.sdk.api.datamodels._generated:DagRun": "run_after start_date clear_number run_type",
    "airflow.sdk.api.datamodels._generated:TaskInstance": "dag_version_id",
    "airflow.models.taskinstance:TaskInstance.queued_dttm": "",
    "airflow.sdk.definitions.mappedoperator:MappedOperator": "expand_input partial_kwargs operator_class",
    "airflow.sdk.definitions.mappedoperator:MappedOperator.prepare_template": "",
    "airflow.sdk.definitions.mappedoperator:OperatorPartial._expand": "",
    "airflow.utils.db_cleanup:_build_query": "orm_model session",
    "airflow.cli.commands.db_command:cleanup_tables": "",
    f"{OPERATOR}get_needs_expansion": "",
    "airflow.sdk.execution_time.xcom:XCom._set_xcom_in_db": "key value dag_id task_id run_id map_index",
    "airflow.sdk.execution_time.xcom:XCom.delete": "key dag_id task_id run_id map_index",
    f"{OPERATOR}_do_render_template_fields": "parent template_fields context jinja_env seen_oids",
    f"{OPERATOR}iter_mapped_dependants": "",
    f"{OPERATOR}get_closest_mapped_task_group": "",
    f"{OPERATOR}prepare_template": "",
    f"{OPERATOR}resume_execution": "next_method next_kwargs context",
    "airflow.sdk:DAG.get_template_env": "force_sandboxed",
    "airflow._shared.secrets_masker:redact": "max_depth",
    "airflow.jobs.scheduler_job_runner:SchedulerJobRunner": "job executors",
    "airflow.jobs.scheduler_job_runner:SchedulerJobRunner._schedule_dag_run": "dag_run session",
    "airflow.models.taskinstance:TaskInstance.trigger_timeout": "",
    f"{DAG}create_dagrun": "run_id run_after logical_date data_interval conf note state run_type "
    "triggered_by triggering_user_name session",
    "airflow.timetables.base:Timetable.infer_manual_data_interval": "run_after",
    "airflow.models.deadline:Deadline.prune_deadlines": "session conditions",
    "airflow.serialization.definitions.mappedoperator:SerializedMappedOperator.iter_mapped_dependencies": "",
    "airflow.serialization.definitions.taskgroup:SerializedMappedTaskGroup.iter_mapped_dependencies": "",
    "airflow.callbacks.database_callback_sink:DatabaseCallbackSink.send": "callback session",
    "airflow.utils.sqlalchemy:with_row_locks": "session skip_locked",
    "airflow.utils.session:create_session": "scoped",
    "airflow.models.serialized_dag:SerializedDagModel.load_op_links": "",
    **{
        f"airflow.models.taskinstance:TaskInstance.{name}": ""
        for name in ("next_method", "updated_at", "dag_version_id", "duration", "scheduled_dttm", "end_date")
    },
    **{
        f"airflow.models.dag:DagModel.{name}": ""
        for name in (
            "is_paused",
            "is_stale",
            "has_import_errors",
            "allowed_run_types",
            "exceeds_max_non_backfill",
            "last_parsed_time",
        )
    },
}
# A task gets this one only from its supervisor.
SET_AT_RUN_TIME = "SUPERVISOR_COMMS"


def names_in_the_source():
    for path in RUNTIME.glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and re.match(r"airflow(\.|$)", n.module)]
        # The drivers' providers are extras, and the ledger's tests use them.
        imports = [node for node in imports if not node.module.startswith("airflow.providers")]
        imported = {a.asname or a.name: f"{node.module}:{a.name}" for node in imports for a in node.names}
        yield from imported.values()
        for node in nodes:
            if (
                isinstance(node, ast.Attribute)
                and getattr(node.value, "id", None) in imported
                and node.attr != SET_AT_RUN_TIME
            ):
                yield f"{imported[node.value.id]}.{node.attr}"


def find(name):
    module, _, path = name.partition(":")
    first, *rest = path.split(".")
    return reduce(getattr, rest, getattr(__import__(module, fromlist=[first]), first))


@pytest.mark.parametrize("name", sorted({*names_in_the_source(), *USED}))
def test_airflow_has(name):
    found = find(name)
    if wanted := set(USED.get(name, "").split()):
        assert wanted <= set(getattr(found, "model_fields", None) or inspect.signature(found).parameters)


@pytest.mark.parametrize("name", ["_pre_execute_hook", "_post_execute_hook", "_BaseOperator__from_mapped"])
def test_an_operator_has(name):
    assert hasattr(find("airflow.sdk:BaseOperator")(task_id="task"), name)


def test_the_task_runner_has_supervisor_comms():
    assert SET_AT_RUN_TIME in import_module("airflow.sdk.execution_time.task_runner").__annotations__


def test_a_task_instances_id_is_a_uuid7():
    assert find("airflow.models.taskinstance:uuid7")().version == 7


def test_the_scheduler_orders_by_last_scheduling_decision_and_puts_backfills_last_when_we_think_so():
    from airflow_delay_provider.runtime.compat import PUTS_BACKFILLS_LAST

    source = inspect.getsource(find("airflow.models.dagrun:DagRun.get_running_dag_runs_to_examine"))
    assert "last_scheduling_decision" in source.partition("order_by")[2]
    assert ("sort_ordinal" in source) == PUTS_BACKFILLS_LAST


def test_a_dag_can_be_draining_from_3_4_on():
    version = tuple(map(int, find("airflow:__version__").split(".")[:2]))
    assert hasattr(find("airflow.models.dag:DagModel"), "is_draining") == (version >= (3, 4))


def test_every_column_by_which_fired_delays_are_followed_exists():
    from airflow_delay_provider.runtime import next_tasks

    assert len(next_tasks._select_instances().selected_columns) == 1 + len(next_tasks.Instance._fields)
    if next_tasks.HAS_REGIONS:
        assert find("airflow.models.xcom:XComModelV2.task_instance_id")
        delete = find("airflow.models.xcom:XComModel.delete_for_attempts")
        assert {"producer_ids", "key", "session"} <= set(inspect.signature(delete).parameters)
    else:
        assert {"dag_run_id", "task_id", "map_index"} <= set(
            find("airflow.models.xcom:XComModel").__table__.c.keys()
        )


def test_the_scheduler_and_the_workers_take_the_locks_that_a_late_cancel_relies_on():
    root = Path(find("airflow:__file__")).parent
    scheduler = (root / "jobs/scheduler_job_runner.py").read_text()
    assert "DBLocks.SCHEDULER_CRITICAL_SECTION" in scheduler
    assert "slots_stats(lock_rows=True" in scheduler
    routes = (root / "api_fastapi/execution_api/routes/task_instances.py").read_text()
    start = routes.partition("def ti_run(")[2].partition("\ndef ")[0]
    assert ".with_for_update(of=TI)" in start
    assert re.search(r"previous_state (not in \(|!= )TaskInstanceState.QUEUED", start)

"""Every private name of Airflow that we lean on. When Airflow changes one, the test of that name fails.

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

PACKAGE = Path(airflow_delay_provider.__file__).parent
INTERNALS = PACKAGE / "airflow_internals"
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
    "airflow.sdk.definitions.mappedoperator:MappedOperator._get_specified_expand_input": "",
    "airflow.sdk.definitions.taskgroup:MappedTaskGroup._expand_input": "",
    "airflow.sdk.definitions.xcom_arg:MapXComArg.arg": "",
    "airflow.sdk.definitions.xcom_arg:ZipXComArg.args": "",
    "airflow.sdk.api.datamodels._generated:TIRunContext": "next_method task_reschedule_count",
    "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance.get_first_reschedule_date": "context",
    "airflow.utils.db_cleanup:_build_query": "orm_model session",
    "airflow.cli.commands.db_command:cleanup_tables": "",
    f"{OPERATOR}get_needs_expansion": "",
    f"{OPERATOR}partial": "",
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
# Names that Airflow has exactly when a switch of `compat` is on.
SWITCHED = {
    "airflow.models.dag:DagModel.is_draining": "HAS_DRAINING",
    "airflow.models.taskinstance:TaskInstance.region_id": "HAS_REGIONS",
    "airflow.models.taskinstance:TaskInstance.region_index": "HAS_REGIONS",
    **{
        f"airflow.models.dynamic_region:DynamicRegion{column}": "HAS_REGIONS"
        for column in ("", ".id", ".node_id", ".parent_region_index")
    },
    "airflow.models.log:Log.task_instance_id": "AUDIT_NAMES_INSTANCE_AND_TEAM",
    "airflow.models.log:Log.team_name": "AUDIT_NAMES_INSTANCE_AND_TEAM",
    "airflow.utils.types:DagRunType.OPERATOR_TRIGGERED": "HAS_OPERATOR_RUN_TYPE",
    "airflow._shared.observability.metrics:stats.initialize": "STATS_DERIVES_LEGACY_NAMES",
}
# The tables that `airflow db clean` empties, and of which `airflow delays db-clean` need spare nothing.
CLEANED_FREELY = {
    # Nothing that a waiting run reads.
    *("job", "import_error", "sla_miss", "_xcom_archive", "revoked_token", "connection_test_request"),
    *("celery_taskmeta", "celery_tasksetmeta", "session", "callback_request"),
    # Airflow picks only those rows that have ended, have expired, or belong to no run.
    *("callback", "task_state_store", "partitioned_asset_key_log"),
}


def names_in_the_source():
    for path in INTERNALS.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and re.match(r"airflow(\.|$)", n.module)]
        # The drivers' providers are extras, and the ledger's tests use them.
        imports = [node for node in imports if not node.module.startswith("airflow.providers")]
        imported = {a.asname or a.name: f"{node.module}:{a.name}" for node in imports for a in node.names}
        yield from imported.values()
        for node in nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
                yield f"{imported[node.value.id]}.{node.attr}"


def find(name):
    module, _, path = name.partition(":")
    first, *rest = path.split(".")
    return reduce(getattr, rest, getattr(__import__(module, fromlist=[first]), first))


@pytest.mark.parametrize("name", sorted({*names_in_the_source(), *USED} - SWITCHED.keys()))
def test_airflow_has(name):
    found = find(name)
    if wanted := set(USED.get(name, "").split()):
        assert wanted <= set(getattr(found, "model_fields", None) or inspect.signature(found).parameters)


@pytest.mark.parametrize("name", ["_pre_execute_hook", "_post_execute_hook", "_BaseOperator__from_mapped"])
def test_an_operator_has(name):
    assert hasattr(find("airflow.sdk:BaseOperator")(task_id="task"), name)


def test_the_task_runner_has_supervisor_comms():
    assert "SUPERVISOR_COMMS" in import_module("airflow.sdk.execution_time.task_runner").__annotations__


def test_a_task_instances_id_is_a_uuid7():
    assert find("airflow.models.taskinstance:uuid7")().version == 7


def test_the_scheduler_orders_by_last_scheduling_decision_and_puts_backfills_last_when_we_think_so():
    from airflow_delay_provider.airflow_internals.compat import PUTS_BACKFILLS_LAST

    source = inspect.getsource(find("airflow.models.dagrun:DagRun.get_running_dag_runs_to_examine"))
    assert "last_scheduling_decision" in source.partition("order_by")[2]
    assert ("sort_ordinal" in source) == PUTS_BACKFILLS_LAST


@pytest.mark.parametrize(("name", "switch"), SWITCHED.items())
def test_a_switch_is_on_exactly_when_airflow_has(name, switch):
    if find(f"airflow_delay_provider.airflow_internals.compat:{switch}"):
        find(name)
    else:
        with pytest.raises((AttributeError, ImportError)):
            find(name)


def test_a_task_is_told_its_team_when_we_think_so():
    fields = find("airflow.sdk.api.datamodels._generated:DagRun").model_fields
    assert ("team_name" in fields) == find(
        "airflow_delay_provider.airflow_internals.compat:TASKS_KNOW_THEIR_TEAM"
    )


def version_switches(source):
    """Yield the lines that read Airflow's version, or probe one of its classes for what it has."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {"airflow"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and re.match(r"airflow($|\.(?!providers))", node.module):
            imported.update(alias.asname or alias.name for alias in node.names)
            if node.module == "airflow.version" or "__version__" in [alias.name for alias in node.names]:
                yield node.lineno
    for node in nodes:
        if isinstance(node, ast.Call) and node.args:
            function = ast.unparse(node.func)
            is_probe = function == "hasattr" or (function == "getattr" and len(node.args) == 3)
            if is_probe and ast.unparse(node.args[0]) in imported:
                yield node.lineno
            if function.endswith("version") and "apache-airflow" in ast.unparse(node):
                yield node.lineno
        is_telling = isinstance(node, ast.Attribute) and node.attr in ("__version__", "model_fields")
        if is_telling and ast.unparse(node.value) in imported:
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "from airflow import __version__ as version",
        "import airflow; airflow.__version__",
        "from importlib import metadata; metadata.version('apache-airflow')",
        "from airflow.models.dag import DagModel; hasattr(DagModel, 'is_draining')",
        "from airflow.models.dag import DagModel; getattr(DagModel, 'is_draining', False)",
    ],
)
def test_this_counts_as_a_switch_on_airflows_version(source):
    assert list(version_switches(source))


def test_only_compat_switches_on_airflows_version():
    switching = {path.name for path in PACKAGE.rglob("*.py") if any(version_switches(path.read_text()))}
    assert switching == {"compat.py"}


def test_the_classes_that_dag_files_know_by_shape_are_airflows():
    from airflow_delay_provider.airflow_internals.worker import operator

    with find("airflow.sdk:DAG")("dag") as dag:
        task = find("airflow.sdk:BaseOperator")(task_id="task")
        standard = find("airflow.providers.standard.operators.bash:BashOperator")
        mapped = standard.partial(task_id="mapped").expand(bash_command=["true"])
        values = [task, mapped, task.output, dag.param("a", 1), find("airflow.sdk:literal")("{{ a }}")]
        values += [find("airflow.sdk:TaskGroup")("group"), dag, Path(), "text", None]
    internal = "airflow.sdk.definitions._internal"
    for ours, theirs in [
        (operator.AbstractOperator, find(f"{internal}.abstractoperator:AbstractOperator")),
        (operator.ResolveMixin, find(f"{internal}.mixins:ResolveMixin")),
    ]:
        assert [isinstance(each, ours) for each in values] == [isinstance(each, theirs) for each in values]
    assert operator.PlainXComArg is find("airflow.sdk.definitions.xcom_arg:PlainXComArg")


@pytest.mark.parametrize("module", ["airflow.sdk", "airflow.timetables.trigger"])
def test_a_timetables_zone_is_found_in_timezone_or_in_its_private_twin(module):
    from airflow_delay_provider.airflow_internals.worker.context import zone_of

    timetable = find(f"{module}:CronTriggerTimetable")("@daily", timezone="Asia/Taipei")
    assert str(zone_of(find("airflow.sdk:DAG")("dag", schedule=timetable))) == "Asia/Taipei"


def test_the_scheduler_learns_from_can_skip_downstream_that_a_delay_may_skip():
    from airflow_delay_provider import DelayOperator

    with find("airflow.sdk:DAG")("dag") as dag:
        DelayOperator(task_id="wait", duration="1h") >> find("airflow.sdk:BaseOperator")(task_id="after")
    serialization = find("airflow.serialization.serialized_objects:DagSerialization")
    tasks = serialization.from_dict(serialization.to_dict(dag)).task_dict
    assert (tasks["wait"].inherits_from_skipmixin, tasks["after"].inherits_from_skipmixin) == (True, False)
    rule = inspect.getsource(import_module("airflow.ti_deps.deps.not_previously_skipped_dep"))
    assert "inherits_from_skipmixin" in rule


def test_each_table_that_db_clean_empties_is_spared_or_known_to_need_no_sparing():
    from airflow_delay_provider.airflow_internals.metadata import clean_up

    spared = clean_up._links_to_a_run().keys()
    cleaned = {each.orm_model.name for each in find("airflow.utils.db_cleanup:config_list")}
    assert cleaned - spared - CLEANED_FREELY == set()
    assert {"dag_run", "task_instance", "trigger"} <= cleaned & spared


def test_db_clean_calls_its_table_base_and_picks_triggers_by_the_column_that_we_postdate():
    from airflow_delay_provider.airflow_internals.metadata import clean_up

    config = find("airflow.utils.db_cleanup:config_dict")["trigger"]
    query = find("airflow.utils.db_cleanup:_build_query")(
        **vars(config), clean_before_timestamp=clean_up.NEVER_OLD, session=None
    )
    assert str(query.whereclause).startswith("base.created_date < ")


def test_every_column_by_which_fired_delays_are_followed_exists():
    from airflow_delay_provider.airflow_internals.metadata import next_tasks

    assert len(next_tasks._select_instances().selected_columns) == 1 + len(next_tasks.TaskInstanceRow._fields)


def test_a_worker_names_its_task_where_the_policy_looks(monkeypatch):
    from airflow.sdk.definitions._internal.dag_parsing_context import _airflow_parsing_context_manager

    from airflow_delay_provider import policy

    # Airflow leaves the variables set, unless they had values before.
    for name in (policy.RUNNING_TASK_VARIABLE, "_AIRFLOW_PARSING_CONTEXT_DAG_ID"):
        monkeypatch.setenv(name, "")
    with _airflow_parsing_context_manager(dag_id="dag", task_id="next"):
        assert os.environ[policy.RUNNING_TASK_VARIABLE] == "next"


def test_the_scheduler_and_the_workers_take_the_locks_that_a_late_cancel_relies_on():
    root = Path(find("airflow:__file__")).parent
    scheduler = (root / "jobs/scheduler_job_runner.py").read_text()
    assert "DBLocks.SCHEDULER_CRITICAL_SECTION" in scheduler
    assert "slots_stats(lock_rows=True" in scheduler
    routes = (root / "api_fastapi/execution_api/routes/task_instances.py").read_text()
    start = routes.partition("def ti_run(")[2].partition("\ndef ")[0]
    assert ".with_for_update(of=TI)" in start
    assert re.search(r"previous_state (not in \(|!= )TaskInstanceState.QUEUED", start)

"""Which tasks make the start check, as a worker and as the keeper see a DAG."""

from types import SimpleNamespace

import pytest
from airflow import settings as airflow_settings
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.sdk import DAG, Asset, task, task_group
from airflow.sdk.definitions.context import _AIRFLOW_PARSING_CONTEXT_TASK_ID
from airflow.serialization.serialized_objects import DagSerialization

from airflow_delay_provider import DelayOperator, policy
from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.worker.operator import is_item_for_item


def work(task_id, **arguments):
    return task(task_id=task_id, **arguments)(lambda a=None, b=None: None)


def names(tasks):
    return sorted(each.task_id for each in tasks)


@pytest.fixture(params=["as written", "serialized"])
def seen(request):
    is_serialized = request.param == "serialized"
    return lambda dag: DagSerialization.from_dict(DagSerialization.to_dict(dag)) if is_serialized else dag


def paused_dag():
    with DAG("dag") as dag:
        wait = DelayOperator(task_id="wait", duration="1h")
        wait >> work("next")() >> work("later")()
        wait >> EmptyOperator(task_id="empty") >> EmptyOperator(task_id="empty2") >> work("behind_empty")()
        wait >> EmptyOperator(task_id="publish", outlets=[Asset("a")]) >> work("behind_asset")()
        wait >> work("tidy")().as_teardown()
    return dag


def test_empty_tasks_pass_the_check_on_and_teardowns_make_none(seen):
    first = ["behind_empty", "next", "publish"]
    wait = seen(paused_dag()).get_task("wait")
    assert (names(graph.first_tasks(wait)), names(graph.first_tasks(wait, {"empty"}))) == (first, first[1:])
    assert names(each for each in paused_dag().tasks if graph.pauses_before(each)) == first


def test_a_run_can_begin_with_any_task_that_needs_no_success_of_other_work(seen):
    with DAG("dag") as dag:
        empty, root = EmptyOperator(task_id="empty"), work("root")()
        empty >> work("behind_empty")()
        root >> EmptyOperator(task_id="joint") >> work("second")()
        root >> [work("always", trigger_rule="all_done")(), work("tidy")().as_teardown()]
        [empty, root] >> work("either", trigger_rule="one_success")()
        [empty, root] >> work("both")()
    assert names(graph.first_tasks_of_a_run(seen(dag))) == [
        "always",
        "behind_empty",
        "either",
        "root",
        "tidy",
    ]


def test_only_a_task_on_a_python_worker_with_a_way_to_the_ledger_can_ask(seen):
    with DAG("dag") as dag:
        work("plain")(), work("remote", queue="edge")(), work("mapped", queue="edge").expand(a=[1])
        DateTimeSensorAsync(task_id="triggered", target_time="2031-03-04", start_from_trigger=True)

        @task.stub
        def in_go(): ...

        in_go()
    assert names(each for each in seen(dag).tasks if graph.can_ask(each, {"edge"})) == ["plain"]
    assert not graph.all_can_ask([], set())


def test_an_instance_knows_its_item_only_if_it_is_mapped_over_the_outputs_one_for_one():
    with DAG("dag") as dag:
        wait = DelayOperator.partial(task_id="wait").expand(duration=["1h", "2h"])
        work("plain").expand(a=wait.output)
        work("kwargs").expand_kwargs(wait.output.map(dict))
        work("zipped").expand(a=wait.output.zip(work("other")()))
        task_group(group_id="group")(lambda a: work("grouped")(a)).expand(a=wait.output)
        work("product").expand(a=wait.output, b=[1, 2])
        work("joined").expand(a=wait.output.concat(wait.output))
        wait >> work("summary")()
    per_output = [each for each in dag.tasks if graph.has_an_instance_per_output(each, wait)]
    knowing = [each for each in per_output if is_item_for_item(graph.mapping_over(each, wait))]
    assert names(knowing) == ["group.grouped", "kwargs", "plain", "zipped"]
    assert names(set(per_output) - set(knowing)) == ["joined", "product"]


@pytest.mark.parametrize(("running", "checked"), [("next", ["next"]), ("later", []), (None, [])])
def test_airflows_policy_touches_only_a_task_that_is_about_to_run(monkeypatch, running, checked):
    if running:
        monkeypatch.setenv(_AIRFLOW_PARSING_CONTEXT_TASK_ID, running)
    dag = paused_dag()
    for each in dag.tasks:
        airflow_settings.task_policy(each)
    assert names(each for each in dag.tasks if each._pre_execute_hook) == checked


def test_a_task_that_follows_no_delay_opens_no_ledger_and_keeps_its_own_hook(monkeypatch, mocker):
    check = mocker.patch("airflow_delay_provider.operators.on_worker.start_check.StartCheck")
    monkeypatch.setenv(policy.RUNNING_TASK_VARIABLE, "root")

    def own_hook(context):
        yield context["run_id"]

    with DAG("dag"):
        root = work("root", pre_execute=own_hook)().operator
    policy.task_policy(root)
    assert (list(root._pre_execute_hook({"run_id": "delay__by_hand"})), check.call_count) == (
        ["delay__by_hand"],
        0,
    )
    list(root._pre_execute_hook({"run_id": f"delay__{'0' * 32}"}))
    assert check.call_count == 1


def test_a_fault_of_the_policy_fails_no_import(monkeypatch, caplog):
    monkeypatch.setenv(policy.RUNNING_TASK_VARIABLE, "odd")
    policy.task_policy(SimpleNamespace(task_id="odd"))
    assert "runs without the start check" in caplog.text

"""What happens while a DAG file is parsed."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, TaskGroup, task

from airflow_delay_provider import DelayedRunOperator, DelayError, DelayOperator, Window

MINUTE = {"delay_amount": 1, "delay_unit": "minutes"}
MISTAKES = [
    ({**MINUTE, "delay_amount": 0}, "INVALID_DELAY_AMOUNT"),
    ({**MINUTE, "delay_amount": "1,500"}, "INVALID_DELAY_AMOUNT"),
    ({**MINUTE, "until": "2040-01-01"}, "INVALID_DELAY_AMOUNT"),
    ({"delay_amount": "{{ params.n }}", "delay_unit": "weeks"}, "INVALID_DELAY_UNIT"),
    ({"until": "03/04/2031"}, "INVALID_EXECUTION_TIME"),
    ({**MINUTE, "data": {"a": b"x"}}, "INVALID_DATA"),
    ({**MINUTE, "client_id": "acme"}, "INVALID_ARGUMENT"),
    ({**MINUTE, "key": "k" * 256}, "INVALID_ARGUMENT"),
    ({**MINUTE, "window": Window(timezone="Europe/Madird")}, "INVALID_WINDOW"),
]


@pytest.mark.parametrize(("arguments", "code"), [*MISTAKES, ({}, "INVALID_DELAY_AMOUNT")])
def test_a_literal_mistake_is_raised_by_both_constructors(arguments, code):
    for build in (DelayOperator, lambda **kwargs: DelayedRunOperator(trigger_dag_id="target", **kwargs)):
        with pytest.raises(DelayError, match=f"^{code}: ") as caught:
            build(task_id="wait", **arguments)
        assert caught.value.code == code


@pytest.mark.parametrize(("arguments", "code"), MISTAKES)
def test_a_literal_mistake_is_raised_by_partial(arguments, code):
    with DAG("dag"), pytest.raises(DelayError, match=f"^{code}: "):
        DelayOperator.partial(task_id="wait", **arguments)


def test_debounce_needs_a_key():
    with pytest.raises(DelayError, match="key is empty"):
        DelayOperator(task_id="wait", debounce=True, **MINUTE)


@pytest.mark.parametrize(("next_module", "linked"), [(None, False), ("grandchild", True), ("typo", True)])
def test_a_missing_next_module_is_found_on_the_finished_graph(next_module, linked):
    with DAG("dag") as dag:
        wait = DelayOperator(task_id="wait", next_module=next_module, **MINUTE)
        if linked:
            wait >> EmptyOperator(task_id="child") >> EmptyOperator(task_id="grandchild")
    with pytest.raises(DelayError, match=r"^MISSING_NEXT_MODULE: "):
        dag.resolve_template_files()


def test_next_module_is_a_task_or_an_id_within_the_group_and_outlets_need_none():
    with DAG("dag"), TaskGroup("group"):
        child = EmptyOperator(task_id="child")
        waits = [
            DelayOperator(task_id=f"wait{number}", next_module=name, **MINUTE)
            for number, name in enumerate([child, "child", " group.child "])
        ]
        waits >> child
        alone = DelayOperator(task_id="alone", outlets=[Asset("soaked")], **MINUTE)
    assert [wait.next_task_id() for wait in [*waits, alone]] == ["group.child"] * 3 + [""]


def test_xcom_arguments_become_dependencies_also_inside_a_window():
    with DAG("dag"):
        amount, order, zone = (task(task_id=name)(lambda: None)() for name in ("amount", "order", "zone"))
        wait = DelayOperator(
            task_id="wait",
            delay_amount=amount,
            delay_unit="days",
            data={"a": order},
            window=Window(timezone=zone),
        )
    assert wait.upstream_task_ids == {"amount", "order", "zone"}


@pytest.mark.parametrize(
    ("default_args", "expected"),
    [({}, (3, 10)), ({"retries": 0, "retry_delay": timedelta(minutes=1)}, (0, 60))],
)
def test_a_few_quick_retries_are_the_default_unless_the_dag_sets_its_own(default_args, expected):
    with DAG("dag", default_args=default_args):
        plain = DelayOperator(task_id="plain", **MINUTE)
        mapped = DelayOperator.partial(task_id="mapped", delay_unit="days").expand(delay_amount=[1, 2])
    assert [(op.retries, op.retry_delay.total_seconds()) for op in (plain, mapped)] == [expected] * 2


def run_python(code, **env):
    return subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | env, text=True
    ).splitlines()[-1]


def test_a_dag_serializes_the_same_on_two_dates():
    code = """
import datetime, os, time_machine
with time_machine.travel(os.environ["TODAY"]):
    assert str(datetime.date.today().year) == os.environ["TODAY"][:4]
    from airflow.sdk import DAG
    from airflow.serialization.serialized_objects import DagSerialization
    from airflow_delay_provider import *
    with DAG("dag") as dag:
        window = Window(days="mon-fri", hours="09:00-17:00", holidays=[datetime.date(2040, 1, 2)])
        a = DelayOperator(task_id="a", delay_amount=1, delay_unit="days", window=window, data={"a": 1})
        b = DelayOperator.partial(task_id="b", window=window).expand(duration=["PT1H"])
        a >> b >> DelayedRunOperator(task_id="c", trigger_dag_id="x", until="2035-01-01")
    print([DagSerialization.to_json(each) for each in (dag, monitor_dag()))])
"""
    first, second = (run_python(code, TODAY=day, PYTHONHASHSEED="0") for day in ("2030-06-01", "2039-06-01"))
    assert first == second


def test_a_dag_file_loads_neither_the_ledger_nor_its_libraries():
    code = """
import sys, airflow.sdk
before = set(sys.modules)
from airflow_delay_provider import DelayedRunOperator, DelayOperator, Window, monitor_dag
heavy = ("ledger", "alembic", "holidays", "fastapi")
print([module for module in set(sys.modules) - before if any(word in module for word in heavy)])
"""
    assert run_python(code) == "[]"


def test_the_ledger_and_timing_import_no_airflow():
    code = """
import importlib, pkgutil, sys
for name in ("airflow_delay_provider.ledger", "airflow_delay_provider.timing"):
    for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
        importlib.import_module(f"{name}.{module.name}")
print("airflow" in sys.modules)
"""
    assert run_python(code) == "False"

"""What happens while a DAG file is parsed."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import holidays
import pendulum
import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, CronTriggerTimetable, MultipleCronTriggerTimetable, TaskGroup, task

from airflow_delay_provider import Debounce, DelayedRunOperator, DelayError, DelayOperator, Throttle, Window
from airflow_delay_provider.airflow_internals.worker.context import zone_of
from airflow_delay_provider.operators.on_worker.branch_choice import choice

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


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"throttle": "mail"}, r"Pass Throttle\("),
        ({"throttle": Throttle("mail/{{ params.tenant }}", limit=0, per="1m")}, "from 1 to 100000"),
        ({"throttle": Throttle("mail", limit=5, per="often")}, "per"),
        ({"key": "k", "debounce": Debounce(max_wait="-1m")}, "max_wait"),
        ({"key": "k", "debounce": Debounce(max_items=0)}, "from 1 to 100000"),
        ({"key": "k", "debounce": Debounce(collect="all")}, "True or False"),
        ({"key": "k", "debounce": True, "if_waiting": "keep"}, "Give one"),
        ({"key": "k", "debounce": Debounce(collect=True), "data": {"collected": 1}}, "Rename it"),
        ({"if_waiting": "keep"}, "Give a key"),
        ({"key": "k", "if_waiting": "skip"}, "Use 'replace', 'keep' or 'add'"),
        ({"key": "k", "signals": 2}, "needs on_signal"),
        ({"key": "k", "on_signal": "next", "signals": 101}, "from 1 to 100"),
        ({"expires_after": "0s"}, "greater than zero"),
        ({"lookback": "a while"}, "lookback"),
        ({"time_of_day": "25:00"}, "25:00"),
    ],
)
def test_a_mistake_in_flow_control_is_an_import_error(arguments, fix):
    for make in (DelayOperator, DelayOperator.partial):
        with DAG("dag"), pytest.raises(DelayError, match=fix):
            make(task_id="wait", duration="1h", **{"key": None} | arguments)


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


def test_a_field_of_the_output_survives_a_copy_of_the_dag():
    with DAG("dag") as dag:
        wait = DelayOperator(task_id="wait", **MINUTE)
        DelayOperator(task_id="next", data=wait.output["order"]["email"], **MINUTE)
    assert str(copy.deepcopy(dag).get_task("next").data).endswith("key='return_value')['order']['email'] }}")


def test_a_nested_field_of_mapped_outputs_is_none_for_an_item_without_it(mocker):
    with DAG("dag"):
        wait = DelayOperator(task_id="wait", **MINUTE)
    outputs = [{"signal": {"approved": True}}, {"signal": None}]
    mocker.patch("airflow.sdk.definitions.xcom_arg.PlainXComArg.resolve", return_value=outputs)
    assert wait.output["signal"]["approved"].resolve({}) == [True, None]


def limits_of(**arguments):
    meant_for_work = {
        "retries": 0,
        "retry_delay": timedelta(days=1),
        "max_active_tis_per_dag": 1,
        "owner": "ana",
    }
    with DAG("dag", default_args=meant_for_work):
        plain = DelayOperator(task_id="plain", **MINUTE, **arguments)
        mapped = DelayOperator.partial(task_id="mapped", delay_unit="days", **arguments).expand(
            delay_amount=[1]
        )
    names = (
        "retries",
        "retry_delay",
        "retry_exponential_backoff",
        "max_retry_delay",
        "max_active_tis_per_dag",
        "owner",
    )
    ((*limits, owner),) = {tuple(getattr(operator, name) for name in names) for operator in (plain, mapped)}
    assert owner == "ana"
    return limits


def test_a_delays_own_retries_outlast_an_hours_outage_whatever_default_args_say():
    retries, first, factor, longest, at_once = limits_of()
    assert sum((min(first * factor**number, longest) for number in range(retries)), timedelta()) > timedelta(
        hours=1
    )
    assert at_once is None


def test_a_delay_takes_limits_from_its_own_arguments():
    assert limits_of(retries=1, retry_delay=7, max_active_tis_per_dag=2) == [
        1,
        timedelta(seconds=7),
        0,
        None,
        2,
    ]


def test_on_signal_needs_a_key_and_a_direct_downstream_task():
    with pytest.raises(DelayError, match="key is empty"):
        DelayOperator(task_id="keyless", on_signal="child", **MINUTE)
    with DAG("dag") as dag:
        DelayOperator(task_id="wait", on_signal="typo", key="k", **MINUTE) >> EmptyOperator(task_id="child")
    with pytest.raises(DelayError, match=r"^MISSING_NEXT_MODULE: on_signal 'typo'"):
        dag.resolve_template_files()


@pytest.mark.parametrize("rule", ["all_success", "none_failed_min_one_success"])
def test_waits_in_a_row_cannot_share_their_on_signal_task(rule):
    def ladder(first_answer):
        with DAG("dag") as dag:
            manager = DelayOperator(task_id="manager", on_signal=first_answer, key="k", **MINUTE)
            director = DelayOperator(task_id="director", on_signal="pay", key="k", **MINUTE)
            pay = EmptyOperator(task_id="pay", trigger_rule=rule)
            manager >> director >> [pay, EmptyOperator(task_id="refuse")]
            manager >> (pay if first_answer == "pay" else EmptyOperator(task_id=first_answer))
        dag.resolve_template_files()
        return manager

    assert ladder("pay_at_once").signal_task_id() == "pay_at_once"
    with pytest.raises(
        DelayError, match=r"^MISSING_NEXT_MODULE: on_signal 'pay' also comes after 'director'"
    ):
        ladder("pay")


def test_an_on_signal_task_behind_the_deadlines_branch_must_outlast_its_skip():
    with DAG("dag"):
        wait = DelayOperator(task_id="wait", on_signal="close", key="k", **MINUTE)
        remind, close = EmptyOperator(task_id="remind"), EmptyOperator(task_id="close")
        wait >> [remind, close]
        remind >> close
    with pytest.raises(DelayError, match="also comes after 'remind'"):
        wait.signal_task_id()
    close.trigger_rule = "none_failed"
    assert wait.signal_task_id() == "close"


@pytest.mark.parametrize(
    ("next_module", "is_signalled", "skipped"),
    [
        (None, False, {"answer"}),
        (None, True, {"timeout", "other"}),
        ("timeout", False, {"answer", "other"}),
        ("timeout", True, {"timeout", "other"}),
        ("answer", False, {"timeout", "other"}),
    ],
)
def test_a_signal_and_the_deadline_each_skip_the_others_tasks(next_module, is_signalled, skipped):
    with DAG("dag"):
        wait = DelayOperator(task_id="wait", on_signal="answer", next_module=next_module, key="k", **MINUTE)
        answer, timeout, other, join = (
            EmptyOperator(task_id=name) for name in ("answer", "timeout", "other", "join")
        )
        wait >> [answer, timeout, other, join]
        [answer, timeout] >> join
    row = SimpleNamespace(next_module="old name", on_signal="old name", signalled_at=is_signalled)
    assert choice(wait, row).skipped == skipped


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_branch_that_is_no_literal_is_the_one_that_was_stored(is_mapped):
    with DAG("dag"):
        if is_mapped:
            wait = DelayOperator.partial(task_id="wait", **MINUTE).expand(next_module=["a", "b"])
        else:
            wait = DelayOperator(task_id="wait", next_module="{{ params.branch }}", **MINUTE)
        wait >> [EmptyOperator(task_id=name) for name in "ab"]
    row = SimpleNamespace(id=1, next_module="b", on_signal=None, signalled_at=None)
    assert choice(wait, row).skipped == {"a"}
    row.next_module = "gone"
    with pytest.raises(DelayError, match=r"^MISSING_NEXT_MODULE: next_module was rendered as 'gone'"):
        choice(wait, row)


@pytest.mark.parametrize(
    ("arguments", "zone"),
    [
        ({}, "UTC"),
        ({"schedule": CronTriggerTimetable("@daily", timezone="Asia/Taipei")}, "Asia/Taipei"),
        (
            {"schedule": MultipleCronTriggerTimetable("@daily", "0 9 * * *", timezone="Asia/Taipei")},
            "Asia/Taipei",
        ),
        (
            {"schedule": "@daily", "start_date": pendulum.datetime(2030, 1, 1, tz="Europe/Madrid")},
            "Europe/Madrid",
        ),
    ],
)
def test_a_dags_zone_follows_its_timetable(arguments, zone):
    assert str(zone_of(DAG("dag", **arguments))) == zone


def test_a_calendar_in_a_dict_of_fields_survives_rendering():
    with DAG("dag"):
        wait = DelayOperator(
            task_id="wait", window={"holidays": holidays.NYSE(), "days": "{{ days }}"}, **MINUTE
        )
    wait.render_template_fields({"days": "mon"})
    assert Window(**wait.window) == Window(holidays=holidays.NYSE(), days="mon")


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
    print([DagSerialization.to_json(each) for each in (dag, monitor_dag())])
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

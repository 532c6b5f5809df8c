"""The operator in the places that any Airflow operator can stand."""

from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

from airflow.sdk import DAG, Asset, TaskGroup, task, task_group
from recording import after, record, recorder

from airflow_delay_provider import DelayHook, DelayOperator, Window

BRIEF = {"delay_amount": 1, "delay_unit": "seconds"}
LONG = {"delay_amount": 1, "delay_unit": "days"}
SOAKED = Asset("soaked")


def recording(task_id, value=None, **options):
    return after.override(task_id=task_id, **options)(value)


@task
def emit(value):
    return value


@task
def listed(values):
    return list(values)


with DAG("chain"):
    order = {"emoji": "\N{ROCKET}", "big": 2**63 - 1, "null": None, "long": "x" * 70_000}
    first = DelayOperator(
        task_id="first",
        delay_amount=emit(" 0,02 "),
        delay_unit="{{ 'Minute' }}",
        client_id="{{ 3 + 4 }}",
        data={"order": emit(order), "day": date(2031, 3, 4), "price": Decimal("1.10"), "id": UUID(int=1)},
    )
    with TaskGroup("group"):
        second = DelayOperator(task_id="second", delay_amount=0.001, delay_unit="seconds", data=first.output)
    after(second.output)

with DAG("worker_work"):
    callback = DelayOperator(task_id="callback", on_success_callback=recorder("callback"), data=[1], **BRIEF)
    after(callback.output)
    DelayOperator(task_id="outlet", outlets=[SOAKED], **BRIEF)
    fields = DelayOperator(task_id="fields", multiple_outputs=True, data={"a": 1}, **BRIEF)
    recording("field", fields.output["a"])
    output = DelayOperator(
        task_id="plain", data={"email": "a@example.com", "cc": None, "n": {"m": 2}}, **BRIEF
    ).output
    waited = output["delay"]["_stopflowprocess"]
    recording(
        "plain_fields", [output["email"], output["cc"], output["n"]["m"], f"to {output['email']}", waited]
    )
    several = DelayOperator.partial(task_id="several", **BRIEF).expand(data=[{"email": "x"}, {"email": "y"}])
    recording("mapped_fields", listed(several.output["email"]))
    after.override(task_id="each").expand(value=DelayOperator(task_id="items", data={"a": 1}, **BRIEF).output)

with DAG("on_asset", schedule=[SOAKED]):
    after()

with DAG("branch"):
    wait = DelayOperator(
        task_id="wait", next_module="chosen", on_execute_callback=recorder("launch"), **BRIEF
    )
    chosen, join = recording("chosen"), recording("join")
    wait >> [chosen, join, recording("other", trigger_rule="all_done")]
    chosen >> join

with DAG("mapped"):
    waits = DelayOperator.partial(task_id="wait", next_module="after", **BRIEF).expand(data=emit(["a", "b"]))
    waits >> [after.expand(value=waits.output), recording("other")]

    @task_group
    def group(item):
        wait = DelayOperator(task_id="wait", next_module="chosen", data=item, **BRIEF)
        wait >> [recording("chosen", wait.output), recording("other")]

    group.expand(item=emit(["c", "d"]))

with DAG("cancellable"):
    wait = DelayOperator(task_id="wait", key="{{ run_id }}", on_skipped_callback=recorder("skipped"), **LONG)
    wait >> [recording(rule, trigger_rule=rule) for rule in ("all_success", "none_failed", "all_done")]
    wait >> recording("teardown").as_teardown()

with DAG("cancellable_items"):
    waits = DelayOperator.partial(task_id="wait", **LONG).expand_kwargs([{"key": k, "data": k} for k in "ab"])
    after.override(trigger_rule="none_failed").expand(value=waits.output)
    waits >> recording("shared", trigger_rule="none_failed")
    waits >> after.override(task_id="literal", trigger_rule="all_done").expand(value=[1, 2, 3])
    callbacks = {
        "on_success_callback": recorder("item done"),
        "on_skipped_callback": recorder("item skipped"),
    }
    plain = DelayOperator.partial(task_id="plain", **LONG, **callbacks).expand_kwargs(
        [{"key": k, "data": k} for k in "ab"]
    )
    after.override(task_id="plainly").expand(value=plain.output)

    @task_group
    def group(item):
        wait = DelayOperator(task_id="wait", key=item, data=item, **LONG)
        recording("next", wait.output, trigger_rule="all_done")
        emit(item) >> recording("joined", wait.output, trigger_rule="none_failed_min_one_success")

    group.expand(item=emit(["a", "b"]))

with DAG("canceller"):

    @task
    def cancel(dag_run):
        record("after", [delay.id for delay in DelayHook().cancel(key=dag_run.conf["key"], reason="replied")])

    cancel()

with DAG("mistakes"):
    last = after()
    DelayOperator(task_id="amount", delay_amount="{{ -1 }}", delay_unit="days") >> last
    DelayOperator(task_id="tiny", delay_amount="{{ 1e-9 }}", delay_unit="seconds") >> last
    DelayOperator(task_id="past", until="2020-01-01") >> last
    DelayOperator(task_id="data", data="{{ 'x' * 2**20 }}", **BRIEF) >> last
    DelayOperator(task_id="next", next_module="{{ 'typo' }}", **BRIEF) >> last
    DelayOperator(task_id="undefined", data="{{ params.nothing.here }}", **BRIEF) >> last
    DelayOperator(task_id="huge", data=lambda context, jinja_env: {"n": 2**64}, **BRIEF) >> last
    DelayOperator(task_id="nobody", key="order/{{ none }}", debounce=True, **BRIEF) >> last
    DelayOperator.partial(task_id="unit", delay_amount=1).expand(delay_unit=["weeks"]) >> last

with DAG("debounced"):
    wait = DelayOperator(task_id="wait", key="doc", debounce=True, data={"run": "{{ run_id }}"}, **LONG)
    after(wait.output)

with DAG("windowed", dagrun_timeout=timedelta(hours=1)):
    window = Window(days="mon-fri", hours="09:00-17:00", timezone="{{ dag_run.conf.zone }}", holidays="US")
    after(DelayOperator(task_id="wait", until="2031-07-04 10:00", window=window).output)

"""Waits that lead to the same branches. The key of each is its run's id and its own name."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task_group
from recording import after, recorder

from airflow_delay_provider import DelayOperator

LONG = {"duration": "1d", "on_signal": "proceed"}


def waits(*names, **arguments):
    return [DelayOperator(task_id=name, key="{{ run_id }}/" + name, **LONG, **arguments) for name in names]


def branches(*upstream, **arguments):
    for name in ("proceed", "escalate"):
        list(upstream) >> EmptyOperator(task_id=name, **arguments)


with DAG("pair"):
    branches(*waits("a", "b"))

with DAG("three"):
    three = waits("a", "b", "c", next_module="escalate")
    branches(*three)
    three >> EmptyOperator(task_id="other")

with DAG("eager"):
    branches(*waits("a", "b"), trigger_rule="one_success")

with DAG("optional"):
    a, b = waits("a", "b")
    DelayOperator(task_id="gate", duration="1d", key="{{ run_id }}/gate") >> b
    branches(a, b, trigger_rule="none_failed_min_one_success")

with DAG("items"):
    keys = [{"key": "{{ run_id }}/" + name} for name in "ab"]
    branches(DelayOperator.partial(task_id="wait", **LONG).expand_kwargs(keys))

with DAG("groups"):

    @task_group
    def group(item):
        pair = [
            DelayOperator(task_id=name, key="{{ run_id }}/" + name + "{{ ti.map_index }}", **LONG)
            for name in "ab"
        ]
        branches(*pair)

    group.expand(item=[0, 1])

with DAG("choices"):
    choices = [DelayOperator(task_id=name, duration="1s", next_module=f"after_{name}") for name in ("a", "b")]
    for name in ("after_a", "after_b", "after_neither"):
        choices >> EmptyOperator(task_id=name)

with DAG("unedited"):
    after(DelayOperator(task_id="wait", duration="2s", on_execute_callback=recorder("launch")).output)

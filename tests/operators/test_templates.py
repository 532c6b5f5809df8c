"""Templates and XComArgs inside a throttle."""

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayOperator, Throttle


def test_an_xcomarg_inside_a_partial_throttle_is_upstream():
    with DAG("dag"):
        name = task(task_id="name")(lambda: "mail")()
        mapped = DelayOperator.partial(task_id="wait", throttle=Throttle(name, 5, "1m")).expand(data=[1, 2])
    assert mapped.upstream_task_ids == {"name"}


def test_a_throttles_name_stays_text_under_native_rendering():
    with DAG("dag", render_template_as_native_obj=True):
        delay = DelayOperator(task_id="wait", key="{{ t }}", throttle=Throttle("{{ t }}", 5, "1m"))
    delay.render_template_fields({"t": "1.10"})
    assert (delay.key, delay.throttle.name) == ("1.10", "1.10")

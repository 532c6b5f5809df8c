"""Delays of the kinds that ``skip_delays()`` has to pass through."""

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayOperator

with DAG("skipped"):

    @task
    def echo(value):
        return value

    choose = DelayOperator(
        task_id="choose", duration="P30D", next_module="chosen", data={"n": 1}, client_id=7
    )
    echo.override(task_id="chosen")(choose.output)
    echo.override(task_id="other")(choose.output)
    each = DelayOperator.partial(task_id="each", delay_unit="days").expand(delay_amount=[10, 20])
    each >> echo.override(task_id="last")(None)

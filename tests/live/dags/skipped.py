"""Delays of the kinds that ``skip_delays()`` has to pass through."""

from airflow.sdk import DAG, task

from airflow_delay_provider import DelayedRunOperator, DelayHook, DelayOperator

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

with DAG("self_steering"):

    @task
    def drop_older_and_answer():
        DelayHook().cancel(key="k")
        DelayHook().hold(key_prefix="k", duration="1h")
        DelayHook().signal(key="k", data={"early": True})

    @task
    def call_off():
        assert len(DelayHook().cancel(key="later")) == 1

    wait = DelayOperator(task_id="wait", duration="1d", key="k", on_signal="answered")
    later = DelayedRunOperator(task_id="later", trigger_dag_id="skipped", duration="1d", key="later")
    drop_older_and_answer() >> wait >> echo.override(task_id="answered")(None) >> later >> call_off()

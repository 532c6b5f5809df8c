from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group

from airflow_delay_provider import DelayOperator, Throttle


@task
def after():
    pass


@task
def deadlines(dag_run):
    return [dag_run.conf["until"]] * dag_run.conf["count"]


with DAG("one_ours"):
    DelayOperator(task_id="wait", delay_amount=5, delay_unit="seconds") >> after()

with DAG("long_ours"):
    DelayOperator(task_id="wait", delay_amount=1, delay_unit="days") >> EmptyOperator(task_id="after")

with DAG("batch_ours"):
    waits = DelayOperator.partial(task_id="wait", delay_unit="seconds").expand(delay_amount=[5] * 50)
    waits >> EmptyOperator(task_id="after")

with DAG("longer_batch_ours"):
    waits = DelayOperator.partial(task_id="wait", delay_unit="seconds").expand(delay_amount=[35] * 50)
    waits >> EmptyOperator(task_id="after")

with DAG("together_ours"):
    DelayOperator.partial(task_id="wait").expand(until=deadlines()) >> after()

with DAG("throttled_ours"):

    @task_group
    def each(item):
        DelayOperator(task_id="wait", throttle=Throttle("pauses", limit=5, per="5s"), data=item) >> after()

    each.expand(item=list(range(25)))


with DAG("empty_target"):
    EmptyOperator(task_id="after")

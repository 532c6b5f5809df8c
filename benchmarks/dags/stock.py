"""The stock sensor's DAGs. A file of their own, so that its workers do not import the provider."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG, task

SHORT = timedelta(seconds=5)


@task
def after():
    pass


@task
def deadlines(dag_run):
    return [dag_run.conf["until"]] * dag_run.conf["count"]


class WaitSensorWithOutput(WaitSensor):
    """Writes two XComs as a delay does, to show what those alone cost."""

    def execute(self, context):
        for key in ("delay", "return_value"):
            context["ti"].xcom_push(key, {"delayInfo": {"delayAmount": 5, "delayUnit": "seconds"}})
        super().execute(context)


with DAG("one_stock"):
    WaitSensor(task_id="wait", time_to_wait=SHORT, deferrable=True) >> after()

for name, sensor in [("stock", WaitSensor), ("stock_with_xcoms", WaitSensorWithOutput)]:
    with DAG(f"batch_{name}"):
        waits = sensor.partial(task_id="wait", deferrable=True).expand(time_to_wait=[SHORT] * 50)
        waits >> EmptyOperator(task_id="after")

with DAG("long_stock"):
    WaitSensor(task_id="wait", time_to_wait=timedelta(days=1), deferrable=True) >> EmptyOperator(
        task_id="after"
    )

with DAG("together_stock"):
    waits = DateTimeSensorAsync.partial(task_id="wait", end_from_trigger=True).expand(target_time=deadlines())
    waits >> after()

"""Wait for an Asset, or time out. A second DAG turns each event into a signal. The tasks only print."""

from airflow.sdk import DAG, Asset, task

from airflow_delay_provider import DelayHook, DelayOperator

EXPORT = Asset("example_export")

with DAG("example_await_asset", doc_md=__doc__, params={"patience": "6h"}, tags=["example"]):

    @task
    def load(event):
        print(f"Would load the export {event}.")
        return event

    @task
    def alert():
        print("Would say that the export is late.")

    wait = DelayOperator(
        task_id="wait", duration="{{ params.patience }}", key="asset/export", on_signal="load"
    )
    wait >> [load(wait.output["signal"]), alert()]

with DAG("example_asset_arrived", doc_md=__doc__, schedule=[EXPORT], tags=["example"]):

    @task
    def tell(triggering_asset_events):
        for event in triggering_asset_events[EXPORT]:
            DelayHook().signal(key="asset/export", data=event.extra)

    tell()

"""``monitor_dag()``."""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context

from airflow_delay_provider.settings import ALWAYS_ON, MONITOR_DAG_ID


class ReconcileOperator(BaseOperator):
    """Settle the delays that nobody else saw end, backfill the overdue, and return the counts."""

    def execute(self, context: Context) -> dict[str, int]:
        from airflow_delay_provider.monitor.reconcile import reconcile

        return reconcile()


def monitor_dag(interval: timedelta = timedelta(minutes=5), **dag_arguments: Any) -> DAG:
    """Return the DAG ``delay_monitor``, which runs every ``interval``. Other arguments go to ``DAG``."""
    defaults: dict[str, Any] = {
        "dag_id": MONITOR_DAG_ID,
        "description": "Reconciles waiting delays, and backfills the expired.",
        "schedule": interval,
        "dagrun_timeout": timedelta(hours=1),
    }
    with DAG(**(ALWAYS_ON | defaults | dag_arguments)) as dag:
        # The next run is the retry.
        ReconcileOperator(task_id="reconcile", retries=0)
    return dag

"""``monitor_dag()``, which a user's DAG file calls. It loads the ledger's code only when its task runs."""

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context

from airflow_delay_provider.settings import MONITOR_DAG_ID


class ReconcileOperator(BaseOperator):
    """Close the delays whose tasks have ended unseen, fire those that are overdue, and return the counts."""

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
        "tags": ["delay"],
        # It runs from the start, one run at a time, and no failure pauses it.
        "start_date": datetime(2025, 1, 1, tzinfo=UTC),
        "catchup": False,
        "is_paused_upon_creation": False,
        "max_active_runs": 1,
        "max_consecutive_failed_dag_runs": 0,
    }
    with DAG(**(defaults | dag_arguments)) as dag:
        # A pass that fails needs no retry, because the next run does all the same work.
        ReconcileOperator(task_id="reconcile", retries=0)
    return dag

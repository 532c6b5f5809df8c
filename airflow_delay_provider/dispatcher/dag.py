"""``dispatcher_dag()``."""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context

from airflow_delay_provider.settings import ALWAYS_ON, DISPATCHER_DAG_ID


class DispatchOperator(BaseOperator):
    """Start the delayed runs that are due, and wait, deferred, for the next."""

    def __init__(self, *, max_queued_runs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_queued_runs = max_queued_runs

    def execute(self, context: Context) -> None:
        self.resume_execution("", None, context)

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> None:
        from airflow_delay_provider.dispatcher.shift import work_shift

        work_shift(self, context, self.max_queued_runs, trigger_failed="traceback" in (next_kwargs or {}))


def dispatcher_dag(*, max_queued_runs: int = 100, **dag_arguments: Any) -> DAG:
    """Return the DAG ``delay_dispatcher``. Other arguments go to ``DAG``.

    :param max_queued_runs: A DAG's delayed runs are held back while it has this many runs queued.
    """
    defaults: dict[str, Any] = {
        "dag_id": DISPATCHER_DAG_ID,
        "description": "Starts delayed runs at their deadlines.",
        # A new run starts whenever the last has ended, however it ended.
        "schedule": "@continuous",
        "dagrun_timeout": timedelta(hours=3),
    }
    with DAG(**(ALWAYS_ON | defaults | dag_arguments)) as dag:
        # Ahead of other tasks for a worker, and for a triggerer's slot.
        DispatchOperator(task_id="dispatch", max_queued_runs=max_queued_runs, retries=0, priority_weight=1000)
    return dag

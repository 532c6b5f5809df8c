"""The running task, in the ledger's terms."""

from datetime import UTC
from typing import Any

from airflow.sdk import Context

from airflow_delay_provider.ledger.model import Attempt


def attempt_of(context: Context) -> Attempt:
    ti: Any = context["ti"]
    return Attempt(
        dag_id=ti.dag_id,
        run_id=ti.run_id,
        task_id=ti.task_id,
        map_index=-1 if ti.map_index is None else ti.map_index,
        ti_id=str(ti.id),
        try_number=ti.try_number,
        max_tries=ti.max_tries,
        run_after=context["dag_run"].run_after.astimezone(UTC),
        run_started_at=context["dag_run"].start_date,
    )

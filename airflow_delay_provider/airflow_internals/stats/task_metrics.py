"""The metrics that Airflow's worker reports when a task succeeds, for a task that ends without a worker.

The task stores its tags in its trigger as it defers, and the keeper reports with them when it ends the task.
"""

from typing import Any

from airflow.sdk.observability.stats import Stats

from airflow_delay_provider.airflow_internals import compat


def tags_of(ti: Any) -> dict[str, str]:
    if compat.STATS_DERIVES_LEGACY_NAMES:
        return dict(ti.stats_tags)
    return {"dag_id": ti.dag_id, "task_id": ti.task_id}


def report_success(operator: str, tags: dict[str, str], seconds: float) -> None:
    operator_tag = "operator_name" if compat.STATS_DERIVES_LEGACY_NAMES else "operator"
    Stats.incr("ti.finish", tags={**tags, "state": "success"})
    Stats.incr("ti_successes", tags=tags)
    Stats.incr("operator_successes", tags={**tags, operator_tag: operator})
    Stats.timing("task.duration", 1000 * seconds, tags=tags)
    if not compat.STATS_DERIVES_LEGACY_NAMES:
        task = f"{tags['dag_id']}.{tags['task_id']}"
        Stats.incr(f"ti.finish.{task}.success", tags=tags)
        Stats.incr(f"operator_successes_{operator}", tags=tags)
        Stats.timing(f"dag.{task}.duration", 1000 * seconds)

"""The metrics that Airflow's worker reports when a task succeeds, for a task that ends without one."""

from typing import Any

from airflow import __version__ as airflow_version
from airflow.sdk.observability.stats import Stats

# Later versions add their own tags to a task's, and derive a metric's older name from them.
_IS_3_2 = airflow_version.startswith("3.2.")


def tags_of(ti: Any) -> dict[str, str]:
    return {"dag_id": ti.dag_id, "task_id": ti.task_id} if _IS_3_2 else dict(ti.stats_tags)


def report_success(operator: str, tags: dict[str, str], seconds: float) -> None:
    Stats.incr("ti.finish", tags={**tags, "state": "success"})
    Stats.incr("ti_successes", tags=tags)
    Stats.incr("operator_successes", tags={**tags, "operator" if _IS_3_2 else "operator_name": operator})
    Stats.timing("task.duration", 1000 * seconds, tags=tags)
    if _IS_3_2:
        task = f"{tags['dag_id']}.{tags['task_id']}"
        Stats.incr(f"ti.finish.{task}.success", tags=tags)
        Stats.incr(f"operator_successes_{operator}", tags=tags)
        Stats.timing(f"dag.{task}.duration", 1000 * seconds)

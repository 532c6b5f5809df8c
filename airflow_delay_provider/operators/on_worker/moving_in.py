"""How long a task has already waited as a stock sensor, when its DAG now has a delay under its id.

``pause`` asks as it arms the task's delay, which then counts from the task's first start.
"""

from datetime import datetime, timedelta
from typing import Any

from airflow.sdk import Context

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.airflow_internals.worker.context import attempt_of
from airflow_delay_provider.ledger.lifecycle import starts
from airflow_delay_provider.ledger.lifecycle.starts import Progress
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import utcnow


def time_waited(ledger: Ledger, task: Any, context: Context) -> timedelta | None:
    """Return the time since the task's first start, or ``None`` if this launch is its first start.

    It is a length and no moment, because Airflow's clock noted the start and the ledger's sets the deadline.

    :param task: The task as its DAG defines it, which for a mapped task is not the instance that runs.
    """
    ti: Any = context["ti"]
    # Airflow overwrites `start_date` at each poke of a sensor in reschedule mode, but keeps its reschedules.
    first_start = ti.get_first_reschedule_date(context)
    if first_start and _was_put_off_by_start_check(ledger, task, context, first_start):
        first_start = None
    # A task that comes back from a deferral has kept its `start_date`.
    if first_start is None and supervisor.is_resuming(ti):
        first_start = ti.start_date
    return None if first_start is None else max(utcnow() - first_start, timedelta())


def _was_put_off_by_start_check(
    ledger: Ledger, task: Any, context: Context, rescheduled_at: datetime
) -> bool:
    """Tell whether a reschedule came while a delay before this task still kept its work from starting.

    In ``first >> second``, a hold on the delay ``first`` can keep ``second`` at the start check for a day.
    Airflow records that just as it records a sensor's poke, but ``second`` has not begun to wait.
    """
    work_starts = [delay.started_at for delay in _delays_before(ledger, task, context)]
    return any(started_at and started_at > rescheduled_at for started_at in work_starts)


def _delays_before(ledger: Ledger, task: Any, context: Context) -> list[Progress]:
    """Return the pauses that lead to this instance of the task, and the delay that has started its run."""
    attempt = attempt_of(context)
    found = []
    for pause in graph.pauses_before(task):
        own_item = attempt.map_index if graph.share_a_mapped_group(task, pause) else None
        found += starts.of_task(ledger, attempt.workflow_id, pause.task_id, own_item)
    if token := graph.token_of(attempt.run_id):
        found += starts.of_delayed_run(ledger, token)
    return found

"""One pass of the monitor, which the task of ``monitor_dag()`` runs on a worker.

It asks Airflow about the task of every pause that is not settled. It closes the rows of tasks that have
ended, and fires the overdue pauses of live tasks, which the manual calls a backfill.
"""

import logging
from collections import Counter, defaultdict

import sqlalchemy as sa

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.stats.delay_metrics import report_backlog
from airflow_delay_provider.errors import LedgerError, StatementRefused
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.lifecycle import pauses
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_PAUSE, Filter
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import delays as table
from airflow_delay_provider.service import reconciling
from airflow_delay_provider.service.filtering import resolve
from airflow_delay_provider.service.statuses import overdue_before

log = logging.getLogger(__name__)

_COUNTS = ("checked", "alive", "cancelled", "error", "backfilled", "unknown")


def _reconcile_task(ledger: Ledger, delays: list[Delay], counts: Counter[str]) -> None:
    """Reconcile delays of one task, and add to the counts."""
    states, now = reconciling.task_states(delays), ledger.now()
    for closed in reconciling.close_ended(ledger, delays, states, now, "monitor"):
        log.info("Closed delay %d as %s. %s", closed.id, closed.status, closed.error_message)
        counts[closed.status] += 1
    fired = reconciling.fire_late(ledger, delays, states, overdue_before(now), now)
    for delay in fired:
        log.info("Backfilled delay %d. Its trigger, the keeper or its watchdog resumes the task.", delay.id)
    counts["backfilled"] += len(fired)
    counts["alive"] += sum(state not in reconciling.ENDINGS for state in states.values()) - len(fired)


def _reconcile_batch(ledger: Ledger, delays: list[Delay], counts: Counter[str]) -> None:
    """Take one task at a time, so that a task which Airflow gives no answer for holds up no other."""
    by_task = defaultdict(list)
    for delay in delays:
        by_task[delay.dag_id, delay.task_id].append(delay)
    for (dag_id, task_id), of_the_task in by_task.items():
        try:
            _reconcile_task(ledger, of_the_task, counts)
        except (LedgerError, StatementRefused):
            raise
        except Exception:
            log.exception("Left the delays of %s in %s alone: their state is unknown.", task_id, dag_id)
            counts["unknown"] += len(of_the_task)


def _report_backlog(ledger: Ledger) -> None:
    """Set the gauges. A delayed run whose target is paused or full does not count as overdue."""
    busy_targets = [
        dag_id
        for dag_id, obstacle in blocked_targets.current(ledger).items()
        if obstacle.cause in (Cause.PAUSED, Cause.FULL)
    ]
    is_unexplained = IS_PAUSE | sa.not_(among(table.c.target_dag_id, busy_targets))
    overdue = queries.count(ledger, resolve(ledger, {"status": "overdue"}), is_unexplained)
    report_backlog(waiting=queries.count(ledger, Filter(status="waiting")), overdue=overdue)


def reconcile() -> dict[str, int]:
    """Do one pass, and return its counts."""
    ledger, counts = open_ledger(), Counter(dict.fromkeys(_COUNTS, 0))
    for batch in pauses.unsettled(ledger).batches():
        counts["checked"] += len(batch)
        _reconcile_batch(ledger, batch, counts)
    _report_backlog(ledger)
    log.info("Done: %s.", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return dict(counts)

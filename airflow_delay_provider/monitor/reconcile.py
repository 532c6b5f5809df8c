"""One pass of the monitor."""

import logging
from collections import Counter, defaultdict
from datetime import datetime

from airflow_delay_provider.errors import LedgerError
from airflow_delay_provider.ledger import firing, queries
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.model import Delay, Status, utcnow
from airflow_delay_provider.monitor.airflow_api import AirflowApi, NotCleared
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.metrics import report_backlog
from airflow_delay_provider.service.endings import ENDINGS, close_ended
from airflow_delay_provider.service.lateness import overdue_before

log = logging.getLogger(__name__)

_COUNTS = ("checked", "alive", "cancelled", "error", "backfilled", "not_backfilled", "unknown")


def _stuck_since(delay: Delay) -> datetime:
    return delay.closed_at or delay.scheduled_at


def _check_task(ledger: Ledger, delays: list[Delay], counts: Counter[str]) -> list[Delay]:
    """Close the rows of one task's ended instances, and return those that need a backfill."""
    states = supervisor.task_states(delays)
    by_state = defaultdict(list)
    for delay in delays:
        by_state[states[delay.id]].append(delay)
    for state in by_state.keys() & ENDINGS.keys():
        for closed in close_ended(ledger, by_state.pop(state), state, "monitor"):
            log.info("Closed delay %d as %s. %s", closed.id, closed.status, closed.error_message)
            counts[closed.status] += 1
    cutoff = overdue_before()
    stuck = [delay for delay in by_state["deferred"] if _stuck_since(delay) < cutoff]
    for delay in by_state["deferred"]:
        # A monitor died before its clear, and the deadline has moved since. A user's clear must arm again.
        if delay.backfill_at and delay.backfill_at + firing.BACKFILL_HOLD < utcnow() < _stuck_since(delay):
            firing.unstamp(ledger, delay)
    counts["alive"] += sum(map(len, by_state.values())) - len(stuck)
    return stuck


def _backfill(ledger: Ledger, api: AirflowApi, delay: Delay) -> bool:
    """Stamp the row and clear its task. Return false if the task has moved on by itself."""
    api.client()
    if supervisor.task_states([delay])[delay.id] != "deferred" or not firing.stamp(ledger, delay, utcnow()):
        return False
    try:
        api.clear(delay)
    except NotCleared:
        firing.unstamp(ledger, delay)
        raise
    log.info("Backfilled delay %d.", delay.id)
    return True


def reconcile() -> dict[str, int]:
    ledger, api = open_ledger(), AirflowApi()
    counts = Counter(dict.fromkeys(_COUNTS, 0))
    stuck: list[Delay] = []
    for page in queries.unsettled(ledger):
        counts["checked"] += len(page)
        by_task = defaultdict(list)
        for delay in page:
            by_task[delay.dag_id, delay.task_id].append(delay)
        for (dag_id, task_id), delays in by_task.items():
            try:
                stuck += _check_task(ledger, delays, counts)
            except LedgerError:
                raise
            except Exception:
                log.exception("Left the delays of %s in %s alone: their state is unknown.", task_id, dag_id)
                counts["unknown"] += len(delays)
    for delay in sorted(stuck, key=_stuck_since):
        try:
            counts["backfilled" if _backfill(ledger, api, delay) else "alive"] += 1
        except Exception as error:
            log.warning("Could not backfill delay %d: %s", delay.id, error)
            counts["not_backfilled"] += 1
    report_backlog(
        waiting=queries.count(ledger, queries.Filter(status=Status.WAITING)),
        overdue=queries.count(ledger, queries.Filter(status=Status.WAITING, due_before=overdue_before())),
    )
    log.info("Done: %s.", ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()))
    return dict(counts)

"""One pass of the monitor."""

import logging
from collections import Counter, defaultdict

from airflow_delay_provider.errors import LedgerError
from airflow_delay_provider.ledger import pauses, queries
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.delayed_runs import IS_HELD_BACK
from airflow_delay_provider.ledger.filters import Filter
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.metrics import report_backlog
from airflow_delay_provider.service import firing
from airflow_delay_provider.service.inputs import overdue_before, read_filter

log = logging.getLogger(__name__)

_COUNTS = ("checked", "alive", "cancelled", "error", "backfilled", "unknown")


def _check(ledger: Ledger, delays: list[Delay], counts: Counter[str]) -> None:
    states, now = firing.task_states(delays), ledger.now()
    for closed in firing.close_ended(ledger, delays, states, now, "monitor"):
        log.info("Closed delay %d as %s. %s", closed.id, closed.status, closed.error_message)
        counts[closed.status] += 1
    fired = firing.fire_late(ledger, delays, states, overdue_before(now), now)
    for delay in fired:
        log.info("Backfilled delay %d. Its trigger, the keeper or its watchdog resumes the task.", delay.id)
    counts["backfilled"] += len(fired)
    counts["alive"] += sum(state not in firing.ENDINGS for state in states.values()) - len(fired)


def reconcile() -> dict[str, int]:
    ledger, counts = open_ledger(), Counter(dict.fromkeys(_COUNTS, 0))
    for page in pauses.unsettled(ledger).batches():
        counts["checked"] += len(page)
        by_task = defaultdict(list)
        for delay in page:
            by_task[delay.dag_id, delay.task_id].append(delay)
        for (dag_id, task_id), delays in by_task.items():
            try:
                _check(ledger, delays, counts)
            except LedgerError:
                raise
            except Exception:
                log.exception("Left the delays of %s in %s alone: their state is unknown.", task_id, dag_id)
                counts["unknown"] += len(delays)
    overdue = queries.count(ledger, read_filter(ledger, ledger.now(), status="overdue"), ~IS_HELD_BACK)
    report_backlog(waiting=queries.count(ledger, Filter(status="waiting")), overdue=overdue)
    log.info("Done: %s.", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return dict(counts)

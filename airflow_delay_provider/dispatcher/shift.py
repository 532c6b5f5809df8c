"""When the dispatcher works, waits deferred, and hands over to its next run."""

import logging
import time
from datetime import datetime, timedelta

from airflow.sdk import BaseOperator, Context

from airflow_delay_provider import settings
from airflow_delay_provider.dispatcher.starting import Starter
from airflow_delay_provider.errors import LedgerError
from airflow_delay_provider.ledger import leases
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.triggers.dispatch import LEAD, DispatchTrigger

log = logging.getLogger(__name__)

# A run ends after this long, at a quiet moment if one comes soon, which bounds its log.
SHIFT = timedelta(hours=1)
_OVERTIME = timedelta(minutes=10)
# With no triggerer, a row that is written during a nap is noticed only after it.
_NAP = timedelta(seconds=60)
_NAP_WHILE_HOLDING = timedelta(seconds=15)
_PATIENCE_WITH_A_BUSY_DAG = timedelta(seconds=10)


def _work(starter: Starter, until: datetime) -> timedelta:
    """Start runs while any is due or nearly so. Return the time to the next deadline, a nap at most."""
    last_start = utcnow()
    while (now := utcnow()) < until:
        started = starter.started
        if starter.start_due():
            last_start = utcnow() if starter.started > started else last_start
            continue
        held = starter.held(now)
        upcoming = leases.due(starter.ledger, now + _NAP, 1, held)
        ready_at = upcoming[0].lease_until or upcoming[0].scheduled_at if upcoming else now + _NAP
        is_draining = starter.started and held != starter.held(now + LEAD)
        if ready_at - now > LEAD and not (is_draining and now - last_start < _PATIENCE_WITH_A_BUSY_DAG):
            return ready_at - now
        time.sleep(min(max((ready_at - utcnow()).total_seconds(), 0.01), 0.5))
    return timedelta()


def work_shift(operator: BaseOperator, context: Context, max_queued_runs: int, trigger_failed: bool) -> None:
    shift_ends = (context["dag_run"].start_date or utcnow()) + SHIFT
    held: list[str] = []
    try:
        starter = Starter(open_ledger(), max_queued_runs)
        idle = _work(starter, until=max(shift_ends, utcnow()) + _OVERTIME)
        held = starter.held(utcnow() - timedelta(seconds=1))
        if starter.started:
            log.info("Started %d runs.", starter.started)
    except LedgerError as error:
        log.warning("%s Delayed runs wait until the ledger is back.", error)
        # The trigger may reach a ledger that workers cannot, and would wake this task without pause.
        time.sleep(LEAD.total_seconds())
        idle = _NAP
    if utcnow() > shift_ends + _OVERTIME or (utcnow() > shift_ends and idle > 3 * LEAD):
        return
    if trigger_failed:
        log.warning("The trigger failed. Is the provider installed on the triggerer?")
        time.sleep(min(idle, _NAP_WHILE_HOLDING).total_seconds())
    nap = _NAP_WHILE_HOLDING if held else _NAP
    operator.defer(
        trigger=DispatchTrigger(nap.total_seconds(), held),
        method_name="resume_execution",
        timeout=min(idle, nap) + settings.grace(),
    )

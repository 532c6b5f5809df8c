"""Putting off the watchdogs of throttled pauses. This is a part of the job "shelve triggers".

A pause's watchdog is the timeout of its deferral, which sends the task to a worker soon after the deadline.
If 10,000 pauses queue in a throttle, each would take a worker only to defer again. So each watchdog is put
off by as long as its pause has queued. It then still ends the pause if the keeper is gone.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.hints import shelf
from airflow_delay_provider.airflow_internals.hints.shelf import DeferredDelay
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import batched

_AT_LEAST = timedelta(minutes=10)
# On MySQL, the column that holds a trigger's timeout ends in 2038.
_AT_MOST = timedelta(days=365)


def _put_off_throttled(deferred: Iterable[DeferredDelay], notice: timedelta, now: datetime) -> None:
    trigger_ids = {each.delay_id: each.trigger_id for each in deferred if each.delay_id}
    new_times = {}
    for delay in queries.get_many(open_ledger(), list(trigger_ids)):
        if delay.is_waiting and delay.throttle:
            has_queued = now - delay.scheduled_at
            # Twice the notice at least, or with a long grace it would be near again at once.
            put_off_by = min(max(has_queued, _AT_LEAST, 2 * notice), _AT_MOST)
            new_times[trigger_ids[delay.id]] = now + put_off_by
    shelf.set_watchdogs(new_times)


class WatchdogPostponer:
    def __init__(self) -> None:
        # Those that the last round has looked up in the ledger. Most are not throttled, and stay as they are.
        self._looked_up: set[DeferredDelay] = set()

    def work(self, deferred: Iterable[DeferredDelay], now: datetime) -> None:
        # A throttled pause sets its watchdog four graces after its deadline, so it is seen with three to go.
        notice = 3 * settings.grace()
        overdue = [each for each in deferred if each.deadline and each.deadline < now]
        near = {each for each in overdue if each.watchdog_at and each.watchdog_at < now + notice}
        for batch in batched(near - self._looked_up):
            _put_off_throttled(batch, notice, now)
        self._looked_up = near

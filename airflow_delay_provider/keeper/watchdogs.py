"""Putting off the watchdogs of throttled pauses, which would take a worker only to queue again.

Each is put off by as long as its pause has queued, so it still ends the pause if the keeper is gone.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from airflow_delay_provider import settings
from airflow_delay_provider.ledger import queries
from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.runtime import shelf
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.shelf import Wait

_AT_LEAST = timedelta(minutes=10)
# On MySQL, the column that holds a trigger's timeout ends in 2038.
_AT_MOST = timedelta(days=365)


class Postponer:
    def __init__(self) -> None:
        self._judged: set[Wait] = set()

    def work(self, waits: Iterable[Wait], now: datetime) -> None:
        # A throttled pause defers with four graces to spare.
        soon = now + 3 * settings.grace()
        near = {
            w for w in waits if w.watchdog_at and w.watchdog_at < soon and w.deadline and w.deadline < now
        }
        for batch in batched(near - self._judged):
            triggers = {wait.delay_id: wait.trigger_id for wait in batch if wait.delay_id}
            rows = queries.get_many(open_ledger(), list(triggers))
            shelf.set_watchdogs(
                {
                    triggers[row.id]: now
                    + min(max(now - row.scheduled_at, _AT_LEAST, 2 * (soon - now)), _AT_MOST)
                    for row in rows
                    if row.is_waiting and row.throttle
                }
            )
        self._judged = near

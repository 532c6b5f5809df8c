"""The keeper's job of following each fired delay until its work has started.

It lets delays expire, says why work is stalled, notes that none will come, and wakes the tasks that the start
check has put off once they may go on. It stops nothing: the start check does that.
"""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from uuid import UUID

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.metadata import airflow_db, next_tasks, reschedules, stalls
from airflow_delay_provider.airflow_internals.metadata.next_tasks import RunOfWork, Work
from airflow_delay_provider.airflow_internals.stats import delay_metrics
from airflow_delay_provider.ledger.lifecycle import following, starts
from airflow_delay_provider.ledger.lifecycle.following import Look
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay, utcnow
from airflow_delay_provider.service import filtering

# A cancel or a resume can come from any process, so the ledger is polled, for one entry of an index.
_POLL_SECONDS = 0.25
# The gap between looks at work that has failed, which only a person's clear brings back.
_GAP_AFTER_A_FAILURE = timedelta(minutes=10)


class _Findings:
    """What one look at a batch of rows has found."""

    def __init__(self, causes: stalls.Causes, now: datetime, crowd: int) -> None:
        self._causes, self._now, self._crowd, self._grace = causes, now, crowd, settings.grace()
        self.to_wake: set[UUID] = set()
        self.unchecked: list[Delay] = []
        self.over: list[Delay] = []
        self.looks: dict[Delay, Look] = {}

    def add(self, row: Delay, run: RunOfWork | None, work: Work | None) -> None:
        if work:
            self.to_wake.update(each.id for each in stalls.overslept(row, work, self._now))
        if row.started_at or run is None:
            self.over.append(row)
        elif run.dag is None and not run.has_ended:
            self.looks[row] = self._look_at(row, run, stalls.Ready(self._since(row), None))
        elif work is None:
            self.over.append(row)
        elif row.is_followed and self._cannot_ask(work):
            self.unchecked.append(row)
        elif work.is_to_come:
            self.looks[row] = self._look_at(row, run, stalls.longest_ready(work, self._since(row)))
        elif row.is_followed and (cause := stalls.failure_before_start(work, self._since(row))):
            self.looks[row] = Look(self._now + _GAP_AFTER_A_FAILURE, cause)
        else:
            self.over.append(row)

    def _since(self, row: Delay) -> datetime:
        """Return since when nothing in the ledger has kept the row's work from starting."""
        return row.expected_at or row.executed_at or self._now

    @staticmethod
    def _cannot_ask(work: Work) -> bool:
        """Tell whether a queue was listed as unchecked after the delay had let its work go."""
        tasks = [each.task for each in work.first]
        has_let_go = work.own is None or work.own.is_finished
        return has_let_go and not graph.all_can_ask(tasks, settings.unchecked_queues())

    def _look_at(self, row: Delay, run: RunOfWork, ready: stalls.Ready | None) -> Look:
        next_look = following.after_backoff(self._since(row), self._now, self._crowd)
        if ready is None or not row.is_followed:
            return Look(next_look)
        stalled_at = ready.since + self._grace
        if self._now <= stalled_at:
            return Look(min(next_look, stalled_at))
        return Look(next_look, self._causes.of(run, ready.instance))


def _look(ledger: Ledger, rows: Sequence[Delay], now: datetime, crowd: int) -> None:
    runs = next_tasks.runs_of(rows)
    readable = [row for row in rows if row.id in runs and runs[row.id].dag]
    with airflow_db.reading() as session:
        works = next_tasks.read(session, readable, runs, starts.output_finder(ledger))
        found = _Findings(stalls.Causes(session), now, crowd)
        for row in rows:
            found.add(row, runs.get(row.id), works.get(row.id))
    reschedules.bring_forward(found.to_wake)
    if found.unchecked:
        starts.count_as_started(ledger, found.unchecked, now)
    if found.over:
        following.finish(ledger, found.over)
    if found.looks:
        following.go_on(ledger, found.looks)


class Follower:
    def __init__(self) -> None:
        # How many rows are followed. The more there are, the less often each gets a look.
        self._crowd = 0
        # How far the ledger's clock is ahead, so that an idle poll need not ask for it.
        self._skew = timedelta()

    def work(self) -> float:
        ledger = open_ledger()
        if (first := following.next_look(ledger)) is None or first > utcnow() + self._skew:
            return _POLL_SECONDS
        rows, has_more = following.due(ledger, now := ledger.now())
        if rows:
            _look(ledger, rows, now, self._crowd)
        return 0.01 if has_more else _POLL_SECONDS

    def count(self) -> float:
        """A job of its own, because it can take a second, and a task that is to be woken must not wait."""
        ledger, began = open_ledger(), time.monotonic()
        self._skew = ledger.now() - utcnow()
        self._crowd = following.count(ledger)
        delay_metrics.report_stalled(queries.count(ledger, filtering.resolve(ledger, {"status": "stalled"})))
        # The more there are to count, the less often they are counted.
        return min(max(10, 200 * (time.monotonic() - began)), 120)

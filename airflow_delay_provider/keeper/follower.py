"""Following each fired delay until its work has started: stopping that work, or saying why it stalls."""

import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from airflow_delay_provider import settings
from airflow_delay_provider.ledger import following, queries
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.following import Look
from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime import airflow_db, metrics, next_tasks, stalls, stopping
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service import filtering

# A late cancel can come from any process, so the ledger is polled, for one entry of an index.
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 0.05


def _settle(ledger: Ledger, rows: Sequence[Delay], runs: Mapping[int, next_tasks.Run]) -> bool:
    """Give late cancels their verdicts. Tell whether any is still without one."""
    verdicts = stopping.stop(rows, runs)
    if won := [row for row in rows if verdicts.get(row.id)]:
        following.stopped(ledger, won, ledger.now())
    if lost := [row for row in rows if verdicts.get(row.id) is False]:
        following.finish(ledger, lost)
    return len(verdicts) < len(rows)


def _look(
    ledger: Ledger, rows: Sequence[Delay], runs: Mapping[int, next_tasks.Run], now: datetime, crowd: int
) -> None:
    over, looks, grace = [], {}, settings.grace()
    with airflow_db.reading() as session:
        causes = stalls.Causes(session)
        works = next_tasks.read(session, [row for row in rows if row.id in runs and runs[row.id].dag], runs)
        for row in rows:
            run, work, fired_at = runs.get(row.id), works.get(row.id), row.executed_at or now
            if run and run.dag is None and run.state in ("queued", "running"):
                turn: stalls.Turn | None = stalls.Turn(fired_at, None)
            elif run and work and work.is_left and not work.has_started:
                turn = stalls.turn_of(work, fired_at)
            else:
                over.append(row)
                continue
            at = following.after_backoff(fired_at, now, crowd)
            if turn and turn.since + grace < now:
                looks[row] = Look(at, causes.of(run, turn.instance))
            else:
                looks[row] = Look(min(at, turn.since + grace) if turn else at)
    if over:
        following.finish(ledger, over)
    if looks:
        following.go_on(ledger, looks)


class Follower:
    def __init__(self) -> None:
        self._crowd = 0
        # How far the ledger's clock is ahead, so that an idle poll need not ask for it.
        self._skew = timedelta()

    def work(self) -> float:
        ledger = open_ledger()
        if (first := following.next_look(ledger)) is None or first > utcnow() + self._skew:
            return _POLL_SECONDS
        rows, has_more = following.due(ledger, now := ledger.now())
        runs = next_tasks.runs_of(rows)
        late = [row for row in rows if row.late_cancel and row.id in runs and runs[row.id].dag]
        is_undecided = _settle(ledger, late, runs)
        settled = {row.id for row in late}
        if others := [row for row in rows if row.id not in settled]:
            # They are read anew, since a run keeps the task instances that were read for it.
            _look(ledger, others, next_tasks.runs_of(others) if late else runs, now, self._crowd)
        return _RETRY_SECONDS if is_undecided else 0.01 if has_more else _POLL_SECONDS

    def count(self) -> float:
        """A job of its own, because it can take a second, and a late cancel must not wait for it."""
        ledger, began = open_ledger(), time.monotonic()
        self._skew = ledger.now() - utcnow()
        self._crowd = following.count(ledger)
        metrics.report_stalled(queries.count(ledger, filtering.resolve(ledger, {"status": "stalled"})))
        # The more there are to count, the less often they are counted.
        return min(max(10, 200 * (time.monotonic() - began)), 120)

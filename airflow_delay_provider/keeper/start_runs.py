"""The keeper's job "start runs": starting exactly one run for each delayed run that is due.

A row is leased before its run is created, and the run's id comes from the row's token. So after a crash
the next keeper only has to look whether that run exists.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.metadata import airflow_db, dag_runs
from airflow_delay_provider.errors import (
    DelayError,
    InvalidData,
    LedgerError,
    RunRefused,
    StatementRefused,
    describe_error,
)
from airflow_delay_provider.ledger.conditions import blocked_targets, throttles
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause, Obstacle
from airflow_delay_provider.ledger.lifecycle import delayed_runs, starts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import BATCH_SIZE, Ledger
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.service import targets
from airflow_delay_provider.values import check_stored

log = logging.getLogger(__name__)

_RUNS_PER_BATCH = 20
_REST_AFTER_A_FAULT_SECONDS = 5.0
# A batch takes no more rows after this long, and the other targets no longer wait for it.
_TURN_SECONDS = 0.5
# Each batch takes one of the API server's connections to Airflow's database.
_MOST_BATCHES_AT_ONCE = 6


@dataclass
class _TargetQueue:
    """What the keeper remembers of a target that has rows due."""

    # A reading of time.monotonic, before which a target that has just failed is not tried again.
    resting_until: float = 0.0
    # Whether the last batch met rows that it could not lease. The next then reads further ahead.
    meets_held_rows: bool = False


def settle_abandoned(ledger: Ledger, now: datetime, being_served: Collection[str] = ()) -> None:
    """Settle the rows whose leases have run out, as after a crash, by looking whether their runs exist."""
    if rows := [row for row in delayed_runs.abandoned(ledger, now) if row.target_dag_id not in being_served]:
        started = dag_runs.started(rows)
        delayed_runs.complete(ledger, started, now, skip_locked=True)
        delayed_runs.release(ledger, [row for row in rows if row not in started], now)


@dataclass
class _Lease:
    """A leased row, and the reading of ``time.monotonic`` at which its lease ends."""

    ledger: Ledger
    row: Delay
    ends: float

    def keep(self) -> float:
        """Renew the lease if a run has taken long to create. Return when it ends."""
        began = time.monotonic()
        is_short = self.ends - began < airflow_db.IDLE_SECONDS + 1
        if is_short and (renewed := delayed_runs.renew(self.ledger, self.row, self.ledger.now())):
            self.row, self.ends = renewed, began + delayed_runs.LEASE.total_seconds()
        elif is_short:
            raise dag_runs.TooLate
        return self.ends


def _start(ledger: Ledger, target: airflow_db.DagRow, leased: list[Delay], lease_ends: float) -> None:
    data = queries.data_of(ledger, [row.id for row in leased])
    started, untried, turn_ends = [], list(leased), time.monotonic() + _TURN_SECONDS
    dag = airflow_db.definition(target.version_id, target.version_hash).dag
    will_ask = graph.all_can_ask(graph.first_tasks_of_a_run(dag), settings.unchecked_queues())
    try:
        while untried and time.monotonic() < turn_ends:
            # After an error that is not ours the run may exist, so the row keeps its lease until that ends.
            lease = _Lease(ledger, row := untried.pop(0), lease_ends)
            # If the run's tasks cannot ask the ledger, this is the last moment at which a cancel can stop
            # them.
            if not will_ask and not starts.count_as_started(ledger, [row], ledger.now()):
                continue
            try:
                check_stored(data[row.id])
                dag_runs.start(target, row, queries.output_of(ledger, row, data[row.id]), lease.keep)
            except (InvalidData, RunRefused) as error:
                log.warning("Delay %d failed. %s", row.id, error)
                delayed_runs.release(ledger, [row], ledger.now(), refusal=str(error))
            except dag_runs.TooLate:
                untried.append(lease.row)
                break
            else:
                started.append(row)
    finally:
        if started:
            delayed_runs.complete(ledger, started, ledger.now())
        if untried:
            delayed_runs.release(ledger, untried, ledger.now())


def _in_a_thread(name: str, work: Callable[[], bool]) -> Future[bool]:
    """Start a daemon thread. The API server would wait for a ``ThreadPoolExecutor``'s as it stops."""
    future = Future[bool]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"keeper: start runs of {name}", daemon=True).start()
    return future


class Starter:
    """Each target's batch has a thread of its own, so that a slow DAG holds up no other."""

    def __init__(self) -> None:
        self._queues: dict[str, _TargetQueue] = {}
        self._obstacles: dict[str, Obstacle] = {}
        self._batches: dict[str, Future[bool]] = {}

    def work(self) -> float:
        ledger, began = open_ledger(), time.monotonic()
        now = ledger.now()
        settle_abandoned(ledger, now, self._batches.keys())
        next_turn = throttles.put_back(ledger, now)
        is_any_due, upcoming = delayed_runs.deadlines_around(ledger, now)
        due = sorted(delayed_runs.due_targets(ledger, now)) if is_any_due else []
        self._obstacles = blocked_targets.current(ledger)
        self._queues = {target: self._queues.get(target, _TargetQueue()) for _, target in due}
        for target in self._obstacles.keys() - self._queues.keys():
            self._note(ledger, target, None)
        self._begin_batches(ledger)
        if self._collect_batches():
            return 0.01
        wake = min(filter(None, (upcoming, next_turn)), default=None)
        until_due = (wake - now).total_seconds() - (time.monotonic() - began) if wake else 1.0
        return min(1.0, max(0.01, until_due))

    def _begin_batches(self, ledger: Ledger) -> None:
        """Begin one batch for each target in turn. The next begins when it is done, or has had its time."""
        for target, queue in self._queues.items():
            running = [batch for batch in self._batches.values() if not batch.done()]
            is_free = target not in self._batches and len(running) < _MOST_BATCHES_AT_ONCE
            if is_free and time.monotonic() >= queue.resting_until:
                self._batches[target] = _in_a_thread(target, partial(self._serve, ledger, target, queue))
                wait([self._batches[target]], _TURN_SECONDS)

    def _collect_batches(self) -> bool:
        """Take the results of the batches that are done. Tell whether the next round should come at once."""
        done = [self._batches.pop(target) for target, batch in list(self._batches.items()) if batch.done()]
        # Every result is taken, so that no batch's error goes unseen.
        has_more = [batch.result() for batch in done]
        if any(has_more):
            return True
        if self._batches:
            wait(self._batches.values(), 0.2, FIRST_COMPLETED)
        return bool(self._batches)

    def _note(self, ledger: Ledger, target_id: str, cause: Cause | None, reason: str | None = None) -> bool:
        """Record the target's obstacle, and tell whether that is news."""
        known = self._obstacles.get(target_id)
        if is_news := (known[:2] if known else (None, None)) != (cause, reason):
            blocked_targets.note(ledger, target_id, cause, reason, ledger.now())
            # What was read is out of date now. If this batch goes on to fail for the old cause, that is news.
            self._obstacles.pop(target_id, None)
        return is_news

    def _serve(self, ledger: Ledger, target_id: str, queue: _TargetQueue) -> bool:
        """Start a batch of the target's runs, or record why not. Tell whether there is more to do."""
        try:
            return self._start_batch(ledger, target_id, queue)
        except (LedgerError, StatementRefused):
            raise
        except DelayError as error:
            cause, reason = Cause.BROKEN, str(error)
        except Exception as error:
            is_database = isinstance(error, sa.exc.SQLAlchemyError)
            fix = "Check its database." if is_database else "Try a run by hand. If it starts, report this."
            cause, reason = Cause.OUTAGE, f"Airflow could not start the run ({describe_error(error)}). {fix}"
        if self._note(ledger, target_id, cause, reason):
            log.warning("The delayed runs of %s are tried again. %s", target_id, reason)
        elif (known := self._obstacles.get(target_id)) and delayed_runs.give_up(
            ledger, target_id, known, ledger.now()
        ):
            return True
        queue.resting_until = time.monotonic() + _REST_AFTER_A_FAULT_SECONDS
        return False

    def _start_batch(self, ledger: Ledger, target_id: str, queue: _TargetQueue) -> bool:
        if (target := dag_runs.find_target(target_id)) is None:
            raise targets.missing(target_id)
        if target.is_paused or target.is_draining:
            state = "paused" if target.is_paused else "draining"
            self._note(ledger, target_id, Cause.PAUSED, f"Its DAG `{target_id}` is {state}. Unpause it.")
            return False
        most = settings.max_queued_runs()
        if (room := most - dag_runs.queued(target_id)) <= 0:
            fix = "Check that the scheduler runs, or raise the DAG's max_active_runs."
            self._note(ledger, target_id, Cause.FULL, f"Its DAG `{target_id}` has {most} runs queued. {fix}")
            return False
        targets.require_allowed_run_ids()
        # Loaded before the lease begins, since a large DAG takes its time.
        airflow_db.definition(target.version_id, target.version_hash)
        began, now, size = time.monotonic(), ledger.now(), min(room, _RUNS_PER_BATCH)
        rows = delayed_runs.due(ledger, target_id, now, BATCH_SIZE if queue.meets_held_rows else size)
        if not rows:
            # The due rows are all leased, as they stay after a failure. So the obstacle is not cleared.
            return False
        self._note(ledger, target_id, None)
        leased, moved_on = delayed_runs.lease(ledger, rows, now, settings.grace(), size)
        # Rows that are held or locked must not hide those behind them.
        queue.meets_held_rows = moved_on > len(leased) or len(leased) < min(size, len(rows))
        if leased:
            _start(ledger, target, leased, began + delayed_runs.LEASE.total_seconds())
        return moved_on > 0

"""Starting exactly one run for each delayed run that is due.

A row is leased before its run is created, and the run's id comes from the row's token. So after a crash
the next keeper only has to look whether that run exists.
"""

import logging
import time
from dataclasses import dataclass
from datetime import datetime

from airflow_delay_provider import settings
from airflow_delay_provider.errors import DelayError, InvalidData, LedgerError, RunRefused
from airflow_delay_provider.ledger import delayed_runs, obstacles, queries, throttles
from airflow_delay_provider.ledger.database import BATCH_SIZE, Ledger
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.ledger.obstacles import Cause, Obstacle
from airflow_delay_provider.runtime import dag_runs, database
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service import targets
from airflow_delay_provider.values import check_stored

log = logging.getLogger(__name__)

_BATCH = 20
_REST_AFTER_A_FAULT_SECONDS = 5.0


@dataclass
class _Queue:
    """What the keeper remembers of a target that has rows due."""

    resting_until: float = 0.0
    meets_held_rows: bool = False


def settle_abandoned(ledger: Ledger, now: datetime) -> None:
    if rows := delayed_runs.abandoned(ledger, now):
        started = dag_runs.started(rows)
        delayed_runs.complete(ledger, started, now, skip_locked=True)
        delayed_runs.release(ledger, [row for row in rows if row not in started], now)


def _note(row: Delay) -> str:
    by = (
        f" by the task {row.task_id} of the run {row.workflow_id}"
        if row.owner
        else f" by {row.options.asked_by}"
    )
    return f"Delay {row.id}, scheduled{by}."


def _start(ledger: Ledger, target: database.Dag, leased: list[Delay], lease_ends: float) -> None:
    data = queries.data_of(ledger, [row.id for row in leased])
    started, untried = [], list(leased)
    try:
        while untried:
            # After an error that is not ours the run may exist, so the row keeps its lease until that ends.
            row = untried.pop(0)
            try:
                check_stored(data[row.id])
                dag_runs.start(
                    target,
                    str(row.target_run_id),
                    queries.output_of(ledger, row, data[row.id]),
                    _note(row),
                    lease_ends,
                )
            except (InvalidData, RunRefused) as error:
                log.warning("Delay %d failed. %s", row.id, error)
                delayed_runs.release(ledger, [row], ledger.now(), refusal=str(error))
            except dag_runs.TooLate:
                untried.append(row)
                break
            else:
                started.append(row)
    finally:
        delayed_runs.complete(ledger, started, ledger.now())
        if untried:
            delayed_runs.release(ledger, untried, ledger.now())


class Starter:
    def __init__(self) -> None:
        self._queues: dict[str, _Queue] = {}
        self._obstacles: dict[str, Obstacle] = {}

    def work(self) -> float:
        ledger, began = open_ledger(), time.monotonic()
        now = ledger.now()
        settle_abandoned(ledger, now)
        next_turn = throttles.put_back(ledger, now)
        is_any_due, upcoming = delayed_runs.deadlines_around(ledger, now)
        due = sorted(delayed_runs.due_targets(ledger, now)) if is_any_due else []
        self._obstacles = obstacles.current(ledger)
        self._queues = {target: self._queues.get(target, _Queue()) for _, target in due}
        for target in self._obstacles.keys() - self._queues.keys():
            self._note(ledger, target, None)
        # One batch for each target in turn, so that none holds up another.
        if sum(self._serve(ledger, target, queue) for target, queue in self._queues.items()):
            return 0.01
        wake = min(filter(None, (upcoming, next_turn)), default=None)
        until_due = (wake - now).total_seconds() - (time.monotonic() - began) if wake else 1.0
        return min(1.0, max(0.01, until_due))

    def _note(self, ledger: Ledger, target_id: str, cause: Cause | None, reason: str | None = None) -> bool:
        """Record the target's obstacle, and tell whether that is news."""
        known = self._obstacles.get(target_id)
        if is_news := (known[:2] if known else (None, None)) != (cause, reason):
            obstacles.note(ledger, target_id, cause, reason, ledger.now())
        return is_news

    def _serve(self, ledger: Ledger, target_id: str, queue: _Queue) -> bool:
        """Start a batch of the target's runs, or record why not. Tell whether there is more to do."""
        if time.monotonic() < queue.resting_until:
            return False
        try:
            return self._start_batch(ledger, target_id, queue)
        except LedgerError:
            raise
        except DelayError as error:
            cause, reason = Cause.BROKEN, str(error)
        except Exception as error:
            # Its text could quote the data.
            cause, reason = (
                Cause.OUTAGE,
                f"Airflow could not start the run ({type(error).__name__}). Check its database.",
            )
        if self._note(ledger, target_id, cause, reason):
            log.warning("The delayed runs of %s are tried again. %s", target_id, reason)
        elif delayed_runs.give_up(ledger, target_id, self._obstacles[target_id], ledger.now()):
            return True
        queue.resting_until = time.monotonic() + _REST_AFTER_A_FAULT_SECONDS
        return False

    def _start_batch(self, ledger: Ledger, target_id: str, queue: _Queue) -> bool:
        if (target := dag_runs.find_target(target_id)) is None:
            raise targets.missing(target_id)
        if target.is_paused:
            self._note(ledger, target_id, Cause.PAUSED, f"The DAG {target_id} is paused.")
            return False
        most = settings.max_queued_runs()
        if (room := most - dag_runs.queued(target_id)) <= 0:
            self._note(ledger, target_id, Cause.FULL, f"The DAG {target_id} has {most} runs queued.")
            return False
        targets.require_allowed_run_ids()
        # Loaded before the lease begins, since a large DAG takes its time.
        database.definition(target.version_id, target.version_hash)
        self._note(ledger, target_id, None)
        began, now, size = time.monotonic(), ledger.now(), min(room, _BATCH)
        rows = delayed_runs.due(ledger, target_id, now, BATCH_SIZE if queue.meets_held_rows else size)
        leased, moved_on = delayed_runs.lease(ledger, rows, now, settings.grace(), size) if rows else ([], 0)
        queue.meets_held_rows = moved_on > len(leased)
        if leased:
            _start(ledger, target, leased, began + delayed_runs.LEASE.total_seconds())
        return moved_on > 0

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
from airflow_delay_provider.ledger import delayed_runs, firing, queries
from airflow_delay_provider.ledger.database import BATCH_SIZE, Ledger
from airflow_delay_provider.ledger.model import Delay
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

    # The reason that is being written into its rows, how far that has come, and when it starts over.
    why: str | None = None
    explained_to: datetime | None = None
    start_over_at: float = 0.0
    fault: str | None = None
    resting_until: float = 0.0
    meets_held_rows: bool = False


def settle_abandoned(ledger: Ledger, now: datetime) -> None:
    if rows := delayed_runs.abandoned(ledger, now):
        delayed_runs.complete(ledger, dag_runs.started(rows), now)
        delayed_runs.release(ledger, rows, now)


def _note(row: Delay) -> str:
    by = f" by the task {row.task_id} of the run {row.workflow_id}" if row.run_id else " over REST or the CLI"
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
                    target, str(row.target_run_id), row.output(data[row.id]), _note(row), lease_ends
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

    def work(self) -> float:
        ledger, began = open_ledger(), time.monotonic()
        now = ledger.now()
        settle_abandoned(ledger, now)
        is_any_due, upcoming = delayed_runs.outlook(ledger, now)
        due = sorted(delayed_runs.due_targets(ledger, now)) if is_any_due else []
        self._queues = {target: self._queues.get(target, _Queue()) for _, target in due}
        # One batch for each target in turn, so that none holds up another.
        if sum(self._serve(ledger, target, queue) for target, queue in self._queues.items()):
            return 0.01
        until_due = (upcoming - now).total_seconds() - (time.monotonic() - began) if upcoming else 1.0
        return min(1.0, max(0.01, until_due))

    def _serve(self, ledger: Ledger, target_id: str, queue: _Queue) -> bool:
        """Start a batch of the target's runs, or tell its rows why not. Tell whether there is more to do."""
        if time.monotonic() >= queue.resting_until:
            try:
                return self._start_batch(ledger, target_id, queue)
            except LedgerError:
                raise
            except DelayError as error:
                fault = str(error)
            except Exception as error:
                # Its text could quote the data.
                fault = f"Airflow could not start the run ({type(error).__name__}). Check its database."
            if fault != queue.fault:
                log.warning("The delayed runs of %s are tried again for a day. %s", target_id, fault)
            queue.fault, queue.resting_until = fault, time.monotonic() + _REST_AFTER_A_FAULT_SECONDS
        return self._explain(ledger, target_id, queue, str(queue.fault), is_fault=True)

    def _start_batch(self, ledger: Ledger, target_id: str, queue: _Queue) -> bool:
        if (target := dag_runs.find_target(target_id)) is None:
            raise targets.missing(target_id)
        if target.is_paused:
            return self._explain(ledger, target_id, queue, f"The DAG {target_id} is paused.")
        most = settings.max_queued_runs()
        if (room := most - dag_runs.queued(target_id)) <= 0:
            return self._explain(ledger, target_id, queue, f"The DAG {target_id} has {most} runs queued.")
        targets.require_allowed_run_ids()
        # Loaded before the lease begins, since a large DAG takes its time.
        database.definition(target.version_id, target.version_hash)
        began, now, size = time.monotonic(), ledger.now(), min(room, _BATCH)
        rows = delayed_runs.due(ledger, target_id, now, BATCH_SIZE if queue.meets_held_rows else size)
        leased, moved_on = firing.lease(ledger, rows, now, settings.grace(), size) if rows else ([], 0)
        queue.meets_held_rows = moved_on > len(leased)
        if leased:
            _start(ledger, target, leased, began + delayed_runs.LEASE.total_seconds())
        return moved_on > 0

    def _explain(
        self, ledger: Ledger, target_id: str, queue: _Queue, why: str, is_fault: bool = False
    ) -> bool:
        began = time.monotonic()
        # Starting over finds rows that were armed for a time in the past. It reads the whole backlog.
        starts_over = why != queue.why or began >= queue.start_over_at
        start = None if starts_over else queue.explained_to
        queue.explained_to, has_more = delayed_runs.explain(
            ledger, target_id, ledger.now(), why, is_fault, start
        )
        if starts_over or has_more:
            queue.why, queue.start_over_at = why, began + 200 * (time.monotonic() - began)
        return has_more

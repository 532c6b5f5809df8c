"""Starting exactly one run for each due row."""

import logging
from collections import defaultdict
from datetime import datetime, timedelta

from airflow.sdk.exceptions import AirflowRuntimeError

from airflow_delay_provider.errors import MissingTargetDag, RunRefused
from airflow_delay_provider.ledger import leases, queries
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.service.lateness import postpone_if_closed

log = logging.getLogger(__name__)

_BATCH = 50
_HOLD_WHEN_BUSY = timedelta(seconds=1)
_HOLD_WHEN_FAILING = timedelta(seconds=30)
# No request starts this close to the end of its lease.
_LEASE_MARGIN = leases.LEASE / 2


class Starter:
    def __init__(self, ledger: Ledger, max_queued_runs: int) -> None:
        self.ledger = ledger
        self.max_queued_runs = max_queued_runs
        self.started = 0
        self._held_until: dict[str, datetime] = {}
        # For one batch only: the other targets get a turn, and bad rows do not starve their own target.
        self._sitting_out: list[str] = []

    def held(self, at: datetime) -> list[str]:
        """Return the DAGs that are passed over, so that they hold up no other."""
        return sorted(target for target, until in self._held_until.items() if until > at)

    def start_due(self) -> bool:
        """Work through one batch, oldest first. Return whether more may be due."""
        now = utcnow()
        sitting_out, self._sitting_out = self._sitting_out, []
        by_target = defaultdict(list)
        for row in leases.due(self.ledger, now, _BATCH, self.held(now) + sitting_out):
            by_target[str(row.target_dag_id)].append(row)
        for target, rows in by_target.items():
            room = self.max_queued_runs - supervisor.count_runs(target, states=["queued"])
            if room < len(rows):
                self._held_until[target] = utcnow() + _HOLD_WHEN_BUSY
            if room > 0:
                self._start(target, rows[:room])
        return bool(by_target or sitting_out)

    def _start(self, target: str, rows: list[Delay]) -> None:
        abandoned = {row.id for row in rows if row.lease_until}
        leased = leases.take(self.ledger, rows, utcnow())
        # Whoever held an expired lease may have started the run.
        done = [
            r
            for r in leased
            if r.id in abandoned and supervisor.count_runs(target, run_ids=[r.target_run_id])
        ]
        untried = [row for row in leased if row not in done]
        data = queries.data_of(self.ledger, [row.id for row in untried])
        missing = None
        while untried and (untried[0].lease_until or utcnow()) - utcnow() > _LEASE_MARGIN:
            row = untried.pop(0)
            if postpone_if_closed(self.ledger, row, utcnow()):
                continue
            note = f"Delay {row.id}, scheduled by the task {row.task_id} of the run {row.workflow_id}."
            try:
                supervisor.start_run(target, str(row.target_run_id), row.output(data[row.id]), note)
            except RunRefused as error:
                log.warning("Delay %d failed. %s", row.id, error)
                leases.refuse(self.ledger, row, utcnow(), str(error))
            except MissingTargetDag as error:
                missing = str(error)
                untried.append(row)
                break
            except AirflowRuntimeError:
                message = "Airflow gave no clear answer to the run's request. See the API server's log."
                log.warning("Delay %d is tried again. %s", row.id, message)
                leases.note_unknown_outcome(self.ledger, row, utcnow(), message)
                self._sitting_out.append(target)
                break
            else:
                done.append(row)
        self.started += len(leases.complete(self.ledger, done, utcnow()))
        if untried:
            leases.release(self.ledger, untried)
        if missing:
            log.warning("Its delayed runs are tried again for a day. %s", missing)
            self._held_until[target] = utcnow() + _HOLD_WHEN_FAILING
            leases.note_missing_target(self.ledger, target, utcnow(), missing)

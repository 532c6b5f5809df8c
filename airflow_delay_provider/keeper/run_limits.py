"""Keeping parked runs out of the default ``max_active_runs``. This is a part of the job "park runs".

With Airflow's default of 16, the 17th customer's run would not start until another's week-long delay ends. So
the keeper adds a DAG's parked runs to the limit in its row. The DAG's next parse writes the default back.
"""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.hints import scheduler
from airflow_delay_provider.airflow_internals.hints.scheduler import RunSummary
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.airflow_internals.metadata.airflow_db import DagRow
from airflow_delay_provider.errors import LedgerError
from airflow_delay_provider.ledger.lifecycle import starts

_READ_EVERY_SECONDS = 3.0


def is_ours_to_change(dag: DagRow) -> bool:
    """Tell whether the DAG leaves its limit at the default. A limit that its author has set stands."""
    default = airflow_db.default_max_active_runs()
    # A limit of 1 keeps runs from overlapping, also where it is the default.
    if default <= 1 or dag.max_active_runs < default:
        return False
    # A higher limit in the row is ours, or an author's new one that the serialized version does not show yet.
    if dag.max_active_runs != default and not dag.version_is_current:
        return False
    return airflow_db.definition(dag.version_id, dag.version_hash).max_active_runs == default


class PutOffRuns:
    """The runs in which a task waits at the start check. They give their slots back as parked runs do.

    Otherwise 16 runs of a tenant that is on hold would keep every other tenant's run of that DAG waiting.
    """

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._read_at = -_READ_EVERY_SECONDS

    def ids(self) -> set[int]:
        if time.monotonic() - self._read_at >= _READ_EVERY_SECONDS:
            # While the ledger is down, the runs that it last named still wait.
            with suppress(LedgerError):
                self._ids = scheduler.ids_of_running(starts.runs_put_off(open_ledger()))
            self._read_at = time.monotonic()
        return self._ids


class RunLimits:
    """:ivar raised: The DAGs whose rows may hold a limit of ours, which has to come down again."""

    def __init__(self) -> None:
        self.raised: set[str] = set()

    def adjust(
        self,
        runs: Sequence[RunSummary],
        parked: Collection[int],
        asleep: Counter[str],
        dags: Mapping[str, DagRow],
    ) -> bool:
        """Set each limit to the default plus the DAG's parked runs. Tell whether a run is queued for a slot.

        :param runs: The running runs, except those that ``asleep`` counts.
        """
        # A backfill has a limit of its own.
        counted = [run for run in runs if run.backfill_id is None]
        running_counts = asleep + Counter(run.dag_id for run in counted)
        parked_counts = asleep + Counter(run.dag_id for run in counted if run.id in parked)
        candidates = (parked_counts.keys() | self.raised) & dags.keys()
        ours = [dags[dag_id] for dag_id in candidates if is_ours_to_change(dags[dag_id])]
        queued_counts = scheduler.queued_runs([dag.dag_id for dag in ours])
        raised = set()
        for dag in ours:
            limit = airflow_db.default_max_active_runs() + parked_counts[dag.dag_id]
            is_reached = running_counts[dag.dag_id] + queued_counts.get(dag.dag_id, 0) >= limit
            if (dag.max_active_runs, dag.exceeds_max_non_backfill) != (limit, is_reached):
                scheduler.set_limit(dag, limit, is_reached)
            # set_limit passes over a locked row, so a DAG is forgotten only once its row shows the default.
            if parked_counts[dag.dag_id] or dag.max_active_runs != limit:
                raised.add(dag.dag_id)
        self.raised = raised
        return any(not dags[dag_id].is_paused for dag_id in queued_counts)

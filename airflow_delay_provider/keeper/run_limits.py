"""Keeping parked runs out of the default ``max_active_runs``. This is a part of the job "park runs".

With Airflow's default of 16, the 17th customer's run would not start until another's week-long delay ends. So
the keeper adds a DAG's parked runs to the limit in its row. The DAG's next parse writes the default back.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from airflow_delay_provider.runtime import airflow_db, scheduler
from airflow_delay_provider.runtime.airflow_db import DagRow
from airflow_delay_provider.runtime.scheduler import RunSummary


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

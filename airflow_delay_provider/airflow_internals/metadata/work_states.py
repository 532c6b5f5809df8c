"""The state of the work that followed a fired delay, as Airflow has it, for the detail and the export."""

from collections.abc import Collection

from airflow_delay_provider.airflow_internals.metadata import airflow_db, next_tasks
from airflow_delay_provider.airflow_internals.metadata.next_tasks import PlaceOfOutput, Work
from airflow_delay_provider.ledger.store.model import Delay

# Airflow no longer has the run, or its DAG no longer has the task.
DELETED = "deleted"
# Airflow's own word for a task that has no state yet.
_NO_STATE = "none"


def of(fired: Collection[Delay], place_of: PlaceOfOutput) -> dict[int, str]:
    """Return, by id, the state of a delayed run's run, or that of the first tasks after a pause.

    A pause is left out if no task follows it, or if its DAG cannot be loaded.
    """
    runs = next_tasks.runs_of(fired)
    states = {delay.id: DELETED for delay in fired if delay.id not in runs}
    in_airflow = [delay for delay in fired if delay.id in runs]
    states |= {delay.id: runs[delay.id].state for delay in in_airflow if not delay.is_pause}
    pauses = [delay for delay in in_airflow if delay.is_pause and runs[delay.id].dag]
    with airflow_db.reading() as session:
        works = next_tasks.read(session, pauses, runs, place_of)
    for delay_id, work in works.items():
        if state := (_most_telling(work) if work else DELETED):
            states[delay_id] = state
    return states


def _most_telling(work: Work) -> str | None:
    """Of several tasks, a failure tells most, then one that is still under way, and a skip least."""
    instances = [instance for of_a_task in work.first for instance in of_a_task.rows]
    states = {instance.state or _NO_STATE for instance in instances}
    under_way = {instance.state for instance in instances if instance.state and not instance.is_finished}
    by_rank = [
        "failed",
        "upstream_failed",
        "running",
        *sorted(under_way),
        _NO_STATE,
        "success",
        *sorted(states),
    ]
    return next((state for state in by_rank if state in states), None)

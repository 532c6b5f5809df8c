"""Bringing the rows of pauses into line with their tasks.

Airflow tells the ledger nothing when a person marks a task or deletes a run. So the keeper, the monitor and
the trigger look at the tasks, and then come here to close the rows of those that have ended, and to fire the
rows that are late.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.ledger.lifecycle import firing, pauses
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay, Status

# The state of each delay's task, by the delay's id.
States = Mapping[int, str | None]

# What becomes of a row that still waits when its task has ended in this state, and the reason that it shows.
# In any other state a task is alive, also between tries and after a clear.
ENDINGS: dict[str | None, tuple[Status, str]] = {
    "success": (Status.CANCELLED, "Its task was marked as succeeded."),
    "failed": (Status.CANCELLED, "Its task failed, or was marked as failed."),
    "upstream_failed": (Status.CANCELLED, "Its task ended because an upstream task failed."),
    "skipped": (Status.CANCELLED, "Its task was skipped, or its run was stopped or timed out."),
    "removed": (Status.ERROR, "Its task was removed from the DAG."),
    supervisor.GONE: (Status.ERROR, "Its task or its run no longer exists."),
}


def task_states(delays: Collection[Delay]) -> States:
    """Ask Airflow in the way that this process may: through its supervisor, or else in the database."""
    if supervisor.is_present():
        return supervisor.task_states(delays)
    # Airflow's models are slow to import, and tasks have no use for them.
    from airflow_delay_provider.airflow_internals.metadata import pause_tasks

    return pause_tasks.states(delays)


def close_ended(
    ledger: Ledger, delays: Collection[Delay], states: States, now: datetime, actor: str
) -> list[Delay]:
    """Settle the delays whose tasks have ended, and return the rows that this closes."""
    owners: dict[str | None, dict[int, str]] = defaultdict(dict)
    for delay in delays:
        if states[delay.id] in ENDINGS:
            owners[states[delay.id]][delay.id] = delay.ti_id
    closed = []
    for state, ti_ids in owners.items():
        # A run that is gone may well have succeeded before it was deleted, so that is no failure.
        has_failed = state not in ("success", supervisor.GONE)
        closed += pauses.settle(ledger, ti_ids, now, actor, ENDINGS[state], has_failed)
    return closed


def fire(ledger: Ledger, claims: Collection[firing.Claim], now: datetime) -> dict[int, Delay]:
    return firing.fire(ledger, claims, now, settings.grace()) if claims else {}


def fire_late(
    ledger: Ledger, delays: Collection[Delay], states: States, by: datetime, now: datetime
) -> list[Delay]:
    """Fire the pauses of live tasks that were due ``by`` then. Return those that are now executed."""
    late = []
    for delay in delays:
        is_late = delay.is_waiting and delay.is_pause and delay.scheduled_at <= by
        if not is_late or states[delay.id] in ENDINGS:
            continue
        # A person has cleared the task and then resumed the delay. The new try follows that resume if the
        # row still waits, but would take a fired row for the old try's, and arm the delay again.
        is_left_for_new_try = delay.unseen_since and states[delay.id] is None
        if not is_left_for_new_try:
            late.append(firing.Claim.of(delay))
    return [delay for delay in fire(ledger, late, now).values() if delay.status == Status.EXECUTED]

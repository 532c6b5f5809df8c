"""Catching rows up with their tasks: closing those whose task has ended, and firing those that are late."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime

from airflow_delay_provider import settings
from airflow_delay_provider.ledger import firing, pauses
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.runtime import supervisor

States = Mapping[int, str | None]

# What becomes of a row that still waits. Any other state is alive, also between tries and after a clear.
ENDINGS: dict[str | None, tuple[Status, str]] = {
    "success": (Status.CANCELLED, "Its task was marked as succeeded."),
    "failed": (Status.CANCELLED, "Its task failed, or was marked as failed."),
    "upstream_failed": (Status.CANCELLED, "Its task ended because an upstream task failed."),
    "skipped": (Status.CANCELLED, "Its task was skipped, or its run was stopped or timed out."),
    "removed": (Status.ERROR, "Its task was removed from the DAG."),
    supervisor.GONE: (Status.ERROR, "Its task or its run no longer exists."),
}


def task_states(delays: Collection[Delay]) -> States:
    if supervisor.is_present():
        return supervisor.task_states(delays)
    # Airflow's models are slow to import, and tasks have no use for them.
    from airflow_delay_provider.runtime import tasks

    return tasks.states(delays)


def close_ended(
    ledger: Ledger, delays: Collection[Delay], states: States, now: datetime, actor: str
) -> list[Delay]:
    """Settle the delays whose tasks have ended, and return the rows that this closes."""
    owners: dict[str | None, dict[int, str]] = defaultdict(dict)
    for delay in delays:
        if states[delay.id] in ENDINGS:
            owners[states[delay.id]][delay.id] = delay.ti_id
    # A run that is gone may well have succeeded first.
    went_on = ("success", supervisor.GONE)
    return [
        closed
        for state, ids in owners.items()
        for closed in pauses.settle(ledger, ids, now, actor, ENDINGS[state], state not in went_on)
    ]


def fire(ledger: Ledger, claims: Collection[firing.Claim], now: datetime) -> dict[int, Delay]:
    return firing.fire(ledger, claims, now, settings.grace()) if claims else {}


def fire_late(
    ledger: Ledger, delays: Collection[Delay], states: States, by: datetime, now: datetime
) -> list[Delay]:
    """Fire the pauses of live tasks that were due ``by`` then. Return those that are now executed."""
    late = [
        firing.Claim.of(delay)
        for delay in delays
        if delay.is_waiting
        and delay.is_pause
        and delay.scheduled_at <= by
        and states[delay.id] not in ENDINGS
        # An action that came after a clear is left for the new try, which would not keep a fired row.
        and not (delay.unseen_since and states[delay.id] is None)
    ]
    return [delay for delay in fire(ledger, late, now).values() if delay.status == Status.EXECUTED]

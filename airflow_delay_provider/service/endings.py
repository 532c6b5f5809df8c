"""Closing the rows of tasks that ended without their delay."""

from collections.abc import Collection

from airflow_delay_provider.ledger import firing
from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.model import Delay, Status, utcnow
from airflow_delay_provider.runtime.supervisor import GONE

# Any other state is alive, also between tries and after a clear.
ENDINGS: dict[str | None, tuple[Status, str]] = {
    "success": (Status.CANCELLED, "Its task was marked as succeeded."),
    "failed": (Status.CANCELLED, "Its task failed, or was marked as failed."),
    "upstream_failed": (Status.CANCELLED, "Its task ended because an upstream task failed."),
    "skipped": (Status.CANCELLED, "Its task was skipped, or its run was stopped or timed out."),
    "removed": (Status.ERROR, "Its task was removed from the DAG."),
    GONE: (Status.ERROR, "Its task or its run no longer exists."),
}


def close_ended(ledger: Ledger, delays: Collection[Delay], state: str | None, actor: str) -> list[Delay]:
    """Close delays whose tasks are in ``state``, one of ``ENDINGS``."""
    status, reason = ENDINGS[state]
    return firing.settle(ledger, {delay.id: delay.ti_id for delay in delays}, status, utcnow(), actor, reason)

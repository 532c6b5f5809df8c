"""The provider's own metrics, which go through Airflow's Stats.

Each process reports the changes that it has committed. The monitor and the keeper set the gauges.
"""

from collections.abc import Sequence
from importlib import import_module

from airflow.sdk.observability.stats import Stats

from airflow_delay_provider.ledger.store.model import Delay


def report_changes(outcome: str, delays: Sequence[Delay]) -> None:
    """Report a commit's outcome: ``armed``, ``executed``, ``started``, ``cancelled`` or ``error``."""
    if outcome != "started":
        Stats.incr("delay.armed" if outcome == "armed" else f"delay.ended.{outcome}", len(delays))
    for delay in delays:
        if outcome == "executed" and delay.lateness is not None:
            Stats.timing("delay.lateness", delay.lateness)
        if outcome == "started" and delay.started_at:
            Stats.timing("delay.start_lateness", delay.started_at - delay.scheduled_at)


def report_backlog(waiting: int, overdue: int) -> None:
    Stats.gauge("delay.waiting", waiting)
    Stats.gauge("delay.overdue", overdue)


def report_stalled(stalled: int) -> None:
    # In the API server, nothing but this import connects the SDK's Stats. Airflow 3.2 does not make it early.
    import_module("airflow.sdk.serde")
    Stats.gauge("delay.stalled", stalled)

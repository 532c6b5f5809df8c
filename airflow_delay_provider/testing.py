"""For the tests of your own DAGs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from airflow_delay_provider.ledger import firing, queries
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.operators.pause import Pause
from airflow_delay_provider.runtime import connection, supervisor


@dataclass(frozen=True)
class SkippedDelay:
    """A delay as it was armed.

    :param duration: How long it would have waited.
    :param output: What the next task, or the run of ``trigger_dag_id``, receives.
    """

    dag_id: str
    task_id: str
    map_index: int
    key: str | None
    client_id: int
    scheduled_at: datetime
    duration: timedelta
    output: dict[str, Any]
    trigger_dag_id: str | None


@contextmanager
def skip_delays() -> Iterator[list[SkippedDelay]]:
    """Let ``dag.test()`` pass through every delay at once, and yield the list that records them.

    Rows go to a throwaway ledger, which ``DelayHook`` uses too. Delayed runs are recorded and not started.
    It patches this process alone, so no setting can turn it on.
    """
    skipped: list[SkippedDelay] = []

    def record(outcome: str, delays: Sequence[Delay]) -> None:
        if outcome != "armed":
            return
        data = queries.data_of(ledger, [delay.id for delay in delays])
        skipped.extend(
            SkippedDelay(
                dag_id=delay.dag_id,
                task_id=delay.task_id,
                map_index=delay.map_index,
                key=delay.key,
                client_id=delay.client_id,
                scheduled_at=delay.scheduled_at,
                duration=delay.scheduled_at - delay.created_at,
                output=delay.output(data[delay.id]),
                trigger_dag_id=delay.target_dag_id,
            )
            for delay in delays
        )

    def jump_to_deadline(pause: Pause, delay: Delay, data: str, trigger_failed: bool) -> dict[str, Any]:
        firing.fire(ledger, [firing.Claim.of(delay)], delay.scheduled_at)
        return pause.resume({})

    with TemporaryDirectory() as folder:
        ledger = connection.own_sqlite_ledger(Path(folder, "delays.db"), record)
        try:
            with (
                patch.object(connection, "_open", lambda *_: ledger),
                patch.object(supervisor, "require_dispatch", lambda _: None),
                patch.object(Pause, "_wait", jump_to_deadline),
            ):
                yield skipped
        finally:
            ledger.engine.dispose()

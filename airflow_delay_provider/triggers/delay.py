"""The triggers with which a ``DelayOperator`` waits for its deadline, or for a ledger that is down.

Before Airflow 3.4 their kwargs are stored in clear text, so they hold ids and times, and none of the data.
"""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_delay_provider import settings
from airflow_delay_provider.ledger.lifecycle.firing import Claim
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.service import reconciling
from airflow_delay_provider.triggers.polling import LedgerThread
from airflow_delay_provider.triggers.watcher import WaitVerdict, watcher_of

# Closing a row asks Airflow for its task, which can take seconds. On the watcher's thread, that would make
# other delays late.
_closer = LedgerThread()
# How long a fired trigger leaves its task to the keeper, which ends a thousand in a fraction of a second.
KEEPER_SECONDS = 5.0


class DelayTrigger(BaseTrigger):
    """Execute the row at its deadline, and send the task back to a worker unless the keeper ends it.

    :param dag_version_id: The version of the DAG in which the task needs no worker at its deadline, if any.
    :param metric_tags: The tags of the task's metrics, for the keeper to report its success with.
    :param retired: What releases before 0.3.0 also stored. Their tasks go to a worker.
    """

    def __init__(
        self,
        delay_id: int,
        ti_id: str,
        scheduled_at: str,
        dag_version_id: str | None = None,
        metric_tags: dict[str, str] | None = None,
        **retired: object,
    ) -> None:
        # Nothing is parsed here: an exception from a constructor kills the triggerer.
        super().__init__()  # type: ignore[no-untyped-call]
        self.delay_id = delay_id
        self.ti_id = ti_id
        self.scheduled_at = scheduled_at
        self.dag_version_id = dag_version_id
        self.metric_tags = metric_tags
        self._has_fired = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("delay_id", "ti_id", "scheduled_at", "dag_version_id", "metric_tags")
        return "airflow_delay_provider.triggers.delay.DelayTrigger", {
            name: getattr(self, name) for name in names
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        claim = Claim(self.delay_id, self.ti_id, datetime.fromisoformat(self.scheduled_at))
        verdict = await watcher_of(asyncio.get_running_loop()).wait(claim)
        self._has_fired = verdict == WaitVerdict.FIRED
        # The task needs no worker unless its DAG was edited, which only the keeper can see. If the keeper
        # ends the task, Airflow cancels this trigger during the sleep.
        if self._has_fired and self.dag_version_id:
            await asyncio.sleep(KEEPER_SECONDS)
        yield TriggerEvent(verdict.value)

    async def on_kill(self) -> None:
        """Close the row of a task that a person has marked or deleted, if the keeper does not.

        With the hints on, the keeper does, and most kills only mean that it has shelved the trigger. It is
        worth leaving to the keeper, because the first question to Airflow costs the triggerer 140 MB.
        """
        if not self._has_fired and not settings.scheduler_hints():
            await _closer.call(self._close_if_task_ended)

    def _close_if_task_ended(self, ledger: Ledger) -> None:
        # Airflow also calls on_kill() after a clear, and when a trigger moves to another triggerer.
        delay = queries.get(ledger, self.delay_id)
        if delay.ti_id == self.ti_id and delay.is_waiting:
            reconciling.close_ended(
                ledger, [delay], reconciling.task_states([delay]), ledger.now(), "triggerer"
            )


class LedgerTrigger(BaseTrigger):
    """Send the task back to a worker once the ledger answers again."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_delay_provider.triggers.delay.LedgerTrigger", {}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Where only workers cannot reach the ledger, this pause keeps the task from spinning.
        await asyncio.sleep(settings.grace().total_seconds() / 2)
        await watcher_of(asyncio.get_running_loop()).wait_for_ledger()
        yield TriggerEvent(WaitVerdict.CHANGED.value)

"""The dispatcher's one trigger."""

import asyncio
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_delay_provider.ledger import leases
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.triggers.polling import POLL_SECONDS, LedgerThread

# The worker is woken this far ahead of a deadline, so that its launch is not added to the lateness.
LEAD = timedelta(seconds=5)

_thread = LedgerThread()


class DispatchTrigger(BaseTrigger):
    """Wake the dispatcher when a delayed run is about to be due, or after ``nap_seconds``.

    :param held: DAGs whose rows do not count.
    """

    def __init__(self, nap_seconds: float, held: list[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nap_seconds = nap_seconds
        self.held = held

    def serialize(self) -> tuple[str, dict[str, Any]]:
        kwargs = {"nap_seconds": self.nap_seconds, "held": self.held}
        return "airflow_delay_provider.triggers.dispatch.DispatchTrigger", kwargs

    async def run(self) -> AsyncIterator[TriggerEvent]:
        loop = asyncio.get_running_loop()
        end = loop.time() + self.nap_seconds
        while loop.time() < end and not await _thread.attempt(leases.due, utcnow() + LEAD, 1, self.held):
            await asyncio.sleep(POLL_SECONDS)
        yield TriggerEvent(None)

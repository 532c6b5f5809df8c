"""Asking the ledger from the triggerer's event loop without blocking it, and waiting out its outages."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from asgiref.sync import sync_to_async

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.errors import DelayError

log = logging.getLogger(__name__)
T = TypeVar("T")

POLL_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 8.0


class LedgerThread:
    """Calls functions of the ledger on one thread of its own, and so with one connection at a time."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "delay-ledger")
        self._failures = 0
        self._failed_function: Callable[..., Any] | None = None
        self._failed_at = 0.0

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return ``function(ledger, *args)``."""
        # Opening the ledger asks the supervisor for the Connection. Airflow 3.2 lets a thread do that only
        # if asgiref has started it, so `run_in_executor` would not do.
        run = sync_to_async(
            lambda: function(open_ledger(), *args), thread_sensitive=False, executor=self._executor
        )
        return await run()

    async def attempt(self, function: Callable[..., T], *args: Any) -> T | None:
        """Call, or else back off and return ``None``. An outage is logged once."""
        try:
            result = await self.call(function, *args)
        except Exception as error:
            if not self._failures:
                log.warning(
                    "Delays wait for the ledger. %s", error, exc_info=not isinstance(error, DelayError)
                )
            self._failures += 1
            self._failed_function, self._failed_at = function, time.monotonic()
            await asyncio.sleep(min(0.25 * 2 ** min(self._failures, 10), _LONGEST_BACKOFF_SECONDS))
            return None
        # A database that has turned read-only still answers polls, while firing fails. So the outage is over
        # only when the function that failed works again, or has not been tried for a long time.
        was_given_up = time.monotonic() - self._failed_at > 4 * _LONGEST_BACKOFF_SECONDS
        if self._failures and (function == self._failed_function or was_given_up):
            log.info("The ledger is back.")
            self._failures = 0
        return result

"""One watcher for each triggerer: it fires due delays in batches, and polls for changes once a second.

Every ``DelayTrigger`` waits here, so a thousand triggers cost the ledger one query a second, not a thousand.
"""

import asyncio
import contextvars
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from functools import lru_cache
from itertools import islice

from airflow_delay_provider import settings
from airflow_delay_provider.ledger.lifecycle import pauses
from airflow_delay_provider.ledger.lifecycle.firing import Claim
from airflow_delay_provider.ledger.store.database import BATCH_SIZE, Ledger
from airflow_delay_provider.ledger.store.model import Delay, Status, utcnow
from airflow_delay_provider.service import reconciling
from airflow_delay_provider.triggers.polling import POLL_SECONDS, LedgerThread

_POLL = timedelta(seconds=POLL_SECONDS)
# How often the ledger's clock is compared with this machine's.
_RESYNC = timedelta(seconds=30)


class WaitVerdict(StrEnum):
    """Why a trigger ends. Airflow stores the value as the trigger's event."""

    # The row was executed at the deadline that the task had prepared for.
    FIRED = "fired"
    # Anything else happened to it, such as a cancel or a new deadline, which a worker has to follow.
    CHANGED = "changed"
    # The ledger has no such row for this try of the task.
    MISSING = "missing"


@dataclass(eq=False, slots=True)
class _WaitingTrigger:
    """:ivar fire_at: When to try to fire its row: at the deadline, and later if that did not work."""

    claim: Claim
    verdict: asyncio.Future[WaitVerdict]
    fire_at: datetime


def _judge(claim: Claim, row: Delay | None) -> WaitVerdict | None:
    """Return the verdict for a trigger, or ``None`` if its row still waits as claimed."""
    if row is None or row.ti_id != claim.ti_id:
        return WaitVerdict.MISSING
    if row.scheduled_at != claim.scheduled_at:
        return WaitVerdict.CHANGED
    if row.is_waiting:
        return None
    return WaitVerdict.FIRED if row.status == Status.EXECUTED and not row.has_items else WaitVerdict.CHANGED


class Watcher:
    def __init__(self) -> None:
        self._thread = LedgerThread()
        # By the delay's id. After a clear, the old try's trigger can still be here beside the new one.
        self._waits: dict[int, set[_WaitingTrigger]] = {}
        # A poll reads only the rows that were steered. These delays are new, and get one look in any case.
        self._unchecked: set[int] = set()
        # Set whenever the ledger answers a poll, for the triggers that wait for the end of an outage.
        self._answered = asyncio.Event()
        self._outage_waiters = 0
        # How far the ledger's clock is ahead of this machine's. It only says when to try: the ledger decides.
        self._skew = timedelta()
        self._synced_at: datetime | None = None
        self._next_poll = self._next_fire = utcnow()
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def wait(self, claim: Claim) -> WaitVerdict:
        """Wait until the row is executed, or is no longer as claimed."""
        wait = _WaitingTrigger(claim, asyncio.get_running_loop().create_future(), claim.scheduled_at)
        self._waits.setdefault(claim.id, set()).add(wait)
        self._unchecked.add(claim.id)
        if wait.fire_at < self._next_fire:
            self._next_fire = wait.fire_at
            self._wake.set()
        self._start()
        try:
            return await wait.verdict
        finally:
            self._waits[claim.id].remove(wait)
            if not self._waits[claim.id]:
                del self._waits[claim.id]
                self._unchecked.discard(claim.id)

    async def wait_for_ledger(self) -> None:
        """Wait until the ledger answers a poll."""
        self._outage_waiters += 1
        self._answered.clear()
        self._start()
        try:
            await self._answered.wait()
        finally:
            self._outage_waiters -= 1

    def _start(self) -> None:
        if self._task is None or self._task.done():
            # A fresh context, or the watcher's lines would go to the first task's log.
            self._task = asyncio.create_task(self._run(), name="delay-watcher", context=contextvars.Context())

    def _now(self) -> datetime:
        """Estimate the time on the ledger's clock."""
        return utcnow() + self._skew

    def _sync(self, ledger: Ledger) -> datetime:
        now = ledger.now()
        self._skew, self._synced_at = now - utcnow(), now
        return now

    def _fire(self, ledger: Ledger, claims: list[Claim]) -> dict[int, Delay]:
        return reconciling.fire(ledger, claims, self._sync(ledger))

    def _look(self, ledger: Ledger, first_looks: list[int]) -> dict[int, Delay]:
        if self._synced_at is None or abs(self._now() - self._synced_at) > _RESYNC:
            self._sync(ledger)
        return pauses.steered(ledger, first_looks)

    async def _run(self) -> None:
        while self._waits or self._outage_waiters:
            if self._next_fire <= self._now():
                await self._fire_due()
            until_poll = self._next_poll - self._now()
            # More than a whole interval is left only if the clock has been set back.
            if until_poll <= timedelta() or until_poll > _POLL:
                await self._poll()
            await self._sleep_until(min(self._next_poll, self._next_fire))

    async def _sleep_until(self, moment: datetime) -> None:
        """Sleep for one interval at most. A new trigger with an earlier deadline cuts that short."""
        self._wake.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(moment - self._now(), _POLL).total_seconds()):
                await self._wake.wait()

    def _open_waits(self) -> list[_WaitingTrigger]:
        return [wait for waits in self._waits.values() for wait in waits if not wait.verdict.done()]

    async def _fire_due(self) -> None:
        now = self._now()
        due = [wait for wait in self._open_waits() if wait.fire_at <= now]
        batch = sorted(due, key=lambda wait: wait.fire_at)[:BATCH_SIZE]
        rows = await self._thread.attempt(self._fire, [wait.claim for wait in batch]) if batch else None
        if rows is not None:
            for wait in batch:
                row = rows.get(wait.claim.id)
                self._settle(wait, row)
                # A row that someone else had locked is soon tried again. One that a hold or a throttle has
                # set aside is the keeper's to fire, so it is tried only now and then, in case none runs.
                pause = settings.grace() if row and row.set_aside_by else _POLL / 4
                wait.fire_at = max(wait.claim.scheduled_at, self._now() + pause)
        self._next_fire = min((wait.fire_at for wait in self._open_waits()), default=now + timedelta(days=1))

    async def _poll(self) -> None:
        self._next_poll = self._now() + _POLL
        first_looks = {
            delay_id: set(self._waits[delay_id]) for delay_id in islice(self._unchecked, BATCH_SIZE)
        }
        self._unchecked -= first_looks.keys()
        rows = await self._thread.attempt(self._look, list(first_looks))
        if rows is None:
            self._unchecked |= first_looks.keys() & self._waits.keys()
            return
        self._answered.set()
        for delay_id, waits in first_looks.items():
            for wait in waits:
                self._settle(wait, rows.get(delay_id))
        # A wait that began during the query may be newer than the row that it read, and gets its own look.
        for delay_id in (rows.keys() & self._waits.keys()) - self._unchecked:
            for wait in self._waits[delay_id]:
                self._settle(wait, rows[delay_id])

    def _settle(self, wait: _WaitingTrigger, row: Delay | None) -> None:
        verdict = _judge(wait.claim, row)
        if verdict and not wait.verdict.done():
            wait.verdict.set_result(verdict)
        elif row and not row.set_aside_by and wait.fire_at > row.scheduled_at + _POLL and row.resumed_at:
            # A person has resumed a held delay. Its deadline had passed and so stays as it was, which gives
            # no verdict. Without this, the next try to fire it could be a whole grace away.
            wait.fire_at = self._next_fire = row.scheduled_at


@lru_cache(maxsize=1)
def watcher_of(loop: asyncio.AbstractEventLoop) -> Watcher:
    """A triggerer has one loop, but ``dag.test()`` makes one for each trigger."""
    return Watcher()

"""Keeping a throttle's promise: at most ``limit`` tasks start within any span of ``per``.

Rows fire at the throttle's rate, but their tasks can bunch, as when a full pool opens. So the start check,
in ``lifecycle.starts``, counts again. A task that finds the throttle full is given the time of its own turn,
in ``expected_at``, so that a backlog of a thousand tasks does not come back together at each turn.
"""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import turns
from airflow_delay_provider.ledger.conditions.turns import ThrottleRow
from airflow_delay_provider.ledger.reading.filters import from_queue, unindexed
from airflow_delay_provider.ledger.store.database import BATCH_SIZE, Transaction
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay, Status
from airflow_delay_provider.ledger.store.schema import delays

# A task's own code begins a moment after its start is recorded, and that moment differs from task to task. So
# a turn lasts a twentieth longer than `per`, and at most this much.
_MOST_MARGIN = timedelta(seconds=0.25)


class _Slots:
    """The ``limit`` slots of a locked throttle. Each start fills one for the length of a turn."""

    def __init__(self, tx: Transaction, throttle: ThrottleRow, now: datetime) -> None:
        self._tx, self._now, self._limit = tx, now, throttle.rate.limit
        self._log = turns.starts(throttle.name)
        self._length = throttle.rate.per + min(throttle.rate.per / 20, _MOST_MARGIN)
        # This can be negative, because a "Resume now" starts its task even in a full throttle.
        self.free = self._limit - self._log.count_since(tx, now - self._length)

    def time_for(self, tasks_ahead: int) -> datetime:
        """Return when a task may start, if those ahead of it start as soon as they may."""
        rounds, slot = divmod(tasks_ahead, self._limit)
        if slot < self.free:
            return self._now + rounds * self._length
        filled_at = self._log.nth_since(self._tx, self._now - self._length, slot - self.free)
        return filled_at + (rounds + 1) * self._length


def _in_line(query: Any, name: str, now: datetime) -> sa.Select[Any]:
    """Narrow a query to the fired rows whose tasks have been given a turn, and have not missed it."""
    is_expected = delays.c.expected_at > now - turns.PATIENCE
    return from_queue(query, THROTTLE, Status.EXECUTED).where(
        unindexed(delays.c.throttle) == name, is_expected
    )


def _count_ahead(tx: Transaction, name: str, now: datetime, row: Delay | None = None) -> tuple[int, int]:
    """Return how many tasks are in line ahead of a row, and how many of those have their turn already.

    Without a row, or for one that is not in line yet, the whole line is counted.
    """
    counts = sa.select(sa.func.count(), sa.func.count(sa.case((delays.c.expected_at <= now, 1))))
    query = _in_line(counts.select_from(delays), name, now)
    if row and row.set_aside_by == THROTTLE:
        is_tied_but_older = (delays.c.expected_at == row.expected_at) & (delays.c.id < row.id)
        query = query.where((delays.c.expected_at < row.expected_at) | is_tied_but_older)
    ((ahead, on_their_way),) = tx.read(query)
    return ahead, on_their_way


def let_through(tx: Transaction, rows: Sequence[Delay], clock: Callable[[], datetime]) -> list[Delay]:
    """Decide whether the throttles let one task start. ``rows`` are the delays that the task follows.

    For each throttle that is full, one of its rows is set aside until the task's turn. Return the other rows.
    """
    set_aside = set()
    for name, group in turns.by_throttle(rows):
        throttle, now = turns.lock_for(tx, name, group), clock()
        # "Resume now" jumps the queue.
        if (row := next((each for each in group if not each.resumed_at), None)) is None:
            continue
        slots = _Slots(tx, throttle, now)
        ahead, on_their_way = _count_ahead(tx, name, now, row)
        # Free slots go first to the tasks whose turn has come, and which are on their way to a worker.
        if slots.free <= on_their_way:
            tx.update([row], set_aside_by=THROTTLE, expected_at=slots.time_for(ahead))
            turns.call_keeper(tx, throttle, slots.time_for(0))
            set_aside.add(row.id)
    return [row for row in rows if row.id not in set_aside]


def count(tx: Transaction, rows: Sequence[Delay], now: datetime) -> None:
    """Record the start of one task. It takes one turn in a throttle, however many of its delays name that."""
    for name, group in turns.by_throttle(rows):
        turns.starts(name).add(tx, group[:1], now)


def bring_forward(tx: Transaction, throttle: ThrottleRow, now: datetime) -> datetime | None:
    """Give the free turns that nobody is coming for, as after a cancel, to the next tasks in line.

    Return when to look again, unless no task is in line.
    """
    in_line, on_their_way = _count_ahead(tx, throttle.name, now)
    if not in_line:
        return None
    slots = _Slots(tx, throttle, now)
    if (unclaimed := slots.free - on_their_way) > 0:
        later = _in_line(sa.select(delays.c.id), throttle.name, now).where(delays.c.expected_at > now)
        first = later.order_by(delays.c.expected_at, delays.c.id).limit(min(unclaimed, BATCH_SIZE))
        rows = tx.lock([row.id for row in tx.read(first)], skip_locked=True)
        tx.update([row for row in rows if row.is_followed], expected_at=now, review_at=now)
    return max(slots.time_for(0), now + turns.SOON)

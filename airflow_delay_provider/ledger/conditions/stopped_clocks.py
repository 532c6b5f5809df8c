"""Holds with ``stop_clock=True``: time in them does not count toward a delay.

A row's deadline stays as it is while its clock is stopped, and moves when the hold has ended. ``clock_since``
says up to when the stops have been counted, so counting again changes nothing, and time under two holds
counts once. Whoever ends a hold moves all its rows. In case that has not happened yet, ``gate`` also moves a
row that comes to fire, so none is early.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.errors import InvalidInput
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.reading.filters import IS_WAITING
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.database import Ledger, Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.timing import clock


class Stops(CoverageIndex[Hold]):
    """The holds that stop clocks and may still have to be counted. It answers for any number of rows."""

    @classmethod
    def read(cls, source: Source, rows: Sequence[Delay] | None = None) -> "Stops":
        """Read the holds that can apply to ``rows``. Without rows, read all that may have to be counted."""
        if rows is not None and not any(map(has_a_clock, rows)):
            return cls(())
        is_uncounted = schema.holds.c.stop_clock & schema.holds.c.emptied_at.is_(None)
        return cls(holds.read(source, is_uncounted, rows))

    def _of(self, row: Delay) -> list[Hold]:
        """Return the holds that have stopped the row's clock since it was last counted, oldest first."""
        if not has_a_clock(row) or row.clock_since is None:
            return []
        found = (hold for hold in self.covering(row) if hold.ends_at > row.clock_since)
        return sorted(found, key=lambda hold: hold.created_at)

    def count(self, row: Delay, up_to: datetime | None = None) -> "Counted":
        """Count the stops ``up_to`` a moment. Without one, each hold is taken to last until its end."""
        deadline, counted_to, last = row.scheduled_at, row.clock_since, None
        for hold in self._of(row):
            # Take the part of the hold that is not counted yet, and that lies before `up_to`.
            start = max(hold.created_at, counted_to or hold.created_at)
            end = min(hold.ends_at, up_to or hold.ends_at)
            # A delay that was already due when the hold began has no time left to keep.
            if start < deadline and start <= end:
                deadline, counted_to, last = _later_by_a_stop(row, deadline, start, end), end, hold
        return Counted(deadline, last)

    def deadline(self, row: Delay) -> datetime:
        """Return the deadline that a waiting row will have if each hold lasts until its end."""
        deadline, hold = self.count(row)
        return steering.in_window(row, deadline) if hold else deadline

    def remaining(self, row: Delay, now: datetime) -> timedelta | None:
        """Return how much of its own time a waiting row has left. That is open time under business time."""
        if not row.is_waiting:
            return None
        try:
            return clock.between(row.options.time_window, now, self.count(row, now).deadline)
        except InvalidInput:
            # Its stored window is damaged, which its firing reports.
            return None


class Counted(NamedTuple):
    """A row's deadline after its stops, and the last hold that has moved it, if any has."""

    deadline: datetime
    hold: Hold | None


def stopped_among(source: Source, rows: Sequence[Delay], now: datetime) -> set[int]:
    """Return the ids of the rows whose deadlines are still to be moved for a stop."""
    stops = Stops.read(source, rows)
    return {row.id for row in rows if stops.count(row, now).hold}


def has_a_clock(row: Delay) -> bool:
    return row.is_waiting and row.clock_since is not None and not row.lease_until


def _later_by_a_stop(row: Delay, deadline: datetime, start: datetime, end: datetime) -> datetime:
    """Return the deadline after a stop: the time that was left at its ``start`` runs from its ``end``."""
    window = row.options.time_window
    try:
        return clock.after(window, end, clock.between(window, start, deadline))
    except InvalidInput:
        # The window is damaged, or never opens again. One such row must not keep the others from moving.
        return deadline + (end - start)


def catch_up(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Count stopped time into the deadlines of locked rows. Return the rows that no stop has touched.

    A row whose clock is running again gets its new deadline. A row whose clock is still stopped is set aside
    until its hold ends, and its deadline moves then.
    """
    stops, stopped, restarted = Stops.read(tx, rows), defaultdict(list), []
    for row in rows:
        if stops.count(row, now).hold is None:
            continue
        if lasting := _lasting(stops.covering(row), now):
            stopped[lasting].append(row)
        else:
            restarted.append(row)
    _move(tx, stops, restarted, now)
    for hold, caught in stopped.items():
        holds.catch(tx, hold, caught, now)
        # An expiry counts from the deadline, which has yet to move. So it is not looked at before the hold
        # ends.
        tx.update([row for row in caught if row.review_at], review_at=hold.ends_at)
    touched = {row.id for group in (restarted, *stopped.values()) for row in group}
    return [row for row in rows if row.id not in touched]


def _lasting(found: Iterable[Hold], now: datetime) -> Hold | None:
    """Return the hold that ends last, unless all have ended."""
    return max((hold for hold in found if hold.ends_at > now), key=lambda hold: hold.ends_at, default=None)


def _move(tx: Transaction, stops: Stops, rows: Sequence[Delay], now: datetime) -> None:
    """Give rows the deadlines that their stops up to now lead to."""
    moves = defaultdict(list)
    for row in rows:
        deadline, hold = stops.count(row, now)
        if hold:
            # A deadline outside the window moves on to the next opening, but only once the clock runs. While
            # another hold still stops it, that move would be taken for time that the delay has left.
            is_running = _lasting(stops.covering(row), now) is None
            moves[hold].append((row, steering.in_window(row, deadline) if is_running else deadline))
    for hold, own in moves.items():
        moved = steering.move(tx, own, now, keep_window=True, clock_since=now)
        reason = f"Its clock was stopped by hold {hold.id}."
        tx.record("moved", moved, hold.actor, now, reason, before=[row for row, _ in own])


def restart(ledger: Ledger, hold: Hold) -> None:
    """Move the deadlines of all the rows whose clocks a hold has stopped, now that it has ended."""
    query = sa.select(delays.c.id).where(IS_WAITING, delays.c.clock_since < hold.ends_at)
    covered = Selection.in_order_of_ids(ledger, *hold.coverage.filter().parts(query))
    for ids in covered.id_batches():
        _restart(ledger, ids, max(ledger.now(), hold.ends_at))
    _note_restarted(ledger, hold)


@transactional
def _restart(tx: Transaction, ids: Collection[int], now: datetime) -> None:
    rows = tx.lock(ids)
    _move(tx, Stops.read(tx, rows), rows, now)


@transactional
def _note_restarted(tx: Transaction, hold: Hold) -> None:
    tx.execute(schema.holds.update().where(schema.holds.c.id == hold.id).values(clocks_restarted=True))


def restart_ended(ledger: Ledger, now: datetime) -> None:
    """Restart the clocks of each hold that ran out, or whose release was cut short. For the keeper."""
    columns = schema.holds.c
    is_owed = columns.emptied_at.is_(None) & (columns.ends_at <= now) & holds.OWES_A_RESTART
    for hold in holds.read(ledger, is_owed):
        restart(ledger, hold)

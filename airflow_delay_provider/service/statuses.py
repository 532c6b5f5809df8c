"""The statuses that no column stores: stalled, overdue, throttled and held.

Each is defined once, here, in SQL. The filter, the counts and the order by status use these conditions, and
``views`` has the database apply them to the delays that it shows.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

import sqlalchemy as sa

from airflow_delay_provider import settings
from airflow_delay_provider.ledger.conditions import blocked_targets, holds
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.conditions.stopped_clocks import Stops
from airflow_delay_provider.ledger.reading.filters import IS_FOLLOWED, Condition, State, unindexed
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay
from airflow_delay_provider.ledger.store.schema import delays

# A delay can be several of these, and is shown as the first. The run of a paused DAG is stalled and overdue.
DERIVED = ("stalled", "overdue", "throttled", "held")
ShownStatus = Literal[
    "stalled",
    "overdue",
    "throttled",
    "held",
    "awaiting_window",
    "expired",
    "waiting",
    "executed",
    "cancelled",
    "error",
]


def overdue_before(now: datetime) -> datetime:
    return now - settings.grace()


def is_held_by(found: Sequence[Hold]) -> Condition:
    """Whether one of these holds keeps a row past its deadline, or has stopped its clock."""
    if not found:
        return sa.false()
    last_end = max(hold.ends_at for hold in found)
    # The first part follows from the second, and is there so that the index of deadlines is used.
    is_kept = (delays.c.scheduled_at < last_end) & holds.is_held(found, past_its_deadline=True)
    if stops := [hold for hold in found if hold.stop_clock]:
        return is_kept | (delays.c.clock_since.is_not(None) & holds.is_held(stops))
    return is_kept


class Situation:
    """What bears on every delay at one moment: the time, the holds and the blocked targets."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.now = ledger, ledger.now()
        self.holds = holds.active(ledger, self.now)
        self.stops = Stops.read(ledger)
        self.obstacles = blocked_targets.current(ledger)

    @cached_property
    def is_held(self) -> Condition:
        return is_held_by(self.holds)

    @cached_property
    def states(self) -> dict[str, State]:
        """What each derived status asks of a row."""
        is_due, is_late = delays.c.scheduled_at <= self.now, delays.c.scheduled_at < overdue_before(self.now)
        # Every hold ends after a deadline that has passed, which saves the comparison in `is_held`.
        is_free = ~holds.is_held(self.holds)
        needs_a_turn = delays.c.throttle.is_not(None) & delays.c.resumed_at.is_(None)
        stalled = {"executed": IS_FOLLOWED & delays.c.error_message.is_not(None)}
        if self.obstacles:
            stalled["waiting"] = is_late & among(delays.c.target_dag_id, self.obstacles) & is_free
        return {
            "stalled": stalled,
            "overdue": {"waiting": is_late & is_free & ~needs_a_turn},
            "throttled": {
                "waiting": is_due & is_free & needs_a_turn,
                "executed": IS_FOLLOWED & (delays.c.set_aside_by == THROTTLE),
            },
            "held": {
                "waiting": self.is_held,
                # Fired work is held only once its task has met the hold at the start check.
                "executed": IS_FOLLOWED & among(delays.c.set_aside_by, [hold.id for hold in self.holds]),
            },
        }

    def derived_of(self, rows: Sequence[Delay]) -> dict[int, list[str]]:
        """Return the derived statuses of each of these delays by its id, in the order of ``DERIVED``."""
        derived: dict[int, list[str]] = {row.id: [] for row in rows}
        as_read = {row.id: (row.status, row.error_message) for row in rows if row.is_to_come}
        if not as_read:
            return derived
        query = self._flags.where(among(delays.c.id, as_read))
        for delay_id, status, cause, *flags in self.ledger.read(query):
            # A delay that has fired or stalled since its row was read is shown as it was then.
            if (status, cause) == as_read[delay_id]:
                derived[delay_id] = [name for name, flag in zip(DERIVED, flags, strict=True) if flag]
        return derived

    @cached_property
    def _flags(self) -> sa.Select[*tuple[Any, ...]]:
        def flag(state: State) -> sa.ColumnElement[int]:
            status = unindexed(delays.c.status)
            return sa.case(*(((status == stored) & rest, 1) for stored, rest in state.items()))

        flags = [flag(self.states[name]) for name in DERIVED]
        return sa.select(delays.c.id, delays.c.status, delays.c.error_message, *flags)

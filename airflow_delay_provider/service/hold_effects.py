"""Which delays a hold covers, and what placing or releasing it does to them. Nothing here writes.

The dry runs of ``hold_commands`` and the list of holds use these counts.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.conditions.coverage import Coverage
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_FOLLOWED, Condition, Filter, Scope
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger, Source
from airflow_delay_provider.ledger.store.model import WINDOW, Delay, Status
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service.statuses import is_held_by

MOST_NAMED = 10


class HoldEffect(NamedTuple):
    """What a new hold does to the delays that exist.

    :param covers: How many it matches.
    :param fired: How many of those have fired, while their work has yet to start.
    :param keeps: How many of those it keeps past their deadlines, or whose clocks it stops.
    :param delays: The first few that it matches.
    """

    covers: int
    fired: int
    keeps: int
    delays: list[Delay]


class ReleaseEffect(NamedTuple):
    """What becomes of a hold's delays without it.

    :param due: How many are due, and go as soon as their windows and throttles let them.
    :param kept: How many another hold keeps.
    :param delays: The first few that are due.
    """

    covers: int
    due: int
    kept: int
    delays: list[Delay]


class Covered:
    """The matches of a filter that a hold applies to: those that wait, and those whose work is to start."""

    def __init__(self, coverage: Coverage, within: Filter) -> None:
        # Only the first filter can choose an index, so `within` comes first if it names any field.
        first, second = (within, coverage.filter()) if within.named else (coverage.filter(), within)
        fired = first.narrowed({Status.EXECUTED.value: IS_FOLLOWED})
        self._parts = [*fired, replace(first, status=Status.WAITING.value)]
        self._conditions = second.conditions()

    def count(self, ledger: Ledger, *conditions: Condition) -> int:
        return sum(queries.count(ledger, part, *self._conditions, *conditions) for part in self._parts)

    def first(self, ledger: Ledger, *conditions: Condition) -> list[Delay]:
        rows: list[Delay] = []
        for part in self._parts:
            rows += queries.search(ledger, part, *self._conditions, *conditions, limit=MOST_NAMED)
        return rows[:MOST_NAMED]

    def has_any(self, source: Source, *conditions: Condition) -> bool:
        query = sa.select(delays.c.id).where(*self._conditions, *conditions).limit(1)
        return any(source.read(query.where(*part.conditions())) for part in self._parts)


def of_placing(ledger: Ledger, hold: Hold) -> HoldEffect:
    covered = Covered(hold.coverage, Filter())
    return HoldEffect(
        covers=covered.count(ledger),
        fired=covered.count(ledger, IS_FOLLOWED),
        keeps=covered.count(ledger, is_held_by([hold])),
        delays=covered.first(ledger),
    )


def holds_beside(source: Source, hold: Hold, now: datetime) -> list[Hold]:
    return [each for each in holds.active(source, now) if each.id != hold.id]


def of_releasing(ledger: Ledger, hold: Hold, others: Sequence[Hold], sees: Scope) -> ReleaseEffect:
    """Count among the delays that the caller ``sees``. ``others`` are the holds that go on."""
    covered, is_kept = Covered(hold.coverage, Filter(scope=sees)), is_held_by(others)
    is_due = _has_no_time_left(hold, ledger.now()) & ~is_kept
    return ReleaseEffect(
        covers=covered.count(ledger),
        due=covered.count(ledger, is_due),
        kept=covered.count(ledger, is_kept),
        delays=covered.first(ledger, is_due),
    )


def _has_no_time_left(hold: Hold, now: datetime) -> Condition:
    # Work that waits for its window at the start check goes at the opening, with or without the hold.
    is_due = (delays.c.scheduled_at <= now) & (delays.c.set_aside_by + 0 != WINDOW)
    if not hold.stop_clock:
        return is_due
    # A deadline that has passed while the clock was stopped moves on when the hold ends.
    was_not_stopped = delays.c.clock_since.is_(None) | (delays.c.scheduled_at <= hold.created_at)
    return is_due & (was_not_stopped | delays.c.executed_at.is_not(None))


def is_left_alone_with_a_delay(
    source: Source, hold: Hold, earlier_ids: Collection[int], now: datetime
) -> bool:
    """Tell whether one of the earlier holds has ended, and has left some delay to this hold alone."""
    others = holds_beside(source, hold, now)
    ended_ids = set(earlier_ids) - {each.id for each in others}
    if not ended_ids:
        return False
    ended = holds.read(source, among(schema.holds.c.id, ended_ids))
    return Covered(hold.coverage, Filter()).has_any(source, holds.is_held(ended), ~is_held_by(others))

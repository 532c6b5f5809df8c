"""Reads from the ledger what ``simulation`` needs, and answers for the views, the chart and the filters.

Only three kinds of delay can go at another time than their deadline: those in a throttle, those that a hold
keeps past it, and fired ones whose task waits at the start check. Only those are read.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider import settings
from airflow_delay_provider.ledger.conditions import holds, turns
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_WAITING, Condition, Filter, unindexed
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store import receipts, schema
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay, Status
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service.forecast.opening_hours import Windows
from airflow_delay_provider.service.forecast.simulation import Entrant, Outcome, Simulation
from airflow_delay_provider.service.statuses import Situation


class Prospect(NamedTuple):
    """What will become of one delay.

    :param place: In its throttle's queue, from 1, if it is in that queue now and will get a turn.
    """

    fires_at: datetime | None = None
    will_expire: bool = False
    place: int | None = None


class ThrottleForecast:
    """What will become of the delays that take their turns in one throttle."""

    def __init__(self, entrants: Sequence[Entrant], outcome: Outcome, now: datetime) -> None:
        self._entrants, self.outcome, self._now = entrants, outcome, now

    @cached_property
    def ids(self) -> set[int]:
        return {each.id for each in self._entrants}

    @cached_property
    def _queued(self) -> set[int]:
        return {each.id for each in self._entrants if each.ready_at <= self._now}

    @cached_property
    def places(self) -> dict[int, int]:
        """Number the delays that are queued now, in the order in which they will fire."""
        in_order = (delay_id for delay_id in self.outcome.fires_at if delay_id in self._queued)
        return {delay_id: place for place, delay_id in enumerate(in_order, 1)}

    @property
    def empty_at(self) -> datetime | None:
        """When the last delay that is queued now will have fired or expired."""
        leaves_at = self.outcome.fires_at | self.outcome.expires_at
        if not self._queued or not self._queued <= leaves_at.keys():
            return None
        return max(self._now, max(map(leaves_at.__getitem__, self._queued)))


class Displaced(NamedTuple):
    """A delay that does not go at its stored deadline. Unless it ``is_waiting``, it is at the start check."""

    id: int
    deadline: datetime
    fires_at: datetime | None
    is_waiting: bool = True


class Forecast:
    """The future as it looks in one situation. Make one for each request."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._ledger, self._now = situation.ledger, situation.now
        self._holds = CoverageIndex(situation.holds)
        self._windows = Windows()
        # Each throttle that has been played out, with the last deadline that was read. `None` stands for all.
        self._played: dict[str, tuple[datetime | None, ThrottleForecast]] = {}

    def of(self, rows: Sequence[Delay]) -> dict[int, Prospect]:
        """Return the prospect of each of these delays, by its id."""
        throttled = [row for row in rows if row.is_waiting and row.throttle]
        queues = self._throttles_for(throttled)
        prospects = {}
        for row in throttled:
            queue = queues.get(str(row.throttle))
            if queue and row.id in queue.ids:
                prospects[row.id] = _prospect(row.id, queue.outcome, queue.places.get(row.id))
        others = [row for row in rows if row.id not in prospects]
        outcome = self._without_turns(others)
        return prospects | {row.id: _prospect(row.id, outcome) for row in others}

    def throttles(self, names: Collection[str], until: datetime | None = None) -> dict[str, ThrottleForecast]:
        """Play out these throttles, with the delays that are due ``until`` then, or with all."""
        played = self._play(names, until, Filter())
        return {name: queue for name, queue, _ in played}

    def displaced(self, where: Filter, before: datetime | None = None) -> list[Displaced]:
        """Return the matches that do not go at their deadline, of those that are due ``before`` then."""
        found: list[Displaced] = []
        in_a_queue: set[int] = set()
        for _, queue, matches in self._play(self._throttles_matching(where), before, where):
            fires_at = queue.outcome.fires_at.get
            found += [Displaced(delay_id, deadline, fires_at(delay_id)) for delay_id, deadline in matches]
            in_a_queue |= queue.ids
        for rows in self._put_off(where, before, in_a_queue).batches():
            fires_at = self._without_turns(rows).fires_at.get
            found += [Displaced(row.id, row.scheduled_at, fires_at(row.id), row.is_waiting) for row in rows]
        return [each for each in found if each.fires_at != each.deadline or not each.is_waiting]

    def _throttles_for(self, rows: Sequence[Delay]) -> dict[str, ThrottleForecast]:
        """Play out the throttles of these rows, as far as other delays can get ahead of them."""
        names = {str(row.throttle) for row in rows}
        # A window can move a row behind any later deadline. A hold lets by only those before its end.
        until = None
        if rows and not any(row.options.time_window for row in rows):
            until = max(self._entrant(row).ready_at for row in rows)
        too_short = {
            name for name in names & self._played.keys() if not _reaches(self._played[name][0], until)
        }
        # An export asks batch by batch, each time for later deadlines. So a second reading takes all.
        for wanted, last_deadline in ((names - self._played.keys(), until), (too_short, None)):
            for name, queue in self.throttles(wanted, last_deadline).items():
                self._played[name] = last_deadline, queue
        return {name: self._played[name][1] for name in names & self._played.keys()}

    def _entrant(self, row: Delay) -> Entrant:
        deadline = self._situation.stops.deadline(row)
        # An expiry counts from the deadline, so it moves with a stopped clock.
        expires_at = row.expires_at and row.expires_at + (deadline - row.scheduled_at)
        ready_at = max(deadline, row.expected_at or deadline) if row.is_followed else deadline
        window, draw = self._windows.read(row.options.time_window)
        hold = None if row.lease_until else holds.holding(row, self._holds)
        if hold and hold.ends_at > deadline:
            return Entrant(deadline, row.id, max(ready_at, hold.ends_at), expires_at, window, draw)
        # The start check has judged the window already, when it told the task when to come back.
        return Entrant(deadline, row.id, ready_at, expires_at, None if row.is_followed else window, draw)

    def _without_turns(self, rows: Sequence[Delay]) -> Outcome:
        """Play out the delays that no throttle's queue has."""
        entrants = [self._entrant(row) for row in rows if row.is_waiting or self._is_put_off(row)]
        # Nobody knows when the fault is mended that keeps a delay overdue, so its window is not judged.
        entrants = [each if each.ready_at > self._now else each._replace(window=None) for each in entrants]
        outcome = Simulation(self._now, settings.grace()).run(entrants)
        # A task whose turn has just come is on its way. The deadline, long past, would be no forecast.
        for row in rows:
            if row.is_followed and row.expected_at and row.id in outcome.fires_at:
                outcome.fires_at[row.id] = max(outcome.fires_at[row.id], row.expected_at)
        return outcome

    @staticmethod
    def _is_put_off(row: Delay) -> bool:
        return row.is_followed and row.set_aside_by != 0

    def _put_off(self, where: Filter, before: datetime | None, known: Collection[int]) -> Selection:
        """Select the matches that a hold keeps, or that wait at the start check, apart from the ``known``."""
        parts = where.narrowed(self._situation.put_off)
        if not self._situation.holds:
            parts = [part for part in parts if part.status != Status.WAITING]
        due = [] if before is None else [delays.c.scheduled_at < before]
        selects = [each for part in parts for each in part.parts(sa.select(delays.c.id).where(*due))]
        ids = [row.id for row in self._ledger.read(sa.union_all(*selects))] if selects else []
        return Selection(self._ledger, (each for each in ids if each not in known))

    def _throttles_matching(self, where: Filter) -> list[str]:
        """Return the throttles that can have waiting matches. A wide filter gets all, which is quicker."""
        if not where.narrowed({Status.WAITING.value: sa.true()}):
            return []
        if where.throttle is not None:
            return [where.throttle]
        if not queries.widened(self._ledger, where).is_narrow:
            return [name for (name,) in self._ledger.read(sa.select(schema.throttles.c.name))]
        query = sa.select(unindexed(delays.c.throttle)).where(*replace(where, status="waiting").conditions())
        return [name for (name,) in self._ledger.read(query.distinct()) if name is not None]

    def _play(
        self, names: Collection[str], until: datetime | None, where: Filter
    ) -> Iterator[tuple[str, ThrottleForecast, list[tuple[int, datetime]]]]:
        """Yield each throttle that has delays, its forecast, and the ids and deadlines of its matches."""
        if not names:
            return
        throttles = turns.named(self._ledger, set(names))
        turns_taken = _turns_taken(self._ledger, throttles.values(), self._now)
        found = self._ledger.read(self._select_waiting(throttles, until, where))
        unusual = {row.id: row for row in Selection(self._ledger, (row[1] for row in found if row[5]))}
        window_of = cache(lambda options: self._windows.read(json.loads(options).get("time_window")))
        for name, rows in groupby(found, itemgetter(0)):
            entrants, matches, taken = [], [], turns_taken[name]
            for _, delay_id, deadline, expires_at, options, is_unusual, is_match in rows:
                if not is_unusual:
                    window, draw = window_of(options) if options else (None, 0)
                    entrants.append(Entrant(deadline, delay_id, deadline, expires_at, window, draw))
                elif (row := unusual.get(delay_id)) is None:
                    continue
                elif self._jumps_the_queue(row):
                    taken.append(self._now)
                    continue
                else:
                    entrants.append(self._entrant(row))
                if is_match:
                    matches.append((delay_id, deadline))
            outcome = Simulation(self._now, settings.grace(), throttles[name].rate, taken).run(entrants)
            yield name, ThrottleForecast(entrants, outcome, self._now), matches

    def _jumps_the_queue(self, row: Delay) -> bool:
        """Tell whether the row takes a turn this moment: its run is being started, or it was resumed."""
        return bool(row.lease_until or (row.resumed_at and not holds.holding(row, self._holds)))

    def _select_waiting(
        self, names: Collection[str], until: datetime | None, where: Filter
    ) -> sa.Select[Any]:
        """Select the least that tells how the throttles' delays go, because there can be very many.

        The rows that are held, resumed or being started are only flagged, and then read whole.
        """
        options = sa.type_coerce(delays.c.options, sa.Text)
        is_unusual = sa.or_(
            delays.c.resumed_at.is_not(None), delays.c.lease_until.is_not(None), self._situation.is_held
        )
        query = sa.select(
            delays.c.throttle,
            delays.c.id,
            queries.quick_to_read(self._ledger, delays.c.scheduled_at),
            # While a row waits, this is its expiry.
            queries.quick_to_read(self._ledger, delays.c.review_at),
            sa.case((options.contains('"time_window"'), options)),
            sa.case((is_unusual, 1)),
            sa.case((sa.and_(sa.true(), *where.conditions()), 1)),
        )
        query = query.where(among(delays.c.throttle, names), IS_WAITING, ~self._is_passed())
        if until is not None:
            query = query.where(delays.c.scheduled_at <= until)
        query = query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_by_throttle)", "mysql")
        return query.order_by(delays.c.throttle, delays.c.status, delays.c.scheduled_at, delays.c.id)

    def _is_passed(self) -> Condition:
        """Whether a row keeps no turn: its target is blocked, or its cleared task has not come back."""
        lately = self._now - turns.PATIENCE
        is_left_to_its_task = sa.and_(
            delays.c.target_dag_id.is_(None),
            delays.c.set_aside_by + 0 == 0,
            delays.c.unseen_since < lately,
            sa.func.coalesce(delays.c.expected_at, delays.c.scheduled_at) < lately,
        )
        is_blocked = among(delays.c.target_dag_id, self._situation.obstacles)
        return sa.case((is_blocked | is_left_to_its_task, 1), else_=0) == 1


def _prospect(delay_id: int, outcome: Outcome, place: int | None = None) -> Prospect:
    return Prospect(outcome.fires_at.get(delay_id), delay_id in outcome.expires_at, place)


def _reaches(read_until: datetime | None, needed_until: datetime | None) -> bool:
    return read_until is None or (needed_until is not None and needed_until <= read_until)


def _turns_taken(
    ledger: Ledger, throttles: Collection[turns.ThrottleRow], now: datetime
) -> dict[str, list[datetime]]:
    """Return the firings that still take up room in each throttle, oldest first."""
    by_span: dict[timedelta, dict[str, str]] = defaultdict(dict)
    for throttle in throttles:
        by_span[throttle.rate.per][turns.firings(throttle.name).name] = throttle.name
    taken = defaultdict(list)
    log, moment = schema.receipts.c.name, schema.receipts.c.part
    for per, throttle_of_log in by_span.items():
        query = sa.select(log, moment).where(
            among(log, throttle_of_log), moment > receipts.part_for(now - per)
        )
        for name, microseconds in ledger.read(query.order_by(log, moment)):
            taken[throttle_of_log[name]].append(receipts.EPOCH + microseconds * receipts.MICROSECOND)
    return taken

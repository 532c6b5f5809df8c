"""Reads from the ledger what ``simulation`` needs, and answers for the views, the chart and the filters.

Only three kinds of delay can go at another time than their deadline: those in a throttle, those that a hold
keeps past it, and fired ones whose task waits at the start check. Only those are read.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import count, groupby
from operator import itemgetter
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider import settings
from airflow_delay_provider.ledger.conditions import holds, turns
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_FOLLOWED, Filter
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import Delay, Status
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service.forecast import queue_rows
from airflow_delay_provider.service.forecast.opening_hours import Windows
from airflow_delay_provider.service.forecast.simulation import Entrant, Outcome, Simulation
from airflow_delay_provider.service.statuses import Situation

# How many rows of throttles are read at the first try.
_HEAD = 5_000
# How many matches of a filter are looked through for the names of their throttles.
_SAMPLE = 2_000
_ANY_DELAY = Filter()


class Prospect(NamedTuple):
    """What will become of one delay.

    :param place: In its throttle's queue, from 1, if it is in that queue now and will get a turn.
    :param has_its_turn: Whether its throttle has room for it now.
    """

    fires_at: datetime | None = None
    will_expire: bool = False
    place: int | None = None
    has_its_turn: bool = False


@dataclass
class ThrottleForecast:
    """What will become of the delays that take their turns in one throttle.

    :param is_whole: Whether all its delays were read, and not only the first.
    :param ready_at: When each of its delays joins the queue, by id.
    :param matches: The stored deadlines of those that a filter matches, by id.
    """

    now: datetime
    is_whole: bool
    ready_at: dict[int, datetime] = field(default_factory=dict)
    matches: dict[int, datetime] = field(default_factory=dict)
    outcome: Outcome = field(init=False)

    def answers_for(self, delay_id: int) -> bool:
        return self.is_whole or delay_id in self.outcome.fires_at or delay_id in self.outcome.expires_at

    def answers_up_to(self, moment: datetime) -> bool:
        """Tell whether it has every delay that fires before this moment."""
        return self.is_whole or max(self.outcome.fires_at.values(), default=self.now) > moment

    def prospect(self, delay_id: int) -> Prospect:
        found = _prospect(delay_id, self.outcome)
        return found._replace(place=self.places.get(delay_id), has_its_turn=found.fires_at == self.now)

    @cached_property
    def _queued(self) -> set[int]:
        return {delay_id for delay_id, ready_at in self.ready_at.items() if ready_at <= self.now}

    @cached_property
    def places(self) -> dict[int, int]:
        """Number the delays that are queued now, in the order in which they will fire."""
        in_order = filter(self._queued.__contains__, self.outcome.fires_at)
        return dict(zip(in_order, count(1), strict=False))

    @property
    def empty_at(self) -> datetime | None:
        """When the last delay that is queued now will have fired or expired."""
        leaves_at = self.outcome.fires_at | self.outcome.expires_at
        if not self._queued or not self._queued <= leaves_at.keys():
            return None
        return max(self.now, max(map(leaves_at.__getitem__, self._queued)))


class Displacements(NamedTuple):
    """The delays that may go at another time than their deadlines. Each mapping is by id.

    :param fires_at: Those that will go. It can have other delays too.
    :param waiting: The stored deadlines of those that wait.
    :param at_the_start_check: The deadlines of those that have fired.
    """

    fires_at: dict[int, datetime]
    waiting: dict[int, datetime]
    at_the_start_check: dict[int, datetime]


class Forecast:
    """The future as it looks in one situation. Make one for each request."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._ledger, self._now = situation.ledger, situation.now
        self._holds = CoverageIndex(situation.holds)
        self._windows = Windows()
        # An export asks for batch after batch of the same throttles.
        self._played: dict[str, ThrottleForecast] = {}

    def of(self, rows: Sequence[Delay]) -> dict[int, Prospect]:
        """Return the prospect of each of these delays, by its id."""
        throttled = {row.id: row.throttle for row in rows if row.is_waiting and row.throttle}
        # Most pages show the head of a queue, for which the rest need not be read.
        for most in (_HEAD, None):
            unanswered = {
                name
                for delay_id, name in throttled.items()
                if name not in self._played or not self._played[name].answers_for(delay_id)
            }
            self._played |= self.throttles(unanswered, most=most)
        prospects = {}
        for delay_id, name in throttled.items():
            if (queue := self._played.get(name)) and delay_id in queue.ready_at:
                prospects[delay_id] = queue.prospect(delay_id)
        others = [row for row in rows if row.id not in prospects]
        outcome = self._without_turns(others)
        return prospects | {row.id: _prospect(row.id, outcome) for row in others}

    def displacements(self, where: Filter, start: datetime | None, before: datetime | None) -> Displacements:
        """Forecast the matches that may not go at their deadlines, of those that are due or go in a span."""
        found = Displacements({}, {}, {})
        in_throttles = self._throttles_up_to(self._throttles_matching(where), where, before)
        if cut_short := [name for name, queue in in_throttles.items() if not queue.is_whole]:
            # Their later delays go after the span, but some can be due within it.
            span = Filter(due_from=start, due_before=before)
            found.waiting.update(queue_rows.deadlines(self._situation, cut_short, where, span))
        for queue in (*in_throttles.values(), self._only_held(where, before)):
            found.fires_at.update(queue.outcome.fires_at)
            found.waiting.update(queue.matches)
        for part in where.narrowed({"executed": IS_FOLLOWED & (delays.c.set_aside_by != 0)}):
            rows = queries.search(self._ledger, part)
            found.fires_at.update(self._without_turns(rows).fires_at)
            found.at_the_start_check.update((row.id, row.scheduled_at) for row in rows)
        return found

    def _throttles_up_to(
        self, names: Collection[str], where: Filter, before: datetime | None
    ) -> dict[str, ThrottleForecast]:
        """Play throttles out at least until ``before``.

        At 2 a minute, a day has 2,880 turns. The head of the queue then answers, however long the rest is.
        """
        played = {}
        if before and self._turns_until(before, names) < _HEAD:
            heads = self.throttles(names, where, before, most=_HEAD)
            played = {name: queue for name, queue in heads.items() if queue.answers_up_to(before)}
        return played | self.throttles(set(names) - played.keys(), where, before)

    def _turns_until(self, moment: datetime, names: Collection[str]) -> float:
        rates = [throttle.rate for throttle in turns.named(self._ledger, set(names)).values()]
        return sum(rate.limit * (1 + (moment - self._now) / rate.per) for rate in rates)

    def _only_held(self, where: Filter, before: datetime | None) -> ThrottleForecast:
        """Play out the held matches that need no turn, as if they were in a throttle without a limit."""
        rows = queue_rows.only_held(self._situation, where, before)
        forecast = ThrottleForecast(self._now, is_whole=True)
        entrants = self._line_up(rows, self._unusual_among(rows), forecast)
        forecast.outcome = Simulation(self._now, settings.grace()).run(entrants)
        return forecast

    def throttles(
        self,
        names: Collection[str],
        where: Filter = _ANY_DELAY,
        before: datetime | None = None,
        most: int | None = None,
    ) -> dict[str, ThrottleForecast]:
        """Play out those of these throttles that have delays.

        :param where: Which delays the forecasts list as their ``matches``.
        :param before: Leave out later deadlines. The times up to then are right all the same.
        :param most: How many rows to read in all.
        """
        if not names:
            return {}
        throttles = turns.named(self._ledger, set(names))
        turns_taken = queue_rows.turns_taken(self._situation, throttles.values())
        found = queue_rows.throttled(self._situation, throttles, where, before, most)
        cut_short = found[-1][0] if len(found) == most else None
        unusual = self._unusual_among(found)
        jumpers = Counter(row.throttle for row in unusual.values() if self._jumps_the_queue(row))
        forecasts = {}
        for name, rows in groupby(found, itemgetter(0)):
            forecast = forecasts[name] = ThrottleForecast(self._now, is_whole=name != cut_short)
            taken = turns_taken[name] + [self._now] * jumpers[name]
            simulation = Simulation(self._now, settings.grace(), throttles[name].rate, taken)
            entrants = self._line_up(rows, unusual, forecast)
            forecast.outcome = simulation.run(entrants, has_more=not forecast.is_whole)
        return forecasts

    def _unusual_among(self, rows: Iterable[queue_rows.QueueRow]) -> dict[int, Delay]:
        """Read the whole rows of those that are resumed, being started, or held in a rarer way."""
        return {row.id: row for row in Selection(self._ledger, (row[1] for row in rows if row[6]))}

    def _jumps_the_queue(self, row: Delay) -> bool:
        """Tell whether the row takes a turn this moment: its run is being started, or it was resumed."""
        return bool(row.lease_until or (row.resumed_at and not holds.holding(row, self._holds)))

    def _line_up(
        self, rows: Iterable[queue_rows.QueueRow], unusual: Mapping[int, Delay], forecast: ThrottleForecast
    ) -> Iterator[Entrant]:
        """Turn rows into entrants, and note each in the forecast."""
        for _, delay_id, deadline, expires_at, options, held_until, is_unusual, is_match in rows:
            if not is_unusual:
                window, draw = self._windows.in_options(options) if options else (None, 0)
                ready_at = max(deadline, held_until) if held_until else deadline
                entrant = Entrant(
                    deadline, delay_id, ready_at, expires_at, window, draw, ready_at == deadline
                )
            elif (row := unusual.get(delay_id)) and not self._jumps_the_queue(row):
                entrant = self._entrant(row)
            else:
                continue
            forecast.ready_at[delay_id] = entrant.ready_at
            if is_match:
                forecast.matches[delay_id] = deadline
            yield entrant

    def _entrant(self, row: Delay) -> Entrant:
        deadline = self._situation.stops.deadline(row)
        # An expiry counts from the deadline, so it moves with a stopped clock.
        expires_at = row.expires_at and row.expires_at + (deadline - row.scheduled_at)
        ready_at = max(deadline, row.expected_at or deadline) if row.is_followed else deadline
        window, draw = self._windows.read(row.options.time_window)
        hold = None if row.lease_until else holds.holding(row, self._holds)
        if hold and hold.ends_at > deadline:
            ready_at = max(ready_at, hold.ends_at)
        elif row.is_followed:
            # The start check has judged the window already, when it told the task when to come back.
            window = None
        return Entrant(deadline, row.id, ready_at, expires_at, window, draw, is_in_order=False)

    def _without_turns(self, rows: Sequence[Delay]) -> Outcome:
        """Play out the delays that no throttle's queue has."""
        entrants = [self._entrant(row) for row in rows if row.is_waiting or self._is_put_off(row)]
        # Nobody knows when the fault is mended that keeps a delay overdue, so its window is not judged.
        entrants = [each if each.ready_at > self._now else each._replace(window=None) for each in entrants]
        outcome = Simulation(self._now, settings.grace()).run(entrants)
        # A task whose turn has come is on its way, so it goes now. A stalled one keeps the time of its turn.
        for row in rows:
            if row.is_followed and row.expected_at and row.id in outcome.fires_at:
                earliest = row.expected_at if row.error_message else self._now
                outcome.fires_at[row.id] = max(outcome.fires_at[row.id], earliest)
        return outcome

    @staticmethod
    def _is_put_off(row: Delay) -> bool:
        return row.is_followed and row.set_aside_by != 0

    def _throttles_matching(self, where: Filter) -> Collection[str]:
        """Return the throttles that can have waiting matches."""
        parts = where.narrowed({Status.WAITING.value: sa.true()})
        if not parts:
            return []
        if where.throttle is not None:
            return [where.throttle]
        waiting = queries.widened(self._ledger, replace(parts[0], state=where.state))
        sample = waiting.parts(sa.select(delays.c.throttle), _SAMPLE)
        heads = (part.limit(_SAMPLE).subquery().select() for part in sample)
        found = self._ledger.read(sa.union_all(*heads))
        if len(found) >= _SAMPLE:
            # To look through all the matches would take as long as to play every throttle out.
            found = self._ledger.read(sa.select(schema.throttles.c.name))
        return {name for (name,) in found if name is not None}


def _prospect(delay_id: int, outcome: Outcome) -> Prospect:
    return Prospect(outcome.fires_at.get(delay_id), delay_id in outcome.expires_at)

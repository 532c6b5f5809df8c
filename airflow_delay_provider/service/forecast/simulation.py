"""Plays out, without a database, what firing will do to some delays if nobody steps in.

``reading`` calls it once for each throttle, and once for the delays that need no turn. The rules are those of
``ledger.conditions``: of the delays that may go, the earliest deadline takes the next turn. One that has
expired by then takes none, and one whose window has closed moves to the next opening.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.service.forecast.opening_hours import Opening, OpeningHours
from airflow_delay_provider.timing.amounts import MAX_SPAN


class Entrant(NamedTuple):
    """A delay that is still to go. Entrants sort in the order in which they get their turns.

    :param ready_at: Its deadline, or the end of a hold that keeps it for longer.
    :param draw: Its share of the jitter, if its window moves it.
    :param is_in_order: Whether it is ready at its deadline, and is given in the order of deadlines.
    :param followers: The delays that its window has moved together with it, and that go after it.
    """

    deadline: datetime
    id: int
    ready_at: datetime
    expires_at: datetime | None = None
    window: OpeningHours | None = None
    draw: int = 0
    is_in_order: bool = True
    followers: "_Moved | None" = None


@dataclass
class _Moved:
    """The delays that wait for one opening of one window, as a heap of their draws and ids.

    They move on as one. A backlog of 50,000 at 2 a minute in office hours meets 52 closings, and moving each
    delay at each closing would take over a million steps.
    """

    window: OpeningHours
    opening: Opening
    expires_after: timedelta | None
    members: list[tuple[int, int]] = field(default_factory=list)

    def take_first(self) -> Entrant:
        draw, delay_id = heappop(self.members)
        deadline = self.opening.deadline_for(draw)
        expires_at = deadline + self.expires_after if self.expires_after else None
        return Entrant(deadline, delay_id, deadline, expires_at, self.window, draw, followers=self)

    def take_over(self, other: "_Moved") -> None:
        shorter, self.members = sorted((self.members, other.members), key=len)
        for member in shorter:
            heappush(self.members, member)
        other.members = []


class Outcome(NamedTuple):
    """When each delay fires, in that order, and when each of the others expires, by their ids.

    A delay that is over 100 years back in its queue is in neither.
    """

    fires_at: dict[int, datetime]
    expires_at: dict[int, datetime]


class Simulation:
    """One run into the future.

    :param rate: That of the throttle. Without one, no delay waits for another.
    :param turns_taken: The throttle's firings within the last ``rate.per``, oldest first.
    """

    def __init__(
        self, now: datetime, grace: timedelta, rate: Rate | None = None, turns_taken: Sequence[datetime] = ()
    ) -> None:
        self._now, self._grace, self._rate = now, grace, rate
        self._turns = list(turns_taken)
        self._outcome = Outcome({}, {})
        # A heap, by the moment at which each is ready. The number in the middle settles ties.
        self._put_off: list[tuple[datetime, int, Entrant | _Moved]] = []
        self._numbers = count()
        # A heap of those that were put off and are ready again.
        self._back: list[Entrant] = []
        self._moved: dict[tuple[OpeningHours, datetime, timedelta | None], _Moved] = {}

    def run(self, entrants: Iterable[Entrant], *, has_more: bool = False) -> Outcome:
        """Play the entrants out.

        :param has_more: Whether later deadlines follow that were not read. The run then stops where one of
            those could take a turn, and the entrants that are left are in neither part of the outcome.
        """
        limit, per = (self._rate.limit, self._rate.per) if self._rate else (0, timedelta())
        turns, put_off, back = self._turns, self._put_off, self._back
        clock, last_moment = self._now, self._now + MAX_SPAN
        line = self._those_in_order(entrants)
        first = next(line, None)
        while first or (not has_more and (put_off or back)):
            if limit and len(turns) >= limit and (next_turn := turns[-limit] + per) > clock:
                if next_turn > last_moment:
                    self._expire_the_rest([first, *line] if first else [])
                    break
                clock = next_turn
            if put_off and put_off[0][0] <= clock:
                self._let_back(clock)
            if first and first.deadline <= clock and not (back and back[0] < first):
                self._offer_turn(first, clock)
                first = next(line, None)
            elif back:
                self._offer_turn(heappop(back), clock)
            elif first and not (put_off and put_off[0][0] < first.deadline):
                clock = first.deadline
            elif put_off:
                clock = put_off[0][0]
        return self._outcome

    def _those_in_order(self, entrants: Iterable[Entrant]) -> Iterator[Entrant]:
        """Most entrants are never put off. They stay out of the heaps, which would treble the time."""
        for entrant in entrants:
            if entrant.is_in_order:
                yield entrant
            else:
                self._wait_until(entrant.ready_at, entrant)

    def _wait_until(self, moment: datetime, who: Entrant | _Moved) -> None:
        heappush(self._put_off, (moment, next(self._numbers), who))

    def _let_back(self, clock: datetime) -> None:
        while self._put_off and self._put_off[0][0] <= clock:
            _, _, who = heappop(self._put_off)
            if isinstance(who, Entrant):
                heappush(self._back, who)
            else:
                self._call_next(who)

    def _call_next(self, moved: _Moved) -> None:
        if moved.members:
            entrant = moved.take_first()
            self._wait_until(entrant.ready_at, entrant)

    def _offer_turn(self, entrant: Entrant, clock: datetime) -> None:
        deadline, delay_id, _, expires_at, window, draw, _, followers = entrant
        opening = window.next_opening(clock) if window and clock > deadline + self._grace else None
        if expires_at and expires_at <= (opening.deadline_for(draw) if opening else clock):
            self._outcome.expires_at[delay_id] = min(expires_at, clock)
        elif opening:
            self._move(entrant, opening)
        else:
            # An overdue delay keeps its deadline, which shows how late it is. A throttled one is not late.
            is_overdue = clock == self._now and not self._rate
            self._outcome.fires_at[delay_id] = deadline if is_overdue else clock
            self._turns.append(clock)
        if followers:
            self._call_next(followers)

    def _move(self, entrant: Entrant, opening: Opening) -> None:
        assert entrant.window
        expires_after = entrant.expires_at - entrant.deadline if entrant.expires_at else None
        key = entrant.window, opening.at, expires_after
        if (moved := self._moved.get(key)) is None:
            moved = self._moved[key] = _Moved(entrant.window, opening, expires_after)
            self._wait_until(opening.at, moved)
        heappush(moved.members, (entrant.draw, entrant.id))
        if entrant.followers:
            moved.take_over(entrant.followers)

    def _expire_the_rest(self, line: Sequence[Entrant]) -> None:
        """No turn comes within 100 years, so whatever can expire will."""
        put_off = [who for _, _, who in self._put_off if isinstance(who, Entrant)]
        for entrant in (*line, *self._back, *put_off):
            if entrant.expires_at:
                self._outcome.expires_at[entrant.id] = entrant.expires_at

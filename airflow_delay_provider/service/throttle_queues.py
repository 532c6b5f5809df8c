"""The throttles in which delays wait for their turn, as ``GET /throttles`` and the page show them."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from airflow_delay_provider.ledger.conditions import turns
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.service import filtering
from airflow_delay_provider.service.forecast.reading import Forecast
from airflow_delay_provider.service.statuses import Situation
from airflow_delay_provider.timing.amounts import describe

_ONE_UNIT = {"1 second": "a second", "1 minute": "a minute", "1 hour": "an hour", "1 day": "a day"}


class Queue(NamedTuple):
    """One throttle's queue.

    :param rate: Its limit in words, such as "2 a minute".
    :param queued: How many delays wait for a turn in it, whatever the filter.
    :param matching: How many of them the filter matches.
    :param empty_at: When the last of them that can go will have gone, or expired.
    """

    name: str
    limit: int
    per_seconds: float
    rate: str
    queued: int
    matching: int
    next_turn_at: datetime | None
    empty_at: datetime | None


def in_words(rate: Rate) -> str:
    span = describe(rate.per)
    return f"{rate.limit:,} {_ONE_UNIT.get(span, f'every {span}')}"


def of(ledger: Ledger, where: Filter, most: int = 20) -> list[Queue]:
    """Return the ``most`` throttles in which the most matches wait, the longest queue first."""
    matching = filtering.queues(ledger, where)
    throttles = turns.named(ledger, set(list(matching)[:most]))
    if not throttles:
        return []
    queued = matching if where == Filter() else filtering.queues(ledger, Filter())
    ends = _ends(Situation(ledger), set(throttles))
    queues = [
        Queue(
            name=name,
            limit=throttle.rate.limit,
            per_seconds=throttle.rate.per.total_seconds(),
            rate=in_words(throttle.rate),
            # The two counts are not of one moment.
            queued=max(queued.get(name, 0), matching[name]),
            matching=matching[name],
            next_turn_at=throttle.next_turn_at,
            empty_at=max(ends[name], default=None),
        )
        for name, throttle in throttles.items()
    ]
    return sorted(queues, key=lambda queue: (-queue.queued, queue.name))


def _ends(situation: Situation, names: set[str]) -> dict[str, list[datetime]]:
    """Return, for each throttle, when its last queued delay fires and when each put-off task starts."""
    ends = defaultdict(list)
    for name, queue in Forecast(situation).throttles(names).items():
        if empty_at := queue.empty_at:
            ends[name].append(empty_at)
    at_the_start_check = Filter(state={"executed": situation.states["throttled"]["executed"]})
    for row in queries.search(situation.ledger, at_the_start_check):
        if row.throttle and row.expected_at:
            ends[row.throttle].append(row.expected_at)
    return ends

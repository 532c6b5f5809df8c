"""From the filter as a command gives it to the one that the ledger applies, and the page's reads with it.

The ledger knows stored statuses and deadlines. This adds the derived statuses and the forecast.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from itertools import pairwise
from typing import Any, NamedTuple

import pendulum
import sqlalchemy as sa
from airflow.sdk.configuration import conf

from airflow_delay_provider import commands
from airflow_delay_provider.commands import Given
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import EVERYTHING, Condition, Filter, Scope
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay, Status
from airflow_delay_provider.service.forecast.reading import Forecast
from airflow_delay_provider.service.statuses import DERIVED, Situation

# These names come from the command on purpose. If `Filter` lacks one, `resolve` fails, which is safer than to
# ignore the field and match every row.
_FIELDS = commands.fields_of(commands.Where).keys() - commands.fields_of(commands.Zoned).keys()


def default_zone() -> tzinfo:
    name = str(conf.get("core", "default_timezone"))
    return pendulum.tz.local_timezone() if name == "system" else pendulum.timezone(name)


def read(command: Any, given: Mapping[str, Any]) -> Given:
    """Read a command, with times that have no offset in ``[core] default_timezone``."""
    return commands.read(command, given, default_zone())


def resolve(ledger: Ledger, given: Given, scope: Scope = EVERYTHING) -> Filter:
    """Make the ledger's filter. A derived status and the ``fires_`` fields are judged as things are now."""
    where = Filter(**{name: given[name] for name in _FIELDS & given.keys()}, scope=scope)
    goes_by_forecast = bool(where.fires_from or where.fires_before)
    if where.status not in DERIVED and not goes_by_forecast:
        return where
    situation = Situation(ledger)
    if where.status in DERIVED:
        where = replace(where, status=None, state=situation.states[where.status])
    return _with_forecast(situation, where) if goes_by_forecast else where


def _with_forecast(situation: Situation, where: Filter) -> Filter:
    """Name the delays that the forecast takes into the span of the ``fires_`` fields, and out of it."""
    start, end = where.fires_from, where.fires_before

    def is_in_span(moment: datetime | None) -> bool:
        return moment is not None and (start is None or start <= moment) and (end is None or moment < end)

    at_any_time = replace(where, fires_from=None, fires_before=None)
    fires_at, waiting, at_the_start_check = Forecast(situation).displacements(at_any_time, start, end)
    moved_in, moved_out = {}, []
    for delay_id, deadline in (waiting | at_the_start_check).items():
        goes_then, is_due_then = is_in_span(fires_at.get(delay_id)), is_in_span(deadline)
        if goes_then and not is_due_then:
            moved_in[delay_id] = deadline
        elif is_due_then and not goes_then:
            moved_out.append(delay_id)
    return replace(where, moved_in=moved_in, moved_out=moved_out)


def counts(ledger: Ledger, where: Filter) -> dict[str, int]:
    """Count the matches of each status, the derived ones too."""
    parts = {name: where.narrowed(state) for name, state in Situation(ledger).states.items()}
    return queries.counts(ledger, where, parts)


def chart(ledger: Ledger, given: Given, scope: Scope, edges: Sequence[datetime]) -> list[int]:
    """Count as ``falling_due`` does, for a filter as a command gives it."""
    # The `fires_` fields only cut the buckets short. As part of the filter, they would take a second
    # forecast.
    start, end = given.get("fires_from", edges[0]), given.get("fires_before", edges[-1])
    others = {name: value for name, value in given.items() if name not in ("fires_from", "fires_before")}
    cut_edges = [min(max(edge, start), end) for edge in edges]
    return falling_due(ledger, resolve(ledger, others, scope), cut_edges)


def falling_due(ledger: Ledger, where: Filter, edges: Sequence[datetime]) -> list[int]:
    """Count the matches by their ``fires_at``, from each edge up to, but not at, the next."""
    forecast = Forecast(Situation(ledger))
    fires_at, waiting, at_the_start_check = forecast.displacements(where, edges[0], edges[-1])
    forecasts = [fires_at[each] for each in (*waiting, *at_the_start_check) if each in fires_at]
    # The database counts every waiting delay at its deadline. Those with a forecast then change buckets.
    by_deadline = queries.falling_due(ledger, where, edges)
    leaving, arriving = _in_buckets(waiting.values(), edges), _in_buckets(forecasts, edges)
    # A delay that is cancelled between the two reads leaves a bucket that has not counted it.
    return [max(0, due - out + more) for due, out, more in zip(by_deadline, leaving, arriving, strict=True)]


def _in_buckets(moments: Iterable[datetime], edges: Sequence[datetime]) -> list[int]:
    in_order = sorted(moments)
    return [bisect_left(in_order, end) - bisect_left(in_order, start) for start, end in pairwise(edges)]


def queues(ledger: Ledger, where: Filter) -> dict[str, int]:
    """Count the matches that wait for their turn, by throttle. The longest queue comes first."""
    parts = where.narrowed(Situation(ledger).states["throttled"])
    counted = sum((queries.count_by_throttle(ledger, part) for part in parts), Counter[str]())
    return dict(counted.most_common())


class _Group(NamedTuple):
    """The matches that are shown with one status: those of ``where`` that also meet ``is_shown_so``."""

    where: Filter
    is_shown_so: Condition


def _groups(ledger: Ledger, where: Filter) -> Iterator[_Group]:
    """Split the matches by the status that each is shown with, in the order of the stored statuses."""
    states = Situation(ledger).states
    for status in sorted(each.value for each in Status):
        if not where.narrowed({status: sa.true()}):
            continue
        tests = [states[name][status] for name in DERIVED if status in states[name]]
        if not tests:
            yield _Group(replace(where, status=status), sa.true())
            continue
        first_met = sa.case(*((test, position) for position, test in enumerate(tests)), else_=-1)
        plain = _Group(replace(where, status=status), first_met == -1)
        derived = [
            _Group(where.narrowed({status: test})[0], first_met == position)
            for position, test in enumerate(tests)
        ]
        # "executed" and "waiting" are neighbours, so their derived groups lie together between the plain
        # ones.
        yield from [*derived, plain] if status == Status.WAITING else [plain, *derived]


def page(ledger: Ledger, where: Filter, order_by: str, limit: int, offset: int) -> list[Delay]:
    """Return a page of delays. In the order of statuses, each derived status is a group of its own."""
    if order_by.removeprefix("-") != "status":
        return queries.search(ledger, where, order_by=order_by, limit=limit, offset=offset)
    groups = list(_groups(ledger, where))
    if order_by.startswith("-"):
        groups.reverse()
    by_deadline = order_by.replace("status", "scheduled_at")
    found: list[Delay] = []
    for group in groups:
        rows = queries.search(ledger, *group, order_by=by_deadline, limit=limit, offset=offset)
        found += rows
        if len(found) >= limit:
            break
        if rows:
            offset = 0
        elif offset:
            # The page begins in a later group, so this whole group counts toward the offset.
            offset = max(0, offset - queries.count(ledger, *group))
    return found[:limit]

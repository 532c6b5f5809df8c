"""From the filter as a command gives it to the one that the ledger applies."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from typing import Any

import pendulum
import sqlalchemy as sa
from airflow.sdk.configuration import conf

from airflow_delay_provider import commands, settings
from airflow_delay_provider.commands import Given
from airflow_delay_provider.ledger.conditions import blocked_targets, holds
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import EVERYTHING, IS_FOLLOWED, Condition, Filter, Scope
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay, Status
from airflow_delay_provider.ledger.store.schema import delays

# A delay is shown as the first of these that it is.
_DERIVED = ("stalled", "overdue", "throttled", "held")
# A field of the command that `Filter` lacks makes `resolve` fail. Passed over, it would match every row.
_FIELDS = commands.fields_of(commands.Where).keys() - commands.fields_of(commands.Zoned).keys()


def default_zone() -> tzinfo:
    name = str(conf.get("core", "default_timezone"))
    return pendulum.tz.local_timezone() if name == "system" else pendulum.timezone(name)


def read(command: Any, given: Mapping[str, Any]) -> Given:
    """Read a command, with times that have no offset in ``[core] default_timezone``."""
    return commands.read(command, given, default_zone())


def overdue_before(now: datetime) -> datetime:
    return now - settings.grace()


def _states(ledger: Ledger, now: datetime) -> dict[str, dict[str, Condition]]:
    """Return what each derived status asks of a row, by its stored status. ``views`` agrees with this."""
    active, due = holds.active(ledger, now), delays.c.scheduled_at
    is_held, is_late = holds.is_held(active), due < overdue_before(now)
    last_end = max((hold.ends_at for hold in active), default=now)
    needs_a_turn = delays.c.throttle.is_not(None) & delays.c.resumed_at.is_(None)
    stalled: dict[str, Condition] = {"executed": IS_FOLLOWED & delays.c.error_message.is_not(None)}
    if blocked := blocked_targets.current(ledger):
        stalled["waiting"] = is_late & among(delays.c.target_dag_id, blocked) & ~is_held
    return {
        "overdue": {"waiting": is_late & ~is_held & ~needs_a_turn},
        "held": {
            "waiting": (due < last_end) & holds.is_held(active, past_its_deadline=True),
            "executed": IS_FOLLOWED & among(delays.c.set_aside_by, [hold.id for hold in active]),
        },
        "throttled": {
            "waiting": (due <= now) & needs_a_turn & ~is_held,
            "executed": IS_FOLLOWED & (delays.c.set_aside_by == THROTTLE),
        },
        "stalled": stalled,
    }


def resolve(ledger: Ledger, given: Given, scope: Scope = EVERYTHING) -> Filter:
    where = Filter(**{name: given[name] for name in _FIELDS & given.keys()}, scope=scope)
    if moments := [moment for moment in (where.fires_from, where.fires_before) if moment]:
        active = holds.active(ledger, ledger.now())
        lasting = {moment: [hold for hold in active if hold.ends_at >= moment] for moment in moments}
        where = replace(where, held_until={at: holds.is_held(each) for at, each in lasting.items() if each})
    if where.status not in _DERIVED:
        return where
    return replace(where, status=None, state=_states(ledger, ledger.now())[where.status])


def narrowed(where: Filter, state: Mapping[str, Condition]) -> list[Filter]:
    """Narrow a filter to a derived status, with one filter for each stored status that it then has."""
    return [
        replace(where, status=status, state={status: rest & where.state[status] if where.state else rest})
        for status, rest in state.items()
        if where.status in (None, status) and status in (where.state or state)
    ]


def counts(ledger: Ledger, where: Filter) -> dict[str, int]:
    """Count the matches of each status, the derived ones too."""
    parts = {name: narrowed(where, state) for name, state in _states(ledger, ledger.now()).items()}
    return queries.counts(ledger, where, parts)


def falling_due(ledger: Ledger, where: Filter, edges: Sequence[datetime]) -> list[int]:
    """Count the waiting delays by when they are expected to fire: the deadline, or the end of a hold."""
    ending = defaultdict(list)
    for hold in holds.active(ledger, ledger.now()):
        if hold.ends_at >= edges[0]:
            ending[bisect_right(edges, hold.ends_at) - 1].append(hold)
    return queries.falling_due(ledger, where, edges, {to: holds.is_held(each) for to, each in ending.items()})


def queues(ledger: Ledger, where: Filter) -> dict[str, int]:
    """Count the matches that wait for their turn, by throttle. The longest queue comes first."""
    parts = narrowed(where, _states(ledger, ledger.now())["throttled"])
    counted = sum((queries.count_by_throttle(ledger, part) for part in parts), Counter[str]())
    return dict(counted.most_common())


def _groups(ledger: Ledger, where: Filter) -> Iterator[tuple[Filter, Condition]]:
    """Split the matches by the status that each is shown with. The two kinds of stalled delays meet."""
    states = _states(ledger, ledger.now())
    for status in sorted(each.value for each in Status):
        if where.status in (None, status) and status in (where.state or [status]):
            tests = [states[name][status] for name in _DERIVED if status in states[name]]
            shown = (
                sa.case(*((test, n) for n, test in enumerate(tests)), else_=-1) if tests else sa.literal(-1)
            )
            derived = [(narrowed(where, {status: test})[0], shown == n) for n, test in enumerate(tests)]
            plain = replace(where, status=status), shown == -1
            yield from [*derived, plain] if status == Status.WAITING else [plain, *derived]


def page(ledger: Ledger, where: Filter, order_by: str, limit: int, offset: int) -> list[Delay]:
    """Return a page of delays. In the order of statuses, each derived status is a group of its own."""
    if order_by.removeprefix("-") != "status":
        return queries.search(ledger, where, order_by=order_by, limit=limit, offset=offset)
    groups, within = list(_groups(ledger, where)), order_by.replace("status", "scheduled_at")
    found: list[Delay] = []
    for group, is_shown in groups[::-1] if order_by.startswith("-") else groups:
        rows = queries.search(ledger, group, is_shown, order_by=within, limit=limit, offset=offset)
        offset = max(0, offset - queries.count(ledger, group, is_shown)) if offset and not rows else 0
        if len(found := found + rows) >= limit:
            break
    return found[:limit]

"""Reads throttled and held delays, and the turns that throttles have lately given, for ``reading``.

A throttle or a hold can have tens of thousands of delays, so only what decides when each goes is read.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import holds, turns
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_PAUSE, IS_WAITING, Condition, Filter
from airflow_delay_provider.ledger.store import receipts, schema
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import BATCH_SIZE
from airflow_delay_provider.ledger.store.schema import Instant, delays
from airflow_delay_provider.service.statuses import Situation

# The throttle, the id, the deadline, the expiry, the options as JSON if they have a window, the end of its
# hold, whether the row is unusual, so that it has to be read whole, and whether the filter matches it.
QueueRow = tuple[str, int, datetime, datetime | None, str | None, datetime | None, int | None, int | None]
# The database tells the ends of this many holds, with a test for each. The rows of other holds are unusual.
_MOST_PLAIN_HOLDS = 8


def throttled(
    situation: Situation, names: Collection[str], where: Filter, before: datetime | None, most: int | None
) -> list[QueueRow]:
    """Return the first ``most`` rows that keep a turn and are due ``before``, by throttle and deadline."""
    query = _select(situation, sa.and_(sa.true(), *where.conditions()), before)
    query = _keeping_a_turn(situation, query, names)
    in_order = query.order_by(delays.c.throttle, delays.c.status, delays.c.scheduled_at, delays.c.id)
    return _read(situation, in_order.limit(most))


def deadlines(
    situation: Situation, names: Collection[str], where: Filter, span: Filter
) -> dict[int, datetime]:
    """Return the deadlines, by id, of the matches that queue in these throttles and are due in a span."""
    query = sa.select(delays.c.id, queries.quick_to_read(situation.ledger, delays.c.scheduled_at))
    jumps_no_queue = delays.c.resumed_at.is_(None) & delays.c.lease_until.is_(None)
    query = query.where(*where.conditions(), *span.conditions(), jumps_no_queue)
    return dict(situation.ledger.read(_keeping_a_turn(situation, query, names)))


def _keeping_a_turn(situation: Situation, query: sa.Select[Any], names: Collection[str]) -> sa.Select[Any]:
    query = query.where(among(delays.c.throttle, names), IS_WAITING, ~_is_passed(situation))
    return query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_by_throttle)", "mysql")


def only_held(situation: Situation, where: Filter, before: datetime | None) -> list[QueueRow]:
    """Return the matches that are due ``before``, are held, and keep no turn in a throttle."""
    query = _select(situation, sa.true(), before).where(delays.c.throttle.is_(None) | _is_passed(situation))
    held = where.narrowed({"waiting": situation.is_held}) if situation.holds else []
    parts = [part for each in held for part in each.parts(query)]
    return list(map(tuple, queries.read_by_index(situation.ledger, parts))) if parts else []


def _select(situation: Situation, is_match: Condition, before: datetime | None) -> sa.Select[Any]:
    ledger, options = situation.ledger, sa.type_coerce(delays.c.options, sa.Text)
    plain = [hold for hold in situation.holds if not (hold.key or hold.stop_clock)][:_MOST_PLAIN_HOLDS]
    others = [hold for hold in situation.holds if hold not in plain]
    last_first = sorted(plain, key=lambda hold: hold.ends_at, reverse=True)
    ends = [(holds.is_held([hold]), sa.literal(hold.ends_at, Instant)) for hold in last_first]
    is_unusual = delays.c.resumed_at.is_not(None) | delays.c.lease_until.is_not(None) | holds.is_held(others)
    columns: list[Any] = [
        delays.c.throttle,
        delays.c.id,
        queries.quick_to_read(ledger, delays.c.scheduled_at),
        # While a row waits, this is its expiry.
        queries.quick_to_read(ledger, delays.c.review_at),
        sa.case((options.contains('"time_window"'), options)),
        queries.quick_to_read(ledger, sa.case(*ends)) if ends else sa.null(),
        sa.case((is_unusual, 1)),
        sa.case((is_match, 1)),
    ]
    due = [] if before is None else [delays.c.scheduled_at < before]
    return sa.select(*columns).where(*due)


def _read(situation: Situation, query: sa.Select[Any]) -> list[QueueRow]:
    with situation.ledger.connect() as connection:
        # Plain tuples, which the garbage collector stops tracking. Kept as `Row`s, they set off full sweeps.
        # To fetch them in batches takes a quarter less time than one by one.
        return [tuple(row) for batch in connection.execute(query).partitions(BATCH_SIZE) for row in batch]


def _is_passed(situation: Situation) -> Condition:
    """Whether a row keeps no turn: its target is blocked, or its cleared task has not come back."""
    lately = situation.now - turns.PATIENCE
    is_left_to_its_task = sa.and_(
        IS_PAUSE,
        delays.c.set_aside_by + 0 == 0,
        delays.c.unseen_since < lately,
        sa.func.coalesce(delays.c.expected_at, delays.c.scheduled_at) < lately,
    )
    is_blocked = among(delays.c.target_dag_id, situation.obstacles)
    # CASE is false, and not empty, where an empty column is compared.
    return sa.case((is_blocked | is_left_to_its_task, 1), else_=0) == 1


def turns_taken(situation: Situation, throttles: Collection[turns.ThrottleRow]) -> dict[str, list[datetime]]:
    """Return the firings that still take up room in each throttle, oldest first."""
    by_span: dict[timedelta, dict[str, str]] = defaultdict(dict)
    for throttle in throttles:
        by_span[throttle.rate.per][turns.firings(throttle.name).name] = throttle.name
    taken = defaultdict(list)
    log, moment = schema.receipts.c.name, schema.receipts.c.part
    for per, throttle_of_log in by_span.items():
        is_recent = moment > receipts.part_for(situation.now - per)
        query = sa.select(log, moment).where(among(log, throttle_of_log), is_recent).order_by(log, moment)
        for name, microseconds in situation.ledger.read(query):
            taken[throttle_of_log[name]].append(receipts.EPOCH + microseconds * receipts.MICROSECOND)
    return taken

"""Firing at a throttle's rate, so that workers are not flooded with tasks that may not start yet.

A due row may fire if it is among the oldest rows in line for which the throttle has room. Otherwise it is set
aside, as a held row is, and the keeper puts it back when its turn comes. ``firing`` calls ``let_through``,
and the keeper calls ``put_back``. ``start_turns`` applies the limit again when the tasks start.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import blocked_targets, start_turns, turns
from airflow_delay_provider.ledger.conditions.turns import ThrottleRow
from airflow_delay_provider.ledger.reading.filters import IS_PAUSE, IS_WAITING, is_set, unindexed
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import BATCH_SIZE, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay
from airflow_delay_provider.ledger.store.schema import delays, throttles

# How many throttles the keeper serves before it looks at other work.
_ROUND = 10
# The "+ 0" hides the column from the planner, which might prefer the queues' index to the throttles' index.
_IS_SET_ASIDE = delays.c.set_aside_by + 0 == THROTTLE


def _room(tx: Transaction, throttle: ThrottleRow, now: datetime) -> tuple[int, datetime]:
    """Return how many more delays may fire now, and when the keeper is to look for room again."""
    # A delayed run that is being started takes room, as a fired one does. Leases are read before firings, so
    # a run that fires between the two reads is counted twice. In the other order it would be missed.
    is_being_started = is_set(delays.c.lease_until) & (unindexed(delays.c.throttle) == throttle.name)
    leased: int = tx.read(sa.select(sa.func.count()).where(is_being_started))[0][0]
    log, since = turns.firings(throttle.name), now - throttle.rate.per
    fired = log.count_since(tx, since)
    room = max(0, throttle.rate.limit - leased - fired)
    if room or not fired:
        return room, now + turns.SOON
    # The throttle is full, and has room again when its oldest firing is one period old.
    return 0, log.nth_since(tx, since, 0) + throttle.rate.per


def _due_rows(name: str, now: datetime) -> sa.Select[Any]:
    """Select the ids of the throttle's due rows that are not held, oldest first."""
    is_not_held = delays.c.set_aside_by + 0 <= 0
    query = sa.select(delays.c.id).where(
        delays.c.throttle == name, IS_WAITING, delays.c.scheduled_at <= now, is_not_held
    )
    query = query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_by_throttle)", "mysql")
    return query.order_by(delays.c.scheduled_at, delays.c.id)


def _line(tx: Transaction, name: str, now: datetime, asking: Sequence[Delay] = ()) -> sa.Select[Any]:
    """Select the throttle's *line*: the due rows that keep their places in it, oldest first.

    A row keeps its place while it is set aside, and for a few seconds after it came due or was put back. If
    nobody fires it in that time, as with a cleared task in a paused DAG, the others pass it until it asks
    again. The delayed runs of a blocked target have no place.

    :param asking: The rows that are trying to fire now. They have their places however late they are.
    """
    lately = now - turns.PATIENCE
    is_expected = (delays.c.scheduled_at > lately) | delays.c.expected_at.between(lately, now)
    keeps_a_turn = _IS_SET_ASIDE | is_expected | among(delays.c.id + 0, [row.id for row in asking])
    query = _due_rows(name, now).where(keeps_a_turn, delays.c.lease_until.is_(None))
    if blocked := blocked_targets.current(tx):
        query = query.where(IS_PAUSE | sa.not_(among(delays.c.target_dag_id, blocked)))
    return query


def _with_a_turn(tx: Transaction, name: str, now: datetime, asking: Sequence[Delay], room: int) -> set[int]:
    """Return the ids of the first ``room`` rows in line. The query stops at the last row that is asking."""
    if room <= 0 or not asking:
        return set()
    deadline, last_id = max((row.scheduled_at, row.id) for row in asking)
    is_not_behind = (delays.c.scheduled_at < deadline) | (delays.c.id + 0 <= last_id)
    query = _line(tx, name, now, asking).where(delays.c.scheduled_at <= deadline, is_not_behind)
    return {row.id for row in tx.read(query.limit(room))}


def let_through(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Set aside the locked, due rows whose turn has not come, and return the others."""
    behind: list[Delay] = []
    for name, group in turns.by_throttle(rows):
        throttle = turns.lock_for(tx, name, group)
        room, next_turn = _room(tx, throttle, now)
        # "Resume now" jumps the queue, and takes room from the others.
        asking = [row for row in group if not row.resumed_at]
        may_fire = _with_a_turn(tx, name, now, asking, room - (len(group) - len(asking)))
        if must_wait := [row for row in asking if row.id not in may_fire]:
            behind += must_wait
            turns.call_keeper(tx, throttle, next_turn)
    tx.update([row for row in behind if row.set_aside_by != THROTTLE], set_aside_by=THROTTLE)
    behind_ids = {row.id for row in behind}
    return [row for row in rows if row.id not in behind_ids]


def count_firings(tx: Transaction, rows: Sequence[Delay], now: datetime) -> None:
    """Record a turn for each fired row that has a throttle."""
    for name, group in turns.by_throttle(rows):
        turns.firings(name).add(tx, group, now)


def put_back(ledger: Ledger, now: datetime) -> datetime | None:
    """Put the rows whose turn has come back into their queues. Return when the next turn comes."""
    soonest = turns.SELECT_THROTTLES.where(is_set(throttles.c.next_turn_at)).order_by(
        throttles.c.next_turn_at
    )
    found = ledger.read(soonest.limit(_ROUND))
    next_turns = []
    for name, _, turn_at in found:
        next_turns.append(_serve(ledger, name, now) if turn_at <= now else turn_at)
    has_more = len(found) == _ROUND and found[-1].next_turn_at <= now
    return now if has_more else min(filter(None, next_turns), default=None)


@transactional
def _serve(tx: Transaction, name: str, now: datetime) -> datetime | None:
    """Hand out a throttle's free turns, for firing and for starting. Return when its next turn comes."""
    throttle = turns.lock(tx, name)
    if throttle is None or throttle.next_turn_at is None or throttle.next_turn_at > now:
        return throttle and throttle.next_turn_at
    next_turns = _put_back(tx, throttle, now), start_turns.bring_forward(tx, throttle, now)
    next_turn = min(filter(None, next_turns), default=None)
    turns.change(tx, name, next_turn_at=next_turn)
    return next_turn


def _put_back(tx: Transaction, throttle: ThrottleRow, now: datetime) -> datetime | None:
    """Return the rows whose turn has come to their queues. Return when to look again, if any is left."""
    room, next_turn = _room(tx, throttle, now)
    set_aside = _due_rows(throttle.name, now).where(_IS_SET_ASIDE)

    def lock(query: sa.Select[Any], most: int) -> list[Delay]:
        return tx.lock([row.id for row in tx.read(query.limit(min(most, BATCH_SIZE)))], skip_locked=True)

    if room:
        rows = lock(_line(tx, throttle.name, now), room)
        # In two cases a whole batch is put back, because its rows will take no turn. If the line is empty,
        # the rows that are still set aside have blocked targets. If a row at its head has a closed window,
        # those behind it probably have too, and firing will only move them to their openings.
        if not rows or any(steering.in_window(row, now) > now for row in rows):
            rows = lock(set_aside, BATCH_SIZE)
        rows = [row for row in rows if row.is_waiting and row.set_aside_by == THROTTLE]
        tx.update(rows, set_aside_by=0, expected_at=now)
    return next_turn if tx.read(set_aside.limit(1)) else None

"""Firing at a throttle's rate, so that workers are not flooded with tasks that may not start yet.

A due row may fire if it is among the oldest rows in line for which the throttle has room. Otherwise it is set
aside, as a held row is, and the keeper puts it back when its turn comes. ``start_turns`` then counts the
starts.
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
# With "+ 0", no planner prefers the index of the queues to that of the throttles.
_IS_SET_ASIDE = delays.c.set_aside_by + 0 == THROTTLE


def _room(tx: Transaction, throttle: ThrottleRow, now: datetime) -> tuple[int, datetime]:
    """Return how many more delays may fire now, and when the keeper is to look for room again."""
    # Leases are read first: a run that is completed between the two reads then counts twice, and not never.
    is_being_started = is_set(delays.c.lease_until) & (unindexed(delays.c.throttle) == throttle.name)
    leased: int = tx.read(sa.select(sa.func.count()).where(is_being_started))[0][0]
    log, since = turns.firings(throttle.name), now - throttle.rate.per
    fired = log.count_since(tx, since)
    room = max(0, throttle.rate.limit - leased - fired)
    if room or not fired:
        return room, now + turns.SOON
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
    """Select the due rows that keep a turn, oldest first.

    A row keeps one while it is set aside, and for a few seconds after it came due or was put back. A row that
    nobody fires in that time, such as that of a cleared task in a paused DAG, is passed until it asks again.
    """
    lately = now - turns.PATIENCE
    is_expected = (delays.c.scheduled_at > lately) | delays.c.expected_at.between(lately, now)
    keeps_a_turn = _IS_SET_ASIDE | is_expected | among(delays.c.id + 0, [row.id for row in asking])
    query = _due_rows(name, now).where(keeps_a_turn, delays.c.lease_until.is_(None))
    if blocked := blocked_targets.current(tx):
        query = query.where(IS_PAUSE | sa.not_(among(delays.c.target_dag_id, blocked)))
    return query


def _with_a_turn(tx: Transaction, name: str, now: datetime, asking: Sequence[Delay], room: int) -> set[int]:
    """Return the ids of the first rows in line. Those behind the last that is asking are not read."""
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
    for name, group in turns.by_throttle(rows):
        turns.firings(name).add(tx, group, now)


def put_back(ledger: Ledger, now: datetime) -> datetime | None:
    """Serve the throttles whose next turn has come. Return when the next turn of any comes."""
    soonest = turns.SELECT_THROTTLES.where(is_set(throttles.c.next_turn_at)).order_by(
        throttles.c.next_turn_at
    )
    found = ledger.read(soonest.limit(_ROUND))
    next_turns = [_serve(ledger, name, now) if at <= now else at for name, _, at in found]
    has_more = len(found) == _ROUND and found[-1].next_turn_at <= now
    return now if has_more else min(filter(None, next_turns), default=None)


@transactional
def _serve(tx: Transaction, name: str, now: datetime) -> datetime | None:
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
        # With nobody in line, the rows that are set aside have blocked targets. With a closed window at its
        # head, the line is likely full of such rows. Neither kind takes a turn, so they leave in bulk.
        if not rows or any(steering.in_window(row, now) > now for row in rows):
            rows = lock(set_aside, BATCH_SIZE)
        rows = [row for row in rows if row.is_waiting and row.set_aside_by == THROTTLE]
        tx.update(rows, set_aside_by=0, expected_at=now)
    return next_turn if tx.read(set_aside.limit(1)) else None

"""Cancels and signals by key, which also reach the delays that earlier runs arm later.

A notice is committed before its sender looks for rows, and a row before its task looks for notices, so at
least one of the two finds the other. Firing looks once more, for a task that died in between.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import Ledger, Transaction, transactional
from airflow_delay_provider.ledger.filters import reaches
from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.ledger.schema import delays, notices


class Notice(NamedTuple):
    """A ``cancel`` or a ``signal``. ``workflow_id`` is the run that sent it, if one did."""

    action: str
    key: str
    actor: str
    created_at: datetime
    reason: str | None = None
    dag_id: str | None = None
    client_id: int | None = None
    scope: str | None = None
    workflow_id: str | None = None
    id: int = 0

    def applies_to(self, row: Delay) -> bool:
        return (
            row.key == self.key
            and self.action in steering.allowed(row)
            and reaches(row, self.dag_id, self.client_id, self.scope)
        )

    def waited_for(self, row: Delay) -> bool:
        """Tell whether it reaches a row that may have been armed after it was sent."""
        # A run may drop older delays before it arms its own. It may well answer itself.
        is_own_cancel = self.action == "cancel" and self.workflow_id == row.workflow_id
        is_earlier_run = (row.triggered_at or row.run_after) <= self.created_at
        return row.is_waiting and is_earlier_run and not is_own_cancel and self.applies_to(row)


@transactional
def remember(tx: Transaction, notice: Notice, signal_data: str | None = None) -> Notice:
    columns = notice._asdict() | {"signal_data": signal_data}
    del columns["id"]
    return notice._replace(id=tx.insert(notices, columns))


def _pending(source: Ledger | Transaction, rows: Sequence[Delay]) -> dict[int, list[Notice]]:
    """Return, by row id and oldest first, the notices that may reach each row."""
    by_key = defaultdict(list)
    if keys := {row.key for row in rows if row.key}:
        query = sa.select(*(notices.c[name] for name in Notice._fields)).where(among(notices.c.key, keys))
        for notice in sorted(map(Notice._make, source.read(query)), key=lambda notice: notice.id):
            by_key[notice.key].append(notice)
    found = {row.id: [each for each in by_key.get(row.key or "", ()) if each.waited_for(row)] for row in rows}
    return {delay_id: waiting for delay_id, waiting in found.items() if waiting}


def _signal(tx: Transaction, row: Delay, signal: Notice, now: datetime) -> list[Delay]:
    # Locked, so that of two waits in one run only one uses it.
    stored = tx.read(sa.select(notices.c.signal_data).where(notices.c.id == signal.id).with_for_update())
    users = sa.select(delays.c.id).where(
        delays.c.workflow_id == row.workflow_id, delays.c.notice_id == signal.id
    )
    if not stored or tx.read(users):
        return []
    signalled = steering.make_due(
        tx, [row], now, signalled_at=now, signal_data=stored[0].signal_data, notice_id=signal.id
    )
    tx.record("signalled", signalled, signal.actor, now, signal.reason, before=[row])
    return signalled


def _cancel(tx: Transaction, rows: Sequence[Delay], cancel: Notice, now: datetime) -> list[Delay]:
    return steering.cancel_locked(tx, rows, now, cancel.actor, cancel.reason, notice_id=cancel.id)


def apply(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Let the notices that have waited for locked rows reach them. Return all the rows as they then are."""
    pending, current = _pending(tx, rows), []
    for row in rows:
        changed: list[Delay] = []
        # A cancel wins over any signal.
        for notice in sorted(pending.get(row.id, ()), key=lambda notice: notice.action != "cancel"):
            is_cancel = notice.action == "cancel"
            if changed := _cancel(tx, [row], notice, now) if is_cancel else _signal(tx, row, notice, now):
                break
        current += changed or [row]
    return current


@transactional
def _apply(tx: Transaction, ids: Collection[int], now: datetime) -> list[Delay]:
    return apply(tx, tx.lock(ids), now)


def collect(ledger: Ledger, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Apply notices to rows that were just committed. Return the rows as they then are."""
    pending = _pending(ledger, rows)
    current = {row.id: row for row in _apply(ledger, pending, now)} if pending else {}
    return [current.get(row.id, row) for row in rows]


@transactional
def deliver(tx: Transaction, ids: Collection[int], notice: Notice, now: datetime) -> list[Delay]:
    """Act on rows that are there as a notice is sent. Return those that it has reached, by any way."""
    rows = tx.lock(ids)
    if notice.action == "cancel":
        changed = _cancel(tx, [row for row in rows if notice.applies_to(row)], notice, now)
    else:
        # Older signals first.
        rows = apply(tx, rows, now)
        changed = [each for row in rows if notice.applies_to(row) for each in _signal(tx, row, notice, now)]
    return changed + [row for row in rows if row.notice_id == notice.id]

"""Notices: remembered cancels and signals, which also reach delays that are armed after they were sent.

A run is triggered at 9:00, its key is cancelled at 9:01, and the run arms its delay at 9:02. The notice
cancels that delay. The actions call ``remember``, arming calls ``collect``, and ``gate`` calls
``apply``.

A notice is committed before its sender looks for rows, and a row before its task looks for notices, so at
least one of the two finds the other. Firing looks once more, in case the task died between its two steps.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import signals
from airflow_delay_provider.ledger.conditions.coverage import Coverage, CoverageIndex
from airflow_delay_provider.ledger.conditions.signals import SentSignal
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger, Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import notices


class Notice(NamedTuple):
    """A ``cancel`` or a ``signal``.

    :param workflow_id: The run that sent it, if one did.
    :param sender: A signal's ``by``.
    :param only_for_run: The one run that it reaches, if it came through a link.
    """

    action: str
    key: str
    actor: str
    created_at: datetime
    reason: str | None = None
    key_prefix: str | None = None
    dag_id: str | None = None
    client_id: int | None = None
    scope: str | None = None
    workflow_id: str | None = None
    sender: str | None = None
    only_for_run: str | None = None
    id: int = 0

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.client_id, self.dag_id, self.key_prefix, self.key or None, self.scope)


_LOOKBACKS = receipts.digest("lookback")
_SELECT = sa.select(*(notices.c[name] for name in Notice._fields))
_SELECT_SENT = sa.select(
    notices.c.actor, notices.c.reason, notices.c.created_at, notices.c.signal_data, notices.c.sender
)


@transactional
def remember(tx: Transaction, notice: Notice, signal_data: str | None = None) -> Notice:
    columns = notice._asdict() | {"signal_data": signal_data}
    del columns["id"]
    return notice._replace(id=tx.insert(notices, columns))


def uses_of(notice_id: int) -> str:
    """Name the receipts of the runs that have used a signal, or of the rows that have met a cancel."""
    return receipts.digest("signal", notice_id)


def takers(source: Source, notice_id: int) -> set[int]:
    """Return the ids of the rows that a notice has reached.

    That includes a row whose task found the notice as it armed, before the notice's sender found the row.
    """
    return set(receipts.parts_of(source, uses_of(notice_id)))


def longest_lookback(source: Source) -> timedelta:
    """Return the longest ``lookback`` that a delay has ever had. A purge spares the notices within it."""
    return max(0, receipts.next_part(source, _LOOKBACKS) - 1) * receipts.MICROSECOND


def note_lookbacks(tx: Transaction, armed: Sequence[Delay]) -> None:
    """Record the ``lookback`` of new delays, since the delays themselves may be purged."""
    longest = max((row.options.lookback for row in armed), default=None)
    if longest and longest > longest_lookback(tx):
        receipts.write(tx, [(_LOOKBACKS, longest // receipts.MICROSECOND, True)], life=None)


def _is_for(notice: Notice, row: Delay) -> bool:
    # A run's own cancel is meant for older delays, and spares those that the run arms later.
    is_own_cancel = notice.action == "cancel" and notice.workflow_id == row.workflow_id
    is_for_its_run = notice.only_for_run in (None, row.workflow_id)
    return notice.action in row.actions and is_for_its_run and not is_own_cancel


def pending(source: Source, rows: Sequence[Delay]) -> dict[Delay, list[Notice]]:
    """Return, oldest first, the notices that each row may have missed because it was armed after them."""
    if not (waiting := [row for row in rows if row.is_waiting]):
        return {}
    since = [row.triggered_at - row.options.lookback for row in waiting]
    # A notice with the empty key names no single key. It may still cover a row by its prefix, DAG or client.
    query = _SELECT.where(
        among(notices.c.key, {"", *(row.key for row in waiting if row.key)}),
        notices.c.created_at >= min(since),
        notices.c.client_id.is_(None) | among(notices.c.client_id, {row.client_id for row in waiting}),
    )
    stored = source.read(query)
    if not stored:
        return {}
    sent, found = CoverageIndex(map(Notice._make, stored)), defaultdict(list)
    for row, earliest in zip(waiting, since, strict=True):
        for notice in sorted(sent.covering(row), key=lambda notice: notice.id):
            if notice.created_at >= earliest and _is_for(notice, row):
                found[row].append(notice)
    return found


def cancelled(source: Source, rows: Sequence[Delay]) -> list[Delay]:
    """Return the rows that a remembered cancel reaches."""
    return [row for row, found in pending(source, rows).items() if any(n.action == "cancel" for n in found)]


def signal(tx: Transaction, row: Delay, notice_ids: Collection[int], now: datetime) -> Delay:
    """Give a locked row the signals that it needs and that its run has not used, oldest first."""
    if "signal" not in row.actions:
        return row
    # A run uses each signal once. A receipt's part is a number, so the run is named by 60 bits of its digest.
    run = int(receipts.digest(row.workflow_id)[:15], 16)
    used = receipts.having(tx, [uses_of(each) for each in notice_ids], run)
    for notice_id in sorted(each for each in notice_ids if uses_of(each) not in used):
        if "signal" not in row.actions:
            break
        # A purge may have taken the notice since it was found.
        for sent in tx.read(_SELECT_SENT.where(notices.c.id == notice_id)):
            receipts.write(tx, [(uses_of(notice_id), run, row.id)], life=None)
            row = signals.give(tx, row, SentSignal._make(sent), now)
    return row


def apply(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Let the notices that locked rows have missed reach them. Return all the rows as they then are."""
    cancels, changed = defaultdict(list), []
    for row, found in pending(tx, rows).items():
        # A cancel wins over any signal.
        if cancel := next((notice for notice in found if notice.action == "cancel"), None):
            cancels[cancel].append(row)
        else:
            changed.append(signal(tx, row, [notice.id for notice in found], now))
    for cancel, reached in cancels.items():
        changed += steering.cancel(tx, reached, now, cancel.actor, cancel.reason)
        # The row of a cleared task can meet the same cancel a second time, and then has its receipt already.
        known = receipts.parts_among(tx, uses_of(cancel.id), [row.id for row in reached])
        receipts.write(tx, [(uses_of(cancel.id), row.id, row.id) for row in reached if row.id not in known])
    current = {row.id: row for row in changed}
    return [current.get(row.id, row) for row in rows]


def collect(ledger: Ledger, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Apply notices to rows that were just committed. Return the rows as they then are."""
    ids = [row.id for row in pending(ledger, rows)]
    changed = transactional(lambda tx: apply(tx, tx.lock(ids), now))(ledger) if ids else []
    current = {row.id: row for row in changed}
    return [current.get(row.id, row) for row in rows]


def signal_only(tx: Transaction, rows: Sequence[Delay], sent: SentSignal, now: datetime) -> list[Delay]:
    """Give a signal to these locked rows alone, after any older ones. Return the rows that took it."""
    return [signals.give(tx, row, sent, now) for row in apply(tx, rows, now) if "signal" in row.actions]


def deliver_signal(tx: Transaction, rows: Sequence[Delay], notice_id: int, now: datetime) -> list[Delay]:
    """Give a new signal to locked rows, after any older ones.

    Return the rows that now have it, including those that had already taken it as they were armed.
    """
    current = [signal(tx, row, [notice_id], now) for row in apply(tx, rows, now)]
    have_it = takers(tx, notice_id)
    return [row for row in current if row.id in have_it]

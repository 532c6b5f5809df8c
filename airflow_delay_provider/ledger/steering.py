"""The actions on delays: move, resume, reschedule, cancel and fail.

The services call these for a person or a task, and the conditions call them when a signal, an expiry or a
window acts on a delay. The caller has locked the rows. An action leaves alone the rows that do not allow it,
and returns those that it changed.
"""

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.model import Delay, DelayRequest, Status
from airflow_delay_provider.timing import clock
from airflow_delay_provider.timing.amounts import MAX_SPAN
from airflow_delay_provider.timing.deadline import reopening

# How long a cancel is remembered for a run that exists, even if the run's row is armed again or purged.
_CANCEL_RECEIPT_LIFE = timedelta(days=365)


def _allowing(action: str, rows: Iterable[Delay]) -> list[Delay]:
    return [row for row in rows if action in row.actions]


def _split_by_mark(rows: Sequence[Delay], now: datetime) -> list[tuple[list[Delay], dict[str, Any]]]:
    """Split rows into two groups, each with the extra columns that a change to it must set.

    An operator's row gets the mark ``unseen_since``, which tells its task, or a pending try of that task,
    that it has changed. No task waits for the other rows, such as the runs that were scheduled by key.
    """
    of_operators = [row for row in rows if row.owner and not row.stated_at]
    others = [row for row in rows if not row.owner or row.stated_at]
    return [(of_operators, {"unseen_since": now}), (others, {})]


def move(
    tx: Transaction, moves: Sequence[tuple[Delay, datetime]], now: datetime, keep_window: bool, **values: Any
) -> list[Delay]:
    """Give rows new deadlines, which puts them back into their queues."""
    deadlines = {row.id: at for row, at in moves}

    moved: list[Delay] = []
    for rows, mark in _split_by_mark([row for row, _ in moves], now):
        shared = {**values, **mark, "set_aside_by": 0, "expected_at": None, "error_message": None}
        have_one_deadline = len({deadlines[row.id] for row in rows}) == 1
        if have_one_deadline and not any(
            row.options.time_window or row.options.expires_after for row in rows
        ):
            # All the rows get the same values, which one plain UPDATE writes fastest.
            moved += tx.update(rows, scheduled_at=deadlines[rows[0].id], **shared)
        else:
            changes = [(row, shared | _moved_columns(row, deadlines[row.id], keep_window)) for row in rows]
            moved += tx.update_each(changes)
    return moved


def _moved_columns(row: Delay, deadline: datetime, keep_window: bool) -> dict[str, Any]:
    """Return the columns that depend on the row. Its expiry counts from the deadline, and so moves too."""
    options = row.options
    if options.time_window and not keep_window:
        options = options.but(time_window=None)
    expires_at = options.expires_after and deadline + options.expires_after
    return {"scheduled_at": deadline, "review_at": expires_at, "options": options}


def make_due(tx: Transaction, rows: Sequence[Delay], now: datetime, **values: Any) -> list[Delay]:
    """Make rows due whatever their window. One that is overdue keeps its place in the queue."""
    moves = [(row, min(row.scheduled_at, now)) for row in rows]
    return move(tx, moves, now, keep_window=False, clock_since=None, **values)


def call_back(tx: Transaction, rows: Sequence[Delay], now: datetime, **values: Any) -> list[Delay]:
    """Have the keeper wake the tasks that the start check has put off for these fired rows."""
    return tx.update(rows, set_aside_by=0, expected_at=now, review_at=now, **values)


def resume(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    """Let delays go now, in spite of holds, windows and throttles. A delayed run in error is tried again."""
    rows = _allowing("resume", rows)
    unfired = [row for row in rows if not row.is_followed]
    resumed = make_due(tx, unfired, now, resumed_at=now, status=Status.WAITING.value, closed_at=None)
    fired = [row for row in rows if row.is_followed]
    windowless = tx.update_each([(row, {"options": row.options.but(time_window=None)}) for row in fired])
    resumed += call_back(tx, windowless, now, resumed_at=now)
    tx.record("resumed", resumed, actor, now, reason, before=rows)
    return resumed


def new_deadline(
    row: Delay, to: datetime | timedelta, now: datetime, is_stopped: bool = False
) -> datetime | None:
    """Return where a reschedule takes the row, or ``None`` if that is in the past or over 100 years ahead."""
    if isinstance(to, datetime):
        return to if now < to <= now + MAX_SPAN else None
    deadline = in_window(row, _extended(row, to))
    # While a hold stops its clock, a row's deadline can lie in the past although it has time left.
    return deadline if (now < deadline or is_stopped) and deadline <= now + MAX_SPAN else None


def _extended(row: Delay, by: timedelta) -> datetime:
    """Add a span to the deadline, on the row's own clock. If its window is unusable, add plain time."""
    with suppress(InvalidWindow):
        return clock.after(row.options.time_window, row.scheduled_at, by)
    return row.scheduled_at + by


def in_window(row: Delay | DelayRequest, moment: datetime) -> datetime:
    """Return the first moment from ``moment`` on at which the row's window is open."""
    with suppress(InvalidWindow):
        if row.options.time_window and (opening := reopening(row.options.time_window, moment)):
            return opening[0]
    return moment


def reschedule(
    tx: Transaction,
    rows: Sequence[Delay],
    to: datetime | timedelta,
    now: datetime,
    actor: str,
    reason: str | None,
    is_stated: bool = True,
    stopped_ids: Container[int] = (),
) -> list[Delay]:
    """Move deadlines to a moment, which overrides the window, or extend them by a span, which does not.

    :param is_stated: Whether the moment was stated, and not counted from now. The rows then have no clock.
    :param stopped_ids: The rows whose clocks a hold has stopped.
    """
    moves = []
    for row in _allowing("reschedule", rows):
        if deadline := new_deadline(row, to, now, is_stopped=row.id in stopped_ids):
            moves.append((row, deadline))
    if isinstance(to, timedelta):
        moved = move(tx, moves, now, keep_window=True, resumed_at=None)
    else:
        moved = move(
            tx, moves, now, keep_window=False, resumed_at=None, clock_since=None if is_stated else now
        )
    tx.record("moved", moved, actor, now, reason, before=rows)
    return moved


def cancel(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    """Cancel the rows whose work has not started. The tasks after a fired row will skip themselves."""
    rows = _allowing("cancel", rows)
    fired = [row for row in rows if row.is_followed]
    leased = [row for row in rows if row.lease_until]
    unfired = [row for row in rows if not row.is_followed and not row.lease_until]
    with_a_run = [row for row in [*fired, *leased] if row.token]
    receipts.write(
        tx, [(cancel_receipt(str(row.token)), 0, row.id) for row in with_a_run], _CANCEL_RECEIPT_LIFE
    )
    cancelled = close_cancelled(tx, unfired, now, actor, reason)
    # `review_at` has the keeper follow these rows until their next tasks have skipped themselves. It also
    # keeps a purge from deleting them before that.
    cancelled += close_cancelled(
        tx, fired, now, actor, reason, set_aside_by=0, expected_at=now, review_at=now
    )
    for row in leased:
        # The keeper may be creating its run at this moment. With `executed_at` set, the row counts as
        # cancelled after firing, so the tasks of that run skip themselves at the start check.
        cancelled += close_cancelled(
            tx, [row], now, actor, reason, executed_at=now, review_at=row.lease_until
        )
    return cancelled


def cancel_receipt(token: str) -> str:
    """Name the receipt of a delayed run that was cancelled when its run may already have existed."""
    return receipts.digest("cancelled run", token)


def supersede(tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str) -> list[Delay]:
    """Cancel waiting rows that a newer request has made needless.

    Unlike a person's cancel, this clears ``stated_at``. So if a list drops 1 May and later names it again, a
    new run is armed.
    """
    cancelled = cancel(tx, rows, now, actor, reason)
    tx.update([row for row in cancelled if row.stated_at], stated_at=None)
    return cancelled


def close_cancelled(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str | None, **values: Any
) -> list[Delay]:
    """Close rows as cancelled, with their history. Unlike ``cancel``, it does not ask if they allow it."""
    cancelled: list[Delay] = []
    for group, mark in _split_by_mark(rows, now):
        cancelled += tx.close(group, Status.CANCELLED, now, error_message=reason, **mark, **values)
    tx.record("cancelled", cancelled, actor, now, reason, before=rows)
    return cancelled


def fail(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, message: str, **values: Any
) -> None:
    """Close rows with the status ``error``, and write their history."""
    failed = tx.close(rows, Status.ERROR, now, error_message=message, **values)
    tx.record("failed", failed, actor, now, message, before=rows)

"""The actions on locked rows. Each returns the delays that it changed, and leaves the others alone."""

from collections.abc import Callable, Container, Iterable, Sequence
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


def _marking(rows: Sequence[Delay], now: datetime, write: Callable[..., list[Delay]]) -> list[Delay]:
    """Write to rows. An operator's row is marked, for its task or for a try of it that is pending."""
    of_operators = [row for row in rows if row.owner and not row.stated_at]
    others = [row for row in rows if not row.owner or row.stated_at]
    return write(of_operators, unseen_since=now) + write(others)


def move(
    tx: Transaction, moves: Sequence[tuple[Delay, datetime]], now: datetime, keep_window: bool, **values: Any
) -> list[Delay]:
    """Give rows new deadlines, which puts them back into their queues."""
    deadlines = {row.id: at for row, at in moves}

    def own(row: Delay) -> dict[str, Any]:
        at, options = deadlines[row.id], row.options
        expiry = {"scheduled_at": at, "review_at": options.expires_after and at + options.expires_after}
        return expiry | {
            "options": options.but(time_window=None) if options.time_window and not keep_window else options
        }

    def write(rows: Sequence[Delay], **mark: Any) -> list[Delay]:
        shared = {**values, **mark, "set_aside_by": 0, "expected_at": None, "error_message": None}
        is_alike = len({deadlines[row.id] for row in rows}) == 1
        if is_alike and not any(row.options.time_window or row.options.expires_after for row in rows):
            return tx.update(rows, scheduled_at=deadlines[rows[0].id], **shared)
        return tx.update_each([(row, shared | own(row)) for row in rows])

    return _marking([row for row, _ in moves], now, write)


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
    """Return where a reschedule takes the row, if that is within the next 100 years."""
    if isinstance(to, datetime):
        return to if now < to <= now + MAX_SPAN else None
    deadline = in_window(row, _extended(row, to))
    # While a hold stops its clock, a row's deadline can lie in the past although it has time left.
    return deadline if (now < deadline or is_stopped) and deadline <= now + MAX_SPAN else None


def _extended(row: Delay, by: timedelta) -> datetime:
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
    # The keeper follows these until their tasks have skipped, and no purge takes them before that.
    cancelled += close_cancelled(
        tx, fired, now, actor, reason, set_aside_by=0, expected_at=now, review_at=now
    )
    for row in leased:
        # The keeper may be creating its run at this moment, so it counts as fired.
        cancelled += close_cancelled(
            tx, [row], now, actor, reason, executed_at=now, review_at=row.lease_until
        )
    return cancelled


def cancel_receipt(token: str) -> str:
    """Name the receipt of a delayed run that was cancelled when its run may already have existed."""
    return receipts.digest("cancelled run", token)


def supersede(tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str) -> list[Delay]:
    """Cancel waiting rows and take them out of their series, so that asking for their times arms again."""
    cancelled = cancel(tx, rows, now, actor, reason)
    tx.update([row for row in cancelled if row.stated_at], stated_at=None)
    return cancelled


def close_cancelled(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str | None, **values: Any
) -> list[Delay]:
    cancelled = _marking(
        rows,
        now,
        lambda group, **mark: tx.close(group, Status.CANCELLED, now, error_message=reason, **mark, **values),
    )
    tx.record("cancelled", cancelled, actor, now, reason, before=rows)
    return cancelled


def fail(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, message: str, **values: Any
) -> None:
    failed = tx.close(rows, Status.ERROR, now, error_message=message, **values)
    tx.record("failed", failed, actor, now, message, before=rows)

"""The actions on locked rows. Each returns the delays that it changed, and leaves the others alone."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.ledger.database import Transaction
from airflow_delay_provider.ledger.filters import LONG_AGO
from airflow_delay_provider.ledger.model import Delay, Request, Status
from airflow_delay_provider.ledger.options import LateCancel
from airflow_delay_provider.timing.amounts import MAX_SPAN
from airflow_delay_provider.timing.deadline import reopening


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
        shared = {**values, **mark, "set_aside_by": 0, "error_message": None}
        is_alike = len({deadlines[row.id] for row in rows}) == 1
        if is_alike and not any(row.options.time_window or row.options.expires_after for row in rows):
            return tx.update(rows, scheduled_at=deadlines[rows[0].id], **shared)
        return tx.update_each([(row, shared | own(row)) for row in rows])

    return _marking([row for row, _ in moves], now, write)


def make_due(tx: Transaction, rows: Sequence[Delay], now: datetime, **values: Any) -> list[Delay]:
    """Make rows due whatever their window. One that is overdue keeps its place in the queue."""
    return move(tx, [(row, min(row.scheduled_at, now)) for row in rows], now, keep_window=False, **values)


def resume(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    """Make delays due now, in spite of holds. A delayed run that could not be started is tried again."""
    rows = _allowing("resume", rows)
    resumed = make_due(tx, rows, now, resumed_at=now, status=Status.WAITING.value, closed_at=None)
    tx.record("resumed", resumed, actor, now, reason, before=rows)
    return resumed


def new_deadline(row: Delay, to: datetime | timedelta, now: datetime) -> datetime | None:
    """Return where a reschedule takes the row, if that is within the next 100 years."""
    deadline = to if isinstance(to, datetime) else in_window(row, row.scheduled_at + to)
    return deadline if now < deadline <= now + MAX_SPAN else None


def in_window(row: Delay | Request, moment: datetime) -> datetime:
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
) -> list[Delay]:
    """Move deadlines to a moment, which overrides the window, or extend them by a span, which does not."""
    moves = [(row, at) for row in _allowing("reschedule", rows) if (at := new_deadline(row, to, now))]
    moved = move(tx, moves, now, keep_window=isinstance(to, timedelta), resumed_at=None)
    tx.record("moved", moved, actor, now, reason, before=rows)
    return moved


def cancel(
    tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str | None
) -> list[Delay]:
    """Cancel rows. Those whose work is about to start are left for the keeper, with a late cancel."""
    rows, late = _allowing("cancel", rows), LateCancel(actor=actor, reason=reason)
    tx.update([row for row in rows if row.lease_until], late_cancel=late)
    tx.update([row for row in rows if row.is_followed], late_cancel=late, review_at=LONG_AGO)
    return close_cancelled(
        tx, [r for r in rows if not r.lease_until and not r.is_followed], now, actor, reason
    )


def supersede(tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str) -> list[Delay]:
    """Cancel waiting rows and take them out of their series, so that asking for their times arms again."""
    late = LateCancel(actor=actor, reason=reason, supersedes=True)
    tx.update([row for row in rows if row.lease_until and not row.late_cancel], late_cancel=late)
    cancelled = close_cancelled(tx, [row for row in rows if not row.lease_until], now, actor, reason)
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

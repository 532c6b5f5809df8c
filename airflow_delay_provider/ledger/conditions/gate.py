"""The conditions that a delay must meet twice: when its row fires, and again when its work starts.

``firing`` and ``starts`` both pass their locked rows through here, and then through the throttle. A row that
may not pass is left saying why: it is cancelled, set aside, or moved to the opening of its window.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from airflow_delay_provider.errors import InvalidWindow
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import expiry, holds, notices, stopped_clocks
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.model import WINDOW, Delay
from airflow_delay_provider.timing.deadline import reopening


def passing(tx: Transaction, rows: Sequence[Delay], now: datetime, grace: timedelta) -> list[Delay]:
    """Return the rows that no remembered cancel, stopped clock, expiry, hold or window stops."""
    wanted = [row for row in notices.apply(tx, rows, now) if row.is_to_come]
    due = stopped_clocks.catch_up(tx, wanted, now)
    in_time = expiry.expire(tx, due, now)
    not_held = holds.set_aside(tx, in_time, now)
    return [row for row in not_held if _passes_its_window(tx, row, now, grace)]


def _is_on_time(row: Delay, now: datetime, grace: timedelta) -> bool:
    """Tell whether the row is at most ``grace`` late for its deadline, or for the opening that it waited for.

    Such a row passes even if its window has just closed: one due at 16:59:59 is not put off for a night
    because it fires at 17:00:01.
    """
    aimed_at = row.expected_at if row.set_aside_by == WINDOW and row.expected_at else row.scheduled_at
    return now <= row.scheduled_at + grace or aimed_at <= now <= aimed_at + grace


def _passes_its_window(tx: Transaction, row: Delay, now: datetime, grace: timedelta) -> bool:
    """Tell whether the row's window lets it go now. If not, put the row off until the opening, or end it."""
    if not row.options.time_window or _is_on_time(row, now, grace):
        return True
    try:
        reopens = reopening(row.options.time_window, now)
    except InvalidWindow as error:
        _end_for_good(tx, row, now, str(error))
        return False
    if reopens is None:
        return True
    opening, notes = reopens
    # A row that would expire before the opening is cancelled now. `expire` returns the row if it lives on.
    if expiry.expire(tx, [row], now, by=opening):
        _wait_for_opening(tx, row, now, opening, notes)
    return False


def _end_for_good(tx: Transaction, row: Delay, now: datetime, message: str) -> None:
    """End a row whose window will never open again."""
    if row.is_waiting:
        steering.fail(tx, [row], now, "window", message, unseen_since=now)
    else:
        # Once a row has fired, only a cancel keeps its next tasks from running.
        steering.cancel(tx, [row], now, "window", message)


def _wait_for_opening(
    tx: Transaction, row: Delay, now: datetime, opening: datetime, notes: Sequence[str]
) -> None:
    if row.is_waiting:
        reason = "; ".join(["It came to fire late, with its window closed", *notes])
        moved = steering.move(tx, [(row, opening)], now, keep_window=True)
        tx.record("moved", moved, "window", now, reason, before=[row])
    else:
        # The deadline stays, because the delay's output has already stated it.
        tx.update([row], set_aside_by=WINDOW, expected_at=opening)

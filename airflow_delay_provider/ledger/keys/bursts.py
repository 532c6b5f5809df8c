"""Writing what ``series.admit`` has decided about caps and digests, for ``arming`` and ``runs_by_key``."""

import re
from collections.abc import Iterable
from datetime import datetime

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.keys.series import Admission, Outcome
from airflow_delay_provider.ledger.store import item_lists
from airflow_delay_provider.ledger.store.burst_state import Burst
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.model import Delay, DelayRequest

# Ledgers keep this sentence as the record of where an item went, so its wording must not change.
ITEM_WENT = "Its item went into the digest of delay"
_TAKER = re.compile(rf"{ITEM_WENT} (\d{{1,18}})\.$")


def reason_to_give_way(newer: Delay, *, took_its_item: bool) -> str:
    """Say why an operator's delay is cancelled in favour of the delay of a newer run."""
    reason = f"The newer run {newer.run_id} has the same key."
    return f"{reason} {ITEM_WENT} {newer.id}." if took_its_item else reason


def taker_of_item(row: Delay) -> int | None:
    """Return the id of the delay that took this row's item when the row gave way."""
    found = _TAKER.search(row.error_message or "")
    return int(found[1]) if found else None


def apply(
    tx: Transaction, decided: Iterable[tuple[DelayRequest, Admission]], sent_at: datetime
) -> list[DelayRequest]:
    """Hand each burst to the delay that goes on. Return the requests as they are then to be written.

    The caller takes the burst from a row that is replaced, as it writes that row anyway.
    """
    requests, new_items = [], []
    bursts: dict[Delay, Burst | None] = {}
    for request, (outcome, row, surplus, full, burst, deadline) in decided:
        for each in full:
            _close_now(tx, each, each.options.burst, request.created_at)
        if burst and burst.digest:
            others = {each.digest for each in (row, *surplus) if each and each.digest} - {burst.digest}
            item_lists.join(tx, others, burst.digest)
            new_items.append((burst.digest, sent_at, request.continuation_data))
        if burst and row and outcome is Outcome.KEPT:
            # An older run has armed late, and its item joins the burst of the newer run.
            if burst.is_closed:
                _close_now(tx, row, burst, request.created_at)
            else:
                bursts[row] = burst
        elif burst and deadline:
            bursts |= {each: None for each in surplus if each.options.burst}
            request = request._replace(scheduled_at=deadline, options=request.options.but(burst=burst))
        requests.append(request)
    item_lists.add(tx, new_items)
    tx.update_each([(row, {"options": row.options.but(burst=burst)}) for row, burst in bursts.items()])
    return requests


def _close_now(tx: Transaction, row: Delay, burst: Burst | None, now: datetime) -> None:
    """Make a row with a full burst due, at once or when its window opens."""
    assert burst
    (closed,) = tx.update([row], options=row.options.but(burst=burst.but(is_closed=True)))
    deadline = min(row.scheduled_at, steering.in_window(row, now))
    moved = steering.move(tx, [(closed, deadline)], now, keep_window=True)
    tx.record("moved", moved, "debounce", now, "Its burst is full.", before=[row])

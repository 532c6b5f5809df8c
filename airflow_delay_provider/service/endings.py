"""What became of cancelled delays: which of them expired and why, and where the item of a debounced one went.

``views`` asks for a batch at a time. Other cancelled delays cost no query.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from airflow_delay_provider.ledger.keys import bursts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay, Event, Status
from airflow_delay_provider.ledger.store.schema import delays


def expired(ledger: Ledger, rows: Sequence[Delay]) -> dict[int, str]:
    """Return, by the id of each row that has expired, what it was waiting for."""
    could_expire = [row for row in rows if row.status == Status.CANCELLED and row.expires_at]
    histories = queries.histories_of(ledger, [row.id for row in could_expire])
    causes = {}
    for row in could_expire:
        lines = histories[row.id]
        if lines and (lines[-1].action, lines[-1].actor) == ("cancelled", "expiry"):
            causes[row.id] = _cause_of_wait(row, lines)
    return causes


def _cause_of_wait(row: Delay, lines: Sequence[Event]) -> str:
    assert row.expires_at
    if lines[-1].happened_at < row.expires_at:
        # Only a window ends a delay ahead of its expiry.
        return "Its window would not have opened in time."
    # The reason's first sentence says that it expired. The rest is a cause that the row no longer shows.
    if recorded := str(lines[-1].reason).partition(". ")[2]:
        return recorded
    last_hold = next((line for line in reversed(lines) if line.action == "held"), None)
    if last_hold and row.set_aside_by > 0:
        return f"It was held by {last_hold.actor}" + (f": {last_hold.reason}" if last_hold.reason else ".")
    if row.set_aside_by == THROTTLE:
        return f"It waited for its turn in the throttle {row.throttle}."
    if row.executed_at:
        return "It had fired, but its work had not started."
    return "Nothing had fired it." if row.is_pause else "Its run had not been started."


def merged_into(ledger: Ledger, rows: Sequence[Delay]) -> dict[int, int]:
    """Return, by the id of each row whose item went into a digest, the delay that has that digest now.

    A row records only the next link. Delay 1 gave way to 2, which gave way to 3, and so on for thousands. The
    end of that chain is the first delay of the series, from the next link on, that still has a digest.
    """
    next_links = {row: taker for row in rows if (taker := bursts.taker_of_item(row))}
    if not next_links:
        return {}
    series = delays.c.key, delays.c.dag_id, delays.c.task_id, delays.c.client_id
    query = sa.select(delays.c.id, *series).where(
        among(delays.c.key, {row.key for row in next_links}),
        delays.c.id + 0 >= min(next_links.values()),
        sa.type_coerce(delays.c.options, sa.Text).contains('"digest":'),
        # A row that gave way beside another keeps its options, although its items have gone.
        ~sa.func.coalesce(delays.c.error_message, "").contains(bursts.ITEM_WENT),
    )
    carriers = defaultdict(list)
    for delay_id, *of_series in sorted(map(tuple, ledger.read(query))):
        carriers[tuple(of_series)].append(delay_id)
    found = {}
    for row, next_link in next_links.items():
        ids = carriers[row.key, row.dag_id, row.task_id, row.client_id]
        position = bisect_left(ids, next_link)
        found[row.id] = ids[position] if position < len(ids) else next_link
    return found

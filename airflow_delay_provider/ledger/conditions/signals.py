"""The signals that a pause has received, and ending it once it has enough. ``notices`` brings them here.

A pause's signals are the newest ``signals_received`` entries of its list in ``item_lists``. Each sender has
at most one of them. A signal is used by the wait that it ends: a wait that ends in any other way, or is armed
again, passes its signals on to the run's next wait on that key.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.reading.filters import unindexed
from airflow_delay_provider.ledger.store import item_lists
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.item_lists import Item
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import delays


class SentSignal(NamedTuple):
    """A signal on its way to a pause.

    :param actor: Who has sent it to the provider, such as a webhook's user.
    :param by: In whose name. Signals with the same ``by`` count once.
    """

    actor: str
    reason: str | None
    at: datetime
    data: str
    by: str | None = None

    @property
    def history_actor(self) -> str:
        return f"{self.by}, through {self.actor}" if self.by and self.by != self.actor else self.actor


def _is_same_sender(one: str | None, other: str | None) -> bool:
    """Ana@example.com and ana@example.com are one sender. Signals that name none each count."""
    return one is not None and other is not None and one.casefold() == other.casefold()


def give(tx: Transaction, row: Delay, sent: SentSignal, now: datetime) -> Delay:
    """Add a signal to a locked pause that takes one. It replaces an earlier signal of the same sender."""
    earlier = item_lists.signals_of(tx, row) if sent.by else []
    replaced = [item for item in earlier if _is_same_sender(item.sender, sent.by)]
    item_lists.remove(tx, replaced)
    item_lists.add_signal(tx, row, sent.at, sent.data, sent.by)
    received = row.signals_received + 1 - len(replaced)
    if received >= row.options.signals:
        changed = steering.make_due(tx, [row], now, signals_received=received, signalled_at=now)
    else:
        changed = tx.update([row], signals_received=received)
    tx.record("signalled", changed, sent.history_actor, now, sent.reason, before=[row])
    return changed[0]


def _unused(tx: Transaction, row: Delay) -> list[Item]:
    """Return the signals that neither ended this wait nor have been passed on."""
    return [] if row.signalled_at else item_lists.signals_of(tx, row)[row.options.signals_passed_on :]


def _give_all(
    tx: Transaction, row: Delay, left: Sequence[Item], source: str, now: datetime
) -> tuple[Delay, int]:
    """Give a pause the signals that another wait has left, until it has enough.

    Return the pause as it then is, and how many signals it took.
    """
    taken = 0
    for item in left:
        if "signal" in row.actions:
            row = give(tx, row, SentSignal(source, None, item.sent_at, item.data, item.sender), now)
            taken += 1
    return row, taken


def carry_over(tx: Transaction, armed: Delay, replaced: Delay | None, now: datetime) -> Delay:
    """Give a pause that was just armed the signals that its run's earlier waits on the key have left.

    :param replaced: The row as it was before this arming, if its task was cleared.
    """
    if not armed.on_signal:
        return armed
    if replaced and replaced.key == armed.key and not armed.signals_received:
        armed, _ = _give_all(tx, armed, _unused(tx, replaced), "its own wait before the clear", now)
        armed = _take_back(tx, armed, replaced, now)
    for earlier in _lock_others_with_signals(tx, armed):
        if earlier.is_waiting:
            continue
        armed, taken = _give_all(tx, armed, _unused(tx, earlier), f"delay {earlier.id}", now)
        passed_on = earlier.options.signals_passed_on + taken
        tx.update([earlier] if taken else [], options=earlier.options.but(signals_passed_on=passed_on))
    return armed


def _take_back(tx: Transaction, armed: Delay, replaced: Delay, now: datetime) -> Delay:
    """Move to a cleared wait the signals of the waits that came after it, and still wait.

    When ``wait >> remind >> wait_again`` is cleared from the top, the row of ``wait_again`` has the votes,
    and goes on waiting until its task comes to run again.
    """
    for later in _lock_others_with_signals(tx, armed):
        if later.is_waiting and replaced.executed_at and replaced.executed_at <= later.created_at:
            armed, taken = _give_all(tx, armed, _unused(tx, later), f"delay {later.id}", now)
            tx.update([later], signals_received=later.signals_received - taken)
    return armed


def _lock_others_with_signals(tx: Transaction, armed: Delay) -> list[Delay]:
    """Lock the run's other waits on the key that have signals and were not ended by them."""
    query = sa.select(delays.c.id).where(
        delays.c.workflow_id == armed.workflow_id,
        unindexed(delays.c.key) == armed.key,
        delays.c.client_id == armed.client_id,
        delays.c.id != armed.id,
        HAS_UNUSED_SIGNALS,
    )
    found = tx.lock(row.id for row in tx.read(query))
    # A row with another `run_after` is left over from a run that had the same id.
    run_after = armed.owner and armed.owner.run_after
    return [row for row in found if row.owner and row.owner.run_after == run_after]


# Matches the waits that got signals, but too few to end them. They may have passed those on since, which only
# their `options` tell.
HAS_UNUSED_SIGNALS = sa.and_(delays.c.signals_received > 0, delays.c.signalled_at.is_(None))

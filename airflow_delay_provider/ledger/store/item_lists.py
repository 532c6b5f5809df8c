"""Lists of data that grow while a delay waits: its signals, and its digest.

``conditions.signals`` and ``keys.bursts`` write them. Each item is a row, so adding one does not read or
rewrite the others.
"""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.store import bulk
from airflow_delay_provider.ledger.store.database import Source, Transaction
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import items


class Item(NamedTuple):
    """A signal as its delay keeps it. ``data`` is JSON, and ``sender`` is the signal's ``by``."""

    id: int
    sent_at: datetime
    data: str
    sender: str | None


def signals_list(row: Delay) -> str:
    """Name the list that holds a pause's signals."""
    return f"signals/{row.id}"


def add(tx: Transaction, entries: Iterable[tuple[str, datetime, str]]) -> None:
    """Add items, each with the name of its list, when it was sent, and its JSON."""
    names = ("list_name", "sent_at", "item_data")
    bulk.insert(tx.connection, items, [dict(zip(names, entry, strict=True)) for entry in entries])


def add_signal(tx: Transaction, row: Delay, sent_at: datetime, data: str, sender: str | None) -> None:
    tx.insert(
        items, {"list_name": signals_list(row), "sent_at": sent_at, "item_data": data, "sender": sender}
    )


def remove(tx: Transaction, old: Collection[Item]) -> None:
    if old:
        tx.execute(items.delete().where(bulk.among(items.c.id, [item.id for item in old])))


def signals_of(source: Source, row: Delay) -> list[Item]:
    """Return the signals that a pause has received, oldest first."""
    if not row.signals_received:
        return []
    query = sa.select(items.c.id, items.c.sent_at, items.c.item_data, items.c.sender)
    # The list can still hold signals from before the task was cleared. Only the newest `signals_received`
    # items belong to the present wait.
    newest = query.where(items.c.list_name == signals_list(row)).order_by(items.c.id.desc())
    return [Item._make(each) for each in source.read(newest.limit(row.signals_received))][::-1]


def join(tx: Transaction, names: Collection[str], into: str) -> None:
    """Move all the items of these lists into the list ``into``."""
    if names:
        tx.execute(items.update().where(bulk.among(items.c.list_name, names)).values(list_name=into))


class Contents(NamedTuple):
    """The JSON of a row's signals and of what it has collected, oldest first, and each signal's sender."""

    signals: list[str]
    collected: list[str]
    senders: list[str | None]


def of(source: Source, row: Delay) -> Contents:
    signals, collected = signals_of(source, row), []
    if row.digest:
        digest = sa.select(items.c.item_data).where(items.c.list_name == row.digest)
        collected = [text for (text,) in source.read(digest.order_by(items.c.sent_at, items.c.id))]
    return Contents([item.data for item in signals], collected, [item.sender for item in signals])

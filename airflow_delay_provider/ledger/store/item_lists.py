"""Lists of data that grow while a delay waits: its signals, and its digest. Adding an item reads none."""

from collections.abc import Collection, Iterable
from datetime import datetime

import sqlalchemy as sa

from airflow_delay_provider.ledger.store import bulk
from airflow_delay_provider.ledger.store.database import Source, Transaction
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import items


def signals_list(row: Delay) -> str:
    return f"signals/{row.id}"


def add(tx: Transaction, entries: Iterable[tuple[str, datetime, str]]) -> None:
    """Add items, each with the name of its list, when it was sent, and its JSON."""
    names = ("list_name", "sent_at", "item_data")
    bulk.insert(tx.connection, items, [dict(zip(names, entry, strict=True)) for entry in entries])


def join(tx: Transaction, names: Collection[str], into: str) -> None:
    if names:
        tx.execute(items.update().where(bulk.among(items.c.list_name, names)).values(list_name=into))


def of(source: Source, row: Delay) -> tuple[list[str], list[str]]:
    """Return the JSON of the row's signals, and of what it has collected, oldest first."""
    data, signals, collected = sa.select(items.c.item_data), [], []
    if row.signals_received:
        # Those before them belong to armings that a clear has replaced.
        newest = data.where(items.c.list_name == signals_list(row)).order_by(items.c.id.desc())
        signals = [text for (text,) in source.read(newest.limit(row.signals_received))][::-1]
    if row.digest:
        in_order = data.where(items.c.list_name == row.digest).order_by(items.c.sent_at, items.c.id)
        collected = [text for (text,) in source.read(in_order)]
    return signals, collected

"""Locks that are named rows of a table, and so work alike on all three databases.

The keeper's loop holds a ``lease``, so that one API server at a time does the keeper's jobs. ``keys.rivals``
locks rows for one transaction, so that two requests for the same key run one after the other.
"""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.store import bulk
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger, Transaction, transactional
from airflow_delay_provider.ledger.store.schema import locks

KEEPER = "keeper"


class Lock(NamedTuple):
    holder: str | None
    ends_at: datetime | None


def _select(name: str) -> sa.Select[str | None, datetime | None]:
    return sa.select(locks.c.holder, locks.c.ends_at).where(locks.c.name == name)


def look(ledger: Ledger, name: str) -> Lock | None:
    return next(map(Lock._make, ledger.read(_select(name))), None)


def take(tx: Transaction, name: str) -> None:
    """Lock the named row until the transaction ends. If it does not exist, it is inserted."""
    if not tx.read(_select(name).with_for_update()):
        tx.insert(locks, {"name": name})


def take_from_family(tx: Transaction, family: str, numbers: Collection[int], size: int) -> None:
    """Lock the rows with these numbers until the transaction ends.

    A family is ``size`` rows with names such as ``family#007``. Its first user inserts them.
    """
    names = [f"{family}#{number:03}" for number in numbers]
    # In the order of their names, so that two transactions cannot deadlock.
    query = sa.select(locks.c.name).where(among(locks.c.name, names)).order_by(locks.c.name)
    if names and not tx.read(query.with_for_update()):
        # A family is inserted whole, so none of it exists yet. The insert locks the rows. A transaction that
        # loses this race gets a duplicate key, and is run again.
        bulk.insert(tx.connection, locks, [{"name": f"{family}#{number:03}"} for number in range(size)])


def is_kept(ledger: Ledger) -> bool:
    """Tell whether a keeper holds the lease."""
    found = look(ledger, KEEPER)
    return bool(found and found.ends_at and found.ends_at > ledger.now())


def lease(ledger: Ledger, name: str, holder: str, now: datetime, length: timedelta) -> bool:
    """Take or renew a lease, unless another holder's is still running. A length of zero gives it up."""
    if (found := look(ledger, name)) is None:
        transactional(take)(ledger, name)
    elif found.holder != holder and found.ends_at and found.ends_at > now:
        return False
    is_free = (locks.c.holder == holder) | locks.c.ends_at.is_(None) | (locks.c.ends_at <= now)
    # This is one statement outside a transaction, so a holder that freezes cannot keep the row locked.
    with ledger.connect() as connection:
        statement = locks.update().where(locks.c.name == name, is_free)
        return bool(connection.execute(statement.values(holder=holder, ends_at=now + length)).rowcount)


@transactional
def try_writing(tx: Transaction) -> None:
    """Raise if the ledger is read-only. It changes nothing."""
    tx.connection.execute(locks.update().where(locks.c.id == 0).values(holder=None))

"""Links that send a signal without a login. A task makes one, and ``service.signal_links`` follows it.

The ledger keeps only the hash of a link's token, so nobody who reads the ledger can follow a link.
"""

import secrets
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.conditions.notices import Notice
from airflow_delay_provider.ledger.reading.filters import unindexed
from airflow_delay_provider.ledger.store.database import SELECT_DELAYS, Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay, utcnow
from airflow_delay_provider.ledger.store.schema import delays, links

# 160 bits. In hexadecimal, because mail programs drop a dash or an underscore from the end of an address.
TOKEN_BYTES = 20


class Link(NamedTuple):
    """What a link sends, and to which run. ``sender`` is the signal's ``by``."""

    dag_id: str
    run_id: str
    key: str
    signal_data: str
    sender: str | None
    label: str
    ends_at: datetime
    id: int = 0

    @property
    def workflow_id(self) -> str:
        return f"{self.dag_id}/{self.run_id}"


def _hash(token: str) -> str:
    return sha256(token.encode()).hexdigest()


@transactional
def create(tx: Transaction, link: Link) -> str:
    """Store a link, and return its token."""
    token = secrets.token_hex(TOKEN_BYTES)
    columns = link._asdict() | {"token_hash": _hash(token)}
    del columns["id"]
    tx.insert(links, columns)
    return token


def find(source: Source, token: str, now: datetime) -> Link | None:
    """Return the link of a token, unless it is unknown or has expired."""
    query = sa.select(*(links.c[name] for name in Link._fields))
    found = source.read(query.where(links.c.token_hash == _hash(token), links.c.ends_at > now))
    return next(map(Link._make, found), None)


def waiting_for(source: Source, link: Link) -> list[Delay]:
    """Return the delays that wait on the link's key in its run."""
    is_ours = (delays.c.workflow_id == link.workflow_id) & (unindexed(delays.c.key) == link.key)
    rows = map(Delay._make, source.read(SELECT_DELAYS.where(is_ours)))
    return sorted((row for row in rows if row.is_waiting), key=lambda row: row.id)


@transactional
def use(tx: Transaction, link: Link, now: datetime) -> bool:
    """Remember the link's signal for its run. Return false if that has been done before."""
    is_unused = (links.c.id == link.id) & links.c.used_at.is_(None)
    if not tx.execute(links.update().where(is_unused).values(used_at=now)):
        return False
    notice = Notice("signal", link.key, "a link", utcnow(), sender=link.sender, only_for_run=link.workflow_id)
    notices.remember(tx, notice, link.signal_data)
    return True


def is_used(source: Source, link: Link) -> bool:
    return bool(source.read(sa.select(links.c.id).where(links.c.id == link.id, links.c.used_at.is_not(None))))

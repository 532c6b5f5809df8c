"""How many delays there are: by status, and by when they fall due."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.model import Status
from airflow_delay_provider.ledger.queries import IS_WAITING, Filter
from airflow_delay_provider.ledger.schema import delays


class Counts(NamedTuple):
    """``waiting`` includes ``overdue``."""

    waiting: int
    overdue: int
    executed: int
    cancelled: int
    error: int


def _count_each(ledger: Ledger, where: Filter, parts: Sequence[sa.ColumnElement[bool]]) -> list[int]:
    # One statement, so that the numbers are of one moment. Each part is a range of an index.
    matches = sa.select(sa.func.count()).select_from(delays).where(*where.conditions())
    return list(ledger.read(sa.select(*(matches.where(part).scalar_subquery() for part in parts)))[0])


def counts(ledger: Ledger, where: Filter, overdue_before: datetime) -> Counts:
    parts = {status.value: delays.c.status == status.value for status in Status}
    parts["overdue"] = IS_WAITING & (delays.c.scheduled_at < overdue_before)
    return Counts._make(_count_each(ledger, where, [parts[name] for name in Counts._fields]))


def falling_due(ledger: Ledger, where: Filter, edges: Sequence[datetime]) -> list[int]:
    """Count the waiting delays that are due from each edge up to, but not at, the next."""
    due = delays.c.scheduled_at
    parts = [IS_WAITING & (due >= start) & (due < end) for start, end in pairwise(edges)]
    return _count_each(ledger, where, parts)

"""How many delays there are: by status, and by when they fall due."""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.database import Ledger
from airflow_delay_provider.ledger.queries import IS_WAITING, Filter
from airflow_delay_provider.ledger.schema import delays


class Counts(NamedTuple):
    """``waiting`` includes ``overdue``."""

    waiting: int
    overdue: int
    executed: int
    cancelled: int
    error: int


def _number_of(where: Filter, *conditions: sa.ColumnElement[bool]) -> sa.Select[int]:
    return sa.select(sa.func.count()).select_from(delays).where(*where.conditions(), *conditions)


def counts(ledger: Ledger, where: Filter, overdue_before: datetime) -> Counts:
    overdue = _number_of(where, IS_WAITING, delays.c.scheduled_at < overdue_before)
    by_status = _number_of(where).add_columns(sa.type_coerce(delays.c.status, sa.String))
    # One statement, so that the numbers are of one moment.
    query = by_status.group_by(delays.c.status).union_all(overdue.add_columns(sa.literal_column("'overdue'")))
    found = {name: number for number, name in ledger.read(query)}
    return Counts._make(found.get(name, 0) for name in Counts._fields)


def falling_due(ledger: Ledger, where: Filter, edges: Sequence[datetime]) -> list[int]:
    """Count the waiting delays that are due from each edge up to, but not at, the next."""
    due = delays.c.scheduled_at
    # Each bucket is a range of an index, which needs no date arithmetic of any one database.
    buckets = (_number_of(where, IS_WAITING, due >= start, due < end) for start, end in pairwise(edges))
    return list(ledger.read(sa.select(*(bucket.scalar_subquery() for bucket in buckets)))[0])

"""Which delays a hold or a notice reaches, at a cost that grows with the rows plus the orders."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import product
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from airflow_delay_provider.ledger.reading.filters import Condition, Filter, Scope
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import Instant, delays


class Coverage(NamedTuple):
    """The fields of the filter that a stored order can have. They say nothing of time or of a run."""

    client_id: int | None = None
    dag_id: str | None = None
    key_prefix: str | None = None
    key: str | None = None
    scope: str | None = None

    def filter(self) -> Filter:
        fields: dict[str, Any] = self._asdict() | {"scope": Scope.load(self.scope)}
        return Filter(**fields)


class Covering(Protocol):
    @property
    def coverage(self) -> Coverage: ...


HoldOrNotice = TypeVar("HoldOrNotice", bound=Covering)


class CoverageIndex(Generic[HoldOrNotice]):
    """Finds the orders that reach a row by looking its values up, and not by asking each order."""

    def __init__(self, orders: Iterable[HoldOrNotice]) -> None:
        self._orders: dict[tuple[Any, ...], list[HoldOrNotice]] = defaultdict(list)
        # A shape says which fields an order names, and how long its prefix is.
        self._shapes: set[tuple[bool, bool, int, bool]] = set()
        for order in orders:
            client_id, dag_id, prefix, key, _ = order.coverage
            self._orders[client_id, dag_id, prefix, key].append(order)
            self._shapes.add((client_id is not None, dag_id is not None, len(prefix or ""), key is not None))

    def covering(self, row: Delay) -> Iterator[HoldOrNotice]:
        key, dags = row.key or "", {row.dag_id, row.target_dag_id or row.dag_id}
        for by_client, by_dag, length, by_key in self._shapes:
            for dag_id in (dags if by_dag else [None]) if length <= len(key) else ():
                values = (
                    row.client_id if by_client else None,
                    dag_id,
                    key[:length] or None,
                    key if by_key else None,
                )
                yield from (
                    o for o in self._orders.get(values, ()) if Scope.load(o.coverage.scope).covers(row)
                )


def any_covers(reaches: Iterable[tuple[Coverage, datetime]], *, past_its_deadline: bool = False) -> Condition:
    """The same lookup in SQL, for orders that name no whole key: one test for each shape.

    :param reaches: Each order's reach, and when the order ends.
    :param past_its_deadline: Whether an order counts only for the rows that are due before it ends.
    """
    shapes: dict[Any, dict[tuple[Any, ...], datetime]] = defaultdict(dict)
    for (client_id, dag_id, prefix, _, scope), end in sorted(reaches, key=lambda each: each[1]):
        shape = client_id is not None, dag_id is not None, len(prefix or ""), scope
        shapes[shape][tuple(value for value in (client_id, dag_id, prefix) if value is not None)] = end
    tests = []
    for ((by_client, by_dag, length, scope), values), dag in product(
        shapes.items(), ("dag_id", "target_dag_id")
    ):
        if dag == "dag_id" or by_dag:
            columns = [(delays.c.client_id, by_client), (delays.c[dag], by_dag)]
            value, ends = _as_one_value([column for column, is_named in columns if is_named], length, values)
            test = sa.and_(among(value, ends), *Scope.load(scope).conditions(delays.c.dag_id))
            if past_its_deadline:
                end_of = sa.case({each: sa.literal(end, Instant) for each, end in ends.items()}, value=value)
                test &= delays.c.scheduled_at < end_of
            tests.append(test)
    # CASE has no depth, which SQLite limits, and is false where an empty key or target is compared.
    return sa.case(*((test, 1) for test in tests), else_=0) == 1 if tests else sa.false()


def _as_one_value(
    columns: list[Any], prefix_length: int, ends: dict[tuple[Any, ...], datetime]
) -> tuple[Any, dict[Any, datetime]]:
    """Return one expression for the fields of a shape, and the orders' ends by its value."""
    if len(columns) == 1 and not prefix_length:
        return columns[0], {value: end for (value,), end in ends.items()}
    parts = [sa.cast(column, sa.String) if column is delays.c.client_id else column for column in columns]
    parts += [sa.func.substr(delays.c.key, 1, prefix_length, type_=sa.String)] if prefix_length else []
    # The last slash keeps MySQL from ignoring a space at the end.
    joined = parts[0] + "/"
    for part in parts[1:]:
        joined = joined + part + "/"
    return joined, {"".join(f"{value}/" for value in each): end for each, end in ends.items()}

"""Which delays a hold or a notice covers: ``CoverageIndex`` answers in Python, and ``any_covers`` in SQL.

``holds``, ``notices`` and ``stopped_clocks`` use these. There can be thousands of holds and a million delays,
so neither form asks each hold about each delay. Both group the holds by their *shape*, which says what fields
they name, and look a delay's values up in each group.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa

from airflow_delay_provider.ledger.reading.filters import Condition, Filter, Scope
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import Instant, delays


class _Shape(NamedTuple):
    """Which fields a coverage names. A hold on the prefix ``sla/`` has only a ``prefix_length`` of 4."""

    has_client: bool
    has_dag: bool
    prefix_length: int
    has_key: bool


class Coverage(NamedTuple):
    """What a hold or a notice applies to. It is a filter without the fields for times and runs.

    :param scope: The rights of its sender, as JSON. It covers only the delays that the sender may steer.
    """

    client_id: int | None = None
    dag_id: str | None = None
    key_prefix: str | None = None
    key: str | None = None
    scope: str | None = None

    def filter(self) -> Filter:
        fields: dict[str, Any] = self._asdict() | {"scope": Scope.load(self.scope)}
        return Filter(**fields)

    @property
    def shape(self) -> _Shape:
        prefix_length = len(self.key_prefix or "")
        return _Shape(
            self.client_id is not None, self.dag_id is not None, prefix_length, self.key is not None
        )

    @property
    def values(self) -> tuple[Any, ...]:
        """The values of the fields that it names, in the order of the shape."""
        named = (self.client_id, self.dag_id, self.key_prefix, self.key)
        return tuple(value for value in named if value is not None)


class Covering(Protocol):
    @property
    def coverage(self) -> Coverage: ...


HoldOrNotice = TypeVar("HoldOrNotice", bound=Covering)


class CoverageIndex(Generic[HoldOrNotice]):
    """Finds the holds, or the notices, that cover a row."""

    def __init__(self, entries: Iterable[HoldOrNotice]) -> None:
        self._by_shape: dict[_Shape, dict[tuple[Any, ...], list[HoldOrNotice]]] = {}
        for entry in entries:
            coverage = entry.coverage
            self._by_shape.setdefault(coverage.shape, {}).setdefault(coverage.values, []).append(entry)

    def covering(self, row: Delay) -> Iterator[HoldOrNotice]:
        for shape, by_values in self._by_shape.items():
            for values in _values_of(row, shape):
                for entry in by_values.get(values, ()):
                    if Scope.load(entry.coverage.scope).covers(row):
                        yield entry


def _values_of(row: Delay, shape: _Shape) -> list[tuple[Any, ...]]:
    """Return the values that a coverage of this shape must have to cover the row.

    A delayed run can give two answers, because a hold on either the DAG that armed it or its target covers
    it.
    """
    key = row.key or ""
    client = (row.client_id,) if shape.has_client else ()
    prefix = (key[: shape.prefix_length],) if shape.prefix_length else ()
    whole_key = (key,) if shape.has_key else ()
    if not shape.has_dag:
        return [(*client, *prefix, *whole_key)]
    dag_ids = {row.dag_id, row.target_dag_id or row.dag_id}
    return [(*client, dag_id, *prefix, *whole_key) for dag_id in dag_ids]


def any_covers(
    coverages: Iterable[tuple[Coverage, datetime]], *, past_its_deadline: bool = False
) -> Condition:
    """Match the rows that one of these covers, with one test for each shape and scope.

    :param coverages: Each with the moment at which its hold ends.
    :param past_its_deadline: Whether a hold counts only for the rows that are due before it ends.
    """
    groups: dict[tuple[_Shape, str | None], dict[tuple[Any, ...], datetime]] = defaultdict(dict)
    # Sorted by their ends, so that of two holds with the same values, the later end overwrites the earlier.
    for coverage, end in sorted(coverages, key=lambda each: each[1]):
        groups[coverage.shape, coverage.scope][coverage.values] = end
    tests = []
    for (shape, scope), ends_by_values in groups.items():
        dag_columns = [delays.c.dag_id, delays.c.target_dag_id] if shape.has_dag else [delays.c.dag_id]
        for dag_column in dag_columns:
            value, ends = _as_one_value(shape, dag_column, ends_by_values)
            test = sa.and_(among(value, ends), *Scope.load(scope).conditions(delays.c.dag_id))
            if past_its_deadline:
                end_of = sa.case({each: sa.literal(end, Instant) for each, end in ends.items()}, value=value)
                test &= delays.c.scheduled_at < end_of
            tests.append(test)
    # CASE is used in place of OR. SQLite limits how deeply ORs nest, and for a delay without a key OR could
    # give NULL, where callers that negate this condition need false.
    return sa.case(*((test, 1) for test in tests), else_=0) == 1 if tests else sa.false()


def _as_one_value(
    shape: _Shape, dag_column: Any, ends: Mapping[tuple[Any, ...], datetime]
) -> tuple[Any, dict[Any, datetime]]:
    """Return one expression for all the fields of a shape, and the holds' ends by its value.

    For a hold on client 5 and the prefix ``sla/``, the expression joins the two, and its value is
    ``5/sla//``.
    """
    prefix = sa.func.substr(delays.c.key, 1, shape.prefix_length, type_=sa.String)
    candidates = zip((delays.c.client_id, dag_column, prefix, delays.c.key), shape, strict=True)
    columns = [column for column, is_named in candidates if is_named]
    if len(columns) == 1 and not shape.prefix_length:
        return columns[0], {value: end for (value,), end in ends.items()}
    first, *others = (sa.cast(each, sa.String) if each is delays.c.client_id else each for each in columns)
    # The last slash keeps MySQL from ignoring a space at the end.
    joined = first + "/"
    for part in others:
        joined = joined + part + "/"
    return joined, {"".join(f"{value}/" for value in values): end for values, end in ends.items()}

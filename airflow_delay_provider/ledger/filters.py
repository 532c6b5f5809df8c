"""Which delays something applies to: a caller's scope, a hold, and the one filter of reads and actions."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.ledger.schema import delays

Condition = sa.ColumnElement[bool]

IS_WAITING = delays.c.status == Status.WAITING.value
IS_PAUSE = delays.c.target_dag_id.is_(None)
# A range, not IS NOT NULL, so that every planner uses the index.
IS_CHANGED = delays.c.changed_at.between(datetime(2000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC))


def _by_queue_index(query: sa.Select[Any]) -> sa.Select[Any]:
    # Left to itself, MariaDB takes another index, or reads this one from its start, past every pause.
    return query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_queue)", "mysql")


def from_queue(query: sa.Select[Any], hold: int | Condition = 0) -> sa.Select[Any]:
    """Narrow a query to the waiting rows that are in their queues, or that a hold has set aside."""
    return _by_queue_index(query).where(
        IS_WAITING, delays.c.hold_id == hold if isinstance(hold, int) else hold
    )


def unindexed(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Hide a text column from planners, which can prefer its index to a far narrower one."""
    return column.concat("")


class _Least(sa.TypeDecorator[str]):
    """Binds the least text with a prefix. MySQL sorts a text as if spaces followed it, and so after a tab."""

    impl = sa.String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return f"{value}\0" if dialect.name == "mysql" else value


def starts_with(column: sa.ColumnElement[Any], prefix: str) -> Condition:
    # Not LIKE, which ignores letter case on SQLite.
    return column.between(sa.literal(prefix, _Least), prefix + "\U0010ffff" * 2)


@dataclass(frozen=True)
class Scope:
    """The delays that a caller may touch. ``None`` does not narrow.

    :param dags: The DAGs whose delays these are.
    :param targets: The DAGs that delayed runs among them may start.
    :param team: The team of those DAGs, which is empty for DAGs of no team.
    """

    dags: frozenset[str] | None = None
    targets: frozenset[str] | None = None
    team: str | None = None

    def covers(self, row: Delay) -> bool:
        return (
            (self.dags is None or row.dag_id in self.dags)
            and (self.targets is None or row.target_dag_id is None or row.target_dag_id in self.targets)
            and self.team in (None, row.team or "")
        )

    def includes(self, other: "Scope") -> bool:
        pairs = ((self.dags, other.dags), (self.targets, other.targets))
        is_wider = all(mine is None or (theirs is not None and mine >= theirs) for mine, theirs in pairs)
        return is_wider and self.team in (None, other.team)

    def conditions(self, dag_id: sa.ColumnElement[Any]) -> list[Condition]:
        found: list[Condition] = []
        if self.dags is not None:
            found.append(among(dag_id, self.dags))
        if self.targets is not None:
            found.append(IS_PAUSE | among(delays.c.target_dag_id, self.targets))
        if self.team is not None:
            found.append(sa.func.coalesce(delays.c.team, "") == self.team)
        return found

    def dump(self) -> str | None:
        """Ledgers keep this text: add keys, and never change one."""
        return None if self == EVERYTHING else json.dumps(vars(self), default=sorted)

    @staticmethod
    @lru_cache(maxsize=64)
    def load(text: str | None) -> "Scope":
        stored = json.loads(text or "{}")
        dags, targets = (
            None if stored.get(name) is None else frozenset(stored[name]) for name in ("dags", "targets")
        )
        return Scope(dags, targets, stored.get("team"))


EVERYTHING = Scope()


def reaches(row: Delay, dag_id: str | None, client_id: int | None, scope: str | None) -> bool:
    """Tell whether a stored hold or notice with these three columns applies to the row."""
    return (
        (dag_id is None or dag_id in (row.dag_id, row.target_dag_id))
        and client_id in (None, row.client_id)
        and Scope.load(scope).covers(row)
    )


class Hold(NamedTuple):
    """Keeps the delays that match it from firing before ``ends_at``."""

    id: int
    client_id: int | None
    dag_id: str | None
    key_prefix: str | None
    scope: str | None
    actor: str
    reason: str | None
    created_at: datetime
    ends_at: datetime
    released_by: str | None = None

    def covers(self, row: Delay) -> bool:
        return (
            reaches(row, self.dag_id, self.client_id, self.scope)
            and (row.key or "").startswith(self.key_prefix or "")
            and not (row.resumed_at and row.resumed_at >= self.created_at)
        )

    def filter(self) -> "Filter":
        scope = Scope.load(self.scope)
        return Filter(client_id=self.client_id, dag_id=self.dag_id, key_prefix=self.key_prefix, scope=scope)

    def condition(self) -> Condition:
        is_not_resumed = delays.c.resumed_at.is_(None) | (delays.c.resumed_at < self.created_at)
        return sa.and_(*self.filter().conditions(), is_not_resumed)


def is_held(holds: Collection[Hold]) -> Condition:
    # CASE, because a comparison with an empty key or target is neither true nor false.
    return sa.case((sa.or_(*map(Hold.condition, holds)), 1), else_=0) == 1 if holds else sa.false()


@dataclass(frozen=True)
class Filter:
    """Which delays a read or an action covers. ``None`` does not narrow.

    :param dag_id: The DAG that armed the delay, or the DAG that it starts.
    :param held: Whether one of ``holds`` applies.
    """

    status: str | None = None
    ids: tuple[int, ...] | None = None
    dag_id: str | None = None
    target_dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    map_index: int | None = None
    key: str | None = None
    key_prefix: str | None = None
    client_id: int | None = None
    due_from: datetime | None = None
    due_before: datetime | None = None
    held: bool | None = None
    holds: tuple[Hold, ...] = ()
    scope: Scope = EVERYTHING

    @property
    def is_narrow(self) -> bool:
        """Whether it names rows by id, key or run. That index is then read, and what it finds is sorted."""
        return (self.ids, self.key, self.key_prefix) != (None, None, None) or None not in (
            self.dag_id,
            self.run_id,
        )

    def column(self, name: str) -> sa.ColumnElement[Any]:
        is_wide = name in ("status", "dag_id", "target_dag_id")
        return unindexed(delays.c[name]) if is_wide and self.is_narrow else delays.c[name]

    def conditions(self) -> list[Condition]:
        exact = ("status", "target_dag_id", "run_id", "task_id", "map_index", "key", "client_id")
        found = [self.column(name) == value for name in exact if (value := getattr(self, name)) is not None]
        if self.ids is not None:
            found.append(among(delays.c.id, self.ids))
        if self.dag_id is not None and self.run_id is not None:
            found.append(delays.c.workflow_id == f"{self.dag_id}/{self.run_id}")
        elif self.dag_id is not None:
            found.append(sa.or_(*(self.column(name) == self.dag_id for name in ("dag_id", "target_dag_id"))))
        if self.key_prefix is not None:
            found.append(starts_with(delays.c.key, self.key_prefix))
        if self.due_from is not None:
            found.append(delays.c.scheduled_at >= self.due_from)
        if self.due_before is not None:
            found.append(delays.c.scheduled_at < self.due_before)
        if self.held is not None:
            found.append(is_held(self.holds) if self.held else ~is_held(self.holds))
        return found + self.scope.conditions(self.column("dag_id"))

    def by_status(self) -> "list[Filter]":
        """Split by status, within which deadlines are indexed."""
        return (
            [self] if self.status or self.is_narrow else [replace(self, status=each.value) for each in Status]
        )

    def parts(self, query: sa.Select[*tuple[Any, ...]], most: int | None = None) -> list[sa.Select[Any]]:
        """Split a query of the matches into parts that each read one index, since no index serves an OR.

        :param most: How many rows are needed of each part, in the query's order.
        """
        if self.is_narrow or (self.dag_id is None and self.target_dag_id is None):
            return [query.where(*self.conditions()).limit(most)]
        query, parts = query.where(*replace(self, dag_id=None).conditions()), []
        if self.dag_id is not None:
            parts.append(query.where(delays.c.dag_id == self.dag_id).limit(most))
            query = query.where(delays.c.target_dag_id == self.dag_id, delays.c.dag_id != self.dag_id)
        # The index of targets begins with the status and the hold.
        statuses = [self.status] if self.status else [status.value for status in Status]
        query = _by_queue_index(query).where(delays.c.status.in_(statuses))
        # It has no order across holds. Asked for one, planners would search another index to its end.
        set_aside = query.where(delays.c.hold_id > 0).order_by(None)
        return [*parts, query.where(delays.c.hold_id == 0).limit(most), set_aside]

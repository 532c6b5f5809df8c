"""Which rows a read or an action is about: the ``Filter`` that a caller gives, within the caller's ``Scope``.

``service.filtering`` makes a filter from a command, and ``queries`` runs it. Each field is declared together
with its SQL, because a field that added no condition would make a cancel take every row.
"""

# `_narrows` and `_supports` return `dataclasses.field(...)`, which this rule cannot see.
# ruff: noqa: RUF009

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.model import THROTTLE, WINDOW, Delay, Status
from airflow_delay_provider.ledger.store.schema import delays

Condition = sa.ColumnElement[bool]
# What a derived status, such as `held`, asks of a row, for each stored status that such a row can have.
State = Mapping[str, Condition]

IS_WAITING = delays.c.status == Status.WAITING.value
# By its target and not its kind, because the indexes have that column.
IS_PAUSE = delays.c.target_dag_id.is_(None)
LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


def is_set(column: sa.ColumnElement[Any]) -> Condition:
    # A range, not IS NOT NULL, so that every planner uses the index.
    return column.between(LONG_AGO, datetime(9000, 1, 1, tzinfo=UTC))


IS_UNSEEN = is_set(delays.c.unseen_since)


def _by_queue_index(query: sa.Select[Any]) -> sa.Select[Any]:
    # Left to itself, MariaDB takes another index, or reads this one from its start, past every pause.
    return query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_queue)", "mysql")


def from_queue(
    query: sa.Select[Any], set_aside_by: int | sa.ColumnElement[int] = 0, status: Status = Status.WAITING
) -> sa.Select[Any]:
    """Narrow a query to the rows that are in their queues, or that a hold or a throttle has set aside."""
    return _by_queue_index(query).where(
        delays.c.status == status.value, delays.c.set_aside_by == set_aside_by
    )


def unindexed(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Hide a text column from planners, which can prefer its index to a far narrower one."""
    return column.concat("")


# `Delay.is_followed`, read from the small index of reviews.
IS_FOLLOWED = sa.and_(
    is_set(delays.c.review_at),
    unindexed(delays.c.status) == Status.EXECUTED.value,
    delays.c.started_at.is_(None),
)


class _Least(sa.TypeDecorator[str]):
    """Binds the least text with a prefix. MySQL sorts a text as if spaces followed it, and so after a tab."""

    impl = sa.String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return f"{value}\0" if dialect.name == "mysql" else value


def starts_with(column: sa.ColumnElement[Any], prefix: str) -> Condition:
    # Not LIKE, which ignores letter case on SQLite.
    is_in_range = column.between(sa.literal(prefix, _Least), prefix + "\U0010ffff" * 2)
    # To MySQL, "acme" begins with "acme ".
    return is_in_range & (sa.func.char_length(column) >= len(prefix)) if prefix.endswith(" ") else is_in_range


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

# The condition that a field adds, from the filter and the field's value.
Sql = Callable[["Filter", Any], Condition]


def _narrows(sql: Sql) -> Any:
    """Declare a field of ``Filter`` with its SQL."""
    return field(default=None, metadata={"sql": sql})


def _supports(default: object) -> Any:
    """Declare a field of ``Filter`` that no caller gives, and that only other code reads."""
    return field(default=default, metadata={"sql": None})


def _equals(column: str) -> Sql:
    return lambda where, value: where.column(column) == value


def _armed_by_or_starts(where: "Filter", dag_id: str) -> Condition:
    return (where.column("dag_id") == dag_id) | (where.column("target_dag_id") == dag_id)


def _fires_from(where: "Filter", moment: datetime) -> Condition:
    is_due_then = delays.c.scheduled_at >= moment
    if where.status not in (None, Status.WAITING, Status.EXECUTED):
        return is_due_then
    if where.moved_in:
        # The first part follows from the second, and is there so that the index of deadlines is used.
        earliest = min(where.moved_in.values())
        is_due_then = (delays.c.scheduled_at >= earliest) & (is_due_then | _has_id_among(where.moved_in))
    return is_due_then & ~_has_id_among(where.moved_out)


def _fires_before(where: "Filter", moment: datetime) -> Condition:
    # No delay goes before its deadline, so none moves in from behind the span.
    is_due_then = delays.c.scheduled_at < moment
    return is_due_then if where.fires_from else is_due_then & ~_has_id_among(where.moved_out)


def _has_id_among(ids: Collection[int]) -> Condition:
    # With "+ 0", no planner looks 50,000 rows up by their ids when the index of deadlines has all it needs.
    own_id = delays.c.id + 0
    if ids and len(span := range(min(ids), max(ids) + 1)) < 2 * len(ids):
        # Delays that were scheduled together have neighbouring ids, so the gaps are the shorter list.
        return own_id.between(span[0], span[-1]) & ~among(own_id, set(span).difference(ids))
    return among(own_id, ids)


def _is_in_state(where: "Filter", state: State) -> Condition:
    return sa.or_(*((where.column("status") == status) & rest for status, rest in state.items()))


@dataclass(frozen=True)
class Filter:
    """``commands.Where``, with its values read. ``None`` does not narrow.

    :param state: What ``overdue``, ``held``, ``throttled`` or ``stalled`` asks of a row, by its status.
    :param moved_in: The deadlines, by id, of the rows that are due before ``fires_from`` and go within the
        span of the ``fires_`` fields.
    :param moved_out: The ids of the rows that are due within that span, and do not go within it.
    :param prefix_is_wide: Whether so many keys have the prefix that it is not narrow.
    """

    status: str | None = _narrows(_equals("status"))
    ids: tuple[int, ...] | None = _narrows(lambda _, ids: among(delays.c.id, ids))
    dag_id: str | None = _narrows(_armed_by_or_starts)
    target_dag_id: str | None = _narrows(_equals("target_dag_id"))
    run_id: str | None = _narrows(_equals("run_id"))
    task_id: str | None = _narrows(_equals("task_id"))
    map_index: int | None = _narrows(_equals("map_index"))
    key: str | None = _narrows(_equals("key"))
    key_prefix: str | None = _narrows(lambda _, prefix: starts_with(delays.c.key, prefix))
    client_id: int | None = _narrows(_equals("client_id"))
    throttle: str | None = _narrows(_equals("throttle"))
    due_from: datetime | None = _narrows(lambda _, moment: delays.c.scheduled_at >= moment)
    due_before: datetime | None = _narrows(lambda _, moment: delays.c.scheduled_at < moment)
    fires_from: datetime | None = _narrows(_fires_from)
    fires_before: datetime | None = _narrows(_fires_before)
    armed_before: datetime | None = _narrows(lambda _, moment: delays.c.created_at < moment)
    state: State | None = _narrows(_is_in_state)

    moved_in: Mapping[int, datetime] | None = _supports(None)
    moved_out: Collection[int] = _supports(())
    prefix_is_wide: bool = _supports(False)
    scope: Scope = _supports(EVERYTHING)

    @property
    def named(self) -> set[str]:
        """The fields that narrow it, apart from the scope."""
        return {name for name in _SQL if getattr(self, name) is not None}

    @property
    def is_narrow(self) -> bool:
        """Whether it names rows by id, key, throttle, run or review. That index is then read."""
        is_stalled = self.state is not None and list(self.state) == ["executed"]
        # Each derived status lies in a short range of deadlines, and a prefix can have any number of keys.
        by_prefix = self.key_prefix is not None and not (self.prefix_is_wide or self.state)
        return is_stalled or by_prefix or bool(self.named & {"ids", "key", "throttle", "run_id"})

    def column(self, name: str) -> sa.ColumnElement[Any]:
        """Return a column to compare. A narrow filter hides the indexes that would serve it worse."""
        is_wide = name in ("status", "dag_id", "target_dag_id")
        return unindexed(delays.c[name]) if is_wide and self.is_narrow else delays.c[name]

    def conditions(self) -> list[Condition]:
        found = [sql(self, value) for name, sql in _SQL.items() if (value := getattr(self, name)) is not None]
        return found + self.scope.conditions(self.column("dag_id"))

    def narrowed(self, state: State) -> "list[Filter]":
        """Narrow it to a derived status, with one filter for each stored status that it can then have."""
        parts = []
        for status, condition in state.items():
            if self.status in (None, status) and (self.state is None or status in self.state):
                both = condition & self.state[status] if self.state else condition
                parts.append(replace(self, status=status, state={status: both}))
        return parts

    def by_status(self) -> "list[Filter]":
        """Split by status, within which deadlines are indexed."""
        if self.state:
            parts = [(each, rest) for each, rest in self.state.items() if self.status in (None, each)]
            return [replace(self, status=each, state={each: rest}) for each, rest in parts]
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
        # The index of targets begins with the status and `set_aside_by`.
        statuses = [self.status] if self.status else [status.value for status in Status]
        query = _by_queue_index(query).where(delays.c.status.in_(statuses))
        # It has no order across holds. Asked for one, planners would search another index to its end.
        held = query.where(delays.c.set_aside_by > 0).order_by(None)
        not_held = (query.where(delays.c.set_aside_by == by).limit(most) for by in (0, THROTTLE, WINDOW))
        return [*parts, *not_held, held]


# A field that is declared with neither `_narrows` nor `_supports` fails here, as the module is imported.
_SQL: dict[str, Sql] = {each.name: each.metadata["sql"] for each in fields(Filter) if each.metadata["sql"]}

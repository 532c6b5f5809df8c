"""The ledger's tables, from which every query is built.

A new ledger is made from these definitions. A test checks that the migrations lead to the same tables.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from airflow_delay_provider.ledger.store.options import Options, Owner, Rate
from airflow_delay_provider.ledger.store.stored import Stored

VERSION_TABLE = "workflow_delays_version"
REVISION = "0004"


class Instant(sa.TypeDecorator[datetime]):
    """UTC with microseconds, whatever the zone of the server or the session."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def load_dialect_impl(self, dialect: sa.Dialect) -> sa.types.TypeEngine[datetime]:
        # MySQL's plain DATETIME cuts fractions, which fires early, and its TIMESTAMP ends in 2038.
        return mysql.DATETIME(fsp=6) if dialect.name == "mysql" else sa.DateTime(timezone=True)

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        value = value.astimezone(UTC)
        # A plain datetime: MySQL's driver would write a subclass, such as pendulum's, as its str().
        return datetime.combine(value.date(), value.time(), UTC if dialect.name == "postgresql" else None)

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], Any] | None:
        # SQLite stores times as text. This writes the same text as SQLAlchemy does, several times as fast.
        if dialect.name == "sqlite":
            return lambda value: value and datetime.isoformat(value.astimezone(UTC), " ", "microseconds")[:26]
        return super().bind_processor(dialect)

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], datetime | None]:
        # The usual hook, process_result_value, costs several Python calls for each value, and a row has many
        # times.
        if dialect.name == "sqlite":
            return lambda text: text and datetime.fromisoformat(f"{text}+00:00")
        if dialect.name == "mysql":
            return lambda value: value and value.replace(tzinfo=UTC)
        return lambda value: value and value.astimezone(UTC)


class Json(sa.TypeDecorator[Stored]):
    """A column that holds a ``Stored`` model, such as ``Options`` or ``Owner``, as JSON text."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, model: type[Stored]) -> None:
        super().__init__()
        self.model = model

    def process_bind_param(self, value: Stored | None, dialect: sa.Dialect) -> str | None:
        return value.dump() if value else None

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Stored | None]:
        # A thousand runs from one list usually have the same JSON, so each text is parsed once. The models
        # are frozen, which makes them safe to share between rows.
        return lru_cache(256)(lambda text: text and self.model.model_validate_json(text))


_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
# By default Postgres sorts text by a language's rules, and then cannot use an index to find a prefix.
_KEY = sa.String(255).with_variant(sa.String(255, collation="C"), "postgresql")
_BY_DEADLINE = ("status", "scheduled_at", "id")
# A binary collation, because the DAGs "Report" and "report" are two DAGs, and MySQL's default ignores case.
_MYSQL: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}

# Matches the delayed runs whose DAG run may exist in Airflow: they have fired, or the keeper is starting
# them.
HAS_A_RUN = sa.text("(executed_at IS NOT NULL OR lease_until IS NOT NULL)")

metadata = sa.MetaData()


def _table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    # With AUTOINCREMENT, an id that was purged never comes back as another row's.
    key = sa.Column("id", _ID, primary_key=True)
    return sa.Table(name, metadata, key, *parts, sqlite_autoincrement=True, **_MYSQL)


def _sparse_index(name: str, *columns: str) -> sa.Index:
    """Index only the rows whose first column is set. MySQL has no partial indexes, and indexes all rows."""
    is_set = sa.text(f"{columns[0]} IS NOT NULL")
    return sa.Index(f"ix_workflow_delays_{name}", *columns, postgresql_where=is_set, sqlite_where=is_set)


def _check(name: str, rule: str) -> sa.CheckConstraint:
    return sa.CheckConstraint(rule, name=f"ck_workflow_delays_{name}")


delays = _table(
    "workflow_delays",
    sa.Column("kind", sa.String(5), nullable=False),
    # Together these two have 768 characters, the most that MySQL allows in their unique index.
    sa.Column("workflow_id", sa.String(501), nullable=False),
    sa.Column("delay_node_id", sa.String(267), nullable=False),
    sa.Column("client_id", sa.BigInteger, nullable=False),
    sa.Column("next_module", sa.String(255), nullable=False),
    sa.Column("continuation_data", _LONG_TEXT, nullable=False),
    sa.Column("status", sa.String(9), nullable=False, server_default="waiting"),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("scheduled_at", Instant, nullable=False),
    sa.Column("executed_at", Instant),
    # When the first task after it passed the start check. From then on the delay is over.
    sa.Column("started_at", Instant),
    sa.Column("closed_at", Instant),
    # Why it failed or was cancelled. In an executed row, why the work after it is stalled.
    sa.Column("error_message", sa.Text),
    # A delay that no task armed has no owner, run or task, and belongs to its target DAG.
    sa.Column("owner", Json(Owner)),
    sa.Column("dag_id", sa.String(250), nullable=False),
    sa.Column("run_id", sa.String(250), nullable=False),
    sa.Column("task_id", sa.String(250), nullable=False),
    sa.Column("map_index", sa.Integer, nullable=False),
    sa.Column("team", sa.String(50)),
    sa.Column("delay_key", _KEY, key="key"),
    sa.Column("options", Json(Options), nullable=False),
    sa.Column("task_ended_at", Instant),
    # Set when the row changes, and cleared once its task has seen the change. A row that has it is *marked*.
    # The keeper and the trigger poll for marked rows, so they cannot miss a change.
    sa.Column("unseen_since", Instant),
    # When a person chose "Resume now". The row then passes its throttle, and the holds that were placed
    # before.
    sa.Column("resumed_at", Instant),
    # What keeps this due row, or its work, waiting: a hold's id, -1 for its throttle, or -2 for its window.
    sa.Column("set_aside_by", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("throttle", _KEY),
    # When the keeper next looks whether it has expired or, once it has fired, whether its work has started.
    sa.Column("review_at", Instant),
    # When a row that was set aside is expected to try again: to fire, or, once fired, to start its work.
    sa.Column("expected_at", Instant),
    # Holds with `stop_clock` have been counted into the deadline up to this moment. It is empty in a delay
    # that waits for a stated time, such as 1 May at 9:00, which has no clock to stop.
    sa.Column("clock_since", Instant),
    # For pauses alone. `signalled_at` is set by the last signal that the pause needs.
    sa.Column("signals_received", sa.Integer, nullable=False, server_default="0"),
    sa.Column("signalled_at", Instant),
    # For delayed runs alone.
    sa.Column("target_dag_id", sa.String(250)),
    sa.Column("token", sa.String(32)),
    sa.Column("lease_until", Instant),
    # The time that was asked for when the run was scheduled by key. It is empty in an operator's rows, and in
    # rows that `steering.supersede` has withdrawn.
    sa.Column("stated_at", Instant),
    sa.UniqueConstraint("workflow_id", "delay_node_id", name="unique_workflow_delay"),
    _check("status", "status IN ('waiting', 'executed', 'error', 'cancelled')"),
    _check("closed", "(status = 'waiting') = (closed_at IS NULL)"),
    _check("executed", "status <> 'executed' OR executed_at IS NOT NULL"),
    _check("kind", "kind = CASE WHEN target_dag_id IS NULL THEN 'pause' ELSE 'run' END"),
    _check("token", "(token IS NULL) = (target_dag_id IS NULL)"),
    _check("lease", "lease_until IS NULL OR (status = 'waiting' AND token IS NOT NULL)"),
    # Lists are read from the next indexes. The columns up to `id` give the order. Those after it let the
    # database apply a filter without reading the row itself.
    sa.Index(
        "ix_workflow_delays_by_status", *_BY_DEADLINE, "client_id", "dag_id", "target_dag_id", "resumed_at"
    ),
    sa.Index("ix_workflow_delays_by_dag", "dag_id", *_BY_DEADLINE, "client_id"),
    sa.Index(
        "ix_workflow_delays_by_key",
        *("key", *_BY_DEADLINE, "client_id"),
        # The other databases sort an empty key first.
        postgresql_ops={"key": "NULLS FIRST"},
    ),
    # Finds the waiting rows of a key without reading the closed ones, of which there can be many.
    sa.Index(
        "ix_workflow_delays_waiting_key",
        *("key", "closed_at"),
        postgresql_where=sa.text("closed_at IS NULL"),
        sqlite_where=sa.text("closed_at IS NULL"),
    ),
    _sparse_index("by_throttle", "throttle", *_BY_DEADLINE, "set_aside_by", "target_dag_id"),
    # The *queues*: one for each target DAG, and one for pauses, each in the order of deadlines. Rows that are
    # set aside sort apart. So a held row or a paused target never hides the rows that can fire.
    sa.Index(
        "ix_workflow_delays_queue",
        *("status", "set_aside_by", "target_dag_id", "scheduled_at", "id", "client_id", "dag_id"),
    ),
    sa.Index("ix_workflow_delays_run", "run_id"),
    _sparse_index("marked", "unseen_since"),
    _sparse_index("lease", "lease_until"),
    _sparse_index("review", "review_at"),
    # The start check finds a delayed run by its token. Rows that only wait are left out, so that scheduling a
    # million runs does not write a million entries here.
    sa.Index("ix_workflow_delays_token", "token", postgresql_where=HAS_A_RUN, sqlite_where=HAS_A_RUN),
)

history = _table(
    "workflow_delays_history",
    sa.Column("delay_id", sa.BigInteger, nullable=False),
    sa.Column("action", sa.String(16), nullable=False),
    sa.Column("actor", sa.Text, nullable=False),
    sa.Column("happened_at", Instant, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("old_scheduled_at", Instant),
    sa.Column("new_scheduled_at", Instant),
    sa.Column("target_dag_id", sa.String(250)),
    sa.Column("target_run_id", sa.String(250)),
    sa.Index("ix_workflow_delays_history_delay", "delay_id"),
)

items = _table(
    "workflow_delays_items",
    sa.Column("list_name", sa.String(32), nullable=False),
    sa.Column("sent_at", Instant, nullable=False),
    sa.Column("item_data", _LONG_TEXT, nullable=False),
    # A signal's `by`.
    sa.Column("sender", sa.String(255)),
    sa.Index("ix_workflow_delays_items_list", "list_name"),
)

receipts = sa.Table(
    "workflow_delays_receipts",
    metadata,
    sa.Column("name", sa.String(32), primary_key=True),
    sa.Column("part", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("answer", _LONG_TEXT, nullable=False),
    # When a purge may delete it. If this is empty, the receipt never expires.
    sa.Column("kept_until", Instant),
    sqlite_with_rowid=False,
    **_MYSQL,
)

# Which delay answers for a key and a stated time. `identities.py` explains it.
identities = sa.Table(
    "workflow_delays_identities",
    metadata,
    sa.Column(
        "digest", sa.String(32).with_variant(sa.String(32, collation="C"), "postgresql"), primary_key=True
    ),
    # Once that delay is purged, its id is empty and `purged_as` holds its last status.
    sa.Column("delay_id", sa.BigInteger),
    sa.Column("purged_as", sa.String(9)),
    sa.Index("ix_workflow_delays_identities_delay", "delay_id"),
    sqlite_with_rowid=False,
    **_MYSQL,
)

# The keys that runs had armed with delays that are now purged. `key_claims.py` explains it.
key_claims = _table(
    "workflow_delays_key_claims",
    sa.Column("key_digest", sa.String(32), nullable=False),
    sa.Column("task_digest", sa.String(32), nullable=False),
    sa.Column("client_id", sa.BigInteger, nullable=False),
    sa.Column("run_id", sa.String(250), nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Index("ix_workflow_delays_key_claims_key", "key_digest"),
)


def _coverage_and_actor() -> list[sa.Column[Any]]:
    return [
        sa.Column("key_prefix", _KEY),
        sa.Column("dag_id", sa.String(250)),
        sa.Column("client_id", sa.BigInteger),
        # The sender's rights, as JSON. Empty: all.
        sa.Column("scope", _LONG_TEXT),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("created_at", Instant, nullable=False),
    ]


# Cancels and signals, kept for the delays that are armed later.
notices = _table(
    "workflow_delays_notices",
    sa.Column("action", sa.String(16), nullable=False),
    # An empty text if the notice names no key.
    sa.Column("delay_key", _KEY, key="key", nullable=False),
    *_coverage_and_actor(),
    sa.Column("workflow_id", sa.String(501)),
    sa.Column("signal_data", _LONG_TEXT),
    sa.Column("sender", sa.String(255)),
    # The `workflow_id` of the one run that a link's signal is for.
    sa.Column("only_for_run", sa.String(501)),
    sa.Index("ix_workflow_delays_notices_sent", "key", "created_at"),
)

links = _table(
    "workflow_delays_links",
    sa.Column("token_hash", sa.String(64), nullable=False),
    sa.Column("dag_id", sa.String(250), nullable=False),
    sa.Column("run_id", sa.String(250), nullable=False),
    sa.Column("delay_key", _KEY, key="key", nullable=False),
    sa.Column("signal_data", _LONG_TEXT, nullable=False),
    sa.Column("sender", sa.String(255)),
    sa.Column("label", sa.String(255), nullable=False),
    sa.Column("ends_at", Instant, nullable=False),
    sa.Column("used_at", Instant),
    sa.UniqueConstraint("token_hash", name="unique_workflow_delays_link"),
    sa.Index("ix_workflow_delays_links_key", "key"),
)

holds = _table(
    "workflow_delays_holds",
    *_coverage_and_actor(),
    sa.Column("ends_at", Instant, nullable=False),
    sa.Column("released_by", sa.Text),
    # Set once it has ended and all its rows are back in their queues.
    sa.Column("emptied_at", Instant),
    sa.Column("delay_key", _KEY, key="key"),
    sa.Column("stop_clock", sa.Boolean, nullable=False, server_default="0"),
    # Set once it has ended and the deadlines of all the clocks that it stopped have moved.
    sa.Column("clocks_restarted", sa.Boolean, nullable=False, server_default="0"),
    sa.Index("ix_workflow_delays_holds_end", "ends_at"),
    sa.Index("ix_workflow_delays_holds_emptied", "emptied_at", "ends_at"),
)

throttles = _table(
    "workflow_delays_throttles",
    sa.Column("name", _KEY, nullable=False),
    sa.Column("rate", Json(Rate), nullable=False),
    # When the keeper next puts rows back into their queues. Empty while none is set aside.
    sa.Column("next_turn_at", Instant),
    sa.UniqueConstraint("name", name="unique_workflow_delays_throttle"),
    sa.Index("ix_workflow_delays_throttles_turn", "next_turn_at"),
)

# Why the due runs of a target cannot start. The cause is empty once they can.
obstacles = _table(
    "workflow_delays_obstacles",
    sa.Column("target_dag_id", sa.String(250), nullable=False),
    sa.Column("cause", sa.String(8)),
    sa.Column("reason", sa.Text),
    sa.Column("since", Instant, nullable=False),
    sa.UniqueConstraint("target_dag_id", name="unique_workflow_delays_obstacle"),
)

locks = _table(
    "workflow_delays_locks",
    sa.Column("name", sa.String(600), nullable=False),
    sa.Column("holder", sa.String(300)),
    sa.Column("ends_at", Instant),
    sa.UniqueConstraint("name", name="unique_workflow_delays_lock"),
)


def revision_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(
        sa.select(sa.column("version_num", sa.String)).select_from(sa.table(VERSION_TABLE))
    )

"""The tables. A new ledger is made from these, and a test holds the migrations to them."""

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
        # The same text as SQLAlchemy's own, several times as fast.
        if dialect.name == "sqlite":
            return lambda value: value and datetime.isoformat(value.astimezone(UTC), " ", "microseconds")[:26]
        return super().bind_processor(dialect)

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], datetime | None]:
        # Not process_result_value, which takes several calls for each of a row's many times.
        if dialect.name == "sqlite":
            return lambda text: text and datetime.fromisoformat(f"{text}+00:00")
        if dialect.name == "mysql":
            return lambda value: value and value.replace(tzinfo=UTC)
        return lambda value: value and value.astimezone(UTC)


class Json(sa.TypeDecorator[Stored]):
    """A value of ``options``, as text."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, model: type[Stored]) -> None:
        super().__init__()
        self.model = model

    def process_bind_param(self, value: Stored | None, dialect: sa.Dialect) -> str | None:
        return value.dump() if value else None

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Stored | None]:
        # Rows that were written together share their values.
        return lru_cache(256)(lambda text: text and self.model.model_validate_json(text))


_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
# Postgres would sort keys by a language's rules, under which a prefix is no range of the index.
_KEY = sa.String(255).with_variant(sa.String(255, collation="C"), "postgresql")
_BY_DEADLINE = ("status", "scheduled_at", "id")
# Airflow's ids differ by letter case.
_MYSQL: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}

# The run of this delayed run may exist in Airflow.
HAS_A_RUN = sa.text("(executed_at IS NOT NULL OR lease_until IS NOT NULL)")

metadata = sa.MetaData()


def _table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    # With AUTOINCREMENT, an id that was purged never comes back as another row's.
    key = sa.Column("id", _ID, primary_key=True)
    return sa.Table(name, metadata, key, *parts, sqlite_autoincrement=True, **_MYSQL)


def _sparse_index(name: str, *columns: str) -> sa.Index:
    is_set = sa.text(f"{columns[0]} IS NOT NULL")
    return sa.Index(f"ix_workflow_delays_{name}", *columns, postgresql_where=is_set, sqlite_where=is_set)


def _check(name: str, rule: str) -> sa.CheckConstraint:
    return sa.CheckConstraint(rule, name=f"ck_workflow_delays_{name}")


delays = _table(
    "workflow_delays",
    sa.Column("kind", sa.String(5), nullable=False),
    # These two fill the 768 characters that MySQL can index.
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
    # Set from a change until the owner's task has seen it. It is polled, so no change can slip by.
    sa.Column("unseen_since", Instant),
    # A hold that is older than a "Resume now" does not apply, and nor does a throttle.
    sa.Column("resumed_at", Instant),
    # What keeps this due row, or its work, waiting: a hold's id, -1 for its throttle, or -2 for its window.
    sa.Column("set_aside_by", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("throttle", _KEY),
    # When the keeper next looks whether it has expired or, once it has fired, whether its work has started.
    sa.Column("review_at", Instant),
    # When a row that was set aside should next ask: to fire, or through its next task to start.
    sa.Column("expected_at", Instant),
    # Up to when its stopped clocks have been counted. Empty if it waits for a stated time, and has no clock.
    sa.Column("clock_since", Instant),
    # For pauses alone. `signalled_at` is set by the last signal that the pause needs.
    sa.Column("signals_received", sa.Integer, nullable=False, server_default="0"),
    sa.Column("signalled_at", Instant),
    # For delayed runs alone.
    sa.Column("target_dag_id", sa.String(250)),
    sa.Column("token", sa.String(32)),
    sa.Column("lease_until", Instant),
    # The time that it was scheduled for by key. Empty in an operator's rows, and in withdrawn ones.
    sa.Column("stated_at", Instant),
    sa.UniqueConstraint("workflow_id", "delay_node_id", name="unique_workflow_delay"),
    _check("status", "status IN ('waiting', 'executed', 'error', 'cancelled')"),
    _check("closed", "(status = 'waiting') = (closed_at IS NULL)"),
    _check("executed", "status <> 'executed' OR executed_at IS NOT NULL"),
    _check("kind", "kind = CASE WHEN target_dag_id IS NULL THEN 'pause' ELSE 'run' END"),
    _check("token", "(token IS NULL) = (target_dag_id IS NULL)"),
    _check("lease", "lease_until IS NULL OR (status = 'waiting' AND token IS NOT NULL)"),
    # Up to the id, each of these four gives an order. The rest lets a filter pass over rows unread.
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
    # The waiting rows of a key, without its past.
    sa.Index(
        "ix_workflow_delays_waiting_key",
        *("key", "closed_at"),
        postgresql_where=sa.text("closed_at IS NULL"),
        sqlite_where=sa.text("closed_at IS NULL"),
    ),
    _sparse_index("by_throttle", "throttle", *_BY_DEADLINE, "set_aside_by", "target_dag_id"),
    # A queue for each target and one for pauses, so that rows which cannot fire are in nobody's way.
    sa.Index(
        "ix_workflow_delays_queue",
        *("status", "set_aside_by", "target_dag_id", "scheduled_at", "id", "client_id", "dag_id"),
    ),
    sa.Index("ix_workflow_delays_run", "run_id"),
    _sparse_index("marked", "unseen_since"),
    _sparse_index("lease", "lease_until"),
    _sparse_index("review", "review_at"),
    # For the start check. It leaves out the rows that only wait, so scheduling a million does not pay for it.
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
    # Empty: for good.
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
    sa.Column("stop_clock", sa.Boolean, nullable=False, server_default=sa.false()),
    # Set once it has ended and the deadlines of all the clocks that it stopped have moved.
    sa.Column("clocks_restarted", sa.Boolean, nullable=False, server_default=sa.false()),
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

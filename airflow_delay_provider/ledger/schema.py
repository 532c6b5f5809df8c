"""The tables as the code uses them. A test holds the migrations to this."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

VERSION_TABLE = "workflow_delays_version"
REVISION = "0002"
# Unused, but still in the table: a 0.1.0 worker reads them until a rolling restart reaches it.
RETIRED_COLUMNS = ("backfill_at",)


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

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], datetime | None]:
        # Not process_result_value, which takes several calls for each of a row's many times.
        if dialect.name == "sqlite":
            return lambda text: text and datetime.fromisoformat(f"{text}+00:00")
        if dialect.name == "mysql":
            return lambda value: value and value.replace(tzinfo=UTC)
        return lambda value: value and value.astimezone(UTC)


_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
# Postgres would sort keys by a language's rules, under which a prefix is no range of the index.
_KEY = sa.String(255).with_variant(sa.String(255, collation="C"), "postgresql")
_BY_DEADLINE = ("status", "scheduled_at", "id")

metadata = sa.MetaData()


def _table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(name, metadata, sa.Column("id", _ID, primary_key=True), *parts)


delays = _table(
    "workflow_delays",
    # These two fill the 768 characters that MySQL can index.
    sa.Column("workflow_id", sa.String(501), nullable=False),
    sa.Column("delay_node_id", sa.String(267), nullable=False),
    sa.Column("client_id", sa.BigInteger, nullable=False),
    sa.Column("next_module", sa.String(255), nullable=False),
    sa.Column("continuation_data", _LONG_TEXT, nullable=False),
    sa.Column("status", sa.String(9), nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("scheduled_at", Instant, nullable=False),
    sa.Column("executed_at", Instant),
    sa.Column("closed_at", Instant),
    sa.Column("error_message", sa.Text),
    sa.Column("dag_id", sa.String(250), nullable=False),
    sa.Column("run_id", sa.String(250), nullable=False),
    sa.Column("task_id", sa.String(250), nullable=False),
    sa.Column("map_index", sa.Integer, nullable=False),
    sa.Column("team", sa.String(50)),
    sa.Column("delay_key", _KEY, key="key"),
    sa.Column("delay_amount", sa.Double, nullable=False),
    sa.Column("delay_unit", sa.String(7), nullable=False),
    sa.Column("time_window", sa.Text),
    # The try that owns the row. `tries` tells a retry from a clear by these seven.
    sa.Column("ti_id", sa.String(36), nullable=False),
    sa.Column("try_number", sa.Integer, nullable=False),
    sa.Column("max_tries", sa.Integer, nullable=False),
    sa.Column("clear_number", sa.Integer, nullable=False, server_default="0"),
    sa.Column("run_after", Instant, nullable=False),
    sa.Column("run_started_at", Instant),
    sa.Column("task_ended_at", Instant),
    # Set from a change until the task has followed it. It is polled, so no change can slip by.
    sa.Column("changed_at", Instant),
    # Cancels and signals that were sent after this reach the row. Empty in rows from 0.1.0.
    sa.Column("triggered_at", Instant),
    sa.Column("notice_id", sa.BigInteger),
    # A hold that is older than a "Resume now" does not apply.
    sa.Column("resumed_at", Instant),
    # The hold that took this due row out of its queue, or 0.
    sa.Column("hold_id", sa.BigInteger, nullable=False, server_default="0"),
    # For pauses alone.
    sa.Column("on_signal", sa.String(255)),
    sa.Column("signalled_at", Instant),
    sa.Column("signal_data", _LONG_TEXT),
    # For delayed runs alone.
    sa.Column("target_dag_id", sa.String(250)),
    sa.Column("token", sa.String(32)),
    sa.Column("lease_until", Instant),
    sa.Column("failing_since", Instant),
    # Why the row is to be cancelled, should the run that is being started not come to exist.
    sa.Column("superseded", sa.Text),
    # The time that `series` was last asked for. Empty in an operator's rows, and in withdrawn ones.
    sa.Column("requested_at", Instant),
    sa.UniqueConstraint("workflow_id", "delay_node_id", name="unique_workflow_delay"),
    # Up to the id, each of these four gives an order. The rest lets a filter pass over rows unread.
    sa.Index(
        "ix_workflow_delays_by_status", *_BY_DEADLINE, "client_id", "dag_id", "target_dag_id", "resumed_at"
    ),
    sa.Index("ix_workflow_delays_by_dag", "dag_id", *_BY_DEADLINE, "client_id"),
    sa.Index("ix_workflow_delays_by_key", "key", *_BY_DEADLINE, "client_id"),
    # A queue for each target and one for pauses, so that rows which cannot fire are in nobody's way.
    sa.Index(
        "ix_workflow_delays_queue",
        "status",
        "hold_id",
        "target_dag_id",
        "scheduled_at",
        "id",
        "client_id",
        "dag_id",
    ),
    sa.Index("ix_workflow_delays_marked", "changed_at"),
    sa.Index("ix_workflow_delays_lease", "lease_until"),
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
    sa.Column("request_id", sa.String(64)),
    sa.Index("ix_workflow_delays_history_delay", "delay_id"),
)


def _reach_and_sender() -> list[sa.Column[Any]]:
    return [
        sa.Column("dag_id", sa.String(250)),
        sa.Column("client_id", sa.BigInteger),
        # The sender's rights, as JSON. Empty: all.
        sa.Column("scope", _LONG_TEXT),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("created_at", Instant, nullable=False),
    ]


# Cancels and signals by key, kept for the delays that are armed later.
notices = _table(
    "workflow_delays_notices",
    sa.Column("action", sa.String(16), nullable=False),
    sa.Column("delay_key", _KEY, key="key", nullable=False),
    *_reach_and_sender(),
    sa.Column("workflow_id", sa.String(501)),
    sa.Column("signal_data", _LONG_TEXT),
    sa.Index("ix_workflow_delays_notices_key", "key"),
)

holds = _table(
    "workflow_delays_holds",
    sa.Column("key_prefix", _KEY),
    *_reach_and_sender(),
    sa.Column("ends_at", Instant, nullable=False),
    sa.Column("released_by", sa.Text),
    sa.Index("ix_workflow_delays_holds_end", "ends_at"),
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

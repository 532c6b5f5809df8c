"""The one definition of the tables. The migrations and ``sql/`` follow it."""

from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from airflow_delay_provider.ledger.model import Status

VERSION_TABLE = "workflow_delays_version"
REVISION = "0001"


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

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
_STATUS = sa.Enum(
    *(status.value for status in Status), name="status", native_enum=False, create_constraint=True
)

metadata = sa.MetaData(naming_convention={"ck": "ck_%(table_name)s_%(constraint_name)s"})


def _table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        sa.Column("id", _ID, primary_key=True),
        *parts,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        # Airflow's ids differ by letter case.
        mysql_collate="utf8mb4_bin",
        # An id that was purged never comes back as another delay's.
        sqlite_autoincrement=True,
    )


delays = _table(
    "workflow_delays",
    # These two fill the 768 characters that MySQL can index.
    sa.Column("workflow_id", sa.String(501), nullable=False),
    sa.Column("delay_node_id", sa.String(267), nullable=False),
    sa.Column("client_id", sa.BigInteger, nullable=False),
    sa.Column("next_module", sa.String(255), nullable=False),
    sa.Column("continuation_data", _LONG_TEXT, nullable=False),
    sa.Column("status", _STATUS, nullable=False, server_default="waiting"),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("scheduled_at", Instant, nullable=False),
    sa.Column("executed_at", Instant),
    sa.Column("closed_at", Instant),
    sa.Column("error_message", sa.Text),
    sa.Column("dag_id", sa.String(250), nullable=False),
    sa.Column("run_id", sa.String(250), nullable=False),
    sa.Column("task_id", sa.String(250), nullable=False),
    sa.Column("map_index", sa.Integer, nullable=False),
    sa.Column("delay_key", sa.String(255), key="key"),
    sa.Column("delay_amount", sa.Double, nullable=False),
    sa.Column("delay_unit", sa.String(7), nullable=False),
    sa.Column("time_window", sa.Text),
    # The try that owns the row. These five tell a retry from a clear or a re-created run.
    sa.Column("ti_id", sa.String(36), nullable=False),
    sa.Column("try_number", sa.Integer, nullable=False),
    sa.Column("max_tries", sa.Integer, nullable=False),
    sa.Column("run_after", Instant, nullable=False),
    sa.Column("run_started_at", Instant),
    # Set from a change until the waiting task has seen it. Watchers poll this, so no change can slip by.
    sa.Column("changed_at", Instant),
    # The monitor's stamp: the coming clear is a backfill, and does not arm again.
    sa.Column("backfill_at", Instant),
    # The rest is for delayed runs alone.
    sa.Column("target_dag_id", sa.String(250)),
    sa.Column("token", sa.String(32)),
    sa.Column("lease_until", Instant),
    sa.Column("failing_since", Instant),
    sa.UniqueConstraint("workflow_id", "delay_node_id", name="unique_workflow_delay"),
    # With the id third, a page needs no sort. The last two let filters pass over rows without reading them.
    sa.Index("ix_workflow_delays_due", "status", "scheduled_at", "id", "target_dag_id", "client_id"),
    sa.Index("ix_workflow_delays_dag", "dag_id", "status", "scheduled_at"),
    sa.Index("ix_workflow_delays_key", "key"),
    sa.Index("ix_workflow_delays_changed", "changed_at"),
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
    sa.Index("ix_workflow_delays_history_delay", "delay_id"),
)

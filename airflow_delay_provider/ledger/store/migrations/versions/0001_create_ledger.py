"""Create the tables as release 0.1.0 had them. A released migration never changes."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_INSTANT = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql")


def _create(name: str, *parts: sa.schema.SchemaItem) -> None:
    table = sa.Table(
        name,
        sa.MetaData(),
        sa.Column("id", _ID, primary_key=True),
        *parts,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
        sqlite_autoincrement=True,
    )
    # MySQL cannot roll DDL back, so a run that was cut short leaves parts for the next to skip.
    is_live = not op.get_context().as_sql
    if not (is_live and sa.inspect(op.get_bind()).has_table(name)):
        op.execute(sa.schema.CreateTable(table))
    for index in sorted(table.indexes, key=lambda index: str(index.name)):
        index.create(op.get_bind(), checkfirst=is_live)


def upgrade() -> None:
    _create(
        "workflow_delays",
        sa.Column("workflow_id", sa.String(501), nullable=False),
        sa.Column("delay_node_id", sa.String(267), nullable=False),
        sa.Column("client_id", sa.BigInteger, nullable=False),
        sa.Column("next_module", sa.String(255), nullable=False),
        sa.Column("continuation_data", sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql"), nullable=False),
        sa.Column("status", sa.String(9), nullable=False, server_default="waiting"),
        sa.Column("created_at", _INSTANT, nullable=False),
        sa.Column("scheduled_at", _INSTANT, nullable=False),
        sa.Column("executed_at", _INSTANT),
        sa.Column("closed_at", _INSTANT),
        sa.Column("error_message", sa.Text),
        sa.Column("dag_id", sa.String(250), nullable=False),
        sa.Column("run_id", sa.String(250), nullable=False),
        sa.Column("task_id", sa.String(250), nullable=False),
        sa.Column("map_index", sa.Integer, nullable=False),
        sa.Column("delay_key", sa.String(255)),
        sa.Column("delay_amount", sa.Double, nullable=False),
        sa.Column("delay_unit", sa.String(7), nullable=False),
        sa.Column("time_window", sa.Text),
        sa.Column("ti_id", sa.String(36), nullable=False),
        sa.Column("try_number", sa.Integer, nullable=False),
        sa.Column("max_tries", sa.Integer, nullable=False),
        sa.Column("run_after", _INSTANT, nullable=False),
        sa.Column("run_started_at", _INSTANT),
        sa.Column("changed_at", _INSTANT),
        sa.Column("backfill_at", _INSTANT),
        sa.Column("target_dag_id", sa.String(250)),
        sa.Column("token", sa.String(32)),
        sa.Column("lease_until", _INSTANT),
        sa.Column("failing_since", _INSTANT),
        sa.UniqueConstraint("workflow_id", "delay_node_id", name="unique_workflow_delay"),
        sa.CheckConstraint(
            "status IN ('waiting', 'executed', 'error', 'cancelled')", name="ck_workflow_delays_status"
        ),
        sa.Index("ix_workflow_delays_due", "status", "scheduled_at", "id", "target_dag_id", "client_id"),
        sa.Index("ix_workflow_delays_dag", "dag_id", "status", "scheduled_at"),
        sa.Index("ix_workflow_delays_key", "delay_key"),
        sa.Index("ix_workflow_delays_changed", "changed_at"),
    )
    _create(
        "workflow_delays_history",
        sa.Column("delay_id", sa.BigInteger, nullable=False),
        sa.Column("action", sa.String(16), nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("happened_at", _INSTANT, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("old_scheduled_at", _INSTANT),
        sa.Column("new_scheduled_at", _INSTANT),
        sa.Index("ix_workflow_delays_history_delay", "delay_id"),
    )

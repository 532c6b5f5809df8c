"""Add what the keeper, remembered cancels, signals and holds need. A released migration never changes."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0002"
down_revision = "0001"

_INSTANT = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql")
_LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
_KEY = sa.String(255).with_variant(sa.String(255, collation="C"), "postgresql")
_CHECKS = {
    "closed": "(status = 'waiting') = (closed_at IS NULL)",
    "executed": "status <> 'executed' OR executed_at IS NOT NULL",
    "token": "(token IS NULL) = (target_dag_id IS NULL)",
    "lease": "lease_until IS NULL OR (status = 'waiting' AND token IS NOT NULL)",
    "signal": "(signalled_at IS NULL) = (signal_data IS NULL)",
}
_INDEXES = {
    "by_status": "status scheduled_at id client_id dag_id target_dag_id resumed_at",
    "by_dag": "dag_id status scheduled_at id client_id",
    "by_key": "delay_key status scheduled_at id client_id",
    "queue": "status hold_id target_dag_id scheduled_at id client_id dag_id",
}


def _is_live() -> bool:
    # MySQL cannot roll DDL back, so a run that was cut short leaves parts for the next to skip.
    return not op.get_context().as_sql


def _create(name: str, *parts: sa.schema.SchemaItem) -> None:
    table = sa.Table(
        name,
        sa.MetaData(),
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        *parts,
        mysql_engine="InnoDB",
        mysql_charset="utf8mb4",
        # Airflow's ids differ by letter case.
        mysql_collate="utf8mb4_bin",
        # An id that was purged never comes back as another row's.
        sqlite_autoincrement=True,
    )
    if not (_is_live() and sa.inspect(op.get_bind()).has_table(name)):
        op.execute(sa.schema.CreateTable(table))


def _index(table: str, name: str, *columns: str, **options: Any) -> None:
    if not (_is_live() and sa.inspect(op.get_bind()).has_index(table, name)):
        op.create_index(name, table, list(columns), **options)


def _extend(table: str, *columns: sa.Column[Any], checks: dict[str, str]) -> None:
    if _is_live() and columns[0].name in {c["name"] for c in sa.inspect(op.get_bind()).get_columns(table)}:
        return
    dialect = op.get_context().dialect
    added = [f"ADD COLUMN {sa.schema.CreateColumn(column).compile(dialect=dialect)}" for column in columns]
    constraints = [f"CONSTRAINT ck_{table}_{name} CHECK ({rule})" for name, rule in checks.items()]
    if dialect.name == "sqlite":
        # SQLite adds a constraint only as a part of a new column.
        added[-1] = "\n    ".join([added[-1], *constraints])
        for clause in added:
            op.execute(f"ALTER TABLE {table} {clause}")
    else:
        # One statement, which MySQL does whole or not at all, and for which it copies the table once.
        clauses = ",\n    ".join([*added, *(f"ADD {constraint}" for constraint in constraints)])
        op.execute(f"ALTER TABLE {table}\n    {clauses}")


def _reach_and_sender() -> list[sa.Column[Any]]:
    return [
        sa.Column("dag_id", sa.String(250)),
        sa.Column("client_id", sa.BigInteger),
        sa.Column("scope", _LONG_TEXT),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("created_at", _INSTANT, nullable=False),
    ]


def upgrade() -> None:
    # First, so that no step below has to keep them up.
    for name in ("due", "dag", "key", "changed"):
        if not _is_live() or sa.inspect(op.get_bind()).has_index(
            "workflow_delays", f"ix_workflow_delays_{name}"
        ):
            op.drop_index(f"ix_workflow_delays_{name}", "workflow_delays")
    _extend(
        "workflow_delays",
        sa.Column("team", sa.String(50)),
        sa.Column("clear_number", sa.Integer, nullable=False, server_default="0"),
        sa.Column("task_ended_at", _INSTANT),
        sa.Column("triggered_at", _INSTANT),
        sa.Column("notice_id", sa.BigInteger),
        sa.Column("resumed_at", _INSTANT),
        sa.Column("hold_id", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("on_signal", sa.String(255)),
        sa.Column("signalled_at", _INSTANT),
        sa.Column("signal_data", _LONG_TEXT),
        sa.Column("superseded", sa.Text),
        sa.Column("requested_at", _INSTANT),
        checks=_CHECKS,
    )
    _extend(
        "workflow_delays_history",
        sa.Column("target_dag_id", sa.String(250)),
        sa.Column("target_run_id", sa.String(250)),
        sa.Column("request_id", sa.String(64)),
        checks={},
    )
    if op.get_context().dialect.name == "postgresql":
        op.alter_column("workflow_delays", "delay_key", type_=sa.String(255, collation="C"))

    # Rows from schedule_runs, whose node ids alone have a slash or a hash, learn what was asked for.
    op.execute(
        """UPDATE workflow_delays SET requested_at = COALESCE((
    SELECT new_scheduled_at FROM workflow_delays_history
    WHERE delay_id = workflow_delays.id AND action IN ('armed', 'replaced') ORDER BY id DESC LIMIT 1
), scheduled_at)
WHERE target_dag_id IS NOT NULL AND triggered_at IS NULL
    AND REPLACE(REPLACE(delay_node_id, '/', ''), '#', '') <> delay_node_id"""
    )
    # The dispatcher's leases end, so that the keeper looks at once whether their runs exist.
    op.execute(
        "UPDATE workflow_delays SET lease_until = scheduled_at\n"
        "WHERE lease_until IS NOT NULL AND triggered_at IS NULL"
    )

    for name, columns in _INDEXES.items():
        _index("workflow_delays", f"ix_workflow_delays_{name}", *columns.split())
    for name, column in [("marked", "changed_at"), ("lease", "lease_until")]:
        is_set = sa.text(f"{column} IS NOT NULL")
        _index(
            "workflow_delays",
            f"ix_workflow_delays_{name}",
            column,
            postgresql_where=is_set,
            sqlite_where=is_set,
        )

    _create(
        "workflow_delays_notices",
        sa.Column("action", sa.String(16), nullable=False),
        sa.Column("delay_key", _KEY, nullable=False),
        *_reach_and_sender(),
        sa.Column("workflow_id", sa.String(501)),
        sa.Column("signal_data", _LONG_TEXT),
    )
    _index("workflow_delays_notices", "ix_workflow_delays_notices_key", "delay_key")
    _create(
        "workflow_delays_holds",
        sa.Column("key_prefix", _KEY),
        *_reach_and_sender(),
        sa.Column("ends_at", _INSTANT, nullable=False),
        sa.Column("released_by", sa.Text),
    )
    _index("workflow_delays_holds", "ix_workflow_delays_holds_end", "ends_at")
    _create(
        "workflow_delays_locks",
        sa.Column("name", sa.String(600), nullable=False),
        sa.Column("holder", sa.String(300)),
        sa.Column("ends_at", _INSTANT),
        sa.UniqueConstraint("name", name="unique_workflow_delays_lock"),
    )

"""Give each delay a kind, an owner and options, and turn what stood for "done" into receipts.

A released migration never changes. MySQL cannot roll DDL back, so each step skips or redoes what is there.
Indexes, and tables that begin empty, are left to ``migrate``, which makes whatever the ledger lacks.
"""

import json
import unicodedata
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0003"
down_revision = "0002"

_DELAYS = "workflow_delays"
_INSTANT = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql")
_LONG_TEXT = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
_KEY = sa.String(255).with_variant(sa.String(255, collation="C"), "postgresql")
_MYSQL: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}
_RENAMED = {"changed_at": "unseen_since", "hold_id": "set_aside_by", "requested_at": "stated_at"}
_DROPPED = [
    "delay_amount",
    "delay_unit",
    "time_window",
    "ti_id",
    "try_number",
    "max_tries",
    "clear_number",
    "run_after",
    "run_started_at",
    "triggered_at",
    "backfill_at",
    "notice_id",
    "on_signal",
    "signal_data",
    "failing_since",
    "superseded",
]
_KIND = "CASE WHEN target_dag_id IS NULL THEN 'pause' ELSE 'run' END"
_CHECKS = {
    "status": "status IN ('waiting', 'executed', 'error', 'cancelled')",
    "closed": "(status = 'waiting') = (closed_at IS NULL)",
    "executed": "status <> 'executed' OR executed_at IS NOT NULL",
    "kind": f"kind = {_KIND}",
    "token": "(token IS NULL) = (target_dag_id IS NULL)",
    "lease": "lease_until IS NULL OR (status = 'waiting' AND token IS NOT NULL)",
}


def _dialect() -> str:
    return op.get_bind().dialect.name


def _read(query: str) -> list[Any]:
    return list(op.get_bind().execute(sa.text(query)))


def _names(table: str) -> list[str]:
    return [column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)]


def _digest(*parts: object) -> str:
    return sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def _moment(value: Any) -> datetime:
    moment = datetime.fromisoformat(str(value))
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _fresh(name: str, *columns: sa.Column[Any], **options: Any) -> sa.Table:
    op.execute(f"DROP TABLE IF EXISTS {name}")
    return op.create_table(name, *columns, **_MYSQL, **options)


def _write_receipts() -> None:
    receipts = _fresh(
        "workflow_delays_receipts",
        sa.Column("name", sa.String(32), primary_key=True),
        sa.Column("part", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("answer", _LONG_TEXT, nullable=False),
        sa.Column("kept_until", _INSTANT),
        sqlite_with_rowid=False,
    )
    found: dict[tuple[str, int], tuple[Any, datetime | None]] = {}
    used = "SELECT notice_id, workflow_id, id FROM workflow_delays WHERE notice_id IS NOT NULL"
    for notice_id, workflow_id, delay_id in _read(f"{used} AND signalled_at IS NOT NULL"):
        found[_digest("signal", notice_id), int(_digest(workflow_id)[:15], 16)] = delay_id, None
    # A purge kept only the latest time that it had deleted, for each caller and client or for one key.
    for name, latest in _read("SELECT name, ends_at FROM workflow_delays_locks WHERE ends_at IS NOT NULL"):
        if name.startswith("purged/"):
            part = (_moment(latest) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
            found[_digest(name), part] = "executed", None
    moved, in_a_month = defaultdict(list), datetime.now(UTC).replace(tzinfo=None) + timedelta(days=31)
    lines = "workflow_delays_history h JOIN workflow_delays d ON d.id = h.delay_id"
    for request_id, team, delay_id in _read(
        f"SELECT request_id, team, d.id FROM {lines} WHERE request_id IS NOT NULL"
    ):
        for caller in {"", team or ""}:
            moved[_digest("reschedule", caller, request_id)].append(delay_id)
    for name, ids in moved.items():
        found[name, 0] = {}, in_a_month
        found[name, 1] = {"through": 0, "last": 0, "changed": ids, "missed": {}, "pending": []}, in_a_month
    rows = [
        {"name": name, "part": part, "answer": json.dumps(answer), "kept_until": kept_until}
        for (name, part), (answer, kept_until) in found.items()
    ]
    op.bulk_insert(receipts, rows)


def _write_items() -> None:
    _fresh(
        "workflow_delays_items",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("list_name", sa.String(32), nullable=False),
        sa.Column("sent_at", _INSTANT, nullable=False),
        sa.Column("item_data", _LONG_TEXT, nullable=False),
        sqlite_autoincrement=True,
    )
    name = "CONCAT('signals/', id)" if _dialect() == "mysql" else "'signals/' || id"
    op.execute(
        "INSERT INTO workflow_delays_items (list_name, sent_at, item_data) "
        f"SELECT {name}, signalled_at, signal_data FROM workflow_delays WHERE signal_data IS NOT NULL"
    )


def _write_obstacles() -> None:
    _fresh(
        "workflow_delays_obstacles",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("target_dag_id", sa.String(250), nullable=False),
        sa.Column("cause", sa.String(8)),
        sa.Column("reason", sa.Text),
        sa.Column("since", _INSTANT, nullable=False),
        sa.UniqueConstraint("target_dag_id", name="unique_workflow_delays_obstacle"),  # type: ignore[arg-type]
        sqlite_autoincrement=True,
    )
    op.execute(
        "INSERT INTO workflow_delays_obstacles (target_dag_id, cause, reason, since) "
        "SELECT target_dag_id, 'broken', MAX(error_message), MIN(failing_since) FROM workflow_delays "
        "WHERE status = 'waiting' AND failing_since IS NOT NULL GROUP BY target_dag_id"
    )


def _compose_accents(table: str, column: str) -> None:
    """Keys are compared in Unicode's composed form from now on."""
    is_not_ascii = {
        "sqlite": f"LENGTH(CAST({column} AS BLOB)) > LENGTH({column})",
        "postgresql": f"OCTET_LENGTH({column}) > LENGTH({column})",
        "mysql": f"LENGTH({column}) > CHAR_LENGTH({column})",
    }[_dialect()]
    stored = _read(f"SELECT id, {column} FROM {table} WHERE {is_not_ascii}")
    composed = ((row_id, text, unicodedata.normalize("NFC", text)) for row_id, text in stored)
    if changes := [
        {"id": row_id, "new": new} for row_id, text, new in composed if new != text and len(new) <= 255
    ]:
        op.get_bind().execute(sa.text(f"UPDATE {table} SET {column} = :new WHERE id = :id"), changes)


def _json(**fields: str) -> str:
    pairs = ", ".join(f"'{name}', {value}" for name, value in fields.items())
    return (
        f"CAST(json_build_object({pairs}) AS text)" if _dialect() == "postgresql" else f"json_object({pairs})"
    )


def _conversions() -> dict[str, str]:
    """Return the SQL for each column that is new or changes."""
    in_utc = {"postgresql": "{}", "mysql": "CONCAT({}, 'Z')", "sqlite": "{} || 'Z'"}[_dialect()].format
    owner = _json(
        **{name: name for name in ("ti_id", "try_number", "max_tries", "clear_number")},
        run_after=in_utc("run_after"),
        run_started_at=in_utc("run_started_at"),
        # Release 0.1.0 left it empty.
        triggered_at=in_utc("COALESCE(triggered_at, run_after)"),
    )
    asked_by = (
        "SELECT actor FROM workflow_delays_history WHERE delay_id = workflow_delays.id "
        "AND action IN ('armed', 'replaced') ORDER BY id DESC LIMIT 1"
    )
    # SQLite would write only 15 digits.
    amount = "json(printf('%!.17g', delay_amount))" if _dialect() == "sqlite" else "delay_amount"
    shared = {"delay_amount": amount, "delay_unit": "delay_unit"}
    of_task = _json(**shared, time_window="time_window", on_signal="on_signal")
    of_nobody = _json(**shared, asked_by=f"({asked_by})", asked_at=in_utc("run_after"))
    superseded = _json(actor="'keeper'", reason="superseded", supersedes="1")
    return {
        "kind": _KIND,
        "owner": f"CASE WHEN ti_id <> '' THEN {owner} END",
        "options": f"CASE WHEN ti_id <> '' THEN {of_task} ELSE {of_nobody} END",
        "throttle": "NULL",
        "review_at": "CASE WHEN status = 'executed' AND unseen_since IS NOT NULL THEN executed_at END",
        "late_cancel": f"CASE WHEN superseded IS NOT NULL THEN {superseded} END",
        "signals_received": "CASE WHEN signalled_at IS NULL THEN 0 ELSE 1 END",
        # Why a delayed run waits is now said once, for its target.
        "error_message": "CASE WHEN status IN ('error', 'cancelled') THEN error_message END",
    }


def _new_columns() -> list[sa.Column[Any]]:
    return [
        sa.Column("kind", sa.String(5)),
        sa.Column("owner", sa.Text),
        sa.Column("options", sa.Text),
        sa.Column("throttle", _KEY),
        sa.Column("review_at", _INSTANT),
        sa.Column("late_cancel", sa.Text),
        sa.Column("signals_received", sa.Integer, nullable=False, server_default="0"),
    ]


def _add(table: str, *columns: sa.Column[Any]) -> None:
    for column in columns:
        if column.name not in _names(table):
            op.add_column(table, column)


def _drop_index(table: str, name: str) -> None:
    if sa.inspect(op.get_bind()).has_index(table, name):
        op.drop_index(name, table)


def _convert_in_place() -> None:
    _add(_DELAYS, *_new_columns())
    # They would make the update several times slower. `migrate` builds them again.
    for name in ("by_status", "by_dag", "by_key", "queue") if _dialect() == "postgresql" else ():
        _drop_index(_DELAYS, f"ix_workflow_delays_{name}")
    op.execute(f"UPDATE {_DELAYS} SET {', '.join(f'{name} = {sql}' for name, sql in _conversions().items())}")
    required = {
        "postgresql": ["ALTER kind SET NOT NULL", "ALTER options SET NOT NULL"],
        "mysql": ["MODIFY kind VARCHAR(5) NOT NULL", "MODIFY options TEXT NOT NULL"],
    }[_dialect()]
    clauses = [
        "DROP CONSTRAINT ck_workflow_delays_signal",
        *(f"DROP COLUMN {name}" for name in _DROPPED),
        *required,
        f"ADD CONSTRAINT ck_workflow_delays_kind CHECK ({_CHECKS['kind']})",
    ]
    op.execute(f"ALTER TABLE {_DELAYS} {', '.join(clauses)}")


def _convert_by_copying() -> None:
    """SQLite drops no column that a constraint names, and would rewrite the table for each of the others."""
    old = sa.Table(_DELAYS, sa.MetaData(), autoload_with=op.get_bind())
    defaults = {"status": "waiting", "set_aside_by": "0"}
    kept = [
        sa.Column(
            c.name,
            c.type,
            primary_key=c.primary_key,
            nullable=c.nullable,
            server_default=defaults.get(c.name),
        )
        for c in old.columns
        if c.name not in _DROPPED
    ]
    added = _new_columns()
    for column in added:
        column.nullable = column.nullable and column.name not in ("kind", "options")
    op.create_table(
        "workflow_delays_new",
        *kept,
        *added,
        sa.UniqueConstraint("workflow_id", "delay_node_id", name="unique_workflow_delay"),
        *(sa.CheckConstraint(rule, name=f"ck_workflow_delays_{name}") for name, rule in _CHECKS.items()),
        sqlite_autoincrement=True,
    )
    values = {column.name: column.name for column in kept} | _conversions()
    source = f"SELECT {', '.join(values.values())} FROM {_DELAYS}"
    op.execute(f"INSERT INTO workflow_delays_new ({', '.join(values)}) {source}")
    # The ids of purged rows are not used again.
    op.execute("DELETE FROM sqlite_sequence WHERE name = 'workflow_delays_new'")
    op.execute(f"UPDATE sqlite_sequence SET name = 'workflow_delays_new' WHERE name = '{_DELAYS}'")
    op.drop_table(_DELAYS)
    op.rename_table("workflow_delays_new", _DELAYS)


def upgrade() -> None:
    # First, so that release 0.2.0 can write no row from here on.
    for old, new in _RENAMED.items():
        if old in _names(_DELAYS):
            op.execute(f"ALTER TABLE {_DELAYS} RENAME COLUMN {old} TO {new}")
    _write_items()
    _write_obstacles()
    if "request_id" in _names("workflow_delays_history"):
        _write_receipts()
        op.drop_column("workflow_delays_history", "request_id")
    op.execute("DELETE FROM workflow_delays_locks WHERE SUBSTR(name, 1, 7) = 'purged/'")
    _add("workflow_delays_notices", sa.Column("key_prefix", _KEY))
    _drop_index("workflow_delays_notices", "ix_workflow_delays_notices_key")
    _add("workflow_delays_holds", sa.Column("emptied_at", _INSTANT))
    for table, column in [("", "delay_key"), ("_notices", "delay_key"), ("_holds", "key_prefix")]:
        _compose_accents(_DELAYS + table, column)
    _convert_by_copying() if _dialect() == "sqlite" else _convert_in_place()

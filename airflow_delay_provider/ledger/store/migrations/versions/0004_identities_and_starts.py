"""Record starts, clocks and senders, and give each key and stated time one identity.

A released migration never changes. MySQL cannot roll DDL back, so each step skips or redoes what is there.
Indexes, and tables that begin empty, are left to ``migrate``, which makes whatever the ledger lacks.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import op
from pydantic import TypeAdapter
from sqlalchemy.dialects import mysql

revision = "0004"
down_revision = "0003"

_MICROSECOND = timedelta(microseconds=1)
_PAGE = 1000
_INSTANT = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql")
_MYSQL: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
}


def _run(statement: str, values: Any = None) -> Any:
    return op.get_bind().execute(sa.text(statement), values)


def _digest(*parts: object) -> str:
    return sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def _microseconds(stored: object) -> int:
    moment = datetime.fromisoformat(str(stored))
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)) // _MICROSECOND


class _Holder(NamedTuple):
    """What answers for a stated time. Revision 0003 could have several, of which the highest rank counts."""

    rank: int
    delay_id: int | None
    purged_as: str | None = None


_PURGED_UNFIRED, _UNFIRED, _WAITS_IN_ITS_PLACE, _WAITS, _FIRED = range(5)
_PURGED_AS_FIRED = _Holder(_FIRED, None, "executed")
# The holders of one series, by their times in microseconds.
_Times = dict[int, _Holder]


def _purged_times() -> dict[str, _Times]:
    """Read the receipts of purged times, by series. One that did not fire was stored as its complement."""
    found: dict[str, _Times] = defaultdict(dict)
    for name, part, answer in _run(
        "SELECT name, part, answer FROM workflow_delays_receipts "
        """WHERE kept_until IS NULL AND answer IN ('"executed"', '"cancelled"', '"error"')"""
    ):
        if (status := json.loads(answer)) == "executed":
            found[name][part] = _PURGED_AS_FIRED
        else:
            found[name].setdefault(~part, _Holder(_PURGED_UNFIRED, None, status))
    return found


def _pages_of_series() -> Iterator[dict[str, list[Any]]]:
    """Yield the runs by key, oldest first within their series, a page of whole keys at a time."""
    next_keys = (
        f"SELECT delay_key FROM workflow_delays WHERE delay_key > :done ORDER BY delay_key LIMIT {_PAGE}"
    )
    runs = (
        "SELECT id, dag_id, task_id, target_dag_id, client_id, delay_key, status, stated_at, lease_until, "
        "options FROM workflow_delays "
        "WHERE delay_key > :done AND delay_key <= :last AND stated_at IS NOT NULL"
    )
    done = ""
    while keys := _run(next_keys, {"done": done}).scalars().all():
        page = defaultdict(list)
        for row in sorted(_run(runs, {"done": done, "last": keys[-1]}), key=lambda row: row.id):
            caller = row.dag_id, row.task_id
            page[_digest("series", *caller, row.target_dag_id, row.client_id, row.delay_key)].append(row)
        yield page
        done = keys[-1]


def _rank(row: Any, is_its_own_time: bool) -> int:
    if row.status == "executed" or row.lease_until:
        return _FIRED
    if row.status == "waiting":
        return _WAITS if is_its_own_time else _WAITS_IN_ITS_PLACE
    return _UNFIRED


def _add_times_of(rows: Sequence[Any], times: _Times) -> None:
    """Add the time that each row was armed for, and those that "keep" declined in its favour."""
    for row in rows:
        own = _microseconds(row.stated_at)
        for time in [own, *map(_microseconds, json.loads(row.options).get("declined", ()))]:
            holder = _Holder(_rank(row, time == own), row.id)
            if time not in times or holder.rank >= times[time].rank:
                times[time] = holder


def _protect_added_runs(times: _Times) -> None:
    """Keep a list from giving one added run the data of another.

    Release 0.3.0 stored Ann's and Bob's runs of one key at 09:00 and a microsecond later. If 09:00 pointed
    to Ann's row, a list that names only Bob would update that row, and Bob would start twice. A row takes
    updates only for its own time, so 09:00 points to Bob's row, or to none if one of the runs has fired.
    """
    for first in [time for time in times if time + 1 in times and time - 1 not in times]:
        group = [times[first]]
        while first + len(group) in times:
            group.append(times[first + len(group)])
        times[first] = _PURGED_AS_FIRED if any(each.rank == _FIRED for each in group) else group[-1]


def _store_identities(table: sa.Table, times_by_series: Mapping[str, _Times]) -> None:
    rows = [
        {"digest": _digest(series, time), "delay_id": holder.delay_id, "purged_as": holder.purged_as}
        for series, times in times_by_series.items()
        for time, holder in times.items()
    ]
    for start in range(0, len(rows), _PAGE):
        page = rows[start : start + _PAGE]
        op.execute(table.delete().where(table.c.digest.in_([row["digest"] for row in page])))
        op.get_bind().execute(table.insert(), page)


def _write_identities() -> None:
    digest_type = sa.String(32).with_variant(sa.String(32, collation="C"), "postgresql")
    table = sa.Table(
        "workflow_delays_identities",
        sa.MetaData(),
        sa.Column("digest", digest_type, primary_key=True),
        sa.Column("delay_id", sa.BigInteger),
        sa.Column("purged_as", sa.String(9)),
        sqlite_with_rowid=False,
        **_MYSQL,
    )
    table.create(op.get_bind(), checkfirst=True)
    purged = _purged_times()
    for page in _pages_of_series():
        times_by_series = {series: purged.pop(series, {}) for series in page}
        for series, rows in page.items():
            _add_times_of(rows, times_by_series[series])
            # Only lists set runs apart, and only tasks send lists.
            if rows[0].task_id:
                _protect_added_runs(times_by_series[series])
        _store_identities(table, times_by_series)
    _store_identities(table, purged)
    # Those of fired times stay, because the receipts of purges at revision 0002 look just the same.
    _run(
        "DELETE FROM workflow_delays_receipts "
        """WHERE kept_until IS NULL AND answer IN ('"cancelled"', '"error"')"""
    )
    _run("DELETE FROM workflow_delays_locks WHERE SUBSTR(name, 1, 7) = 'series/'")


def _record_longest_lookback() -> None:
    stored = _run(
        "SELECT DISTINCT options FROM workflow_delays WHERE options LIKE :field", {"field": '%"lookback"%'}
    )
    read_length = TypeAdapter(timedelta).validate_python
    lengths = (read_length(json.loads(options).get("lookback", 0)) for options in stored.scalars())
    if longest := max(lengths, default=None):
        receipt = {"name": _digest("lookback"), "part": longest // _MICROSECOND}
        _run("DELETE FROM workflow_delays_receipts WHERE name = :name", receipt)
        _run(
            "INSERT INTO workflow_delays_receipts (name, part, answer) VALUES (:name, :part, 'true')", receipt
        )


def _count_items_of_digests() -> None:
    """``max_items`` counts the items that a waiting digest already has."""
    waiting = "SELECT id, options FROM workflow_delays WHERE status = 'waiting' AND options LIKE :field"
    for delay_id, stored in _run(waiting, {"field": '%"digest":%'}).all():
        options = json.loads(stored)
        counting = "SELECT COUNT(*) FROM workflow_delays_items WHERE list_name = :digest"
        options["burst"]["count"] = _run(counting, options["burst"]).scalar()
        changed = {"id": delay_id, "options": json.dumps(options, separators=(",", ":"))}
        _run("UPDATE workflow_delays SET options = :options WHERE id = :id", changed)


def _has_column(table: str, name: str) -> bool:
    return name in {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}


def _add_columns() -> None:
    key = sa.String(255).with_variant(sa.String(255, collation="C"), "postgresql")
    flags = ("stop_clock", "clocks_restarted")
    added: dict[str, list[sa.Column[Any]]] = {
        "workflow_delays": [
            sa.Column(name, _INSTANT) for name in ("started_at", "expected_at", "clock_since")
        ],
        "workflow_delays_items": [sa.Column("sender", sa.String(255))],
        "workflow_delays_notices": [
            sa.Column("sender", sa.String(255)),
            sa.Column("only_for_run", sa.String(501)),
        ],
        "workflow_delays_holds": [
            sa.Column("delay_key", key),
            *(sa.Column(name, sa.Boolean, nullable=False, server_default="0") for name in flags),
        ],
    }
    for table, columns in added.items():
        for column in columns:
            if not _has_column(table, column.name):
                op.add_column(table, column)


def _find_clocks() -> None:
    """Give a clock to each waiting delay that counts a length of time, which no earlier revision recorded.

    A deadline that was counted from the arming has the arming's fraction of a second. A stated time has not.
    """
    fraction = {
        "sqlite": "SUBSTR({}, 21)",
        "mysql": "MICROSECOND({})",
        "postgresql": "MOD(CAST(EXTRACT(MICROSECONDS FROM {}) AS integer), 1000000)",
    }[op.get_bind().dialect.name].format
    _run(
        "UPDATE workflow_delays SET clock_since = created_at "
        "WHERE status = 'waiting' AND signalled_at IS NULL AND resumed_at IS NULL "
        f"AND {fraction('created_at')} = {fraction('scheduled_at')}"
    )


def _find_business_time() -> None:
    """Mark the windows of business-time delays. Only the history of their arming has said which they are."""
    waiting = (
        "SELECT d.id, d.options FROM workflow_delays d JOIN workflow_delays_history h ON h.delay_id = d.id "
        "WHERE d.status = 'waiting' AND h.happened_at = d.created_at AND h.reason LIKE :note"
    )
    for delay_id, stored in _run(waiting, {"note": "%Only the window's open time counts%"}).all():
        options = json.loads(stored)
        # A reschedule to a stated time has taken the window away.
        if options.get("time_window"):
            window = json.loads(options["time_window"]) | {"business_time": True}
            options["time_window"] = json.dumps(window, separators=(",", ":"))
            clock = "NULL" if "time_of_day" in window else "created_at"
            changed = {"id": delay_id, "options": json.dumps(options, separators=(",", ":"))}
            _run(
                f"UPDATE workflow_delays SET options = :options, clock_since = {clock} WHERE id = :id",
                changed,
            )


def _settle_late_cancels() -> None:
    """A cancel of a fired or leased row used to wait for the keeper's verdict. Now the next tasks obey it."""
    now = datetime.now(UTC).replace(tzinfo=UTC if op.get_bind().dialect.name == "postgresql" else None)
    record = (
        "INSERT INTO workflow_delays_history "
        "(delay_id, action, actor, happened_at, reason, old_scheduled_at) "
        "SELECT id, 'cancelled', :actor, :now, :reason, scheduled_at FROM workflow_delays WHERE id = :id"
    )
    close = (
        "UPDATE workflow_delays SET status = 'cancelled', executed_at = COALESCE(executed_at, :now), "
        "closed_at = :now, review_at = :now, lease_until = NULL, error_message = :reason, "
        "late_cancel = NULL, "
        # A cancel that came from a newer request for the same key gives the stated time up.
        "stated_at = CASE WHEN :supersedes THEN NULL ELSE stated_at END WHERE id = :id"
    )
    for delay_id, stored in _run(
        "SELECT id, late_cancel FROM workflow_delays WHERE late_cancel IS NOT NULL"
    ).all():
        cancel = json.loads(stored)
        values = {"id": delay_id, "actor": cancel["actor"], "reason": cancel.get("reason")}
        values["supersedes"] = bool(cancel.get("supersedes"))
        for statement in (record, close):
            op.get_bind().execute(sa.text(statement).bindparams(sa.bindparam("now", now, _INSTANT)), values)


def upgrade() -> None:
    _add_columns()
    _find_clocks()
    _find_business_time()
    if _has_column("workflow_delays", "late_cancel"):
        _settle_late_cancels()
        op.drop_column("workflow_delays", "late_cancel")
    _write_identities()
    _record_longest_lookback()
    _count_items_of_digests()

"""What an error of the database's driver means: an outage, a lost race, or a mistake in our own SQL.

``database`` asks, because each is treated differently. An outage is waited out, a lost race is run again, and
a mistake is reported, since no wait would mend it. The drivers' classes of errors do not tell them apart: a
syntax error on SQLite and an unknown column on MySQL are an ``OperationalError``, like a lost connection.
"""

import sqlite3
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.errors import DelayError, LedgerUnavailable, StatementRefused

# Postgres's classes of SQLSTATE: not supported, cardinality, bad data, constraint, and syntax or naming.
_POSTGRES_MISTAKES = ("0A", "21", "22", "23", "42")
# Two codes within those classes are not our mistakes: a duplicate key, which another transaction has written
# first, and a right that the database user lacks.
_POSTGRES_NO_MISTAKES = ("23505", "42501")
_MYSQL_MISTAKES = {
    1048,  # NULL in a column that takes none
    1052,  # Ambiguous column
    1054,  # Unknown column
    1055,  # Column not in GROUP BY
    1064,  # Syntax
    1093,  # Table both changed and read
    1111,  # Misplaced aggregate
    1136,  # Wrong number of values
    1140,  # Aggregate without GROUP BY
    1146,  # Unknown table
    1235,  # Not supported
    1241,  # Wrong number of columns in an operand
    1242,  # Subquery with several rows
    1264,  # Number out of range
    1267,  # Collations that do not mix
    1292,  # Unreadable date or number
    1305,  # Unknown function
    1364,  # Column with no value and no default
    1366,  # Value of the wrong type
    1406,  # Text too long
    1582,  # Wrong number of arguments
    3819,  # CHECK constraint, on MySQL
    4025,  # CHECK constraint, on MariaDB
}
_SQLITE_MISTAKES = {
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_CONSTRAINT_CHECK,
    sqlite3.SQLITE_CONSTRAINT_NOTNULL,
}


def lost_a_race(error: BaseException) -> bool:
    """Tell whether a transaction may have lost to another one, through a duplicate key or a deadlock."""
    if not isinstance(error, sa.exc.DBAPIError):
        return False
    return isinstance(error, sa.exc.IntegrityError) or "deadlock" in str(error.orig).lower()


def _is_our_mistake(kind: str, error: sa.exc.DBAPIError) -> bool:
    """Tell whether our SQL is at fault. An unknown error counts as an outage, since waiting is safe."""
    cause: Any = error.orig
    if error.statement is None or error.connection_invalidated:
        return False
    if kind == "sqlite":
        code = getattr(cause, "sqlite_errorcode", None)
        is_known = code in _SQLITE_MISTAKES
    elif kind == "mysql":
        code = cause.args[0] if cause.args and isinstance(cause.args[0], int) else None
        is_known = code in _MYSQL_MISTAKES
    else:
        code = cause.diag.sqlstate
        is_known = bool(code) and code.startswith(_POSTGRES_MISTAKES) and code not in _POSTGRES_NO_MISTAKES
    # With no code, the driver has refused the statement before it was sent, as for a value it cannot bind.
    return is_known or (not code and isinstance(error, sa.exc.ProgrammingError))


def coded(kind: str, error: sa.exc.DBAPIError | sa.exc.TimeoutError) -> DelayError:
    """Return the error to raise for a failure of a ledger whose dialect is ``kind``."""
    # Only the first line, because later lines of a driver's message can quote the row.
    cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
    if isinstance(error, sa.exc.DBAPIError) and _is_our_mistake(kind, error):
        # The values travel apart from the statement, so it holds no data.
        statement = " ".join(str(error.statement).split())
        return StatementRefused(
            f"the ledger's server is up, but has refused a statement: {cause}. This is a fault in the "
            f"provider. Report it, with the server's version. The statement: {statement:.1000}"
        )
    return LedgerUnavailable(
        f"the ledger cannot be used: {cause}. Check its server and the Connection in [delay] conn_id."
    )

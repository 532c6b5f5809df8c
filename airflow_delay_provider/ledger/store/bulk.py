"""Statements about many rows, in the form that each database takes fastest.

The ledger's other modules use these for batches of thousands. SQLAlchemy's own ``in_`` and ``executemany``
cost more for each value than the database spends on it.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import repeat
from operator import is_not, itemgetter
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from airflow_delay_provider.ledger.store.stored import Stored

Rows = Sequence[Mapping[str, Any]]

# MySQL tries a CASE's branches in turn for each row, so a longer one costs more than the round trips it
# saves.
_MOST_CASES = 200
# A delay's data can have 1 MiB, and by default MariaDB refuses a statement of over 16 MiB.
_MOST_CHARACTERS = 250_000


class _Among(sa.FunctionElement[bool]):
    """The SQL of ``among``: a column, and its values as a list, as an array and as JSON.

    It carries all three because the database, which decides the form, is known only when the statement is
    compiled.
    """

    inherit_cache = True


@compiles(_Among)
def _compile_among(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, as_list, as_array, as_json = element.clauses
    form, values = {
        "mysql": ("{} IN {}", as_list),
        "postgresql": ("{} = ANY({})", as_array),
        "sqlite": ("{} IN (SELECT value FROM json_each({}))", as_json),
    }[compiler.dialect.name]
    return form.format(compiler.process(column, **options), compiler.process(values, **options))


def among(
    column: sa.ColumnElement[Any], values: Collection[int] | Collection[str | None]
) -> sa.ColumnElement[bool]:
    """``IN``, with one parameter for all values where a database limits the number of parameters."""
    if not (listed := list(values)):
        return sa.false()
    if len(listed) == 1:
        return column == listed[0]
    kind = sa.String() if isinstance(listed[0], str) else sa.BigInteger()
    as_list = sa.bindparam(None, listed, kind, expanding=True)
    return _Among(column, as_list, sa.literal(listed, sa.ARRAY(kind)), sa.literal(listed, sa.JSON))


def _differing(rows: Rows) -> list[str]:
    """Return the columns in which some row holds another object than the first row does.

    In a batch most columns hold one shared object, such as ``now``, which then is converted only once.
    """

    def differs(name: str) -> bool:
        # A generator would say the same, but with map() the loop over the rows runs in C.
        return any(map(is_not, map(itemgetter(name), rows), repeat(rows[0][name])))

    return [name for name in rows[0] if differs(name)]


def _as_text(value: Any) -> str:
    """Convert the values that JSON has no type for: stored options, and times."""
    return value.dump() if isinstance(value, Stored) else str(value.isoformat())


def _as_table(table: sa.Table, rows: Rows, names: Sequence[str]) -> Any:
    """Return these columns of the rows as a table for Postgres, which gets them as one JSON text."""
    columns = [table.c[name] for name in names]
    stored_names = [column.name for column in columns]
    records = [dict(zip(stored_names, map(row.__getitem__, names), strict=True)) for row in rows]
    text = sa.cast(json.dumps(records, default=_as_text), sa.Text)
    recordset = sa.func.json_to_recordset(sa.cast(text, sa.JSON))
    typed = recordset.table_valued(*(sa.column(column.name, column.type) for column in columns))
    return typed.render_derived("given", with_types=True)


def _as_tuples(connection: sa.Connection, table: sa.Table, rows: Rows, names: Sequence[str]) -> list[Any]:
    """Turn rows into tuples for the driver. A value that all rows share is converted only once."""
    differing, columns = _differing(rows), []
    for name in names:
        values = [row[name] for row in (rows if name in differing else rows[:1])]
        if convert := table.c[name].type.dialect_impl(connection.dialect).bind_processor(connection.dialect):
            values = list(map(convert, values))
        columns.append(values if name in differing else repeat(values[0], len(rows)))
    return list(zip(*columns, strict=True))


def insert(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    """Add rows that have the same columns."""
    if not rows:
        return
    names = list(rows[0])
    # MySQL and SQLite get the driver's own `executemany`. Postgres gets one INSERT ... SELECT, in which the
    # columns that differ between rows come from a JSON text, and the others are parameters.
    if connection.dialect.name != "postgresql":
        columns = ", ".join(table.c[name].name for name in names)
        placeholders = ", ".join(["?" if connection.dialect.name == "sqlite" else "%s"] * len(names))
        statement = f"INSERT INTO {table.name} ({columns}) VALUES ({placeholders})"
        connection.exec_driver_sql(statement, _as_tuples(connection, table, rows, names))
    elif differing := _differing(rows):
        shared = [name for name in names if name not in differing]
        values = (sa.literal(rows[0][name], table.c[name].type) for name in shared)
        source = sa.select(_as_table(table, rows, differing), *values)
        connection.execute(table.insert().from_select([*differing, *shared], source))
    else:
        connection.execute(table.insert(), rows)


def update(connection: sa.Connection, table: sa.Table, rows: Rows) -> None:
    """Update rows by their ``id``. Each has values of its own, for the same columns."""
    if rows:
        update_on = {
            "postgresql": _update_on_postgres,
            "mysql": _update_on_mysql,
            "sqlite": _update_on_sqlite,
        }
        names = [name for name in rows[0] if name != "id"]
        update_on[connection.dialect.name](connection, table, rows, names)


def _update_on_postgres(connection: sa.Connection, table: sa.Table, rows: Rows, names: list[str]) -> None:
    own = [name for name in _differing(rows) if name != "id"]
    given = _as_table(table, rows, ["id", *own])
    values = {name: given.c[table.c[name].name] if name in own else rows[0][name] for name in names}
    connection.execute(table.update().where(table.c.id == given.c.id).values(values))


def _update_on_sqlite(connection: sa.Connection, table: sa.Table, rows: Rows, names: list[str]) -> None:
    changes = ", ".join(f"{table.c[name].name} = ?" for name in names)
    statement = f"UPDATE {table.name} SET {changes} WHERE id = ?"
    connection.exec_driver_sql(statement, _as_tuples(connection, table, rows, [*names, "id"]))


def _update_on_mysql(connection: sa.Connection, table: sa.Table, rows: Rows, names: list[str]) -> None:
    """Send statements of the form ``SET a = 5, b = CASE id WHEN 1 THEN 'x' WHEN 2 THEN 'y' END``.

    For an UPDATE, the driver's ``executemany`` would make one round trip for each row.
    """
    for batch in _in_statements(_as_tuples(connection, table, rows, ["id", *names])):
        ids, *columns = zip(*batch, strict=True)
        case = "CASE id " + " ".join(f"WHEN {row_id:d} THEN %s" for row_id in ids) + " END"
        changes: list[str] = []
        parameters: list[Any] = []
        for name, values in zip(names, columns, strict=True):
            is_shared = len(set(values)) == 1
            changes.append(f"{table.c[name].name} = {'%s' if is_shared else case}")
            parameters += values[:1] if is_shared else values
        listed = ", ".join(f"{row_id:d}" for row_id in ids)
        statement = f"UPDATE {table.name} SET {', '.join(changes)} WHERE id IN ({listed})"
        connection.exec_driver_sql(statement, tuple(parameters))


def _in_statements(rows: Sequence[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    """Split rows into batches that each fit one of MySQL's statements."""
    batch: list[tuple[Any, ...]] = []
    characters = 0
    for row in rows:
        length = sum(len(value) for value in row if isinstance(value, str))
        if batch and (len(batch) == _MOST_CASES or characters + length > _MOST_CHARACTERS):
            yield batch
            batch, characters = [], 0
        batch.append(row)
        characters += length
    yield batch

"""Connections and transactions, with database failures turned into coded errors.

Every change locks its rows by id, checks its guard on what it locked, and writes in the same
transaction. So of two racing changes one wins, and the other sees the winner's row.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import wraps
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_random

from airflow_delay_provider.errors import InvalidTableStructure, LedgerUnavailable, MissingTable
from airflow_delay_provider.ledger.model import Delay, Status
from airflow_delay_provider.ledger.schema import delays, history, metadata

P = ParamSpec("P")
T = TypeVar("T")
Observer = Callable[[str, Sequence[Delay]], None]

# MariaDB stops using an index for an IN list of 1,000 values.
BATCH_SIZE = 500
SELECT_DELAYS = sa.select(*(delays.c[name] for name in Delay._fields))

# READ COMMITTED, because MySQL's default locks the gaps between rows, and neighbours then deadlock.
_BEGIN = {
    "sqlite": ["BEGIN IMMEDIATE"],
    "postgresql": ["BEGIN ISOLATION LEVEL READ COMMITTED"],
    "mysql": ["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "BEGIN"],
}


def batched(items: Iterable[T], size: int = BATCH_SIZE) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def _check_columns(inspector: sa.Inspector, table: sa.Table) -> None:
    present = {column["name"] for column in inspector.get_columns(table.name)}
    if missing := [column.name for column in table.columns if column.name not in present]:
        raise InvalidTableStructure(
            f"the table {table.name} lacks the columns {', '.join(missing)}. If an older release of this "
            "provider made it, run `airflow delays migrate`. If something else did, it will not be touched: "
            "rename it, or point [delay] conn_id at another database, and then run that command."
        )


def check_tables(connection: sa.Connection, *, may_be_missing: bool = False) -> None:
    inspector = sa.inspect(connection)
    for table in metadata.sorted_tables:
        if inspector.has_table(table.name):
            _check_columns(inspector, table)
        elif not may_be_missing:
            raise MissingTable(
                f"the ledger's database has no table {table.name}. Run `airflow delays migrate`."
            )


@contextmanager
def atomic(connection: sa.Connection) -> Iterator[None]:
    for statement in _BEGIN[connection.dialect.name]:
        connection.exec_driver_sql(statement)
    try:
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        # If this fails the connection is gone, and its transaction with it.
        with suppress(sa.exc.SQLAlchemyError):
            connection.exec_driver_sql("ROLLBACK")
        raise


class Ledger:
    """One database that holds the tables.

    :param dialect: A SQLAlchemy dialect and driver, such as ``mysql+mysqldb``.
    :param connect: Opens a connection of that driver.
    :param observer: Told of the delays that each commit armed or ended.
    """

    def __init__(self, dialect: str, connect: Callable[[], Any], observer: Observer | None = None) -> None:
        self.observer = observer
        # Transactions are explicit, so a read costs one statement.
        self.engine = sa.create_engine(
            f"{dialect}://",
            creator=connect,
            isolation_level="AUTOCOMMIT",
            skip_autocommit_rollback=True,
            poolclass=sa.QueuePool,
            pool_size=2,
            max_overflow=8,
            pool_pre_ping=True,
            hide_parameters=True,
        )

    @contextmanager
    def connect(self, *, diagnose: bool = True) -> Iterator[sa.Connection]:
        try:
            with self.engine.connect() as connection:
                try:
                    yield connection
                except sa.exc.DBAPIError as error:
                    # The tables are inspected only after a failure, which keeps the usual path short.
                    if diagnose and not error.connection_invalidated:
                        check_tables(connection)
                    raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            # Later lines of a driver's message can quote the row.
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise LedgerUnavailable(
                f"the ledger cannot be used: {cause}. Check its server and the Connection in [delay] conn_id."
            ) from None

    def read(self, query: sa.Executable) -> Sequence[Any]:
        with self.connect() as connection:
            return connection.execute(query).all()

    def read_delays(self, query: sa.Executable) -> list[Delay]:
        return [Delay._make(row) for row in self.read(query)]


class Transaction:
    """The few writes that every change is made of."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.outcomes: list[tuple[str, Sequence[Delay]]] = []

    def lock_where(self, *conditions: sa.ColumnElement[bool]) -> list[Delay]:
        query = SELECT_DELAYS.where(*conditions).with_for_update()
        return [Delay._make(row) for row in self.connection.execute(query).all()]

    def lock(self, ids: Iterable[int]) -> list[Delay]:
        # In the order of their ids, so that two batches cannot deadlock.
        return [row for batch in batched(sorted(ids)) for row in self.lock_where(delays.c.id.in_(batch))]

    def update(self, rows: Sequence[Delay], **values: Any) -> list[Delay]:
        """Change locked rows, and return them as changed."""
        for batch in batched(rows):
            self.connection.execute(
                delays.update().where(delays.c.id.in_([row.id for row in batch])).values(values)
            )
        values.pop("continuation_data", None)
        return [row._replace(**values) for row in rows]

    def close(self, rows: Sequence[Delay], status: Status, now: datetime, **values: Any) -> list[Delay]:
        """Take locked, waiting rows out of ``waiting``."""
        executed_at = now if status == Status.EXECUTED else None
        closed = self.update(
            rows, status=status.value, closed_at=now, executed_at=executed_at, lease_until=None, **values
        )
        self.outcomes.append((status.value, closed))
        return closed

    def record(
        self,
        action: str,
        rows: Sequence[Delay],
        actor: str,
        now: datetime,
        reason: str | None = None,
        before: Sequence[Delay] = (),
    ) -> None:
        """Add a line to the history of each row. ``before`` holds the rows as they were."""
        old = {row.id: row.scheduled_at for row in before}
        line = {"action": action, "actor": actor, "happened_at": now, "reason": reason}
        lines = [
            {
                **line,
                "delay_id": row.id,
                "old_scheduled_at": old.get(row.id),
                "new_scheduled_at": row.scheduled_at if row.is_waiting else None,
            }
            for row in rows
        ]
        if lines:
            self.connection.execute(history.insert(), lines)


def _lost_a_race(error: BaseException) -> bool:
    """Tell whether the transaction met a rival's insert or a deadlock, and so wrote nothing."""
    if not isinstance(error, sa.exc.DBAPIError):
        return False
    return isinstance(error, sa.exc.IntegrityError) or "deadlock" in str(error.orig).lower()


def transactional(change: Callable[Concatenate[Transaction, P], T]) -> Callable[Concatenate[Ledger, P], T]:
    """Let ``change`` be called with a ledger, and run it as one transaction."""

    @retry(
        retry=retry_if_exception(_lost_a_race),
        stop=stop_after_attempt(6),
        wait=wait_random(0, 0.05),
        reraise=True,
    )
    def commit(connection: sa.Connection, /, *args: P.args, **kwargs: P.kwargs) -> tuple[Transaction, T]:
        transaction = Transaction(connection)
        with atomic(connection):
            return transaction, change(transaction, *args, **kwargs)

    @wraps(change)
    def run(ledger: Ledger, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with ledger.connect() as connection:
            transaction, result = commit(connection, *args, **kwargs)
        for outcome, rows in transaction.outcomes:
            if rows and ledger.observer:
                ledger.observer(outcome, rows)
        return result

    return run

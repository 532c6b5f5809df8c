"""Connections, transactions and the clock: what every other module of the ledger reads and writes through.

A failure of the database leaves here as a coded error, which ``failures`` chooses.

Every change locks its rows by id, checks its guard on what it locked, and writes in the same
transaction. So of two racing changes one wins, and the other sees the winner's row.
"""

import os
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import wraps
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects.mysql.base import MySQLDialect
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random

from airflow_delay_provider.errors import InvalidTableStructure, MissingTable
from airflow_delay_provider.ledger.store import bulk, failures
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.model import Delay, Status, utcnow
from airflow_delay_provider.ledger.store.schema import (
    REVISION,
    Instant,
    delays,
    history,
    metadata,
    revision_of,
)

P = ParamSpec("P")
T = TypeVar("T")
Observer = Callable[[str, Sequence[Delay]], None]

BATCH_SIZE = 500
# For long jobs, where a commit for each batch would cost as much as the rows.
BULK_SIZE = 2000
SELECT_DELAYS = sa.select(*(delays.c[name] for name in Delay._fields))
# How long to wait for a lock, and for a server that has gone silent.
LOCK_SECONDS = 4
SILENCE_SECONDS = 30
# A server ends a transaction that is silent for this long, so a client that freezes loses its locks.
IDLE_SECONDS = 10

# Postgres's timeouts are set in each transaction, because PgBouncer does not keep a session's settings.
_BEGIN = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{LOCK_SECONDS}s'; "
    f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_SECONDS}s'",
    "mysql": "BEGIN",
}
# SQLite's writers poll for its lock every 0.1 s. A gap this long lets one in, also on a busy machine.
_GAP_SECONDS = 0.15
_CLOCKS = {"postgresql": "clock_timestamp()", "mysql": "UTC_TIMESTAMP(6)"}


def batched(items: Iterable[T], size: int = BATCH_SIZE) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def check_tables(connection: sa.Connection) -> None:
    """Raise unless the tables are as this release needs them."""
    inspector, revision = sa.inspect(connection), revision_of(connection)
    if revision is None:
        refuse_foreign_table(connection)
    elif revision > REVISION:
        raise InvalidTableStructure(
            f"the ledger is at revision {revision!r}, which a newer release wrote. Upgrade the provider."
        )
    fix = "Run `airflow delays migrate`, or start an API server with [delay] auto_migrate on."
    for table in metadata.sorted_tables:
        if not inspector.has_table(table.name):
            raise MissingTable(f"the ledger's database has no table {table.name}. {fix}")
    if revision != REVISION:
        raise MissingTable(f"the ledger is at revision {revision!r}, not {REVISION!r}. {fix}")
    for table in metadata.sorted_tables:
        _require_columns(inspector, table.name, [column.name for column in table.columns])


def refuse_foreign_table(connection: sa.Connection) -> None:
    """Raise if another program has a table of the name ``workflow_delays``."""
    if (inspector := sa.inspect(connection)).has_table(delays.name):
        _require_columns(inspector, delays.name, ["dag_id", "run_id", "task_id", "map_index"])


def _require_columns(inspector: sa.Inspector, table: str, names: Iterable[str]) -> None:
    present = {column["name"] for column in inspector.get_columns(table)}
    if missing := [name for name in names if name not in present]:
        raise InvalidTableStructure(
            f"the table {table} lacks the columns {', '.join(missing)}, so it will not be touched. If it is "
            "another program's, rename it, or point [delay] conn_id at another database."
        )


@contextmanager
def _ending_if_frozen(connection: sa.Connection) -> Iterator[None]:
    """Have MySQL hang up on a client that goes silent, which frees that client's locks.

    ``wait_timeout`` does not know whether a transaction is open. Left in force, it would also end each
    connection that rests in the pool, so it is set for one transaction at a time. MariaDB has a setting that
    does know, which saves these two round trips.
    """
    connection.exec_driver_sql(f"SET wait_timeout = {IDLE_SECONDS}")
    try:
        yield
    finally:
        # If this fails the connection is gone, which does not undo a commit.
        with suppress(sa.exc.SQLAlchemyError):
            connection.exec_driver_sql("SET wait_timeout = DEFAULT")


@contextmanager
def atomic(connection: sa.Connection) -> Iterator[None]:
    """Run the block as one transaction. Outside of this, each statement commits by itself."""
    is_mysql_itself = isinstance(connection.dialect, MySQLDialect) and not connection.dialect.is_mariadb
    with _ending_if_frozen(connection) if is_mysql_itself else nullcontext():
        connection.exec_driver_sql(_BEGIN[connection.dialect.name])
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        except BaseException:
            # If this fails the connection is gone, and its transaction with it.
            with suppress(sa.exc.SQLAlchemyError):
                connection.exec_driver_sql("ROLLBACK")
            raise


def _prepare_mysql(connection: Any, _: object) -> None:
    # MySQL's default level locks the gaps between rows, and neighbours then deadlock.
    connection.query("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
    # Only MariaDB reads what is inside /*M! */. Unless `in_predicate_conversion_threshold` is 0, MariaDB
    # stops using an index for an IN list of 1,000 values or more.
    connection.query(
        f"SET innodb_lock_wait_timeout = {LOCK_SECONDS} "
        f"/*M!100318 , in_predicate_conversion_threshold = 0, idle_transaction_timeout = {IDLE_SECONDS} */"
    )


def _prepare_sqlite(connection: Any, _: object) -> None:
    # Up to 64 MiB. A batch that outgrows the cache locks readers out, and writes its pages many times.
    connection.execute("PRAGMA cache_size = -65536")


def _drop_if_closed(connection: Any, *_: object) -> None:
    """Have the pool replace a connection whose server has hung up, as after a restart.

    Only then does an idle connection have something to read. SQLAlchemy's ``pool_pre_ping`` would cost a
    round trip for each use, and on a frozen server it would hang before the timer below is set.
    """
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        if selector.select(0):
            raise sa.exc.DisconnectionError


@contextmanager
def _hanging_up_on_silence(connection: Any) -> Iterator[None]:
    """Shut the connection's socket if the block takes over ``SILENCE_SECONDS``, which makes the driver raise.

    No library does this for us. A frozen server enforces no ``statement_timeout``, and its kernel still
    answers TCP's keepalives. Postgres's drivers have no timeout for reading. MySQL's has one, but it is fixed
    for the life of the connection, and would cut a long migration short. A signal reaches only the main
    thread. So a timer thread is left, and one way serves both servers.
    """

    def hang_up() -> None:
        with suppress(OSError, ValueError), socket.socket(fileno=os.dup(line.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)

    # The socket is taken now, because a driver need not answer a second thread while it waits.
    with open(os.dup(connection.fileno()), "rb", buffering=0) as line:
        timer = threading.Timer(SILENCE_SECONDS, hang_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


class Ledger:
    """One database that holds the tables.

    :param dialect: A SQLAlchemy dialect and driver, such as ``mysql+mysqldb``.
    :param connect: Opens a connection of that driver.
    :param observer: Told of the delays that each commit armed or ended.
    """

    def __init__(self, dialect: str, connect: Callable[[], Any], observer: Observer | None = None) -> None:
        self.observer = observer
        self.kind = dialect.partition("+")[0]
        self._writing_since = self._wrote_at = 0.0
        pool: dict[str, Any] = {"poolclass": sa.QueuePool, "pool_size": 4, "pool_timeout": LOCK_SECONDS}
        # Transactions are explicit, so a read costs one statement.
        self.engine = sa.create_engine(
            f"{dialect}://",
            creator=connect,
            isolation_level="AUTOCOMMIT",
            skip_autocommit_rollback=True,
            hide_parameters=True,
            # A SQLite connection that was kept would go on using a file that has been replaced.
            **({"poolclass": sa.NullPool} if self.kind == "sqlite" else pool),
        )
        if self.kind == "mysql":
            sa.event.listen(self.engine, "connect", _prepare_mysql)
        if self.kind == "sqlite":
            sa.event.listen(self.engine, "connect", _prepare_sqlite)
        else:
            sa.event.listen(self.engine, "checkout", _drop_if_closed)

    @contextmanager
    def connect(self, *, migrating: bool = False) -> Iterator[sa.Connection]:
        """Lend a connection, and turn the driver's errors into coded ones.

        :param migrating: Lifts the time limit, and does not report missing or outdated tables as the cause of
            an error.
        """
        is_timed = self.kind != "sqlite" and not migrating
        try:
            with (
                self.engine.connect() as connection,
                _hanging_up_on_silence(connection.connection.dbapi_connection) if is_timed else nullcontext(),
            ):
                try:
                    yield connection
                except sa.exc.DBAPIError as error:
                    # The tables are inspected only after a failure, which keeps the usual path short.
                    if not migrating and not error.connection_invalidated:
                        check_tables(connection)
                    raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise failures.coded(self.kind, error) from None

    def read(self, query: sa.Executable) -> Sequence[Any]:
        with self.connect() as connection:
            return connection.execute(query).all()

    def read_delays(self, query: sa.Executable) -> list[Delay]:
        return [Delay._make(row) for row in self.read(query)]

    def now(self) -> datetime:
        """Read the ledger server's clock. It alone sets and ends deadlines, as machines' clocks differ."""
        if self.kind == "sqlite":
            return utcnow()
        now: datetime = self.read(sa.select(sa.literal_column(_CLOCKS[self.kind], Instant)))[0][0]
        return now

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """On SQLite, pause before a write if this process has been writing for half a second on end.

        SQLite has one lock and no queue for it. Without gaps, a long purge would keep every other writer out.
        """
        now = time.monotonic()
        if self.kind != "sqlite" or now - self._wrote_at > _GAP_SECONDS:
            self._writing_since = now
        elif now - self._writing_since > 0.5:
            time.sleep(_GAP_SECONDS)
            self._writing_since = time.monotonic()
        yield
        self._wrote_at = time.monotonic()


class Transaction:
    """The few reads and writes that every change is made of. ``transactional`` hands one to a change.

    :param is_repeat: Whether the change is being run again, after it lost a race with another transaction.
    """

    def __init__(self, connection: sa.Connection, *, is_repeat: bool = False) -> None:
        self.connection = connection
        self.is_repeat = is_repeat
        # What happened to which rows, such as ("cancelled", rows). The observer is told after the commit.
        self.outcomes: list[tuple[str, Sequence[Delay]]] = []

    def read(self, query: sa.Executable) -> Sequence[Any]:
        return self.connection.execute(query).all()

    def lock_found(self, query: sa.Select[Any], *, skip_locked: bool = False) -> list[Delay]:
        """Lock and return the delays that a query on ``SELECT_DELAYS`` finds."""
        return [Delay._make(row) for row in self.read(query.with_for_update(skip_locked=skip_locked))]

    def lock(self, ids: Iterable[int], *, skip_locked: bool = False) -> list[Delay]:
        """Lock and return these delays. With ``skip_locked``, leave out those that others have locked."""
        # In the order of their ids, so that two batches cannot deadlock.
        ordered = SELECT_DELAYS.order_by(delays.c.id)
        locked: list[Delay] = []
        for batch in batched(sorted(ids), BULK_SIZE):
            locked += self.lock_found(ordered.where(among(delays.c.id, batch)), skip_locked=skip_locked)
        return locked

    def insert(self, table: sa.Table, values: Mapping[str, Any]) -> int:
        """Add one row, and return its id."""
        key: Any = self.connection.execute(table.insert(), values).inserted_primary_key
        return int(key[0])

    def update(self, rows: Sequence[Delay], **values: Any) -> list[Delay]:
        """Give all these locked rows the same values, and return them as changed."""
        for batch in batched(rows, BULK_SIZE):
            self.connection.execute(
                delays.update().where(among(delays.c.id, [row.id for row in batch])).values(values)
            )
        return [_changed(row, values) for row in rows]

    def execute(self, statement: sa.Executable) -> int:
        """Return how many rows the statement has matched."""
        return self.connection.execute(statement).rowcount

    def update_each(self, changes: Sequence[tuple[Delay, Mapping[str, Any]]]) -> list[Delay]:
        """Give locked rows values of their own, for the same columns, and return them as changed."""
        bulk.update(self.connection, delays, [{**values, "id": row.id} for row, values in changes])
        return [_changed(row, values) for row, values in changes]

    def close(self, rows: Sequence[Delay], status: Status, now: datetime, **values: Any) -> list[Delay]:
        """End locked rows with a status, and return them as changed. ``values`` override the usual ones."""
        ended = {"status": status.value, "closed_at": now, "lease_until": None}
        if status != Status.EXECUTED:
            ended |= {"review_at": None}
        closed = self.update(rows, **ended | values)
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
        bulk.insert(self.connection, history, lines)


Source = Ledger | Transaction


def _changed(row: Delay, values: Mapping[str, Any]) -> Delay:
    """Like ``row._replace(**values)``, but it ignores columns that ``Delay`` lacks, such as the data."""
    return Delay._make(map(values.get, Delay._fields, row))


def without_data(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the columns that are fields of ``Delay``."""
    return {name: value for name, value in columns.items() if name != "continuation_data"}


_UNTIL_WON = Retrying(
    retry=retry_if_exception(failures.lost_a_race),
    stop=stop_after_attempt(6),
    wait=wait_random(0, 0.05),
    reraise=True,
)


def transactional(change: Callable[Concatenate[Transaction, P], T]) -> Callable[Concatenate[Source, P], T]:
    """Decorate a function that takes a ``Transaction``, so that it can also be called with a ``Ledger``.

    With a ledger it runs as a transaction of its own. If that loses a race, the function is run again, so it
    should change nothing outside the database. With a transaction it becomes a part of that one.
    """

    @wraps(change)
    def run(ledger: Source, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if isinstance(ledger, Transaction):
            return change(ledger, *args, **kwargs)
        with ledger.taking_turns(), ledger.connect() as connection:
            for trial in _UNTIL_WON.copy():
                transaction = Transaction(connection, is_repeat=trial.retry_state.attempt_number > 1)
                with trial, atomic(connection):
                    result = change(transaction, *args, **kwargs)
        for outcome, rows in transaction.outcomes:
            if rows and ledger.observer:
                ledger.observer(outcome, rows)
        return result

    return run

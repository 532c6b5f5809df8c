"""Opening the installation's ledger, from the Connection that ``[delay] conn_id`` names.

Every part of the provider calls ``open_ledger``: tasks, triggers, the keeper, the page and the command line.
"""

import logging
import os
import re
import sqlite3
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from airflow.sdk import Connection
from airflow.sdk.configuration import conf

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.errors import InvalidConnection, LedgerNotShared, LedgerUnavailable
from airflow_delay_provider.ledger.store.database import SILENCE_SECONDS, Ledger, Observer
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.ledger.store.schema import REVISION, revision_of

log = logging.getLogger(__name__)

SHARE_THE_LEDGER = "Set [delay] conn_id to one MySQL or Postgres Connection on every component."


def open_ledger() -> Ledger:
    """Return the ledger that ``[delay] conn_id`` names. A process keeps one pool of connections to it."""
    return _open(settings.conn_id(), os.getpid())


@cache
def _open(conn_id: str, _pid: int) -> Ledger:
    """The process id is a key of the cache, so that a forked worker never uses its parent's sockets."""
    if not conn_id:
        _require_one_machine()
        home = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser()
        return own_sqlite_ledger(home / "delays.db", _report_changes)
    connection = _lookup(conn_id)
    if connection.conn_type == "sqlite":
        return _sqlite_ledger(conn_id, connection)
    if connection.conn_type in ("mysql", "postgres"):
        return _server_ledger(conn_id, connection)
    raise InvalidConnection(
        f"the Connection {conn_id!r} is of type {connection.conn_type!r}. "
        "The ledger needs mysql, postgres or sqlite."
    )


def _sqlite_ledger(conn_id: str, connection: Any) -> Ledger:
    path = Path(connection.host or connection.schema or "").expanduser()
    if not path.is_absolute():
        raise InvalidConnection(f"the Connection {conn_id!r} names no file. Set its host to a full path.")
    return Ledger("sqlite", _sqlite_connector(path), _report_changes)


def _server_ledger(conn_id: str, connection: Any) -> Ledger:
    kind = connection.conn_type
    try:
        driver = import_module(f"airflow_delay_provider.airflow_internals.connections.{kind}")
    except ImportError as error:
        raise InvalidConnection(
            f"the Connection {conn_id!r} needs {error.name}. Install airflow-delay-provider[{kind}]."
        ) from None
    already_looked_up = [connection]

    def connect() -> Any:
        # Each connection but the first looks the Connection up again, so a changed password needs no restart.
        return driver.connect(already_looked_up.pop() if already_looked_up else _lookup(conn_id))

    return Ledger(driver.DIALECT, connect, _report_changes)


def _report_changes(outcome: str, delays: Sequence[Delay]) -> None:
    """Count a change in the metrics. It is committed by now, so a failure here must not reach its caller."""
    try:
        from airflow_delay_provider.airflow_internals.stats import delay_metrics

        delay_metrics.report_changes(outcome, delays)
    except Exception as error:
        log.warning("The metrics lack %d %s delays. %r", len(delays), outcome, error)


def _find_connection(conn_id: str) -> Any:
    if supervisor.is_present():
        return Connection.get(conn_id)
    # Outside a task or a trigger, the SDK does not look in the metadata database.
    from airflow.models.connection import Connection as StoredConnection

    return StoredConnection.get_connection_from_secrets(conn_id)


def _lookup(conn_id: str) -> Any:
    try:
        return _find_connection(conn_id)
    except Exception as error:
        # Airflow also says "not found" when a secrets backend is down, so this is worth a retry.
        raise LedgerUnavailable(
            f"the Connection {conn_id!r} in [delay] conn_id cannot be read ({type(error).__name__}). "
            "Create it, or check the secrets backend."
        ) from None


def _require_one_machine() -> None:
    # Commas part the executors and semicolons the teams, as in "CeleryExecutor;team_a=LocalExecutor".
    entries = re.split("[,;]", str(conf.get("core", "executor")))
    executors = [entry.rpartition("=")[2].strip() for entry in entries if entry.strip()]
    # A Kubernetes worker is told that its executor is the local one.
    if os.environ.get("AIRFLOW_IS_K8S_EXECUTOR_POD"):
        executors.append("KubernetesExecutor")
    if remote := [name for name in executors if not name.endswith("LocalExecutor")]:
        raise LedgerNotShared(
            f"{remote[0]} runs tasks on other machines, which cannot see the default ledger, a SQLite file. "
            + SHARE_THE_LEDGER
        )


def _sqlite_connector(path: Path) -> Callable[[], sqlite3.Connection]:
    def connect() -> sqlite3.Connection:
        try:
            # Only a new file is touched: closing any descriptor of it drops this process's SQLite locks.
            if not path.exists():
                path.touch(mode=0o600)
        except OSError as error:
            raise LedgerUnavailable(
                f"{path} cannot be created: {error.strerror}. Check its folder."
            ) from None
        return sqlite3.connect(path, timeout=SILENCE_SECONDS)

    return connect


def own_sqlite_ledger(path: Path, observer: Observer) -> Ledger:
    """Return a ledger in a file of our own, which is created and upgraded without being asked."""
    ledger = Ledger("sqlite", _sqlite_connector(path), observer)
    with ledger.connect() as connection:
        is_current = revision_of(connection) == REVISION
    if not is_current:
        from airflow_delay_provider.ledger.store.migrations import migrate

        migrate(ledger)
    return ledger

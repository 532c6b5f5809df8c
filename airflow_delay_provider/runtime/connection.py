"""Opening the installation's ledger."""

import os
import sqlite3
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from airflow.sdk import Connection
from airflow.sdk.configuration import conf

from airflow_delay_provider import settings
from airflow_delay_provider.errors import InvalidConnection, LedgerNotShared, LedgerUnavailable
from airflow_delay_provider.ledger.database import SILENCE_SECONDS, Ledger, Observer
from airflow_delay_provider.ledger.schema import REVISION, revision_of
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.runtime.metrics import report_changes

SHARE_THE_LEDGER = "Set [delay] conn_id to one MySQL or Postgres Connection on every component."


def open_ledger() -> Ledger:
    """Return the ledger that ``[delay] conn_id`` names. A process keeps one pool of connections to it."""
    return _open(settings.conn_id(), os.getpid())


@cache
def _open(conn_id: str, _pid: int) -> Ledger:
    if not conn_id:
        _require_one_machine()
        home = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser()
        return own_sqlite_ledger(home / "delays.db", report_changes)
    first = [_lookup(conn_id)]
    kind = first[0].conn_type
    if kind == "sqlite":
        path = Path(first[0].host or first[0].schema or "").expanduser()
        if not path.is_absolute():
            raise InvalidConnection(f"the Connection {conn_id!r} names no file. Set its host to a full path.")
        return Ledger("sqlite", _sqlite_connector(path), report_changes)
    if kind not in ("mysql", "postgres"):
        raise InvalidConnection(
            f"the Connection {conn_id!r} is of type {kind!r}. The ledger needs mysql, postgres or sqlite."
        )
    try:
        driver = import_module(f"airflow_delay_provider.runtime.{kind}")
    except ImportError as error:
        raise InvalidConnection(
            f"the Connection {conn_id!r} needs {error.name}. Install airflow-delay-provider[{kind}]."
        ) from None
    # Each later connection looks the Connection up again, so a changed password needs no restart.
    return Ledger(
        driver.DIALECT, lambda: driver.connect(first.pop() if first else _lookup(conn_id)), report_changes
    )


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
    executors = [name.strip() for name in str(conf.get("core", "executor")).split(",")]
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
            # Not opened if it exists: closing a second descriptor would drop this process's SQLite locks.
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
        from airflow_delay_provider.ledger.migrations import migrate

        migrate(ledger)
    return ledger

"""Postgres connections, through the Postgres provider's hook.

``ledger_connection`` loads this for a Connection of the type ``postgres``. It needs the extra of that name.
"""

import json
from typing import Any

from airflow.providers.postgres.hooks import postgres
from airflow.sdk import Connection

# The hook chooses its driver by what is installed, and SQLAlchemy has to be told the same one.
DIALECT = "postgresql+psycopg" if getattr(postgres, "USE_PSYCOPG3", False) else "postgresql+psycopg2"
# Without these a server that has gone silent hangs its clients for many minutes.
_DEFAULTS = {"connect_timeout": 5, "keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}


def connect(connection: Any) -> Any:
    # The Connection may have extras for its other users, such as a cursor of dicts or another encoding.
    extra = {**_DEFAULTS, **connection.extra_dejson, "client_encoding": "utf8"}
    extra.pop("cursor", None)
    fields = {
        name: getattr(connection, name) for name in ("conn_id", "host", "port", "schema", "login", "password")
    }
    tuned = Connection(conn_type="postgres", extra=json.dumps(extra), **fields)
    # Not the hook's SQLAlchemy engine, which drops sslmode.
    opened = postgres.PostgresHook(connection=tuned).get_conn()
    if hasattr(opened, "prepare_threshold"):
        # PgBouncer gives each transaction another session, which lacks the prepared statements of the last.
        opened.prepare_threshold = None
    return opened

"""MySQL and MariaDB connections, through the MySQL provider's hook.

``ledger_connection`` loads this for a Connection of the type ``mysql``. It needs the extra of that name.
"""

from typing import Any

from airflow.providers.mysql.hooks.mysql import MySqlHook

# `MySQLdb.connect` would import both at its first call, which comes in each forked worker.
from MySQLdb.connections import Connection as MySQLConnection
from MySQLdb.converters import conversions

DIALECT = "mysql+mysqldb"


def connect(connection: Any) -> Any:
    # The hook's own get_conn() takes no timeout, so a silent server would hang it for good.
    config = MySqlHook(connection=connection)._get_conn_config_mysql_client(connection)
    # The Connection may have extras for its other users, such as a cursor of dicts or another charset.
    config.pop("cursorclass", None)
    config.update(charset="utf8mb4", connect_timeout=5)
    return MySQLConnection(conv=conversions, **config)

"""MySQL and MariaDB connections, through the MySQL provider's hook.

``connection`` loads this for a Connection of the type ``mysql``. It needs the extra of that name.
"""

from typing import Any

from airflow.providers.mysql.hooks.mysql import MySqlHook
from MySQLdb import connect as connect_to_server

DIALECT = "mysql+mysqldb"


def connect(connection: Any) -> Any:
    # The hook's own get_conn() takes no timeout, so a silent server would hang it for good.
    config = MySqlHook(connection=connection)._get_conn_config_mysql_client(connection)
    # The Connection may have extras for its other users, such as a cursor of dicts or another charset.
    config.pop("cursorclass", None)
    config.update(charset="utf8mb4", connect_timeout=5)
    return connect_to_server(**config)

"""A MySQL or MariaDB server that is already running, in place of the one that the tests would start."""

from contextlib import AbstractContextManager
from importlib import import_module
from secrets import token_hex

import pytest
from sqlalchemy import make_url

from devtools.servers import MariaDB


class OwnServer(AbstractContextManager):
    """It makes databases with names of its own, and drops them at the end."""

    execute = MariaDB.execute

    def __init__(self, url):
        self._url, self._databases = make_url(url), []

    def __exit__(self, *_):
        for name in self._databases:
            self.execute(f"DROP DATABASE {name}")

    @property
    def child(self):
        pytest.skip("This test stops its server.")

    def kill(self):
        self.child.kill()

    def connect(self, database=""):
        fields = self.airflow_connection(database)
        login = (fields[name] for name in ("host", "login", "password", "schema"))
        return import_module("MySQLdb").connect(
            *login, port=fields["port"], charset="utf8mb4", autocommit=True
        )

    def create_database(self, options=""):
        self.execute(f"CREATE DATABASE {(name := f'delay_test_{token_hex(6)}')} {options}")
        self._databases.append(name)
        return name

    def airflow_connection(self, database):
        url = self._url
        login = {"login": url.username, "password": url.password or ""}
        return {"conn_type": "mysql", "host": url.host, "port": url.port or 3306, "schema": database, **login}

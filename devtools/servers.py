"""MariaDB, MySQL, Postgres, PgBouncer and Redis on loopback, each in a temporary folder.

The tests and the benchmarks start them.
"""

import os
import platform
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from glob import glob
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Self

from devtools.processes import Child, free_port, wait_until

# Far from UTC, and not by whole hours, so that a time that depends on the server's zone shows.
SERVER_ZONE = "+05:30"
# The space is one that Airflow's own SQLAlchemy URL for MySQL garbles.
PASSWORD = "open sesame"
# Where `make test-mysql` installs conda-forge's build of MySQL.
MYSQL_HOME = Path(__file__).parents[1] / ".venv/mysql"


def _find(program: str) -> str | None:
    folders = [*sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"], "/usr/sbin"]
    return shutil.which(program, path=os.pathsep.join(folders))


class Server:
    """A context manager that starts the server. ``kill()`` and ``start()`` keep its data and port."""

    programs: ClassVar[tuple[str, ...]]
    driver: ClassVar[str]
    install_hint: ClassVar[str]

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="delay-"))
        self.port = free_port()
        self.child: Child | None = None
        self._names = (f"db{number}" for number in count())
        # The database servers refuse to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)

    @classmethod
    def is_installed(cls) -> bool:
        return all(map(_find, cls.programs)) and find_spec(cls.driver) is not None

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._initialize()
            self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self) -> None:
        program, *arguments = self._command()
        child = Child(
            [str(_find(program)), *arguments], self.folder / "log", user=self._user, cwd=self.folder
        )
        self.child = child

        def answers() -> bool:
            child.require_alive()
            with suppress(Exception):
                self.connect().close()
                return True
            return False

        wait_until(answers, f"{program} to start", every=0.1)

    def kill(self) -> None:
        if self.child:
            self.child.kill()

    def _run(self, program: str, *arguments: str) -> None:
        command = [str(_find(program)), *arguments]
        subprocess.run(command, check=True, capture_output=True, user=self._user, cwd=self.folder)

    def _initialize(self) -> None:
        """Make the server's data folder, if it needs one."""

    def _command(self) -> list[str]:
        raise NotImplementedError

    def connect(self, database: str = "") -> Any:
        raise NotImplementedError


class SqlServer(Server):
    conn_type: ClassVar[str]
    dialect: ClassVar[str]

    def execute(self, statement: str, database: str = "") -> list[tuple[Any, ...]]:
        with closing(self.connect(database)) as connection, closing(connection.cursor()) as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def create_database(self, options: str = "") -> str:
        name = next(self._names)
        self.execute(f"CREATE DATABASE {name} {options}")
        return name

    def airflow_connection(self, database: str) -> dict[str, Any]:
        """Return the fields of an Airflow Connection."""
        where = {"host": "127.0.0.1", "port": self.port, "schema": database}
        return {"conn_type": self.conn_type, "login": "delay", "password": PASSWORD, **where}

    def url(self, database: str) -> str:
        return f"{self.dialect}://delay:{PASSWORD.replace(' ', '%20')}@127.0.0.1:{self.port}/{database}"


class MariaDB(SqlServer):
    programs = ("mariadbd", "mariadb-install-db")
    driver = "MySQLdb"
    install_hint = "MariaDB and its headers (Debian: mariadb-server libmariadb-dev pkg-config)"
    conn_type = "mysql"
    dialect = "mysql+mysqldb"

    def _folders(self) -> list[str]:
        # A server that starts deletes the temporary tables in its tmpdir, another server's too.
        return ["--no-defaults", f"--datadir={self.folder}/data", f"--tmpdir={self.folder}"]

    def _initialize(self) -> None:
        self._run("mariadb-install-db", *self._folders(), "--skip-test-db")
        self._write_init_file()

    def _write_init_file(self) -> None:
        (self.folder / "init.sql").write_text(
            f"CREATE USER IF NOT EXISTS delay IDENTIFIED BY '{PASSWORD}';\nGRANT ALL ON *.* TO delay;\n"
        )

    def _command(self) -> list[str]:
        return ["mariadbd", *self._folders(), *self._serving_options()]

    def _serving_options(self) -> list[str]:
        return [
            f"--socket={self.folder}/socket",
            f"--init-file={self.folder}/init.sql",
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            "--skip-name-resolve",
            f"--default-time-zone={SERVER_ZONE}",
        ]

    def connect(self, database: str = "") -> Any:
        return import_module(self.driver).connect(
            "127.0.0.1", "delay", PASSWORD, database, port=self.port, charset="utf8mb4", autocommit=True
        )


class MySQL(MariaDB):
    """MySQL itself, as strict as managed services set it up. It is started and used as MariaDB is."""

    programs = (str(MYSQL_HOME / "bin/mysqld"),)
    install_hint = "MySQL (run: make test-mysql)"

    def __init__(self) -> None:
        super().__init__()
        # MySQL agrees to run as root, and `nobody` may be unable to read the checkout that it lies in.
        self._user = None

    def _mysqld(self) -> list[str]:
        command = [*self.programs, *self._folders(), f"--basedir={MYSQL_HOME}", "--user=root"]
        if sys.platform != "linux" or platform.machine() != "aarch64":
            return command
        # conda-forge has no build for Linux on Arm, so qemu runs the one for x86-64.
        libc = "/usr/x86_64-linux-gnu"
        libraries = f"LD_LIBRARY_PATH={libc}/lib:{MYSQL_HOME}/lib"
        qemu = ["qemu-x86_64-static", "-cpu", "max", "-L", libc, "-E", libraries]
        return [*qemu, *command, "--innodb-use-native-aio=0", "--performance-schema=0"]

    def _initialize(self) -> None:
        self._run(*self._mysqld(), "--initialize-insecure")
        self._write_init_file()

    def _command(self) -> list[str]:
        # The X protocol would listen on every interface.
        return [*self._mysqld(), *self._serving_options(), "--mysqlx=OFF", "--sql-require-primary-key=ON"]


class Postgres(SqlServer):
    programs = ("postgres", "initdb")
    driver = "psycopg"
    install_hint = "Postgres (Debian: postgresql)"
    conn_type = "postgres"
    dialect = "postgresql+psycopg"

    def _initialize(self) -> None:
        self._run(
            "initdb", "-D", "data", "-U", "delay", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"
        )

    def _command(self) -> list[str]:
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "200"]
        return ["postgres", "-D", "data", *options, "-c", "timezone=Asia/Kolkata"]

    def connect(self, database: str = "") -> Any:
        return import_module(self.driver).connect(
            host="127.0.0.1", port=self.port, user="delay", dbname=database or "postgres", autocommit=True
        )


class PgBouncer(Postgres):
    """A pool in transaction mode, in front of a running Postgres."""

    programs = ("pgbouncer",)
    install_hint = "PgBouncer (Debian: pgbouncer)"

    def __init__(self, postgres: Postgres) -> None:
        super().__init__()
        self.postgres = postgres

    def create_database(self, options: str = "") -> str:
        return self.postgres.create_database(options)

    def _initialize(self) -> None:
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": "users",
            "pool_mode": "transaction",
            # Whatever leans on a session then fails every time, and not only in a busy pool.
            "server_reset_query_always": 1,
            "server_idle_timeout": 2,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join([*lines, ""]))
        (self.folder / "users").write_text(f'"delay" "{PASSWORD}"\n')

    def _command(self) -> list[str]:
        return ["pgbouncer", "pgbouncer.ini"]


class Redis(Server):
    programs = ("redis-server",)
    driver = "redis"
    install_hint = "Redis (Debian: redis-server)"

    def _command(self) -> list[str]:
        return ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def connect(self, database: str = "") -> Any:
        return socket.create_connection(("127.0.0.1", self.port))

"""``docker-compose.yaml`` without Docker: its commands and settings, on MariaDB and local processes."""

import re
import shutil
import subprocess

import pytest
import yaml

from devtools.airflow import COMPONENTS, Airflow
from devtools.env_file import new_secrets
from devtools.processes import free_port, wait_until
from tests.support import ROOT

TEXT = (ROOT / "docker-compose.yaml").read_text()


def read_services(variables, addresses=()):
    """Fill in variables as Compose does, and put local addresses in the place of the containers'."""
    text = re.sub(r"\$\{(\w+):([-?])(.*?)\}", lambda m: m[3] if m[2] == "-" else variables[m[1]], TEXT)
    for theirs, ours in addresses:
        text = text.replace(theirs, ours)
    return yaml.safe_load(text.replace("$$", "$"))["services"]


def succeeds(command, env):
    return subprocess.run(command, env=env, capture_output=True).returncode == 0


def test_only_the_ui_is_published_and_no_secret_has_a_default():
    services = read_services(new_secrets())
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert published == {"api-server": ["127.0.0.1:8080:8080"]}
    assert set(re.findall(r"\$\{(\w+):\?", TEXT)) == set(new_secrets())
    assert re.findall(r"\$\{(\w+):-", TEXT) == ["PORT"]


def test_the_image_has_the_airflow_that_the_tests_run_on():
    (version,) = re.findall(r"^FROM apache/airflow:(.+)", (ROOT / "Dockerfile").read_text())
    assert f"apache-airflow=={version}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.variant
def test_the_init_step_settings_and_health_checks_give_a_working_airflow(mariadb, tmp_path):
    secrets, port = new_secrets(), free_port()
    addresses = {
        "mysql:3306": f"127.0.0.1:{mariadb.port}",
        "api-server:8080": f"127.0.0.1:{port}",
        "127.0.0.1:8080/": f"127.0.0.1:{port}/",
    }
    services = read_services(secrets, addresses.items())
    database, user, password = map(
        services["mysql"]["environment"].get, ("MYSQL_DATABASE", "MYSQL_USER", "MYSQL_PASSWORD")
    )
    mariadb.execute(f"CREATE DATABASE {database} CHARACTER SET utf8mb4")
    mariadb.execute(f"CREATE USER {user} IDENTIFIED BY '{password}'")
    # The test server's own user may not grant, but may write the grant tables.
    rights = "Select Insert Update Delete Create Drop References Index Alter Create_tmp_table Lock_tables"
    grants = "".join(f", {right}_priv = 'Y'" for right in rights.split())
    mariadb.execute(f"INSERT INTO mysql.db SET Host = '%', Db = '{database}', User = '{user}'{grants}")
    mariadb.execute("FLUSH PRIVILEGES")

    dags = tmp_path / "dags"
    dags.mkdir()
    for name in ("delay_monitor.py", "example_batches.py"):
        shutil.copy(ROOT / "dags" / name, dags)
    with Airflow(tmp_path / "home", dags, services["scheduler"]["environment"], port=port) as airflow:
        airflow.password = secrets["ADMIN_PASSWORD"]
        env = airflow.env | {"MYSQL_TCP_PORT": str(mariadb.port)}
        health = {
            name: service["healthcheck"]["test"][1:] for name, service in services.items() if name != "init"
        }
        assert succeeds(health["mysql"], env)
        init = services["init"]
        subprocess.run(init["command"], env=env | init["environment"], cwd=airflow.home, check=True)
        assert not succeeds(health["triggerer"], env)

        airflow.start(*(services[name]["command"] for name in COMPONENTS))
        for name in COMPONENTS:
            wait_until(lambda name=name: succeeds(health[name], env), f"{name} to be healthy")
        run = airflow.trigger("example_batches", {"delay_amount": 1, "delay_unit": "days"})
        run.await_task("wait", "deferred")
        assert mariadb.execute("SELECT status FROM workflow_delays", database) == [("waiting",)]
        airflow.await_dag("delay_monitor")
        assert "warning" not in airflow.cli("delays", "check").stdout

        airflow.cli("delays", "resume", "1", "--yes")
        assert run.await_end() == "success"

"""The built package, in environments of its own, on the newest Airflow and on the oldest supported."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_delay_provider.ledger import queries, steering
from airflow_delay_provider.ledger.model import utcnow
from devtools.airflow import Run
from devtools.processes import wait_until
from devtools.servers import Postgres
from tests.support import arm

ROOT = Path(__file__).parents[2]
# It sets no upper bound on these two, and cannot run a task with their newest releases.
OLDEST = ["apache-airflow==3.2.0", "cadwyn==7.0.0", "fastapi==0.136.3"]


def run(*command, cwd=ROOT):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--quiet", *arguments)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel and a git URL, both of the work tree as it is now."""
    folder = tmp_path_factory.mktemp("sources")
    uv("build", "--wheel", "--out-dir", folder)
    git = ["git", f"--git-dir={folder / 'repository'}", f"--work-tree={ROOT}"]
    run("git", "init", "--bare", folder / "repository")
    run(*git, "add", "airflow_delay_provider", "pyproject.toml", "README.md", "LICENSE")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Snapshot")
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+{(folder / 'repository').as_uri()}"}


@pytest.mark.parametrize("airflow_version", [["apache-airflow"], OLDEST], ids=["newest", "oldest"])
def test_it_installs_outside_the_checkout_and_runs(install, sources, request, tmp_path, airflow_version):
    python = tmp_path / "bin/python"
    server = request.getfixturevalue("postgres") if Postgres.is_installed() else None

    def pip_install(source):
        package = f"airflow-delay-provider[postgres] @ {sources[source]}"
        options = ["--python", python, "--compile-bytecode", "--reinstall-package", "airflow-delay-provider"]
        uv("pip", "install", *options, *airflow_version, package)

    def installed_files():
        (package,) = tmp_path.glob("lib/*/site-packages/airflow_delay_provider")
        files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(package): path.read_bytes() for path in files}

    uv("venv", "--python", sys.executable, tmp_path)
    pip_install("git")
    from_git = installed_files()
    pip_install("wheel")
    # The two are the same to the byte, so one run speaks for both.
    assert installed_files() == from_git
    assert Path("py.typed") in from_git

    ledger = server and server.airflow_connection(server.create_database())
    metadata = server.url(server.create_database()) if server else f"sqlite:///{tmp_path}/airflow.db"
    settings = {"database.sql_alchemy_conn": metadata, "core.parallelism": 6}
    files = ("plain.py", "shapes.py", "handoff.py")
    with install(*files, ledger=ledger, settings=settings, python=python) as airflow:
        airflow.cli("db", "migrate")
        assert "airflow-delay-provider" in airflow.cli("providers", "list", "--output", "plain").stdout
        airflow.start()
        delayed, handed = airflow.trigger("plain", {"amount": 3}), airflow.trigger("hand_off", {"amount": 1})
        cancelled = airflow.park("cancellable")
        refused = arm(airflow.ledger, seconds=0, target_dag_id="target", continuation_data='{"size":"big"}')
        missing = arm(airflow.ledger, seconds=0, target_dag_id="nowhere")
        steering.cancel(airflow.ledger, [airflow.row(cancelled).id], utcnow(), "admin", None)

        airflow.assert_resumed_once(delayed)
        assert len(airflow.records(delayed, "launch")) == 1
        cancelled.await_end()
        assert cancelled.states()["all_done"] == "skipped"
        row = airflow.await_status(handed, "executed")
        started = Run(airflow, "target", row.target_run_id)
        assert started.await_end() == "success"
        assert airflow.records(started)[0]["value"] == row.output(json.dumps({"run": handed.run_id}))
        # Airflow 3.2.0 answers a conf that it refuses with a bare 500.
        refusal = "Airflow gave no clear answer" if airflow_version is OLDEST else "RUN_REFUSED"
        for row, code in [(refused, refusal), (missing, "MISSING_TARGET_DAG")]:
            message = wait_until(lambda row=row: queries.get(airflow.ledger, row.id).error_message, code)
            assert message.startswith(code)
        assert airflow.trigger("delay_monitor").await_end() == "success"
        assert airflow.api.get(f"/delays/api/v1/delays/{refused.id}").json()["id"] == refused.id

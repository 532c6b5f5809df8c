"""The built package, set up as the README says, on each line of Airflow's releases.

The other modules run on 3.4, so 3.3 is the line that this one always runs.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys

import pytest

from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.reading import queries
from devtools.airflow import Run
from devtools.processes import wait_until
from devtools.servers import Postgres
from tests.live import late_cancels
from tests.live.conftest import code_blocks
from tests.live.parking import SMALL, at_the_back, await_handed_back, await_shelved, backfill, park_a_crowd
from tests.support import ROOT, arm

VERSIONS = {
    # It sets no upper bound on these two, and cannot run a task with their newest releases.
    "3.2": ("git", ["apache-airflow==3.2.2", "cadwyn==7.0.0", "fastapi==0.136.3"]),
    "3.3": ("wheel", ["apache-airflow<3.4"]),
    "3.4": ("wheel", ["apache-airflow==3.4.1"]),
}


def run(*command, cwd=ROOT):
    # The new environment compiles what it imports, once. To compile all of it would take half a minute.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--quiet", *arguments)


def build_wheel(folder):
    uv("build", "--wheel", "--out-dir", folder)
    return next(folder.glob("*.whl")).as_uri()


def commit_work_tree(folder):
    git = ["git", f"--git-dir={folder}", f"--work-tree={ROOT}"]
    run("git", "init", "--bare", folder)
    run(*git, "add", "airflow_delay_provider", "pyproject.toml", "README.md", "LICENSE")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Snapshot")
    return f"git+{folder.as_uri()}"


def make_environment(folder, version):
    source, requirements = VERSIONS[version]
    url = build_wheel(folder / "wheel") if source == "wheel" else commit_work_tree(folder / "repository")
    uv("venv", "--python", sys.executable, folder / "venv")
    package = f"airflow-delay-provider[postgres] @ {url}"
    uv("pip", "install", "--python", folder / "venv/bin/python", *requirements, package, "pytest")


@pytest.fixture(
    params=[
        pytest.param("3.2", marks=pytest.mark.variant),
        "3.3",
        pytest.param("3.4", marks=pytest.mark.variant),
    ]
)
def python(request, tmp_path_factory, worker_id):
    """An environment with the work tree's package. Of pytest's two workers, the first to need it makes it."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / f"airflow-{request.param}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "venv").exists():
            make_environment(folder, request.param)
    return folder / "venv/bin/python"


# It starts no component of Airflow, so it need not wait its turn among the live tests.
@pytest.mark.xdist_group("others")
def test_it_installs_outside_the_checkout_and_finds_the_private_names_that_it_uses(python, tmp_path):
    assert list(python.parents[1].glob("lib/*/site-packages/airflow_delay_provider/py.typed"))
    contract = shutil.copy(ROOT / "tests/airflow_internals/test_airflow_contract.py", tmp_path)
    run(python, "-m", "pytest", "-q", contract, cwd=tmp_path)


def test_the_installed_package_does_its_main_jobs(install, python, request, tmp_path):
    server = request.getfixturevalue("postgres") if Postgres.is_installed() else None
    ledger = server and server.airflow_connection(server.create_database())
    metadata = server.url(server.create_database()) if server else f"sqlite:///{tmp_path}/airflow.db"
    settings = {"database.sql_alchemy_conn": metadata, **SMALL}
    files = ("plain.py", "shapes.py", "handoff.py", "parking.py", "gated.py")
    with install(*files, ledger=ledger, settings=settings, python=python, migrated=False) as airflow:
        airflow.cli("db", "migrate")
        for name, code in zip(("sequence", "delay_monitor"), code_blocks("README.md"), strict=True):
            (airflow.dags / f"{name}.py").write_text(code)
        airflow.start()
        airflow.keeper()
        # Shelved at first. The other checks run while it waits.
        far_off = airflow.park(amount=38)
        await_shelved(airflow, far_off)
        delayed, handed = airflow.trigger("plain", {"amount": 3}), airflow.trigger("hand_off", {"amount": 1})
        cancelled = airflow.park("cancellable")
        refused = arm(airflow.ledger, seconds=0, target_dag_id="target", continuation_data='{"size":"big"}')
        arm(airflow.ledger, seconds=0, target_dag_id="nowhere")
        await_shelved(airflow, cancelled)
        assert airflow.steer("/delays/cancel", key=cancelled.run_id)["count"] == 1

        await_handed_back(airflow, [far_off], 1)
        airflow.assert_resumed_once(delayed)
        assert len(airflow.records(delayed, "launch")) == 1
        cancelled.await_end()
        assert cancelled.states()["all_done"] == "skipped"
        row = airflow.await_status(handed, "executed")
        started = Run(airflow, "target", row.target_run_id)
        assert started.await_end() == "success"
        assert airflow.records(started)[0]["value"] == row.output(json.dumps({"run": handed.run_id}))
        message = wait_until(lambda: queries.get(airflow.ledger, refused.id).error_message, "the refusal")
        assert message.startswith("RUN_REFUSED")
        missing = wait_until(
            lambda: blocked_targets.current(airflow.ledger).get("nowhere"), "the missing target"
        )
        assert missing.reason.startswith("MISSING_TARGET_DAG")
        airflow.run_monitor()
        assert airflow.await_status(airflow.trigger("onboarding"), "waiting").task_id == "wait"
        late_cancels.assert_late_cancels_stop_work_behind_a_full_pool(airflow)

        airflow.kill("triggerer")
        crowd, _ = park_a_crowd(airflow, 6)
        wait_until(lambda: at_the_back(airflow), "the stamps")
        backfill(airflow)
        await_shelved(airflow, *crowd)
        crowd[0].mark("wait", "success")
        airflow.act("resume", crowd[-1])
        for each in (far_off, crowd[-1], airflow.trigger("plain", {"amount": 1})):
            airflow.assert_resumed_once(each)
        assert len(airflow.records(far_off, "launch")) == 1
        assert "marked as succeeded" in airflow.await_status(crowd[0], "cancelled").error_message
        assert "The keeper cannot" not in airflow.children["api-server"].log.read_text()

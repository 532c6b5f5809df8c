"""``skip_delays()`` under ``dag.test()``, which needs a process of its own."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.live.conftest import code_blocks
from tests.support import ROOT

# It starts no component of Airflow, so it need not wait its turn among the live tests.
pytestmark = pytest.mark.xdist_group("others")

EXAMPLES = sorted((ROOT / "dags").glob("example_*.py"))


def test_a_users_tests_and_the_manuals_pass_without_the_configured_ledger(install):
    # Any use of this ledger fails, as its Connection does not exist.
    with install("skipped.py", *EXAMPLES, settings={"delay.conn_id": "absent"}) as airflow:
        dag, tutorials_tests = code_blocks("docs/guide/tutorial.md")
        (airflow.dags / "welcome.py").write_text(dag)
        suite = airflow.home / "suite"
        suite.mkdir()
        shutil.copy(Path(__file__).with_name("skipping.py"), suite / "test_skipping.py")
        (example,) = code_blocks("docs/guide/test-your-dags.md")
        (suite / "test_welcome.py").write_text(tutorials_tests)
        (suite / "test_manual.py").write_text(example)
        command = [airflow.python, "-m", "pytest", "-q", "--show-capture=no", f"--basetemp={suite}/tmp"]
        result = subprocess.run(
            command, cwd=suite, env=airflow.env, capture_output=True, text=True, timeout=300
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "15 passed" in result.stdout

"""``skip_delays()`` under ``dag.test()``, which needs a process of its own."""

import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    ROOT / f"dags/example_{name}.py" for name in ("batches", "deletion", "reminders", "sequence", "approval")
]


def test_a_users_tests_and_the_manuals_pass_without_the_configured_ledger(install):
    # Any use of this ledger fails, as its Connection does not exist.
    with install("skipped.py", *EXAMPLES, settings={"delay.conn_id": "absent"}) as airflow:
        suite = airflow.home / "suite"
        suite.mkdir()
        shutil.copy(Path(__file__).with_name("skipping.py"), suite / "test_skipping.py")
        (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
        (suite / "test_manual.py").write_text(example)
        command = [airflow.python, "-m", "pytest", "-q", "--show-capture=no", f"--basetemp={suite}/tmp"]
        result = subprocess.run(
            command, cwd=suite, env=airflow.env, capture_output=True, text=True, timeout=300
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "11 passed" in result.stdout

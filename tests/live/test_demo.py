"""What ``make demo`` runs."""

import re
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest

from devtools.processes import Child, free_port, wait_until
from tests.support import ROOT

DEMO = [sys.executable, "-m", "devtools.demo"]


def test_the_demo_runs_leaves_delays_to_play_with_and_stops_whole(tmp_path):
    port = free_port()
    demo = Child([*DEMO, "--port", str(port), "--folder", tmp_path], tmp_path / "output", cwd=ROOT)
    try:
        wait_until(lambda: demo.require_alive() or "Ctrl-C" in demo.log.read_text(), "the demo", timeout=300)
        output = demo.log.read_text()
        assert re.search("wait: deferred.*second_batch: success.*ended: success", output, re.DOTALL)
        shown = dict(re.findall(r"^  (\w+) +(.+)$", output, re.MULTILINE))
        login = {"username": shown["Login"], "password": shown["Password"]}
        assert httpx.post(f"{shown['Airflow']}/auth/token", json=login, trust_env=False).is_success

        def has_playthings():
            listed = subprocess.check_output(["sh", "-c", shown["Terminal"]], text=True)
            return all(
                key in listed
                for key in ("release/", "example_batches", "customer/", "renewal/", "request/", "account/")
            )

        wait_until(has_playthings, "the delays", every=0.5)
        family = demo.family()
        demo.process.send_signal(signal.SIGINT)
        assert demo.process.wait(30) == 0
        _, alive = psutil.wait_procs(family, timeout=5)
        assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    finally:
        demo.kill()


@pytest.mark.parametrize(("port", "message"), [(None, "already in use"), ("80a", "from 1 to 65535")])
def test_a_port_that_cannot_be_used_gets_a_message(tmp_path, port, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*DEMO, "--port", port or str(taken.getsockname()[1]), "--folder", tmp_path]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(f".*{message}.*make demo PORT=\\d+\n", result.stderr)
    assert list(tmp_path.iterdir()) == []

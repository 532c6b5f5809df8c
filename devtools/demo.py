"""``make demo``: run the batch example on a fresh local Airflow, and leave delays to play with."""

import argparse
import json
import os
import shlex
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from devtools.airflow import FINISHED, Airflow, Run
from devtools.processes import wait_until

ROOT = Path(__file__).parents[1]
DELAY_SECONDS = 10
PLAYTHINGS = (
    ("example_batches", {"delay_amount": 10, "delay_unit": "minutes"}),
    ("example_deploy_soak", {}),
    ("example_sequence", {}),
    ("example_approval", {}),
    ("example_batches", {"delay_amount": 6, "delay_unit": "hours"}),
    ("example_schedule_reminders", {}),
    ("example_close_account", {}),
)
SETTINGS = {
    # So that a DAG file which you add shows within seconds.
    "dag_processor.refresh_interval": 5,
    # A worker often lingers for this long after its task, and the demo has only four.
    "workers.min_heartbeat_interval": 1,
}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def say(message: str) -> None:
    print(f"{time.strftime('%H:%M:%SZ', time.gmtime())}  {message}", flush=True)


def require_free_port(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 65536:
        sys.exit(f"PORT is {text!r}. Give a number from 1 to 65535, as in: make demo PORT=8081")
    port = int(text)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        sys.exit(
            f"Port {port} cannot be used: {cause}. Choose another, as in: make demo PORT={port % 65535 + 1}"
        )
    return port


def narrate(run: Run) -> str:
    """Say each change of a task's state, and return the run's final state."""
    seen: dict[str, str | None] = {}

    def has_ended() -> bool:
        run.airflow.require_alive()
        ended = run.info()["state"] in FINISHED
        for name, state in run.states().items():
            if state in (*FINISHED, "deferred") and seen.get(name) != state:
                seen[name] = state
                say(f"  {name}: {state}")
                if state == "deferred":
                    deadline = run.xcom(name, "delay")["_meta_"]["executeAt"]
                    say(f"  No worker is held. It resumes at {deadline}.")
        return ended

    wait_until(has_ended, "the run to end", timeout=300, every=0.5)
    return str(run.info()["state"])


def await_quiet(airflow: Airflow) -> None:
    """Let the monitor's first run end. On SQLite its requests would stall ours for seconds."""

    def have_settled() -> bool:
        tasks = airflow.call("GET", "/dags/~/dagRuns/~/taskInstances")["task_instances"]
        return any(task["state"] in FINISHED for task in tasks)

    with suppress(TimeoutError):
        wait_until(have_settled, "the first tasks", timeout=30)


def run_example(airflow: Airflow) -> bool:
    say(f"Running example_batches: first_batch >> wait ({DELAY_SECONDS} seconds) >> second_batch")
    run = airflow.trigger("example_batches", {"delay_amount": DELAY_SECONDS})
    state = narrate(run)
    if state == "success":
        say(f"second_batch received {json.dumps(run.xcom('wait'))}")
    say(f"The run ended: {state}. Its logs are in {airflow.home / 'logs'}.")
    return state == "success"


def stay_up(airflow: Airflow) -> None:
    for dag_id in ("example_remind", "example_delete_account"):
        airflow.await_dag(dag_id)
    for dag_id, conf in PLAYTHINGS:
        airflow.trigger(dag_id, conf)
    exports = airflow.home / "env.sh"
    names = [name for name in airflow.env if name.startswith("AIRFLOW") or name == "PATH"]
    exports.write_text("".join(f"export {name}={shlex.quote(airflow.env[name])}\n" for name in names))
    print(
        f"\nA few delays are starting. Steer them under Delays in Airflow's navigation.\n"
        f"  Airflow   {airflow.url}\n"
        f"  Login     admin\n"
        f"  Password  {airflow.password}\n"
        f"  Terminal  . {shlex.quote(str(exports))} && airflow delays list\n"
        "Press Ctrl-C to stop.",
        flush=True,
    )
    while True:
        airflow.require_alive()
        time.sleep(1)


def _ignore_signals() -> None:
    """Keep a second Ctrl-C from cutting the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _stop(*_: object) -> None:
    _ignore_signals()
    raise KeyboardInterrupt


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", default="8080")
    parser.add_argument("--once", action="store_true", help="exit once the run has ended, with its status")
    parser.add_argument("--folder", type=Path, default=ROOT / ".demo", help="where to keep AIRFLOW_HOME")
    args = parser.parse_args()
    port = require_free_port(args.port)
    # Named after the port, which is free, so this is never the home of a demo that still runs.
    home = args.folder.resolve() / str(port)
    shutil.rmtree(home, ignore_errors=True)
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    with Airflow(home, ROOT / "dags", SETTINGS, port=port) as airflow:
        try:
            say(f"Creating Airflow's database in {home}")
            airflow.cli("db", "migrate")
            say("Starting the API server, the scheduler, the DAG processor and the triggerer")
            airflow.start()
            await_quiet(airflow)
            succeeded = run_example(airflow)
            if succeeded and not args.once:
                stay_up(airflow)
            return 0 if succeeded else 1
        except KeyboardInterrupt:
            return 130 if args.once else 0
        except (RuntimeError, TimeoutError) as error:
            sys.exit(f"{error}\nAirflow's logs are in {home}.")
        finally:
            _ignore_signals()


if __name__ == "__main__":
    sys.exit(main())

"""Each feature through the operators' arming, the hook and the CLI, on a small and a large Postgres ledger.

Run as a module, this file times the first two in a process that has the installation's settings.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from datetime import UTC
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.ledger.store.model import utcnow
from benchmarks.ledger import DAY, milliseconds, new_results, new_run, show_all
from benchmarks.rest import installation
from benchmarks.seed import empty_ledger, seed
from devtools.airflow import Airflow

SIZES = (300, 600_000)
MANY = 3_000
Cases = dict[str, Callable[[], object]]


def _armings() -> Cases:
    from airflow_delay_provider import Window
    from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
    from airflow_delay_provider.flow import Flow
    from airflow_delay_provider.service import operator_arming
    from airflow_delay_provider.timing.deadline import TimeRules

    def arm(rules: TimeRules, **terms: Any) -> None:
        asked = operator_arming.Terms(rules, UTC, None, 0, None)._replace(**terms)
        operator_arming.arm(open_ledger(), new_run("wait"), lambda: asked, is_retry=False)

    hour, office = TimeRules(duration="1h"), Window(hours="9-17", days="mon-fri", holidays="DE")
    return {
        "Operator, arm": partial(arm, hour),
        "Operator, arm with debounce": partial(arm, hour, flow=Flow("replace"), key="busy"),
        "Operator, arm with 900 kB of data": partial(arm, hour, data={"ids": list(range(140_000))}),
        "Operator, arm 400 business days": partial(
            arm, TimeRules(delay_amount=400, delay_unit="days", window=office, business_time=True)
        ),
    }


def _hook_calls(keys: Iterator[str]) -> Cases:
    from airflow_delay_provider import DelayHook

    hook = DelayHook()
    return {
        "Hook, list 100": partial(hook.list, status="waiting", limit=100),
        f"Hook, list {MANY:,}": partial(hook.list, dag_id="many"),
        "Hook, history": partial(hook.history, 1),
        "Hook, cancel by key": lambda: hook.cancel(key=next(keys))[0],
        "Hook, resume by key": lambda: hook.resume(key=next(keys))[0],
        "Hook, signal": lambda: hook.signal(key=next(keys), data={"approved": True})[0],
        "Hook, extend by key": lambda: hook.reschedule(key=next(keys), duration="1h", extend=True)[0],
        f"Hook, extend {MANY:,}": partial(
            hook.reschedule, dag_id="many", all=True, duration="1h", extend=True
        ),
        "Hook, hold and release": lambda: hook.release(hook.hold(client_id=3, duration="1h").id),
    }


def _commands(airflow: Airflow) -> Cases:
    delays = partial(airflow.cli, "delays")
    return {
        "CLI, Airflow's own `pools list`": partial(airflow.cli, "pools", "list"),
        "CLI, list": partial(delays, "list"),
        "CLI, show": partial(delays, "show", "1"),
        "CLI, check": partial(delays, "check", check=False),
        "CLI, cancel by key": partial(delays, "cancel", "--key", "customer/1", "-y"),
        "CLI, signal": partial(delays, "signal", "--key", "customer/2", "-y"),
        "CLI, schedule": partial(
            delays, "schedule", "--target-dag-id", "remind", "--key", uuid4().hex, "--duration", "1h"
        ),
        "CLI, hold": partial(delays, "hold", "--client-id", "4", "--duration", "1s", "-y"),
        f"CLI, export {MANY:,}": partial(delays, "export", "-d", "many"),
        f"CLI, cancel {MANY:,}": partial(delays, "cancel", "-d", "many", "--all", "-y"),
        f"CLI, purge {MANY:,}": partial(delays, "purge", "-d", "many", "-y"),
    }


def interfaces() -> None:
    results = new_results()
    with installation() as airflow:
        for size in SIZES:
            with empty_ledger("Postgres") as (ledger, connection):
                locks.lease(ledger, locks.KEEPER, "a benchmark", utcnow(), DAY)
                seed(ledger, size)
                seed(ledger, MANY, target_dag_id="many")
                airflow.use_ledger(connection)
                output = subprocess.check_output([sys.executable, "-m", __name__], env=airflow.env, text=True)
                times = json.loads(output.splitlines()[-1])
                times |= {name: [milliseconds(command)] for name, command in _commands(airflow).items()}
                for name, samples in times.items():
                    results[f"{name}, ms"][f"{size:,} rows"] = samples
    show_all(results)


if __name__ == "__main__":
    cases = _armings() | _hook_calls(f"customer/{number}" for number in count(10))
    print(json.dumps({name: [milliseconds(call) for _ in range(5)] for name, call in cases.items()}))

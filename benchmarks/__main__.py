"""``make bench``, or ``make bench ARGS="one cpu"`` for some of the cases."""

import argparse
import os
import platform
import sys
import tempfile
import time
import traceback
from importlib import import_module
from importlib.metadata import version

# Each case is a function. This gives its module, which is imported only once AIRFLOW_HOME is set.
CASES = {
    "at_rest": "at_rest",
    "one": "waits",
    "together": "keeper",
    "due_together": "at_rest",
    "hundred_thousand": "at_rest",
    "without_triggerer": "keeper",
    "cpu": "waits",
    "start_check": "starts",
    "steered": "waits",
    "signal_link": "answers",
    "stopped_clocks": "answers",
    "imports": "waits",
    "pending": "handoff",
    "draining": "handoff",
    "nightly": "ledger",
    "purge": "ledger",
    "flow_control": "flow",
    "long_past": "flow",
    "throttled": "throttled",
    "full_throttle": "throttled",
    "throttled_start": "starts",
    "rest": "rest",
    "interfaces": "interfaces",
}

parser = argparse.ArgumentParser(description="Measure the provider beside the stock sensor.")
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)} (default: all)")
names = parser.parse_args().cases or list(CASES)
if unknown := set(names) - set(CASES):
    parser.error(f"no such case: {', '.join(sorted(unknown))}")
machine = f"{os.cpu_count()} cores, {platform.machine()}"
print(f"Airflow {version('apache-airflow')}, Python {platform.python_version()}, {machine}")
print("Each line: median (range, samples), and the ratio to the first line.\n")
with tempfile.TemporaryDirectory() as home:
    # This process imports Airflow too, and must not write to the user's own.
    os.environ |= {"AIRFLOW_HOME": home, "AIRFLOW__LOGGING__LOGGING_LEVEL": "WARNING"}
    failed = []
    for name in names:
        began = time.monotonic()
        try:
            getattr(import_module(f"benchmarks.{CASES[name]}"), name)()
        except Exception:
            # One case that fails should not cost the figures of the others.
            traceback.print_exc()
            failed.append(name)
        print(f"({name} took {time.monotonic() - began:.0f} s.)\n", flush=True)
if failed:
    sys.exit(f"These cases failed: {', '.join(failed)}")

"""``make bench``, or ``make bench ARGS="one cpu"`` for some of the cases."""

import argparse
import os
import platform
import tempfile
from importlib.metadata import version

from benchmarks import at_rest, flow, handoff, interfaces, keeper, ledger, rest, starts, throttled, waits

CASES = {
    case.__name__: case
    for case in (
        waits.one,
        keeper.together,
        keeper.parked,
        at_rest.at_rest,
        at_rest.due_together,
        at_rest.hundred_thousand,
        keeper.without_triggerer,
        waits.cpu,
        starts.start_check,
        waits.steered,
        waits.imports,
        handoff.pending,
        handoff.draining,
        ledger.nightly,
        ledger.purge,
        flow.flow_control,
        flow.long_past,
        throttled.throttled,
        throttled.full_throttle,
        starts.throttled_start,
        rest.rest,
        interfaces.interfaces,
    )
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
    for name in names:
        CASES[name]()

"""What a forked worker inherits. Anything else it has to import or compile in every launch."""

import json
import os
import subprocess
import sys

from tests.support import on_each_kind

A_LAUNCH = """
import re._compiler, sys
from datetime import UTC
from airflow_delay_provider.airflow_internals.worker.preload import preload

sys.argv = ["airflow", "scheduler"]
preload()
from airflow_delay_provider.airflow_internals.connections import ledger_connection
from airflow_delay_provider.timing.deadline import TimeRules, plan

# What Airflow itself needs to read a Connection.
ledger_connection._lookup("ledger")
inherited, compile_pattern, compiled = set(sys.modules), re._compiler.compile, []
now = ledger_connection.open_ledger().now()
re._compiler.compile = lambda pattern, flags: compiled.append(pattern) or compile_pattern(pattern, flags)
for rules in (TimeRules(duration="PT90M", time_of_day="9am"), TimeRules(until="2081-03-04T09:00:00Z")):
    plan(rules, now=now, zone=UTC, seed="")
print([*(set(sys.modules) - inherited), *(pattern for pattern in compiled if len(pattern) > 80)])
"""


@on_each_kind
def test_opening_the_ledger_and_reading_a_time_import_nothing_and_compile_no_long_pattern(database):
    ledger = {"AIRFLOW__DELAY__CONN_ID": "ledger", "AIRFLOW_CONN_LEDGER": json.dumps(database.connection)}
    output = subprocess.check_output([sys.executable, "-c", A_LAUNCH], env=os.environ | ledger, text=True)
    assert output.splitlines()[-1] == "[]"

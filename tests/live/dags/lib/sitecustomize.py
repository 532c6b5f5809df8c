"""Python runs this first in every process of a live test's Airflow, because this folder is on its path."""

import gc
import os
import sys
from importlib import import_module

# By default Python looks for garbage after every 700 new objects, which is a sixth of a component's start.
gc.set_threshold(100_000)

# Each task and each parse would import Airflow's `@task` anew, which is a quarter of its CPU time.
if sys.orig_argv[1:4] in (["-m", "airflow", "scheduler"], ["-m", "airflow", "dag-processor"]):
    os.register_at_fork(before=lambda: import_module("recording"))

"""Python runs this first in every process of a live test's Airflow, because this folder is on its path."""

import gc

# By default Python looks for garbage after every 700 new objects, which is a sixth of a component's start.
gc.set_threshold(100_000)

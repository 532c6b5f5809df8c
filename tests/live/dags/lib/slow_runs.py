"""As `airflow_local_settings`, this makes a run take longer to create than its lease lasts."""

import threading
import time
from functools import cache

from airflow_delay_provider.ledger.lifecycle.delayed_runs import LEASE


@cache
def sleep_once(run_id):
    time.sleep(LEASE.total_seconds() + 2)


def task_instance_mutation_hook(task_instance):
    if task_instance.dag_id == "slow_target" and threading.current_thread().name.startswith("keeper"):
        sleep_once(task_instance.run_id)

"""``DelayOperator`` beside ``WaitSensor(deferrable=True)``."""

import random
import subprocess
import sys
import time
from collections import defaultdict

from benchmarks.report import REPEATS, show
from benchmarks.rig import SIDES, cpu_seconds, running_rig

NO_PARSING = {"dag_processor.min_file_process_interval": 3600}


def one() -> None:
    """One delay at a time: from its deadline to the next task's start."""
    late, dice = defaultdict(list), random.Random(0)
    with running_rig() as rig:
        for side in SIDES * 4 * REPEATS:
            # Airflow's loops tick once a second. Without this, every sample would meet them in one phase.
            time.sleep(dice.random())
            run = rig.airflow.trigger(f"one_{side}")
            late[side].append(rig.lateness(run, rig.deadline(run)))
    show("One delay: deadline to next task started, s", late)


def cpu() -> None:
    """Fifty delays of 5 s, armed by real workers."""
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with running_rig(NO_PARSING) as rig:
        parts = {name: [child] for name, child in rig.airflow.children.items()}
        parts |= {"all components": list(rig.airflow.children.values())}
        parts |= {"both database servers": [rig.postgres.child, rig.mariadb.child]}
        for side in (*SIDES, "stock_with_xcoms") * REPEATS:
            before = {name: cpu_seconds(*children) for name, children in parts.items()}
            run = rig.airflow.trigger(f"batch_{side}")
            rig.await_end(run)
            # The DAG processor works off a callback for each task that a trigger ended.
            time.sleep(3)
            for name, children in parts.items():
                results[f"CPU per delay, {name}, ms"][side].append(
                    (cpu_seconds(*children) - before[name]) * 20
                )
            query = "SELECT count(*) FROM log WHERE run_id = :run AND task_id = 'wait' AND event = 'running'"
            results["Worker launches per delay"][side].append(rig.one(query, run=run.run_id) / 50)
    for case, samples in results.items():
        show(case, samples)


def steered() -> None:
    """From an action to the end of the delay's task."""
    took, dice = defaultdict(list), random.Random(0)
    with running_rig() as rig:
        for action in ("resume", "cancel") * 2 * REPEATS:
            took[action].append(rig.time_action(action, dice.random()))
    show("Action to task ended, s", took)


def imports() -> None:
    """Importing the operator in a DAG file."""
    code = "from airflow.sdk import DAG; from time import time; t = time(); {}; print(time() - t)"
    lines = {
        "stock": "from airflow.providers.standard.sensors.time_delta import WaitSensor",
        "ours": "from airflow_delay_provider import DelayOperator",
    }
    took = defaultdict(list)
    for side in SIDES * 5:
        output = subprocess.check_output([sys.executable, "-c", code.format(lines[side])], text=True)
        took[side].append(1000 * float(output.split()[-1]))
    show("Import, over airflow.sdk, ms", took)

"""Delays that the keeper ends, and the measures of how well the rest of an Airflow fares beside ours."""

import random
import time
from collections import defaultdict
from datetime import datetime, timedelta
from statistics import quantiles

import psutil

from airflow_delay_provider.ledger.store.model import utcnow
from benchmarks.report import REPEATS, show
from benchmarks.rig import ENOUGH_WORKERS, SIDES, Rig, running_rig
from devtools.airflow import Run
from devtools.processes import wait_until

Results = dict[str, dict[str, list[float]]]
GAP = "Another DAG, task to task, s"
SHORT = "A short delay: deadline to next task, s"
API = "Airflow's own API, p95 of 100 requests, ms"
CPU = "API server's CPU with no requests, % of a core"


def task_to_task(rig: Rig, runs: int) -> list[float]:
    gaps, dice = [], random.Random(0)
    for _ in range(runs):
        time.sleep(dice.random())
        run = rig.airflow.trigger("bystander")
        started = wait_until(lambda run=run: rig.task(run, "second").start_date, "the second task", 900)
        gaps.append((started - rig.task(run, "first").end_date).total_seconds())
    return gaps


def short_delays(rig: Rig, count: int, side: str = "ours") -> list[float]:
    runs = []
    for _ in range(count):
        runs.append(run := rig.airflow.trigger(f"one_{side}"))
        runs[-1] = run, rig.deadline(run)
    return [rig.lateness(run, deadline) for run, deadline in runs]


def api_p95(rig: Rig) -> float:
    times = []
    for _ in range(100):
        began = time.perf_counter()
        rig.airflow.call("GET", "/pools/default_pool")
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.02)
    return quantiles(times, n=20)[-1]


def idle_cpu(rig: Rig, seconds: float = 8) -> float:
    server = psutil.Process(rig.airflow.children["api-server"].process.pid)
    before = sum(server.cpu_times()[:2])
    time.sleep(seconds)
    return 100 * (sum(server.cpu_times()[:2]) - before) / seconds


def await_rest(rig: Rig, count: int) -> None:
    query = "SELECT count(*) FROM dag_run WHERE last_scheduling_decision > now()"
    wait_until(lambda: rig.one(query) >= count - 20, "the runs to be sent to the back", 600, every=1)


def _arm_together(rig: Rig, side: str, count: int, deadline: datetime) -> Run:
    """Have workers arm ``count`` waits in one run, all for one deadline, and each trigger be placed."""
    run = rig.airflow.trigger(f"together_{side}", {"count": count, "until": deadline.isoformat()})
    waiting = """SELECT count(*) FROM task_instance ti JOIN trigger t ON t.id = ti.trigger_id
        WHERE run_id = :run AND (t.triggerer_id IS NOT NULL OR t.queue IS NOT NULL)"""
    in_time = (deadline - utcnow()).total_seconds() - 2
    wait_until(lambda: rig.one(waiting, run=run.run_id) == count, "all to wait in time", in_time, every=1)
    return run


def together(count: int = 500) -> None:
    """Each side once, since workers take minutes to arm so many."""
    with running_rig(ENOUGH_WORKERS) as rig:
        began = utcnow()
        _arm_together(rig, "ours", 100, began + timedelta(hours=1))
        each = (utcnow() - began) / 100
        rig.forget_runs("together_ours")
        late = {}
        for side in SIDES:
            deadline = utcnow() + timedelta(seconds=10) + count * each * 1.1
            late[side] = [rig.lateness(_arm_together(rig, side, count, deadline), deadline)]
            rig.forget_runs(f"together_{side}")
    show(f"{count:,} due together: deadline to next task started, s", late)


def without_triggerer() -> None:
    """Deadlines and actions, with the triggerer dead."""
    took, dice = defaultdict(list), random.Random(0)
    with running_rig() as rig:
        rig.airflow.kill("triggerer")
        took["deadline to next task"] = short_delays(rig, 2 * REPEATS)
        for action in ("resume", "cancel") * REPEATS:
            took[f"{action} to task ended"].append(rig.time_action(action, dice.random()))
    for name, samples in took.items():
        show(f"With no triggerer: {name}, s", {"ours": samples})

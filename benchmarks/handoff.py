"""Delayed runs with up to a million pending, beside an empty ledger and beside parked sensors."""

import random
import time
from collections import defaultdict
from datetime import datetime, timedelta
from uuid import uuid4

from airflow_delay_provider.ledger import arming
from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import Attempt, Request, utcnow
from benchmarks.report import REPEATS, show
from benchmarks.rig import Rig, running_rig
from benchmarks.waits import QUICK_LOADING, idle_triggerer
from devtools.processes import wait_until


def _task_to_task(rig: Rig, runs: int) -> list[float]:
    gaps, dice = [], random.Random(0)
    for _ in range(runs):
        time.sleep(dice.random())
        run = rig.airflow.trigger("bystander")
        started = wait_until(lambda run=run: rig.task(run, "second").start_date, "the second task", 900)
        gaps.append((started - rig.task(run, "first").end_date).total_seconds())
    return gaps


def _schedule(rig: Rig, target: str, deadlines: list[datetime]) -> None:
    by = Attempt("bench", uuid4().hex, "schedule", -1, str(uuid4()), 1, 0, utcnow())
    requests = (
        Request(str(number), utcnow(), at, 1, "days", f'{{"customer":{number}}}', 0, target_dag_id=target)
        for number, at in enumerate(deadlines)
    )
    for batch in batched(requests):
        arming.arm_many(rig.ledger, by, batch)


def _created(rig: Rig, target: str, count: int, column: str = "queued_at") -> list[datetime]:
    """Wait for the target's runs, return their times in order, and delete them."""
    where = f"FROM dag_run WHERE dag_id = :dag AND {column} IS NOT NULL"
    wait_until(lambda: rig.one(f"SELECT count(*) {where}", dag=target) == count, "the runs", 900, every=1)
    times = [row[0] for row in rig.sql(f"SELECT {column} {where} ORDER BY 1", dag=target)]
    time.sleep(1)
    rig.forget_runs(target)
    return times


def _one_due(rig: Rig) -> list[float]:
    # Far enough apart for the dispatcher to defer between them.
    deadlines = [utcnow() + timedelta(seconds=6 + 7.3 * number) for number in range(3 * REPEATS)]
    _schedule(rig, "paused_target", deadlines)
    created = _created(rig, "paused_target", len(deadlines))
    return [(at - deadline).total_seconds() for at, deadline in zip(created, deadlines, strict=True)]


def _rate(rig: Rig, how: str, target: str = "paused_target", column: str = "queued_at") -> float:
    if how == "bare loop":
        rig.airflow.trigger("bare_loop", {"count": 1000, "target": target})
    else:
        _schedule(rig, target, [utcnow() + timedelta(seconds=2)] * 1000)
    times = _created(rig, target, 1000, column)
    return 999 / (times[-1] - times[0]).total_seconds()


def pending() -> None:
    """The cap on queued runs is lifted and the target is paused, so that the dispatcher is the limit."""
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    gap, rate = "Another DAG, task to task, s", "1,000 due together: runs created a second"
    with running_rig({"MAX_QUEUED_RUNS": 10_000}) as rig:
        results[gap]["empty ledger"] = _task_to_task(rig, 5 * REPEATS)
        results[rate]["bare loop"] = [_rate(rig, "bare loop") for _ in range(REPEATS)]
        for size, step in [("100,000 pending", 33_334), ("1,000,000 pending", 300_000)]:
            for _ in range(REPEATS):
                run = rig.airflow.trigger("bulk", {"count": step})
                rig.await_end(run)
                results["Scheduling in bulk, rows a second"][f"up to {size}"].append(run.xcom("schedule"))
            for _ in range(REPEATS):
                for name, value in idle_triggerer(rig, 8).items():
                    results[name][size].append(value)
            results[gap][size] = _task_to_task(rig, 5 * REPEATS)
            results["One due row: deadline to run created, s"][size] = _one_due(rig)
            results[rate][size] = [_rate(rig, "dispatcher") for _ in range(REPEATS)]
    for case, samples in results.items():
        show(case, samples)


def draining() -> None:
    """The default cap on queued runs, and a target that runs."""
    rates = defaultdict(list)
    with running_rig({"MAX_QUEUED_RUNS": 100}) as rig:
        for how in ("bare loop", "dispatcher") * REPEATS:
            rates[how].append(_rate(rig, how, "target", "end_date"))
    show("1,000 due together: runs finished a second", rates)


def parked() -> None:
    """What 1,000 runs that wait in a ``WaitSensor`` do to another DAG."""
    gaps = {}
    with running_rig(QUICK_LOADING) as rig:
        gaps["idle"] = _task_to_task(rig, REPEATS)
        rig.airflow.kill("scheduler")
        for _ in range(1000):
            rig.airflow.trigger("parked_stock")
        rig.sql("UPDATE dag_run SET state = 'running', start_date = now() WHERE dag_id = 'parked_stock'")
        since = time.time()
        rig.park("parked_stock", "stock", [utcnow() + timedelta(days=1)] * 1000)
        rig.await_triggers("parked_stock", 1000, since)
        for per_loop in (200, 20):
            rig.restart("scheduler", {"scheduler.max_dagruns_per_loop_to_schedule": per_loop})
            gaps[f"1,000 parked, {per_loop} runs a loop"] = _task_to_task(rig, REPEATS)
    show("Another DAG, task to task, s", gaps)

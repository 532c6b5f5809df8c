"""``DelayOperator`` beside ``WaitSensor(deferrable=True)``."""

import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow_delay_provider.ledger import queries, steering
from airflow_delay_provider.ledger.model import utcnow
from benchmarks.report import REPEATS, p99, show
from benchmarks.rig import SIDES, Rig, cpu_seconds, running_rig
from devtools.airflow import Run
from devtools.processes import wait_until

PLOT = Path("build/lateness.png")
# Airflow hands a triggerer 50 new triggers a loop, which only makes the set-up long.
QUICK_LOADING = {"triggerer.max_trigger_to_select_per_loop": 1000}


def _deadline(rig: Rig, run: Run) -> datetime:
    query = "SELECT kwargs FROM trigger t JOIN task_instance ti ON ti.trigger_id = t.id WHERE run_id = :run"
    kwargs = json.loads(wait_until(lambda: rig.sql(query, run=run.run_id), "the deferral")[0][0])
    if "scheduled_at" in kwargs:
        return datetime.fromisoformat(kwargs["scheduled_at"])
    return datetime.fromtimestamp(kwargs["moment"]["__data__"]["timestamp"], UTC)


def one() -> None:
    """One delay at a time: from its deadline to the next task's start."""
    late, dice = defaultdict(list), random.Random(0)
    with running_rig() as rig:
        for side in SIDES * 6 * REPEATS:
            # Airflow's loops tick once a second. Without this, every sample would meet them in one phase.
            time.sleep(dice.random())
            run = rig.airflow.trigger(f"one_{side}")
            deadline = _deadline(rig, run)
            started = wait_until(lambda run=run: rig.task(run, "after").start_date, "the next task")
            late[side].append((started - deadline).total_seconds())
    show("One delay: deadline to next task started, s", late)
    _plot(late)


def _plot(late: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for side, label in zip(SIDES, ["WaitSensor", "DelayOperator"], strict=True):
        axes.ecdf(late[side], label=f"{label} (n={len(late[side])})", linewidth=2)
    axes.set(
        xlabel="Seconds from the deadline to the next task's start", ylabel="Share of delays", xlim=(0, None)
    )
    axes.legend(loc="upper left")
    axes.grid(alpha=0.3)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    print(f"  Plotted in {PLOT}.")


def _fall_due(rig: Rig, side: str, count: int, apart: float) -> tuple[Run, datetime]:
    run, since = rig.hold(count), time.time()
    # Long enough for every trigger to start first.
    first = utcnow() + timedelta(seconds=6 + count / 60)
    rig.park("many", side, [first + timedelta(seconds=apart * number) for number in range(count)])
    rig.await_triggers("many", count, since)
    if utcnow() > first + timedelta(seconds=3):
        print("  (The triggers started after their deadline.)")
    time.sleep(max(0, (first - utcnow()).total_seconds()))
    rig.await_end(run)
    return run, first


def together() -> None:
    """Delays that fall due one by one, and 200 and 1,000 at once."""
    with running_rig(QUICK_LOADING) as rig:
        rounds = []
        for _ in range(REPEATS):
            run, _ = _fall_due(rig, "ours", 100, apart=0.13)
            rows = queries.search(rig.ledger, queries.Filter(dag_id="many", run_id=run.run_id))
            rounds.append(p99([row.lateness / timedelta(milliseconds=1) for row in rows]))
            rig.forget_runs("many")
        show("Deadline to row executed, p99 of 100 lone delays, ms", {"ours": rounds})
        for count in (200, 1000):
            late = defaultdict(list)
            for side in SIDES * REPEATS:
                run, deadline = _fall_due(rig, side, count, apart=0)
                query = "SELECT max(end_date) FROM task_instance WHERE run_id = :run AND task_id = 'wait'"
                late[side].append((rig.one(query, run=run.run_id) - deadline).total_seconds())
                rig.forget_runs("many")
            show(f"{count:,} due together: deadline to last task ended, s", late)


def cpu() -> None:
    """Fifty delays of 5 s, armed by real workers."""
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with running_rig() as rig:
        parts = {name: [child] for name, child in rig.airflow.children.items()}
        parts |= {"all components": list(rig.airflow.children.values())}
        parts |= {"both database servers": [rig.postgres.child, rig.mariadb.child]}
        for side in (*SIDES, "stock_with_xcoms") * 2 * REPEATS:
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


def idle_triggerer(rig: Rig, seconds: float = 12) -> dict[str, float]:
    """Measure the triggerer, and the ledger's load, while nothing is due."""
    triggerer = rig.airflow.children["triggerer"]
    (asked, _), used = rig.ledger_load(), cpu_seconds(triggerer)
    warnings = triggerer.log.read_text().count("was blocked")
    time.sleep(seconds)
    used, (asked_now, connections) = cpu_seconds(triggerer) - used, rig.ledger_load()
    return {
        "triggerer memory, MB": sum(process.memory_full_info().pss for process in triggerer.family()) / 1e6,
        "triggerer idle CPU, % of a core": 100 * used / seconds,
        "ledger queries and pings a second": (asked_now - asked) / seconds,
        "ledger connections": connections,
        "blocked-loop warnings": triggerer.log.read_text().count("was blocked") - warnings,
    }


def waiting() -> None:
    """1,000 and 10,000 waits of a day. The scheduler is stopped, to leave the triggerer a core."""
    with running_rig({**QUICK_LOADING, "triggerer.capacity": 10_000}) as rig:
        for count in (1000, 10_000):
            rig.hold(count)
            rig.airflow.kill("scheduler")
            results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
            for side in SIDES:
                rig.airflow.kill("triggerer")
                rig.park("many", side, [utcnow() + timedelta(days=1)] * count)
                since = time.time()
                rig.restart("triggerer")
                rig.await_triggers("many", count, since)
                time.sleep(5)
                for _ in range(REPEATS):
                    for name, value in idle_triggerer(rig).items():
                        results[name][side].append(value)
            for name, samples in results.items():
                show(f"{count:,} waiting: {name}", samples)
            rig.forget_runs("many")
            rig.restart("scheduler")


def full() -> None:
    """A 5 s delay behind a triggerer that is full."""
    with running_rig({"triggerer.capacity": 20}) as rig:
        rig.hold(20)
        since = time.time()
        rig.park("many", "stock", [utcnow() + timedelta(days=1)] * 20)
        rig.await_triggers("many", 20, since)
        runs = []
        for side in SIDES * REPEATS:
            run = rig.airflow.trigger(f"one_{side}")
            runs.append((side, run, _deadline(rig, run)))
        time.sleep(75)
        rig.forget_runs("many")
        late = defaultdict(list)
        for side, run, deadline in runs:
            rig.await_end(run)
            late[side].append((rig.task(run, "after").start_date - deadline).total_seconds())
    show("A 5 s delay behind a full triggerer, whose slots are freed after 75 s: lateness, s", late)


def steered() -> None:
    """From an action to the end of the delay's task."""
    took, dice = defaultdict(list), random.Random(0)
    with running_rig() as rig:
        for action in (steering.resume, steering.cancel) * 2 * REPEATS:
            run = rig.airflow.trigger("long_ours")
            _deadline(rig, run)
            time.sleep(2 + dice.random())
            (row,) = queries.search(rig.ledger, queries.Filter(dag_id=run.dag_id, run_id=run.run_id))
            action(rig.ledger, [row.id], acted := utcnow(), "bench", None)
            rig.await_end(run)
            took[action.__name__].append((rig.task(run, "wait").end_date - acted).total_seconds())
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

"""Delayed runs with up to a million pending, beside an empty ledger."""

import time
from collections import defaultdict
from datetime import datetime, timedelta
from uuid import uuid4

from airflow_delay_provider.ledger.keys import runs_by_key
from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.store.database import batched
from airflow_delay_provider.ledger.store.model import Attempt, DelayRequest, utcnow
from airflow_delay_provider.ledger.store.options import Options
from benchmarks.keeper import CPU, idle_cpu, task_to_task
from benchmarks.report import REPEATS, show
from benchmarks.rig import Rig, running_rig
from benchmarks.seed import seed
from devtools.processes import wait_until


def _schedule(rig: Rig, target: str, deadlines: list[datetime]) -> None:
    by = Attempt("bench", uuid4().hex, "schedule", -1, str(uuid4()), 1, 0, utcnow())
    common = {"client_id": 0, "options": Options(delay_amount=1, delay_unit="days"), "target_dag_id": target}
    requests = (
        DelayRequest(utcnow(), at, f'{{"customer":{number}}}', key=uuid4().hex, stated_at=at, **common)
        for number, at in enumerate(deadlines)
    )
    for batch in batched(requests):
        runs_by_key.book(
            rig.ledger, runs_by_key.Booker.task(by), [(request, Rule("add")) for request in batch]
        )


def _created(rig: Rig, target: str, count: int, column: str = "queued_at") -> list[datetime]:
    """Wait for the target's runs, return their times in order, and delete them."""
    where = f"FROM dag_run WHERE dag_id = :dag AND {column} IS NOT NULL"
    wait_until(lambda: rig.one(f"SELECT count(*) {where}", dag=target) == count, "the runs", 900, every=1)
    times = [row[0] for row in rig.sql(f"SELECT {column} {where} ORDER BY 1", dag=target)]
    time.sleep(1)
    rig.forget_runs(target)
    return times


def _one_due(rig: Rig) -> list[float]:
    deadlines = [utcnow() + timedelta(seconds=2 + 1.3 * number) for number in range(3 * REPEATS)]
    _schedule(rig, "target", deadlines)
    created = _created(rig, "target", len(deadlines))
    return [(at - deadline).total_seconds() for at, deadline in zip(created, deadlines, strict=True)]


def _rate(rig: Rig, how: str, column: str = "queued_at", count: int = 500) -> float:
    if how == "bare loop":
        run = rig.airflow.trigger("bare_loop", {"count": count})
        wait_until(lambda: rig.task(run, "request_runs").start_date, "the loop")
    else:
        _schedule(rig, "target", [utcnow() + timedelta(seconds=2)] * count)
    times = _created(rig, "target", count, column)
    return (count - 1) / (times[-1] - times[0]).total_seconds()


def pending() -> None:
    """The cap on queued runs is lifted and the target may run none, so that creating runs is the limit."""
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    gap, rate = "Another DAG, task to task, s", "500 due together: runs created a second"
    with running_rig({"delay.max_queued_runs": 10_000, "TARGET_RUNS": 0}) as rig:
        results[gap]["empty ledger"] = task_to_task(rig, 7)
        results[rate]["bare loop"] = [_rate(rig, "bare loop") for _ in range(REPEATS)]
        seed(rig.ledger, 1_000_000, target_dag_id="target")
        size = "1,000,000 pending"
        results[gap][size] = task_to_task(rig, 7)
        results["One due row: deadline to run created, s"][size] = _one_due(rig)
        results[rate][size] = [_rate(rig, "keeper") for _ in range(REPEATS)]
        results[CPU][size] = [idle_cpu(rig)]
    for case, samples in results.items():
        show(case, samples)


def draining() -> None:
    """The default cap on queued runs, and a target that runs."""
    rates = defaultdict(list)
    with running_rig() as rig:
        for how in ("bare loop", "keeper"):
            rates[how].append(_rate(rig, how, "end_date", 300))
    show("300 due together: runs finished a second", rates)

"""What the start check costs a task, and what a throttle adds to the start of a delayed run."""

import time
from datetime import timedelta
from uuid import uuid4

from airflow_delay_provider.ledger.keys import runs_by_key
from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.lifecycle import delayed_runs, starts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Ledger, batched
from airflow_delay_provider.ledger.store.model import DelayRequest, utcnow
from airflow_delay_provider.ledger.store.options import Options, Rate
from benchmarks.ledger import new_results, new_run, show_all
from benchmarks.report import REPEATS
from benchmarks.rig import running_rig
from benchmarks.seed import empty_ledger, refresh_statistics
from devtools.airflow import Run
from devtools.processes import wait_until

GRACE = timedelta(seconds=30)
TASKS = {
    "second": "follows no delay",
    "first": "begins a run that is not delayed",
    "after_plain": "follows a pause",
    "after_throttled": "follows a throttled pause",
}


def start_check() -> None:
    """The CPU time that a real worker spends on the policy and the check."""
    results = new_results()
    samples = results["CPU of the start check in a task that ..., ms"]
    with running_rig() as rig:
        rig.airflow.await_dag("checked_target")
        for number in range(2 * REPEATS):
            run = rig.airflow.trigger("checked")
            delay_id = rig.airflow.steer(
                "/delays", target_dag_id="checked_target", key=number, duration="1s"
            )["id"]
            rig.await_end(run)
            for task_id, name in TASKS.items():
                samples[name].append(run.xcom(task_id, "check_ms"))
            wait_until(lambda delay_id=delay_id: queries.get(rig.ledger, delay_id).started_at, "the run")
            target = Run(rig.airflow, "checked_target", queries.get(rig.ledger, delay_id).target_run_id)
            rig.await_end(target)
            samples["begins a delayed run"].append(target.xcom("work", "check_ms"))
    show_all(results)


def _make_due(ledger: Ledger, target: str, count: int, rate: Rate | None) -> None:
    now, by, options = utcnow(), runs_by_key.Booker.task(new_run()), Options(rate=rate)
    requests = (
        DelayRequest(now, now, "{}", 0, options, uuid4().hex, "", target, rate and target, now)
        for _ in range(count)
    )
    for batch in batched(requests, 2000):
        runs_by_key.book(ledger, by, [(request, Rule()) for request in batch])


def _start_a_batch(ledger: Ledger, target: str) -> tuple[float, float]:
    """Return the milliseconds for each run: of the keeper's work in the ledger, and of its task's."""
    began, now = time.perf_counter(), utcnow()
    leased, _ = delayed_runs.lease(ledger, delayed_runs.due(ledger, target, now, 20), now, GRACE, 20)
    fired = delayed_runs.complete(ledger, leased, utcnow())
    fired_at = time.perf_counter()
    for row in fired:
        starts.ask(ledger, [row.id], utcnow, GRACE)
    return 1000 * (fired_at - began) / len(fired), 1000 * (time.perf_counter() - fired_at) / len(fired)


def throttled_start(due: int = 10_000) -> None:
    """The ledger's part of starting a delayed run, among many that are due, in a throttle that has room."""
    results = new_results()
    rates = {"no throttle": None, "a throttle": Rate(limit=100_000, per=timedelta(hours=1))}
    for kind in ("SQLite", "Postgres", "MariaDB"):
        with empty_ledger(kind) as (ledger, _):
            for target, rate in rates.items():
                _make_due(ledger, target, due, rate)
            refresh_statistics(ledger)
            for target in [*rates] * 5 * REPEATS:
                firing, starting = _start_a_batch(ledger, target)
                results[f"{kind}: to fire a run, ms"][target].append(firing)
                results[f"{kind}: to fire a run and check its start, ms"][target].append(firing + starting)
    show_all(results)

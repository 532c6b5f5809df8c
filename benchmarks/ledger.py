"""The ledger's large jobs, without Airflow: a nightly schedule, the keeper's queries, and a purge."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from unittest.mock import patch
from uuid import uuid4

import psutil
import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import holds, throttles
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.lifecycle import delayed_runs, following, pauses, purging
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Attempt, utcnow
from airflow_delay_provider.ledger.store.schema import delays
from benchmarks.report import show
from benchmarks.seed import empty_ledger, refresh_statistics, seed

DAY = timedelta(days=1)
Results = dict[str, dict[str, list[float]]]


def new_results() -> Results:
    return defaultdict(lambda: defaultdict(list))


def show_all(results: Results) -> None:
    for case, samples in results.items():
        show(case, samples)


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def with_memory(work: Callable[[], object], process: psutil.Process) -> tuple[float, float]:
    """Return the seconds that the work takes, and the most megabytes that the process grows by meanwhile."""
    sizes = [process.memory_info().rss]
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(milliseconds, work)
        while not taken.done():
            sizes.append(process.memory_info().rss)
            time.sleep(0.05)
    return taken.result() / 1000, (max(sizes) - sizes[0]) / 2**20


def new_run(task_id: str = "schedule") -> Attempt:
    return Attempt("renewals", f"run_{uuid4()}", task_id, -1, str(uuid4()), 1, 0, utcnow())


def _arm(ledger: Ledger, key: str | None = None) -> None:
    from airflow_delay_provider.service import operator_arming
    from airflow_delay_provider.timing.deadline import TimeRules

    terms = operator_arming.Terms(TimeRules(duration="1h"), UTC, None, 0, key)
    operator_arming.arm(ledger, new_run("wait"), lambda: terms, is_retry=False)


def _round_trips(ledger: Ledger, key: str | None) -> int:
    statements = []

    def note(*call: object) -> None:
        statements.append(call[2])

    sa.event.listen(ledger.engine, "before_cursor_execute", note)
    _arm(ledger, key)
    sa.event.remove(ledger.engine, "before_cursor_execute", note)
    return len(statements)


def one_night(ledger: Ledger, runs: int, shift: Callable[[int], int]) -> None:
    """Schedule a reminder for each customer, ``shift(customer)`` days later than on the first night."""
    from airflow_delay_provider.service import scheduling, targets
    from airflow_delay_provider.service.callers import Caller

    first = datetime(utcnow().year + 2, 1, 1, 9, tzinfo=UTC)

    def reminders() -> Iterator[scheduling.DelayedRun]:
        for n in range(runs):
            at = first + (n * 7919 % 365 + shift(n)) * DAY
            yield scheduling.DelayedRun(dag_id="remind", key=f"renewal/{n}", at=at, data={"customer": n})

    # There is no Airflow to ask for the target.
    with patch.object(targets, "require_startable"):
        scheduling.schedule_runs(
            ledger, Caller("bench", attempt=new_run()), reminders(), UTC, cancel_missing=True
        )


def nightly(runs: int = 100_000) -> None:
    """Three nights, each of which names ``runs`` customers."""
    nights = {"First write": lambda _: 0, "1% changed": lambda n: n % 100 == 0, "All moved": lambda _: 2}
    results = new_results()
    for kind in ("Postgres", "SQLite"):
        with empty_ledger(kind) as (ledger, _):
            for name, key in [("no key", None), ("a key", "k")]:
                results["Arming: round trips, of which 0.1.0 had 6"][f"{kind}, {name}"] = [
                    _round_trips(ledger, key)
                ]
            for name, shift in nights.items():
                seconds, growth = with_memory(lambda: one_night(ledger, runs, shift), psutil.Process())  # noqa: B023
                results[f"{kind}, a night of {runs:,}: rows a second"][name] = [runs / seconds]
                results[f"{kind}, a night of {runs:,}: growth in MB"][name] = [growth]
    show_all(results)


def keepers_queries(ledger: Ledger) -> dict[str, Callable[[], object]]:
    now = utcnow()
    return {
        "delayed_runs.deadlines_around": lambda: delayed_runs.deadlines_around(ledger, now),
        "delayed_runs.due_targets": lambda: list(delayed_runs.due_targets(ledger, now)),
        "delayed_runs.due": lambda: delayed_runs.due(ledger, "other", now, 20),
        "delayed_runs.abandoned": lambda: delayed_runs.abandoned(ledger, now),
        "pauses.next_deadline": lambda: pauses.next_deadline(ledger),
        "pauses.due": lambda: pauses.due(ledger, now),
        "pauses.changed": lambda: pauses.changed(ledger),
        "pauses.steered": lambda: pauses.steered(ledger),
        "throttles.put_back": lambda: throttles.put_back(ledger, now),
        "following.due": lambda: following.due(ledger, now),
        "holds.put_back": lambda: holds.put_back(ledger, now),
    }


def time_keeper(ledger: Ledger, kind: str, state: str, results: Results) -> None:
    for name, query in keepers_queries(ledger).items():
        query()
        results[f"{kind}, the keeper's {name}, ms"][state] = [milliseconds(query) for _ in range(9)]


def held_back(ledger: Ledger, kind: str, results: Results, rows: int = 200_000) -> None:
    """Add rows that are due and cannot fire, and time the keeper's queries behind them."""
    seed(ledger, rows, target_dag_id="paused", first_due=-2 * DAY, spread=DAY)
    seed(ledger, 20, target_dag_id="other", first_due=-DAY / 2, spread=DAY / 4)
    time_keeper(ledger, kind, f"{rows:,} of a paused target", results)
    hold = holds.insert(ledger, Hold(0, None, "none", None, None, "bench", None, utcnow(), utcnow() + DAY))
    with ledger.connect(migrating=True) as connection:
        connection.execute(
            delays.update().where(delays.c.target_dag_id == "paused").values(set_aside_by=hold.id)
        )
    refresh_statistics(ledger)
    time_keeper(ledger, kind, f"{rows:,} under a hold", results)
    holds.release(ledger, hold.id, utcnow(), "bench")
    rounds = [milliseconds(lambda: holds.put_back(ledger, utcnow())) for _ in range(5)]
    results["After a release: putting back 2,000 rows, ms"][kind] = rounds


def purge(rows: int = 200_000) -> None:
    """On SQLite, which has one lock, with another writer that arms a delay five times a second."""
    with empty_ledger("SQLite") as (ledger, connection), ThreadPoolExecutor(1) as pool:
        seed(ledger, rows, percent={"executed": 100}, with_history=True)
        seed(ledger, rows // 5)
        other = Ledger("sqlite", lambda: sqlite3.connect(connection["host"], timeout=30))
        _arm(other)
        purging_all = pool.submit(milliseconds, lambda: purging.purge(ledger, Filter(), utcnow(), utcnow()))
        waits = []
        while not purging_all.done():
            waits.append(milliseconds(lambda: _arm(other)) / 1000)
            time.sleep(0.2)
        show(f"SQLite, a purge of {rows:,} rows, s", {"The purge": [purging_all.result() / 1000]})
        show("Meanwhile: arming a delay, s", {"Another writer": waits})

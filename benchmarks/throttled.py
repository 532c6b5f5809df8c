"""Throttles on a running Airflow: a long queue's cost to others, a full throttle's rate, and REST."""

import time
from collections import defaultdict
from datetime import timedelta
from uuid import uuid4

from airflow_delay_provider.ledger.conditions import throttles
from airflow_delay_provider.ledger.keys import runs_by_key
from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import batched, transactional
from airflow_delay_provider.ledger.store.model import THROTTLE, DelayRequest, utcnow
from airflow_delay_provider.ledger.store.options import Options, Rate
from airflow_delay_provider.ledger.store.schema import delays
from benchmarks.keeper import SHORT, Results, short_delays
from benchmarks.ledger import DAY, milliseconds, new_run
from benchmarks.report import show
from benchmarks.rig import ENOUGH_WORKERS, Rig, cpu_seconds, running_rig
from benchmarks.seed import refresh_statistics
from devtools.processes import wait_until

TARGET = "empty_target"
OVER_REST = {
    "plain": {},
    "throttle": {"throttle": {"name": "tenant/1", "limit": 1, "per": "1d"}},
    "max_wait": {"key": "capped", "debounce": {"max_wait": "1d"}},
    "collect": {"key": "digest", "debounce": {"collect": True}},
    "expires_after": {"expires_after": "10m"},
    "lookback": {"lookback": "30d"},
    "time_of_day": {"time_of_day": "09:00"},
    "keep": {"key": "kept", "if_waiting": "keep"},
}


def _queue(
    rig: Rig, count: int, names: list[str], rate: Rate, are_full: bool = False, target: str = TARGET
) -> None:
    """Add delayed runs that are due. With ``are_full``, each throttle has just had a turn."""
    now, options, by = utcnow(), Options(rate=rate), runs_by_key.Booker.task(new_run())

    @transactional
    def write(tx, numbers):
        requests = (
            DelayRequest(now, now, "{}", 0, options, uuid4().hex, "", target, names[n % len(names)], now)
            for n in numbers
        )
        rows = [row for _, row in runs_by_key.book(tx, by, [(request, Rule()) for request in requests])]
        if are_full and numbers[0] == 0:
            throttles.count_firings(tx, rows[: len(names)], now)

    for numbers in batched(range(count), 2000):
        write(rig.ledger, numbers)


def _measure(rig: Rig, results: Results, side: str) -> None:
    results[SHORT][side] = short_delays(rig, 7)
    children = rig.airflow.children["api-server"], rig.mariadb.child
    before = cpu_seconds(*children)
    time.sleep(15)
    results["Idle CPU of the API server and the ledger, % of a core"][side] = [
        (cpu_seconds(*children) - before) / 0.15
    ]
    for _ in range(15):
        for name, fields in OVER_REST.items():
            body = {"target_dag_id": TARGET, "key": uuid4().hex, "duration": "2d", **fields}
            taken = milliseconds(lambda body=body: rig.airflow.steer("/delays", **body))
            results[f"POST /delays, {side}, ms"].setdefault(name, []).append(taken)


def _share_of_rate(rig: Rig, name: str, count: int, rate: Rate) -> list[float]:
    """Return, in percent of the rate, how fast each ``limit`` starts followed those before."""
    where, has_started = Filter(throttle=name), delays.c.started_at.is_not(None)
    wait_until(lambda: queries.count(rig.ledger, where, has_started) == count, "the queue", 300, every=1)
    times = sorted(row.started_at for row in queries.search(rig.ledger, where))
    pairs = zip(times, times[rate.limit :], strict=False)
    return [100 * rate.per / (later - earlier) for earlier, later in pairs]


def full_throttle() -> None:
    """The rate at which real tasks start: behind a throttle that is full, and out of a backlog."""
    rate, shares = Rate(limit=5, per=timedelta(seconds=5)), {}
    with running_rig(ENOUGH_WORKERS) as rig:
        rig.airflow.trigger("throttled_ours")
        shares["pauses"] = _share_of_rate(rig, "pauses", 25, rate)
        _queue(rig, 25, ["runs"], rate, target="checked_target")
        shares["delayed runs"] = _share_of_rate(rig, "runs", 25, rate)
        rig.airflow.kill("scheduler")
        _queue(rig, 25, ["backlog"], rate, target="checked_target")
        fired = Filter(throttle="backlog", status="executed")
        wait_until(lambda: queries.count(rig.ledger, fired) == 25, "the backlog", every=1)
        rig.airflow.launch("scheduler")
        shares["a backlog of delayed runs"] = _share_of_rate(rig, "backlog", 25, rate)
    show("A full throttle of 5 in 5 s: % of its rate", shares)


def throttled(count: int = 100_000, names: int = 1_000) -> None:
    results: Results = defaultdict(dict)
    with running_rig() as rig:
        _measure(rig, results, "none queued")
        began = time.monotonic()
        _queue(rig, count, [f"tenant/{n}" for n in range(names)], Rate(limit=1, per=DAY), are_full=True)
        is_aside = delays.c.set_aside_by == THROTTLE
        wait_until(
            lambda: queries.count(rig.ledger, Filter(status="waiting"), is_aside) == count,
            "the queues",
            600,
            2,
        )
        results[f"Until {count:,} that are due together are written and queued, s"]["ours"] = [
            time.monotonic() - began
        ]
        refresh_statistics(rig.ledger)
        _measure(rig, results, f"{count:,} queued")
    for case, samples in results.items():
        show(case, samples)

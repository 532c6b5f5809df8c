"""What each argument of flow control, and the past of a key, add to an arming. No Airflow runs."""

import logging
from collections.abc import Callable
from datetime import UTC
from functools import partial
from itertools import count, product
from statistics import median
from typing import Any
from unittest.mock import patch

from airflow_delay_provider import Debounce, DelayedRun, Throttle, commands, flow
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import actions, operator_arming, scheduling, targets
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.timing.deadline import TimeRules
from benchmarks.ledger import DAY, milliseconds, new_results, new_run, show_all
from benchmarks.seed import DATABASES, empty_ledger, refresh_statistics, seed

# How many delays are in the throttle's queue, the digest or the key's past. Signals stop at their limit.
SIZES = (30, 500)
SAMPLES = 25
FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "throttle": {"throttle": Throttle("mail", 5, "1m")},
    "max_wait": {"debounce": Debounce(max_wait="1d")},
    "collect": {"debounce": Debounce(collect=True)},
    "expires_after": {"expires_after": "10m"},
    "lookback": {"lookback": "30d"},
    "time_of_day": {"time_of_day": "09:00 Europe/Madrid"},
    "keep": {"if_waiting": "keep"},
    "signals": {"signals": flow.MAX_SIGNALS},
}
Arm = Callable[[Ledger, str, dict[str, Any]], object]
_numbers = count()


def _operator(ledger: Ledger, key: str, arguments: dict[str, Any]) -> object:
    rules = TimeRules(duration="1d", time_of_day=arguments.get("time_of_day"))
    terms = operator_arming.Terms(rules, UTC, {"n": 1}, 0, key, flow.read(arguments, "add"), "", "go")
    return operator_arming.arm(ledger, new_run("wait"), lambda: terms, is_retry=False)


def _hook(ledger: Ledger, key: str, arguments: dict[str, Any]) -> object:
    run = DelayedRun(dag_id="remind", key=key, at=utcnow() + DAY, data={"n": 1}, **arguments)
    return scheduling.schedule_runs(ledger, Caller("bench", attempt=new_run()), [run], UTC)


def _request(ledger: Ledger, key: str, arguments: dict[str, Any]) -> object:
    fields = {"target_dag_id": "remind", "key": key, "duration": "1d", "data": {"n": 1}, **arguments}
    return scheduling.schedule_one(ledger, commands.read(commands.ScheduleRun, fields, UTC), Caller("bench"))


def _ratios(ledger: Ledger, way: str, arm: Arm, size: int) -> dict[str, float]:
    def call(name: str) -> object:
        is_shared = name in ("max_wait", "collect", "keep", "signals")
        return arm(ledger, f"{way}/{size}/{name}/{0 if is_shared else next(_numbers)}", FEATURES[name])

    names = [name for name in FEATURES if name != "signals" or arm is _operator]
    for name in ("throttle", "collect", "keep"):
        for _ in range(size):
            call(name)
    if "signals" in names:
        for _ in range(min(size // 10, flow.MAX_SIGNALS - 1)):
            actions.steer(ledger, "signal", {"key": f"{way}/{size}/signals/0"}, Caller("bench"))
    refresh_statistics(ledger)
    # In turn, so that a busy moment slows all alike.
    times = [[milliseconds(lambda name=name: call(name)) for name in names] for _ in range(SAMPLES)]
    plain, *others = map(median, zip(*times, strict=True))
    return {"plain, ms": plain} | {name: each / plain for name, each in zip(names[1:], others, strict=True)}


def flow_control() -> None:
    """Print the median of a plain arming, and that with each argument as a multiple of it."""
    logging.disable(logging.INFO)
    ways = {"operator": _operator, "schedule_runs": _hook, "REST and CLI": _request}
    # There is no Airflow to ask for the target, or whether the first run is live.
    with patch.object(targets, "require_startable"), patch.object(supervisor, "is_any_run_live"):
        for kind in DATABASES:
            with empty_ledger(kind) as (ledger, _):
                for size in SIZES:
                    for way, arm in ways.items():
                        shown = (
                            f"{name} {value:.2f}" for name, value in _ratios(ledger, way, arm, size).items()
                        )
                        print(f"{kind}, {way}, behind {size:,}: {', '.join(shown)}", flush=True)


def long_past() -> None:
    """Time a request over REST for a key with 100 runs behind it, beside one for a key with 100,000."""
    results, sizes = new_results(), (100, 100_000)
    with patch.object(targets, "require_startable"):
        for kind in DATABASES:
            with empty_ledger(kind) as (ledger, _):
                for size in sizes:
                    seed(ledger, size, percent={"executed": 100}, target_dag_id="remind", key=f"past/{size}")
                # In turn, so that a busy moment slows both alike.
                for days, size in product(range(1, SAMPLES + 1), sizes):
                    fields = {"target_dag_id": "remind", "key": f"past/{size}", "at": utcnow() + days * DAY}
                    given = commands.read(commands.ScheduleRun, fields, UTC)
                    taken = milliseconds(partial(scheduling.schedule_one, ledger, given, Caller("bench")))
                    results[f"{kind}, one request, ms"][f"{size:,} past rows"].append(taken)
    show_all(results)

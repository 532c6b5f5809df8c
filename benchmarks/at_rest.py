"""What delays cost while they wait, and when they all come due, on an Airflow with default settings."""

import signal
import time
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from statistics import median

from airflow_delay_provider.ledger.store.model import utcnow
from benchmarks.keeper import API, GAP, SHORT, Results, api_p95, await_rest, short_delays, task_to_task
from benchmarks.report import show
from benchmarks.rig import ENOUGH_WORKERS, SIDES, Rig, cpu_seconds, running_rig
from devtools.processes import wait_until

OTHER = "Another DAG's deferred task on default capacity: deadline to next task, s"
MEMORY = "The triggerer's memory, MB"
IDLE = (
    "Idle CPU of the triggerer, the API server and the databases, above an empty installation's, % of a core"
)
LAUNCH = "CPU for arming and ending one delay, all components and the databases, s"
DAY = "All CPU for one delay of a day: that, and its share of the idle CPU, s"
EMPTY = "none waiting"
_COUNTED = ("triggerer", "api-server", "databases")
_IN_A_TRIGGERER = "SELECT count(*) FROM trigger WHERE triggerer_id IS NOT NULL"


def _cpu(rig: Rig) -> dict[str, float]:
    used = {name: cpu_seconds(child) for name, child in rig.airflow.children.items()}
    return used | {"databases": cpu_seconds(rig.postgres.child, rig.mariadb.child)}


def _measure_idle(rig: Rig, results: Results, side: str, seconds: float = 30) -> dict[str, float]:
    """Return the share of a core that each part uses. Airflow's timers and parses repeat every 30 seconds."""
    rig.airflow.require_alive()
    rig.postgres.execute("VACUUM ANALYZE", str(rig.metadata.url.database))
    time.sleep(2)
    before = _cpu(rig)
    time.sleep(seconds)
    shares = {name: (used - before[name]) / seconds for name, used in _cpu(rig).items()}
    for name in (*_COUNTED, "scheduler"):
        results[f"Idle CPU, {name}, % of a core"][side] = [100 * shares[name]]
    family = rig.airflow.children["triggerer"].family()
    results[MEMORY][side] = [sum(process.memory_full_info().pss for process in family) / 1e6]
    return shares


def _measure_neighbours(rig: Rig, results: Results, side: str) -> None:
    results[GAP][side] = task_to_task(rig, 7)
    results[SHORT][side] = short_delays(rig, 9)
    results[API][side] = [api_p95(rig)]


def _launch_cpu(rig: Rig, dag_id: str, idle: dict[str, float]) -> float:
    """Return the CPU seconds for each of a DAG's fifty waits, above those of an idle installation."""
    began, before = time.monotonic(), sum(_cpu(rig).values())
    rig.await_end(rig.airflow.trigger(dag_id))
    # The scheduler and the triggerer may still be tidying up.
    time.sleep(2)
    used = sum(_cpu(rig).values()) - before
    return (used - sum(idle.values()) * (time.monotonic() - began)) / 50


def _park_ours(rig: Rig, count: int) -> float:
    """Return the seconds until all are at rest."""
    # The copies come all at once, so the triggerer would fill up before they are shelved, and keep that
    # memory.
    rig.airflow.children["triggerer"].signal(signal.SIGSTOP)
    rig.park_copies("ours", count, utcnow() + timedelta(days=1))
    began = time.monotonic()
    await_rest(rig, count)
    in_play = "SELECT count(*) FROM trigger WHERE queue IS NULL"
    wait_until(lambda: not rig.one(in_play), "the triggers to be shelved", 600, every=1)
    rig.airflow.children["triggerer"].signal(signal.SIGCONT)
    return time.monotonic() - began


def _age_stamps(rig: Rig) -> None:
    """Spread the stamps as hours of waiting would, so that the keeper renews some while it is measured."""
    rig.sql("""UPDATE dag_run
        SET last_scheduling_decision = now() + '15s' + (last_scheduling_decision - now()) * random()
        WHERE last_scheduling_decision > now()""")


def _park_stock(rig: Rig, count: int) -> None:
    rig.park_copies("stock", count, utcnow() + timedelta(days=1))
    # As the keeper would, or the scheduler would take minutes to get round to any other run.
    rig.sql("UPDATE dag_run SET last_scheduling_decision = now() + '1h', updated_at = now() + '1h'")


def _hangs_behind_stock(rig: Rig) -> bool:
    """Tell whether a sensor still has no slot 5 s after its deadline, with the triggerer's 1,000 taken."""
    run = rig.airflow.trigger("one_stock")
    deadline = rig.deadline(run)
    wait_until(lambda: rig.one(_IN_A_TRIGGERER) == 1000, "a full triggerer")
    time.sleep(max(0, (deadline - utcnow()).total_seconds() + 5))
    hangs = rig.task(run, "wait").state == "deferred"
    rig.forget_runs("one_stock")
    return bool(hangs)


def _make_room_for_stock(rig: Rig, count: int) -> None:
    """Give the triggerer room for all, and the scheduler its own order again."""
    rig.sql("UPDATE dag_run SET last_scheduling_decision = now(), updated_at = now()")
    since = time.time()
    # So that no scan of the keeper's counts against the stock sensor.
    rig.restart("api-server", {"delay.scheduler_hints": False})
    # Airflow hands a triggerer 50 new triggers a loop, which only makes the set-up long.
    rig.restart("triggerer", {"triggerer.capacity": count, "triggerer.max_trigger_to_select_per_loop": 1000})
    rig.await_triggers("long_stock", count, since)


def at_rest(count: int = 10_000) -> None:
    """10,000 runs that each wait for a day, beside as many stock sensors."""
    results: Results = defaultdict(dict)
    idle = {}
    with running_rig(ENOUGH_WORKERS) as rig:
        empty = _measure_idle(rig, results, EMPTY)
        _measure_neighbours(rig, results, EMPTY)
        # Ours wait 35 s, so that they are shelved and handed back. A stock sensor does the same at any
        # length.
        results[LAUNCH]["stock"] = [_launch_cpu(rig, "batch_stock", empty)]
        results[LAUNCH]["ours"] = [_launch_cpu(rig, "longer_batch_ours", empty)]

        _park_ours(rig, count)
        _age_stamps(rig)
        idle["ours"] = _measure_idle(rig, results, "ours")
        _measure_neighbours(rig, results, "ours")
        results[OTHER]["ours"] = short_delays(rig, 3, "stock")
        rig.forget_runs("long_ours")

        _park_stock(rig, count)
        hangs = _hangs_behind_stock(rig)
        _make_room_for_stock(rig, count)
        idle["stock"] = _measure_idle(rig, results, "stock")

    for side in SIDES:
        above = sum(idle[side][name] - empty[name] for name in _COUNTED)
        results[IDLE][side] = [100 * above]
        results[DAY][side] = [median(results[LAUNCH][side]) + above * 86_400 / count]
    results[MEMORY] = {side: results[MEMORY][side] for side in ("stock", "ours", EMPTY)}
    print(f"With {count:,} waiting:")
    for case in dict.fromkeys([OTHER, MEMORY, IDLE, LAUNCH, DAY, SHORT, GAP, *results]):
        show(case, results[case])
        if case == OTHER:
            print(f"  {'stock':<32}{'hangs' if hangs else 'ends':>8}")


def hundred_thousand() -> None:
    """Ours alone, with ten times as many."""
    results: Results = defaultdict(dict)
    with running_rig(ENOUGH_WORKERS) as rig:
        _measure_idle(rig, results, EMPTY, 15)
        results["Until the keeper has them all at rest, s"]["ours"] = [_park_ours(rig, 100_000)]
        _age_stamps(rig)
        _measure_idle(rig, results, "ours")
        server = rig.airflow.children["api-server"].family()[0]
        results["The API server's memory, MB"]["ours"] = [server.memory_full_info().pss / 1e6]
        _measure_neighbours(rig, results, "ours")
    for case, samples in results.items():
        show(f"With 100,000 waiting: {case}", samples)


def due_together(count: int = 10_000) -> None:
    """10,000 shelved delays with one deadline."""
    waiting = "SELECT count(*) FROM task_instance WHERE dag_id = 'long_ours' AND state = 'deferred'"
    ended = (
        "SELECT max(end_date), count(*) FROM task_instance WHERE dag_id = 'long_ours' AND state = 'success'"
    )
    with running_rig() as rig:
        rig.park_copies("ours", count, deadline := utcnow() + timedelta(seconds=80))
        await_rest(rig, count)
        time.sleep((deadline - utcnow()).total_seconds() - 35)
        slots = []

        def have_ended() -> bool:
            slots.append(rig.one(_IN_A_TRIGGERER))
            return not rig.one(waiting)

        with suppress(TimeoutError):
            wait_until(have_ended, "the deadline", 20)
        other = short_delays(rig, 1, "stock")
        wait_until(have_ended, "every delay to end", 300)
        last, succeeded = rig.sql(f"{ended} AND task_id = 'wait'")[0]
    for case, value in {
        "Most of the triggerer's 1,000 slots in use": max(slots),
        "Another DAG's deferred task just before: deadline to next task, s": other[0],
        "Deadline to the last task leaving its wait, s": (last - deadline).total_seconds(),
        "Tasks that had succeeded by then": succeeded,
    }.items():
        show(f"{count:,} due together: {case}", {"ours": [value]})

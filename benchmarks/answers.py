"""A signal by link beside one over REST, and the release of a hold that has stopped many clocks."""

from datetime import timedelta
from functools import partial

import httpx
import psutil
import sqlalchemy as sa

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.schema import delays
from airflow_delay_provider.service import hold_commands
from airflow_delay_provider.service.callers import Caller
from benchmarks.ledger import milliseconds, new_results, show_all, with_memory
from benchmarks.rig import running_rig
from benchmarks.seed import DATABASES, empty_ledger, refresh_statistics, seed

CLOCKS = 100_000


def signal_link() -> None:
    """Send one wait signals in turn by REST and by link, through a real API server."""
    results = new_results()
    samples = results["One signal, ms"]
    with running_rig() as rig, httpx.Client(trust_env=False) as stranger:
        rig.airflow.await_dag("answered")
        run = rig.airflow.trigger("answered")
        run.await_task("wait", "deferred")
        links = run.xcom("links")
        for number, link in enumerate(links):
            over_rest = partial(rig.airflow.steer, "/delays/signal", key="answered", by=f"REST {number}")
            samples["over REST"].append(milliseconds(over_rest))
            samples["by link"].append(milliseconds(partial(stranger.post, link)))
        (wait,) = queries.search(rig.ledger, Filter(key="answered"))
        if wait.signals_received != 2 * len(links):
            raise RuntimeError("Some signals did not count, so their times would mean nothing.")
    show_all(results)


def _stop_clocks(ledger: Ledger) -> int:
    """Fill the ledger with delays that count a length, and hold them all. Return the id of the hold."""
    seed(ledger, CLOCKS, target_dag_id="remind")
    with ledger.connect(migrating=True) as connection:
        connection.execute(delays.update().values(clock_since=delays.c.created_at))
    refresh_statistics(ledger)
    given = {"key_prefix": "customer/", "duration": timedelta(days=14), "stop_clock": True}
    return hold_commands.hold(ledger, given, Caller("bench")).hold.id


def stopped_clocks() -> None:
    """No Airflow runs."""
    results = new_results()
    for kind in DATABASES:
        with empty_ledger(kind) as (ledger, _):
            release = partial(hold_commands.release, ledger, _stop_clocks(ledger), {}, Caller("bench"))
            seconds, growth = with_memory(release, psutil.Process())
            count_moved = sa.select(sa.func.count()).where(delays.c.clock_since > delays.c.created_at)
            if ledger.read(count_moved)[0][0] != CLOCKS:
                raise RuntimeError("Some deadlines did not move, so the time would mean nothing.")
        results[f"Release a hold that has stopped {CLOCKS:,} clocks, s"][kind] = [seconds]
        results["The growth of the process meanwhile, MB"][kind] = [growth]
    show_all(results)

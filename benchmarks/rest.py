"""Every read and action through a real API server, with 10,000 and 1,000,000 rows on each database.

Six rows in ten are pauses, spread over 2,500 DAGs. The others are delayed runs of one DAG. Three in ten wait.
The largest ledger then gets 50,000 more that are queued in one throttle, and each read is timed again.
"""

import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import utcnow
from benchmarks.ledger import (
    DAY,
    Results,
    held_back,
    milliseconds,
    new_results,
    show_all,
    time_keeper,
    with_memory,
)
from benchmarks.seed import DAGS, DATABASES, USUAL, empty_ledger, seed, seed_backlog
from devtools.airflow import Airflow

SIZES = (10_000, 1_000_000)
THROTTLED = 50_000
REPEATS = 3
_TARGET = 'from airflow.sdk import DAG\n\ndag = DAG("remind")\n'

# Each is timed as a first page, as counts, as a chart and as throttles' queues.
FILTERS = {
    "no filter": "",
    "one key": "key=customer/1201",
    "a narrow key prefix": "key_prefix=customer/1201",
    "a prefix of every key": "key_prefix=customer/",
    "one client": "client_id=7",
    "a client with no rows": "client_id=777",
    "a small DAG": "dag_id=seeded_1201",
    "one run": "dag_id=seeded_1201&run_id=run_1000001201",
    "the large DAG": "dag_id=nightly",
    "its target": "dag_id=remind",
    "one throttle": "throttle=mail",
    "the coming week": f"fires_from={utcnow():%F}&fires_before={utcnow() + 7 * DAY:%F}",
}
VIEWS = {"List": "/delays?", "Counts": "/counts?", "Chart": "/chart?span=month&", "Throttles": "/throttles?"}
READS = {
    f"{view}, {name}": path + query for view, path in VIEWS.items() for name, query in FILTERS.items()
} | {
    **{
        f"List, {status}": f"/delays?status={status}"
        for status in ("waiting", "overdue", "held", "throttled", "stalled", "error")
    },
    **{
        f"List, waiting, by {order}": f"/delays?status=waiting&order_by={order}"
        for order in ("dag_id", "key", "status", "-id")
    },
    "List, page 1,000": "/delays?offset=50000",
    "One delay": "/delays/1201",
    "Export of a small DAG": "/export?dag_id=seeded_1201",
    "Holds": "/holds",
    "What a hold would cover": "/holds/preview?client_id=8",
    "What a release would do": "/holds/1/preview",
    "Health": "/health",
}


def _call(airflow: Airflow, path: str, body: object = None, **options: Any) -> Any:
    method = "GET" if body is None else "POST"
    response = airflow.api.request(method, f"/delays/api/v1{path}", json=body, timeout=300, **options)
    if response.is_error:
        raise RuntimeError(f"{path} gave {response.status_code}: {response.text}")
    return response


def _change(airflow: Airflow, path: str, body: object, count: int = 1) -> None:
    if (changed := _call(airflow, path, body).json()["count"]) != count:
        raise RuntimeError(f"{path} changed {changed:,} rows, not {count:,}, so its time would mean nothing.")


def _reads(airflow: Airflow) -> Iterator[tuple[str, list[float]]]:
    limited = {"Authorization": f"Bearer {airflow.token('viewer')}"}
    cases = {name: partial(_call, airflow, path) for name, path in READS.items()}
    cases |= {
        f"{view}, a user with 2,000 DAGs": partial(_call, airflow, path, headers=limited)
        for view, path in VIEWS.items()
    }
    for name, call in cases.items():
        call()
        yield name, [milliseconds(call) for _ in range(REPEATS)]


def _actions(airflow: Airflow, ledger: Ledger) -> Iterator[tuple[str, list[float]]]:
    from airflow_delay_provider.service.actions import steer
    from airflow_delay_provider.service.callers import Caller

    later = {"duration": "1h", "extend": True}
    last = queries.search(ledger, Filter(status="waiting"), order_by="-scheduled_at", limit=500)
    rows = (row for row in last if row.on_signal)
    for action, body in {"cancel": {}, "resume": {}, "reschedule": later, "signal": {}}.items():
        by_key = [
            partial(_change, airflow, f"/delays/{action}", body | {"key": next(rows).key})
            for _ in range(REPEATS)
        ]
        yield f"{action.capitalize()} one row by key", list(map(milliseconds, by_key))
        if action != "signal":
            by_id = [
                partial(_change, airflow, f"/delays/{next(rows).id}/{action}", body) for _ in range(REPEATS)
            ]
            yield f"{action.capitalize()} one row by id", list(map(milliseconds, by_id))
    # The rest of a request goes to Airflow: the rights to each DAG, the task's state and the audit log.
    keys = ({"key": row.key} for row in last if row.target_dag_id)
    cancels = [partial(steer, ledger, "cancel", next(keys), Caller("bench")) for _ in range(REPEATS)]
    yield "Cancel one row by key, in the ledger alone", list(map(milliseconds, cancels))
    runs = ({"target_dag_id": "remind", "key": f"new/{n}", "duration": "1h"} for n in range(REPEATS))
    yield "Schedule a run", [milliseconds(partial(_call, airflow, "/delays", run)) for run in runs]
    hold = partial(_call, airflow, "/holds", {"client_id": 8, "duration": "1h"})
    yield "Hold a client", [milliseconds(hold) for _ in range(REPEATS)]
    placed = [each["id"] for each in _call(airflow, "/holds").json()["holds"] if each["client_id"] == 8]
    yield (
        "Release a hold",
        [milliseconds(partial(_call, airflow, f"/holds/{each}/release", {})) for each in placed],
    )


def _cancel_many(airflow: Airflow, ledger: Ledger, kind: str, results: Results) -> None:
    server = max(airflow.children["api-server"].family(), key=lambda process: process.memory_info().rss)
    rows = 100_000
    seed(ledger, rows, target_dag_id="many")
    cancel = partial(_change, airflow, "/delays/cancel", {"dag_id": "many", "all": True}, rows)
    seconds, growth = with_memory(cancel, server)
    results[f"Cancel {rows:,} delayed runs, s"][kind] = [seconds]
    results[f"Cancel {rows:,} delayed runs: the API server's growth, MB"][kind] = [growth]


@contextmanager
def installation() -> Iterator[Airflow]:
    settings = {"core.auth_manager": "benchmarks.auth.Limited", "PYTHONPATH": Path(__file__).parents[1]}
    with tempfile.TemporaryDirectory() as name, Airflow(Path(name), Path(name) / "dags", settings) as airflow:
        airflow.dags.mkdir()
        (airflow.dags / "remind.py").write_text(_TARGET)
        airflow.cli("db", "migrate")
        airflow.cli("dags", "reserialize")
        # Rights are asked for each row of the table `dag`, so the seeded DAGs need rows but no files.
        with closing(sqlite3.connect(airflow.home / "airflow.db")) as database, database:
            rest = ", ".join(
                f'"{c[1]}"' for c in database.execute("PRAGMA table_info(dag)") if c[1] != "dag_id"
            )
            database.executemany(
                f"INSERT INTO dag (dag_id, {rest}) SELECT ?, {rest} FROM dag WHERE dag_id = 'remind'",
                [("nightly",), *((f"seeded_{number}",) for number in range(DAGS))],
            )
        yield airflow


def rest(kinds: Sequence[str] = DATABASES, sizes: Sequence[int] = SIZES) -> None:
    """It also times the keeper's queries, to fill each ledger only once."""
    results = new_results()
    with installation() as airflow:
        for kind in kinds:
            with empty_ledger(kind) as (ledger, connection):
                # The keeper would end these rows, which have no tasks.
                locks.lease(ledger, locks.KEEPER, "a benchmark", utcnow(), DAY)
                airflow.use_ledger(connection)
                airflow.start("api-server")
                _call(airflow, "/holds", {"client_id": 7, "duration": "1d"})
                for before, size in zip([0, *sizes], sizes, strict=False):
                    seed(ledger, (size - before) * 6 // 10, percent=USUAL)
                    seed(ledger, (size - before) * 4 // 10, percent=USUAL, target_dag_id="remind")
                    for name, samples in [*_reads(airflow), *_actions(airflow, ledger)]:
                        results[f"{name}, ms"][f"{kind}, {size:,}"] = samples
                    time_keeper(ledger, kind, f"{size:,} rows", results)
                seed_backlog(ledger, THROTTLED)
                for name, samples in _reads(airflow):
                    results[f"{name}, ms"][f"{kind}, and {THROTTLED:,} throttled"] = samples
                _cancel_many(airflow, ledger, kind, results)
                airflow.kill("api-server")
                held_back(ledger, kind, results)
    show_all(results)

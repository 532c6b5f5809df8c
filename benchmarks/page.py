"""Time the page's requests through the API server, as an admin, with 1,000,000 rows on MariaDB."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.seed import new_ledger, seed
from devtools.airflow import Airflow
from devtools.servers import MariaDB

ROWS = 1_000_000
REPEATS = 15
TARGET_MS = 300
PERCENT = {"waiting": 30, "executed": 64, "cancelled": 5, "error": 1}
# `{n}` differs in each repeat, so that a search does not find the row that the last one read.
CASES = {
    "First page, waiting": "/delays?status=waiting",
    "First page, all statuses": "/delays?order_by=-scheduled_at",
    "Counts": "/counts",
    "Search by key": "/delays?key=customer/{n}",
    "Chart of 30 days": "/chart?span=month",
    "First page of one DAG": "/delays?dag_id=seeded_1",
    "First page of one client": "/delays?client_id=7",
    "First page, waiting, by DAG": "/delays?status=waiting&order_by=dag_id",
}


def milliseconds(airflow: Airflow, path: str) -> float:
    began = time.perf_counter()
    response = airflow.api.get(f"/delays/api/v1{path}")
    taken = time.perf_counter() - began
    if response.raise_for_status().json().get("delays") == []:
        raise RuntimeError(f"{path} found nothing, so its time would mean nothing.")
    return taken * 1000


def measure(ledger_connection: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder, Airflow(Path(folder), Path(folder)) as airflow:
        airflow.use_ledger(ledger_connection)
        airflow.cli("db", "migrate")
        airflow.start("api-server")
        print(f"{ROWS:,} rows, {REPEATS} repeats, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}.")
        print(f"Milliseconds. The target for the first page, the counts and a search is {TARGET_MS}.\n")
        print("| Request | First time | Median | Least | Most |\n|---|---|---|---|---|")
        for name, path in CASES.items():
            numbers = range(1, ROWS, ROWS // (REPEATS + 1))
            first, *times = [milliseconds(airflow, path.format(n=n)) for n in numbers]
            figures = (first, statistics.median(times), min(times), max(times))
            print(f"| {name} | {' | '.join(f'{figure:.0f}' for figure in figures)} |")


def main() -> None:
    with MariaDB() as server:
        database, ledger = new_ledger(server)
        seed(ledger, ROWS, percent=PERCENT)
        measure(server.airflow_connection(database))


if __name__ == "__main__":
    main()

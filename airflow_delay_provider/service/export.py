"""The delays that match a filter, as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain

from airflow_delay_provider.ledger.database import Ledger, batched
from airflow_delay_provider.ledger.filters import Filter
from airflow_delay_provider.ledger.model import iso
from airflow_delay_provider.ledger.queries import Selection
from airflow_delay_provider.service import views

COLUMNS = (
    *("id", "status", "overdue", "held", "key", "client_id", "dag_id", "run_id", "task_id", "map_index"),
    *("target_dag_id", "target_run_id", "created_at", "scheduled_at", "executed_at", "closed_at"),
    *("signalled_at", "lateness_seconds", "waiting_because", "error_message"),
)


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return iso(value)
    # A spreadsheet would run =1+1, and read 007 as 7.
    return f"'{value}" if isinstance(value, str) and value and not value[0].isalpha() else value


def _text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def as_csv(ledger: Ledger, where: Filter) -> Iterator[str]:
    """Select now, so that a failure comes before the first line. The rows are read a batch at a time."""
    shown = views.of_delays(ledger, Selection.where(ledger, *where.conditions()))
    rows = ([view[name] for name in COLUMNS] for view in shown)
    return map(_text, batched(chain([COLUMNS], rows)))

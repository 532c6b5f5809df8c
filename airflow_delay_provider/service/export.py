"""The delays that match a filter, as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache
from itertools import chain

import pendulum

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
# Excel reads UTF-8 only after it.
BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet reads values in its user's language. These are the words for true and false in each.
_BOOLEANS = {
    "de": ("wahr", "falsch"),
    "en": ("true", "false"),
    "es": ("verdadero", "falso"),
    "fr": ("vrai", "faux"),
    "it": ("vero", "falso"),
    "nl": ("waar", "onwaar"),
    "pt_br": ("verdadeiro", "falso"),
}
_WORD = re.compile(r"[^\W\d_]+")


@cache
def _value_words() -> frozenset[str]:
    """The words with which a spreadsheet's booleans and dates begin."""
    words = {"sept"}
    for language, booleans in _BOOLEANS.items():
        months = pendulum.locale(language).get("translations.months")
        words.update(booleans, months["abbreviated"].values(), months["wide"].values())
    return frozenset(word.lower().rstrip(".") for word in words)


def _stays_text(text: str) -> bool:
    """A spreadsheet would run =1+1, and read 007 as 7, MAR1 as a date and true as a boolean."""
    word = _WORD.match(text)
    return word is not None and word[0].lower() not in _value_words()


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return iso(value)
    return f"'{value}" if isinstance(value, str) and value and not _stays_text(value) else value


def _text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def as_csv(ledger: Ledger, where: Filter) -> Iterator[str]:
    """Select now, so that a failure comes before the first line. The rows are read a batch at a time."""
    shown = views.of_delays(ledger, Selection.matching(ledger, where))
    rows = ([view[name] for name in COLUMNS] for view in shown)
    return chain([BYTE_ORDER_MARK + _text([COLUMNS])], map(_text, batched(rows)))

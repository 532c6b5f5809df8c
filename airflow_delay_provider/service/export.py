"""The delays that match a filter, or their history, as CSV, for the command line and the REST API.

People open the file in a spreadsheet, which guesses what each text means. It would run the key ``=1+1``, and
turn ``007`` into 7 and ``MAR1`` into a date. So an apostrophe goes before each text that it could misread.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import chain

import pendulum

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store.database import Ledger, batched
from airflow_delay_provider.ledger.store.model import Event, iso
from airflow_delay_provider.service import views

COLUMNS = (
    *("id", "status", "overdue", "held", "key", "client_id", "dag_id", "run_id", "task_id", "map_index"),
    *("target_dag_id", "target_run_id", "created_at", "scheduled_at", "executed_at", "closed_at"),
    *("started_at", "signalled_at", "lateness_seconds", "waiting_because", "error_message"),
    *("shown_status", "throttle", "expires_at", "fires_at", "will_expire", "work_state", "merged_into_id"),
)
_OF_THE_DELAY = ("key", "client_id", "dag_id", "run_id", "task_id")
HISTORY_COLUMNS = ("delay_id", *_OF_THE_DELAY, *Event._fields)
# Excel reads a file as UTF-8 only if it begins with this.
BYTE_ORDER_MARK = "\ufeff"
# A spreadsheet guesses in its user's language: a German one reads "Dez/24" as a date and "WAHR" as a boolean.
# The months come from pendulum's locales. These words are listed by hand, because its locales lack them.
# An apostrophe before every text would need no list, but programs would then have to strip it from each key.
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
    # Spreadsheets also take "Sept", where pendulum's English has "Sep".
    words = {"sept"}
    for language, booleans in _BOOLEANS.items():
        months = pendulum.locale(language).get("translations.months")
        words.update(booleans, months["abbreviated"].values(), months["wide"].values())
    return frozenset(word.lower().rstrip(".") for word in words)


def _stays_text(text: str) -> bool:
    """Tell whether a spreadsheet leaves the text alone: it begins with a word that is no month or boolean."""
    first_word = _WORD.match(text)
    return first_word is not None and first_word[0].lower() not in _value_words()


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return iso(value)
    return f"'{value}" if isinstance(value, str) and value and not _stays_text(value) else value


def _csv_lines(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _csv_file(columns: Sequence[str], records: Iterable[views.View]) -> Iterator[str]:
    rows = ([record[name] for name in columns] for record in records)
    return chain([BYTE_ORDER_MARK + _csv_lines([columns])], map(_csv_lines, batched(rows)))


def as_csv(ledger: Ledger, where: Filter) -> Iterator[str]:
    """Select now, so that a failure comes before the first line. The rows are read a batch at a time."""
    return _csv_file(COLUMNS, views.of_delays(ledger, Selection.matching(ledger, where), with_work=True))


def history_as_csv(ledger: Ledger, where: Filter) -> Iterator[str]:
    """The same for the history of the matches: each delay's lines together, oldest first."""
    return _csv_file(HISTORY_COLUMNS, _history_lines(ledger, Selection.matching(ledger, where)))


def _history_lines(ledger: Ledger, matches: Selection) -> Iterator[views.View]:
    for batch in matches.batches():
        histories = queries.histories_of(ledger, [delay.id for delay in batch])
        for delay in batch:
            of_the_delay = {"delay_id": delay.id} | {name: getattr(delay, name) for name in _OF_THE_DELAY}
            for line in views.with_its_firing(delay, histories[delay.id]):
                yield of_the_delay | views.of_event(line)

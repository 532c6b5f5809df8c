"""Previews: what a dry run would change, kept so that the request itself can be held to it.

A dry run answers with the id of its preview. A request that gives this id as ``preview`` changes only the
delays that the dry run would have changed, and none that has changed since. ``actions``, ``scheduling`` and
``hold_commands`` make and obey previews, and the page's dialogs and the command line's question use them.

A preview can name a million delays, which no request could carry, so it is kept among the ledger's receipts.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from secrets import token_hex
from typing import Any, TypeVar, cast
from zlib import crc32

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.store import receipts, schema
from airflow_delay_provider.ledger.store.database import Ledger, Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay, iso

T = TypeVar("T")

LIFE = timedelta(hours=1)
_DELAYS_PER_RECEIPT = 20_000
# An id is this, the second at which it was made, and a random part. No digest begins with a "p".
_PREFIX = "preview"
_ID = re.compile(_PREFIX + "[0-9a-f]{25}")


def _mark(row: Delay) -> int:
    """Sum up what a person judges a delay by: its arming, its deadline and its signals.

    Its status is left out. A delay that fires while somebody confirms its cancel is still the one they meant.
    """
    return crc32(f"{iso(row.created_at)} {iso(row.scheduled_at)} {row.signals_received}".encode())


class Preview:
    """The delays that a dry run would change, in the order of their ids, each as it was then.

    :param outcome: What a dry run of scheduling would do, such as ``replaced``. For a hold or a release, a
        digest that names the hold.
    :param hold_ids: The holds that were in force. A resume overrides no other, and a release counts on these.
    """

    def __init__(self, outcome: str | None = None, hold_ids: Iterable[int] = ()) -> None:
        self.outcome, self.hold_ids = outcome, frozenset(hold_ids)
        self.ids, self.marks = array("q"), array("q")

    def add(self, rows: Iterable[Delay]) -> None:
        """Add rows whose ids are above all that it has."""
        for row in sorted(rows, key=lambda row: row.id):
            self.ids.append(row.id)
            self.marks.append(_mark(row))

    def shows(self, row: Delay) -> bool:
        """Tell whether the dry run would have changed this row, and the row is still as it was."""
        position = bisect_left(self.ids, row.id)
        return position < len(self.ids) and (self.ids[position], self.marks[position]) == (row.id, _mark(row))


def _start_of_ids(made_at: datetime) -> str:
    return f"{_PREFIX}{int(made_at.timestamp()):09x}"


@transactional
def _write(tx: Transaction, preview_id: str, part: int, content: dict[str, Any]) -> None:
    receipts.write(tx, [(preview_id, part, content)], LIFE)


@transactional
def _delete_expired(tx: Transaction, now: datetime) -> None:
    """Ids sort by age, so the expired previews are one range of the primary key."""
    tx.execute(
        schema.receipts.delete().where(schema.receipts.c.name.between(_PREFIX, _start_of_ids(now - LIFE)))
    )


def save(ledger: Ledger, preview: Preview) -> str:
    """Keep a preview, and return its id."""
    now = ledger.now()
    _delete_expired(ledger, now)
    preview_id = _start_of_ids(now) + token_hex(8)
    starts = range(0, len(preview.ids), _DELAYS_PER_RECEIPT)
    for part, start in enumerate(starts, 1):
        share = slice(start, start + _DELAYS_PER_RECEIPT)
        _write(
            ledger,
            preview_id,
            part,
            {"ids": preview.ids[share].tolist(), "marks": preview.marks[share].tolist()},
        )
    head = {"outcome": preview.outcome, "hold_ids": sorted(preview.hold_ids), "parts": len(starts)}
    _write(ledger, preview_id, 0, head)
    return preview_id


def _read(source: Source, preview_id: str, part: int) -> dict[str, Any]:
    found = receipts.find(source, preview_id, part) if _ID.fullmatch(preview_id) else None
    if found is None:
        raise DelayConflict("the preview is unknown, or over an hour old. Make a new one with a dry run.")
    return dict(found)


def require(source: Source, preview_id: str) -> None:
    """Raise unless the ledger has this preview."""
    _read(source, preview_id, 0)


def load(source: Source, preview_id: str) -> Preview:
    head = _read(source, preview_id, 0)
    preview = Preview(head["outcome"], head["hold_ids"])
    for part in range(1, head["parts"] + 1):
        share = _read(source, preview_id, part)
        preview.ids.extend(share["ids"])
        preview.marks.extend(share["marks"])
    return preview


class _Undo(Exception):
    """Rolls a transaction back, and carries the result of its work out of it."""


def rehearse(ledger: Ledger, work: Callable[[Transaction], T]) -> T:
    """Do work in a transaction that is then rolled back, and return its result."""

    def work_and_undo(tx: Transaction) -> T:
        raise _Undo(work(tx))

    try:
        return transactional(work_and_undo)(ledger)
    except _Undo as undo:
        return cast(T, undo.args[0])

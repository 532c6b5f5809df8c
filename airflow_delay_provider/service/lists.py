"""The receipts of ``schedule_runs``, whose request is a list of any length that is read only once.

Each batch leaves one receipt, with a short record for each of its runs. A retry passes over as many runs of a
series as the tries before it have recorded, in whatever order and in whichever call it names them.
"""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import Any
from uuid import uuid4

from airflow_delay_provider import commands
from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger import booking, receipts
from airflow_delay_provider.ledger.booking import Booker, Entry, Result
from airflow_delay_provider.ledger.database import Ledger, Source, Transaction, transactional
from airflow_delay_provider.ledger.model import Attempt, Request
from airflow_delay_provider.ledger.series import CHANGING, Outcome, Rule
from airflow_delay_provider.service.callers import Caller, known_id
from airflow_delay_provider.service.filtering import read

# A record is the digest of a series, the digest of what was asked for it, and whether that changed a row.
_SERIES, _ASKED, _WHOLE = 8, 14, 15


def packed(series: str, asked: str) -> bytes:
    return (
        blake2b(series.encode(), digest_size=_SERIES).digest()
        + blake2b(asked.encode(), digest_size=_ASKED - _SERIES).digest()
    )


def record_of(request: Request, rule: Rule, is_stated: bool) -> bytes:
    options, data = request.options, request.continuation_data
    # Where each run counts, one with other data is another run.
    series = f"{request.target_dag_id}/{request.client_id}/{request.key}/{data if rule.is_additive else ''}"
    has_flow = options.rate or options.expires_after or rule.max_wait or rule.max_items
    flow = (rule, request.throttle, options.dump()) if has_flow else ""
    # Stored records of 0.3.0 were made of a rule without this field.
    flow_text = str(flow).replace(", max_items=None", "")
    at = is_stated and receipts.part_for(request.scheduled_at)
    return packed(series, f"{at} {rule.if_waiting} {flow_text} {data}")


class Records:
    """Millions of records, packed. They are random bytes, so a search finds none across two others."""

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = defaultdict(bytearray)

    def _bucket(self, record: bytes) -> bytearray:
        return self._buckets[record[0] << 4 | record[1] >> 4]

    def add(self, record: bytes) -> None:
        self._bucket(record).extend(record)

    def find(self, record: bytes, length: int = _ASKED) -> bytes | None:
        """Return the same record, or else one of its series."""
        bucket = self._bucket(record)
        if (of_series := bucket.find(record[:_SERIES])) < 0:
            return None
        start = max(of_series, bucket.find(record))
        return bytes(bucket[start : start + length])

    def count(self, record: bytes) -> int:
        """Count the records of its series."""
        return self._bucket(record).count(record[:_SERIES])

    def remove(self, record: bytes) -> None:
        start = (bucket := self._bucket(record)).index(record)
        del bucket[start : start + len(record)]


@dataclass
class _Replay:
    """The records that others have left under a name, less those that have been passed over."""

    name: str
    writer: str
    records: Records = field(default_factory=Records)
    parts: int = 0
    closing: dict[str, Any] | None = None

    def catch_up(self, source: Source) -> None:
        for part in receipts.parts_of(source, self.name, self.parts):
            self.parts += 1
            if "count" in part:
                self.closing = part
            elif part["writer"] != self.writer:
                records = b64decode(part["records"])
                for start in range(0, len(records), _WHOLE):
                    self.records.add(records[start : start + _WHOLE])


@lru_cache(maxsize=1)
def _replay_of_try(ledger: Ledger, attempt: Attempt) -> _Replay:
    """The calls of one try share it, so that each record is used once."""
    return _Replay(receipts.digest("schedule_runs", receipts.round_of(ledger, attempt)), attempt.ti_id)


class ListCall:
    """One call of ``schedule_runs``. ``changed`` counts what it, or an earlier try, armed or replaced."""

    def __init__(self, ledger: Ledger, caller: Caller, request_id: str | None) -> None:
        assert caller.attempt
        given = read(commands.Request, {"request_id": request_id})
        self._ledger, self._by, self._has_id = ledger, Booker.task(caller.attempt), bool(given)
        self._replay = (
            _Replay(caller.name_of("schedule_runs", given["request_id"]), uuid4().hex)
            if given
            else _replay_of_try(ledger, caller.attempt)
        )
        # The ids of the rows that the call has named, as bits.
        self._named: dict[int, int] = defaultdict(int)
        # The runs that were taken for an earlier try's with another time, by the record of that one.
        self._stand_ins: dict[bytes, tuple[Entry, bytes]] = {}
        self._count = self.changed = 0

    def has_named(self, delay_id: int) -> bool:
        return bool(self._named.get(delay_id >> 9, 0) >> (delay_id & 511) & 1)

    def write(self, entries: Sequence[tuple[Entry, bytes]]) -> list[Result]:
        """Carry out those entries that are no repeats, and return their results. No two are of one series."""
        # If that one comes too, its stand-in was a new run after all.
        entries = [self._stand_ins.pop(each[1], each) for each in entries] if self._stand_ins else entries
        results, repeats, named = transactional(self._write)(self._ledger, entries)
        for earlier, (entry, record) in repeats:
            self._replay.records.remove(earlier)
            if entry[1].is_additive and earlier[:_ASKED] != record:
                self._stand_ins[earlier[:_ASKED]] = entry, record
        for delay_id in named:
            self._named[delay_id >> 9] |= 1 << (delay_id & 511)
        self._count += len(entries)
        self.changed += sum(earlier[-1] for earlier, _ in repeats) + sum(
            each in CHANGING for each, _ in results
        )
        return results

    def _write(
        self, tx: Transaction, entries: Sequence[tuple[Entry, bytes]]
    ) -> tuple[list[Result], list[tuple[bytes, tuple[Entry, bytes]]], list[int]]:
        booking.take_turn(tx, self._by)
        (replay := self._replay).catch_up(tx)
        new, repeats, passed_over = [], [], []
        for entry, record in entries:
            earlier = replay.records.find(record, _WHOLE) if replay.parts else None
            if self._has_id and (earlier[:_ASKED] != record if earlier else replay.closing):
                raise DelayConflict(known_id("list of runs"))
            if earlier:
                repeats.append((earlier, (entry, record)))
                passed_over.append(entry[0])
            else:
                new.append((entry, record))
        results = booking.book(tx, self._by, [entry for entry, _ in new]) if new else []
        # A time that was asked for before needs no record, which keeps the receipts of a quiet night small.
        records = b"".join(
            record + bytes([result.outcome in CHANGING])
            for (_, record), result in zip(new, results, strict=True)
            if self._has_id or result.outcome is not Outcome.SAME
        )
        if records:
            part = {"writer": replay.writer, "records": b64encode(records).decode()}
            receipts.write(tx, [(replay.name, replay.parts, part)])
        # An entry that has no row of its own to show stands for all that waits in its series.
        passed_over += [entry[0] for (entry, _), result in zip(new, results, strict=True) if not result.delay]
        rows = booking.lock_series(tx, self._by, passed_over)[0] if passed_over else {}
        named = [row.id for request in passed_over for row in rows[booking.identity(request)]]
        return results, repeats, named + [row.id for _, row in results if row]

    def is_repeat(self, cancel_missing: bool) -> bool:
        """Tell whether a call with this id has been carried out to its end before."""
        if self._has_id:
            self._replay.catch_up(self._ledger)
        if (closing := self._replay.closing) and closing != {"count": self._count, "cancels": cancel_missing}:
            raise DelayConflict(known_id("list of runs"))
        return closing is not None

    def close(self, cancel_missing: bool) -> None:
        @transactional
        def write(tx: Transaction) -> None:
            self._replay.catch_up(tx)
            if self._replay.closing is None:
                closing = {"count": self._count, "cancels": cancel_missing}
                receipts.write(tx, [(self._replay.name, self._replay.parts, closing)])

        if self._has_id:
            write(self._ledger)

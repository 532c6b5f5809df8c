"""Makes a retry of ``schedule_runs`` repeat nothing. ``scheduling`` writes each batch through this.

A list has any length and is read only once, so it cannot have one receipt. Each batch leaves its own, with a
short record of each run that it carried out. A retry passes over as many runs of a subject as the tries
before it have recorded, in whatever order and in whichever call it names them. The identity of a run cannot
do this job, because a retry may state another time, as with ``at=now``, or state none.
"""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import uuid4

from airflow_delay_provider import commands
from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.keys import rivals, runs_by_key
from airflow_delay_provider.ledger.keys.runs_by_key import Booker, Result, Series
from airflow_delay_provider.ledger.keys.series import CHANGING, Outcome, Rule
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import Ledger, Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Attempt, DelayRequest
from airflow_delay_provider.service.callers import Caller, known_id
from airflow_delay_provider.service.filtering import read
from airflow_delay_provider.service.run_records import RECORD_BYTES, Records

# In a receipt, one more byte says whether the run was armed or replaced. A retry adds those to its count.
_STORED_BYTES = RECORD_BYTES + 1
_SET_APART_BY_AT_MOST = timedelta(milliseconds=10)
_UNCHANGED = Result(Outcome.SAME, None)


class ListedRun(NamedTuple):
    """One run of a list, once its arguments are read."""

    request: DelayRequest
    rule: Rule
    record: bytes


@dataclass
class _Replay:
    """The records that earlier tries have left under a name, less those that have been passed over.

    :param writer: Marks the receipts of this try, which it must not pass over itself.
    :param parts: How many receipts have been read.
    :param closing: The last receipt of a call with a ``request_id``, once that call has run to its end.
    """

    name: str
    writer: str
    records: Records = field(default_factory=lambda: Records(_STORED_BYTES))
    parts: int = 0
    has_records: bool = False
    closing: dict[str, Any] | None = None

    def catch_up(self, source: Source) -> None:
        for part in receipts.parts_of(source, self.name, self.parts):
            self.parts += 1
            if "count" in part:
                self.closing = part
            elif part["writer"] != self.writer:
                self.has_records = True
                stored = b64decode(part["records"])
                for start in range(0, len(stored), _STORED_BYTES):
                    self.records.add(stored[start : start + _STORED_BYTES])


@lru_cache(maxsize=1)
def _replay_of_try(ledger: Ledger, attempt: Attempt) -> _Replay:
    """The calls of one try share it, so that each record is used once."""
    return _Replay(receipts.digest("schedule_runs", receipts.round_of(ledger, attempt)), attempt.ti_id)


class _Written(NamedTuple):
    """What came of a batch.

    :param results: Those of the runs that were carried out.
    :param passed_over: The other runs, each after the stored record that it used.
    :param named_ids: The rows that the batch stands for, which ``cancel_missing`` leaves alone.
    """

    results: list[Result]
    passed_over: list[tuple[bytes, ListedRun]]
    named_ids: list[int]


class ListCall:
    """One call of ``schedule_runs``. ``changed`` counts what it, or an earlier try, armed or replaced."""

    def __init__(self, ledger: Ledger, caller: Caller, request_id: str | None) -> None:
        assert caller.attempt
        given = read(commands.Repeatable, {"request_id": request_id})
        self._ledger, self._by, self._has_id = ledger, Booker.task(caller.attempt), bool(given)
        self._replay = (
            _Replay(caller.name_of("schedule_runs", given["request_id"]), uuid4().hex)
            if given
            else _replay_of_try(ledger, caller.attempt)
        )
        # The ids of the rows that the call has named, as bits, 512 to a number.
        self._named: dict[int, int] = defaultdict(int)
        # The first try added a run for 1 May and died. The retry begins with 9 May, with the same key and
        # data, and is passed over as that run with a new time. If 1 May then comes too, 9 May was a second
        # run after all. So it is kept here under the record of 1 May, and is then written in its place.
        self._stand_ins: dict[bytes, ListedRun] = {}
        self._count = self.changed = 0

    def has_named(self, delay_id: int) -> bool:
        return bool(self._named.get(delay_id >> 9, 0) >> (delay_id & 511) & 1)

    def write(self, runs: Sequence[ListedRun]) -> list[Result]:
        """Carry out those runs that are no repeats, and return their results. No two are of one series."""
        if self._stand_ins:
            runs = [self._stand_ins.pop(run.record, run) for run in runs]
        written = transactional(self._write)(self._ledger, runs)
        # Only now that the transaction has committed, since it may have been tried several times.
        for stored, run in written.passed_over:
            self._replay.records.remove(stored)
            self.changed += stored[RECORD_BYTES]
            if run.rule.is_additive and not stored.startswith(run.record):
                self._stand_ins[stored[:RECORD_BYTES]] = run
        for delay_id in written.named_ids:
            self._named[delay_id >> 9] |= 1 << (delay_id & 511)
        self._count += len(runs)
        self.changed += sum(result.outcome in CHANGING for result in written.results)
        return written.results

    def _write(self, tx: Transaction, runs: Sequence[ListedRun]) -> _Written:
        # Before the receipts are read, so that of two calls with one id the second finds the first's.
        rivals.take_turn(tx, self._by.dag_id, self._by.task_id, [run.request.key for run in runs])
        self._replay.catch_up(tx)
        new, passed_over = self._split(runs)
        unchanged = runs_by_key.already_as_asked(tx, self._by, [(run.request, run.rule) for run in new])
        results = self._book(tx, new, unchanged)
        self._leave_receipt(tx, new, results)
        named_ids = [*unchanged.values(), *(row.id for _, row in results if row)]
        # A retry does not know which row an earlier try gave to a run, so it names all of that key.
        named_ids += [
            row.id for row in runs_by_key.waiting_in(tx, self._by, [run.request for _, run in passed_over])
        ]
        return _Written(results, passed_over, named_ids + self._set_apart_ids(tx, new, results))

    def _book(self, tx: Transaction, runs: Sequence[ListedRun], unchanged: Container[Series]) -> list[Result]:
        """Book the runs that may change something, and return the results of all in their order."""
        to_book = {
            position: (request, rule)
            for position, (request, rule, _) in enumerate(runs)
            if runs_by_key.series_of(request) not in unchanged
        }
        booked = iter(runs_by_key.book(tx, self._by, list(to_book.values())) if to_book else ())
        return [next(booked) if position in to_book else _UNCHANGED for position in range(len(runs))]

    def _set_apart_ids(
        self, tx: Transaction, runs: Sequence[ListedRun], results: Sequence[Result]
    ) -> list[int]:
        """Return the rows that a ledger from revision 0003 holds, microseconds apart, for one added time."""
        requests = {
            runs_by_key.series_of(run.request): run.request
            for run, (outcome, row) in zip(runs, results, strict=True)
            if run.rule.if_waiting == "add" and outcome is Outcome.SAME
            if row is None or row.stated_at != run.request.stated_at
        }
        return [
            row.id
            for row in runs_by_key.waiting_in(tx, self._by, list(requests.values()))
            if timedelta()
            <= row.stated_at - requests[runs_by_key.series_of(row)].stated_at
            < _SET_APART_BY_AT_MOST
        ]

    def _split(self, runs: Sequence[ListedRun]) -> tuple[list[ListedRun], list[tuple[bytes, ListedRun]]]:
        """Return the runs that are new, and those that an earlier try has recorded."""
        replay, new, passed_over = self._replay, [], []
        for run in runs:
            stored = replay.records.find(run.record) if replay.has_records else None
            if self._has_id and (not stored.startswith(run.record) if stored else replay.closing):
                raise DelayConflict(known_id("list of runs"))
            if stored:
                passed_over.append((stored, run))
            else:
                new.append(run)
        return new, passed_over

    def _leave_receipt(self, tx: Transaction, runs: Sequence[ListedRun], results: Sequence[Result]) -> None:
        # A run that changed nothing needs no record, which keeps the receipts of a quiet night small. With
        # a `request_id` it has one all the same, so that other content under that id is noticed.
        stored = b"".join(
            run.record + bytes([result.outcome in CHANGING])
            for run, result in zip(runs, results, strict=True)
            if self._has_id or result.outcome is not Outcome.SAME
        )
        if stored:
            part = {"writer": self._replay.writer, "records": b64encode(stored).decode()}
            receipts.write(tx, [(self._replay.name, self._replay.parts, part)])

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

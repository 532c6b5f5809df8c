"""Delayed runs that are known by their key across runs: those of ``schedule_runs``, REST and the CLI.

A series is all the rows of one calling task, target, client and key. Each row keeps the time that was asked
for, apart from its deadline, so asking for that time again undoes nothing that has happened to the row.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from enum import StrEnum
from hashlib import sha256
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import bulk, locks, steering
from airflow_delay_provider.ledger.arming import new_columns
from airflow_delay_provider.ledger.bulk import among
from airflow_delay_provider.ledger.database import (
    SELECT_DELAYS,
    Ledger,
    Transaction,
    transactional,
    without_data,
)
from airflow_delay_provider.ledger.filters import IS_WAITING, Condition, unindexed
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, Status, node_id
from airflow_delay_provider.ledger.queries import Selection
from airflow_delay_provider.ledger.schema import delays
from airflow_delay_provider.ledger.tries import Try, classify

_IS_IN_A_SERIES = delays.c.requested_at.is_not(None)


class IfWaiting(StrEnum):
    REPLACE = "replace"
    KEEP = "keep"
    ADD = "add"


class Outcome(StrEnum):
    ARMED = "armed"
    REPLACED = "replaced"
    # It was asked for before. A row that still waits takes the new data.
    SAME = "same"
    KEPT = "kept"
    # The time has passed, and the row that would tell whether it has fired may have been purged.
    PURGED = "purged"


class Result(NamedTuple):
    outcome: Outcome
    delay: Delay | None


def identity(entry: Request | Delay) -> tuple[str | None, int, str | None]:
    return entry.target_dag_id, entry.client_id, entry.key


def purge_mark(caller: Attempt | Delay, client_id: int, key: str | None = None) -> str:
    """Name the lock whose ``ends_at`` is the latest time that a purged row of this caller had asked for.

    :param key: Narrows the mark to one key, of which it keeps only a digest.
    """
    name = f"purged/{caller.dag_id}/{caller.task_id}/{client_id}"
    return name if key is None else f"{name}/{sha256(key.encode()).hexdigest()}"


def decide(
    rows: Sequence[Delay], at: datetime, if_waiting: IfWaiting, attempt: Attempt
) -> tuple[Outcome, Delay | None]:
    """Say what a request for ``at`` does, and to which of the series' rows, which are given oldest first."""
    if not rows:
        return Outcome.ARMED, None
    last, adds = rows[-1], if_waiting is IfWaiting.ADD
    fired = [r for r in rows if r.status == Status.EXECUTED and at in (r.requested_at, r.scheduled_at)]
    same = [row for row in rows if row.requested_at == at and (adds or last.requested_at == at)]
    if fired or same:
        return Outcome.SAME, (fired or [row for row in same if row.is_waiting] or same)[-1]
    if adds:
        return Outcome.ARMED, None
    if attempt.run_id and (last.workflow_id, last.map_index) == (attempt.workflow_id, attempt.map_index):
        # A time such as "now" differs in each try of one task, and must not fire in each.
        kind = classify(attempt, last)
        if kind in (Try.RETRY, Try.SUPERSEDED) or (kind is not Try.CLEAR and not last.is_waiting):
            return Outcome.KEPT, last
    if not (waiting := [row for row in rows if row.is_waiting]):
        return Outcome.ARMED, None
    if if_waiting is IfWaiting.KEEP:
        return Outcome.KEPT, waiting[-1]
    return (Outcome.ARMED, None) if waiting[-1].lease_until else (Outcome.REPLACED, waiting[-1])


def _surplus(rows: Sequence[Delay], kept: Delay | None, at: datetime, if_waiting: IfWaiting) -> list[Delay]:
    """Return the waiting rows that the request makes one too many."""
    others = [row for row in rows if row.is_waiting and row is not kept]
    if if_waiting is IfWaiting.ADD or (kept and not kept.is_waiting):
        return [row for row in others if row.requested_at == at]
    # Release 0.1.0, which left triggered_at empty, wrote a row in every run of the caller.
    return [row for row in others if if_waiting is IfWaiting.REPLACE or not row.triggered_at]


def _withdraw(tx: Transaction, rows: Sequence[Delay], now: datetime, actor: str, reason: str) -> int:
    """Cancel rows and take them out of their series, so that asking again arms again."""
    cancelled = steering.supersede(tx, rows, now, actor, reason)
    tx.update(cancelled, requested_at=None)
    return len(cancelled)


def _sharing_keys_with(requests: Sequence[Request]) -> list[Condition]:
    keys, clients = {each.key for each in requests}, {each.client_id for each in requests}
    return [among(delays.c.key, keys), among(delays.c.client_id, clients)]


def _lock(
    tx: Transaction, attempt: Attempt, requests: Sequence[Request]
) -> tuple[dict[Any, list[Delay]], dict[int, str]]:
    """Return the rows of each request's series, and the data of those that wait."""
    locks.take(tx, f"series/{attempt.dag_id}/{attempt.task_id}")
    query = SELECT_DELAYS.add_columns(sa.case((IS_WAITING, delays.c.continuation_data))).where(
        *_sharing_keys_with(requests),
        unindexed(delays.c.dag_id) == attempt.dag_id,
        delays.c.task_id == attempt.task_id,
        _IS_IN_A_SERIES,
    )
    series, data = defaultdict(list), {}
    for *fields, text in sorted(map(tuple, tx.read(query.with_for_update()))):
        row = Delay._make(fields)
        series[identity(row)].append(row)
        data[row.id] = text
    return series, data


def _name(attempt: Attempt, entry: Request | Delay, token: object) -> str:
    return node_id(f"{attempt.node_id}/{entry.target_dag_id}/{entry.key}#{str(token)[:12]}")


def _insert(tx: Transaction, attempt: Attempt, requests: Sequence[Request]) -> list[Delay]:
    if not requests:
        return []
    fresh = [new_columns(attempt, request) for request in requests]
    for request, columns in zip(requests, fresh, strict=True):
        columns["requested_at"] = request.scheduled_at
        columns["delay_node_id"] = _name(attempt, request, columns["token"])
    bulk.insert(tx.connection, delays, fresh)
    # By key, not by run: Postgres takes a run for a few rows, and would read all of them for each batch.
    ids = dict(tx.read(sa.select(delays.c.token, delays.c.id).where(*_sharing_keys_with(requests))))
    return [Delay(id=ids[columns["token"]], **without_data(columns)) for columns in fresh]


def _maybe_purged(tx: Transaction, attempt: Attempt, requests: Sequence[Request]) -> set[Request]:
    """Return the requests for a past time whose row a purge may have deleted."""
    marks = {
        request: [purge_mark(attempt, request.client_id, key) for key in (None, request.key)]
        for request in requests
        if request.scheduled_at <= request.created_at
    }
    latest = locks.ends(tx, set().union(*marks.values())) if marks else {}
    return {
        request
        for request, names in marks.items()
        if any(request.scheduled_at <= latest[name] for name in names if name in latest)
    }


@transactional
def schedule(
    tx: Transaction, attempt: Attempt, requests: Sequence[Request], if_waiting: IfWaiting, actor: str
) -> list[Result]:
    """Carry out a batch of requests, of which no two are of one series."""
    series, data = _lock(tx, attempt, requests)
    now, purged = requests[0].created_at, _maybe_purged(tx, attempt, requests)
    groups: dict[Outcome, list[tuple[Any, Request]]] = defaultdict(list)
    surplus: list[Delay] = []
    for request in requests:
        rows = series[identity(request)]
        outcome, row = decide(rows, request.scheduled_at, if_waiting, attempt)
        if outcome in (Outcome.ARMED, Outcome.REPLACED) and purged and request in purged:
            outcome = Outcome.PURGED
        else:
            surplus += _surplus(rows, row, request.scheduled_at, if_waiting)
        groups[outcome].append((row, request))
    _withdraw(tx, surplus, now, actor, "A newer request has the same key.")

    armed = _insert(tx, attempt, [request for _, request in groups[Outcome.ARMED]])
    tx.record("armed", armed, actor, now)
    before = [row for row, _ in groups[Outcome.REPLACED]]
    shared = {**attempt.columns(), **steering.REQUEUED, "resumed_at": None, "created_at": now}
    moves = [(row, shared | _moved(attempt, row, request)) for row, request in groups[Outcome.REPLACED]]
    replaced = tx.update_each(moves)
    tx.record("replaced", replaced, actor, now, before=before)
    tx.outcomes.append(("armed", armed + replaced))

    pending = [
        (row, request) for row, request in groups[Outcome.SAME] if row.is_waiting and not row.lease_until
    ]
    news = [
        (row, request.continuation_data)
        for row, request in pending
        if request.continuation_data != data[row.id]
    ]
    tx.update_each([(row, {"continuation_data": text}) for row, text in news])
    kept = [row for row, _ in groups[Outcome.KEPT]]
    # A time that a retry passed over is still to be taken up. One that `keep` declined is not.
    if if_waiting is IfWaiting.KEEP:
        kept = tx.update_each(
            [(row, {"requested_at": new.scheduled_at}) for row, new in groups[Outcome.KEPT]]
        )
    same = [row for row, _ in groups[Outcome.SAME]]
    _take_over(tx, attempt, kept + same)

    found = {Outcome.ARMED: armed, Outcome.REPLACED: replaced, Outcome.KEPT: kept, Outcome.SAME: same}
    results = [Result(outcome, row) for outcome, rows in found.items() for row in rows]
    return results + [Result(Outcome.PURGED, row) for row, _ in groups[Outcome.PURGED]]


def _moved(attempt: Attempt, row: Delay, request: Request) -> dict[str, Any]:
    return {
        # Release 0.1.0 put no token in the name, so the row could clash with one that this run has.
        "delay_node_id": _name(attempt, row, row.token),
        "scheduled_at": request.scheduled_at,
        "requested_at": request.scheduled_at,
        "delay_amount": request.delay_amount,
        "continuation_data": request.continuation_data,
    }


def _take_over(tx: Transaction, attempt: Attempt, rows: Sequence[Delay]) -> None:
    """Own the rows that an earlier try of this run, or another instance of a mapped caller, wrote."""
    is_retried = [
        r for r in rows if r.workflow_id == attempt.workflow_id and classify(attempt, r) is Try.RETRY
    ]
    tx.update(is_retried, ti_id=attempt.ti_id, try_number=attempt.try_number)
    tx.update([row for row in rows if row.map_index != attempt.map_index], map_index=attempt.map_index)


def cancel_missing(ledger: Ledger, attempt: Attempt, named: Selection, now: datetime) -> int:
    """Cancel the calling task's waiting rows that are not ``named``. Return how many."""
    own = delays.c.dag_id == attempt.dag_id, delays.c.task_id == attempt.task_id
    waiting = Selection.where(ledger, *own, IS_WAITING, _IS_IN_A_SERIES)
    missing = Selection(ledger, (each for ids in waiting.id_batches() for each in ids if not named.has(each)))
    return sum(_cancel_missing(ledger, attempt, ids, now) for ids in missing.id_batches())


@transactional
def _cancel_missing(tx: Transaction, attempt: Attempt, ids: Collection[int], now: datetime) -> int:
    # Each instance of a mapped task names only its own share.
    rows = [row for row in tx.lock(ids) if row.is_waiting and row.map_index == attempt.map_index]
    return _withdraw(tx, rows, now, attempt.actor, "The task's latest call did not name it.")

"""Writing the delayed runs that are known by their key: those of ``schedule_runs``, REST and the CLI.

Each row keeps the time that was stated, apart from its deadline, so stating that time again undoes nothing
that has happened to the row. When a purge deletes the row, a receipt answers for the time in its place.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from hashlib import sha256
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import bulk, bursts, locks, notices, receipts, series, steering, throttles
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
from airflow_delay_provider.ledger.series import ALONE, Admission, Outcome, Rule

_IS_IN_A_SERIES = delays.c.stated_at.is_not(None)
_MOST_DECLINED = 16
Entry = tuple[Request, Rule]


class Booker(NamedTuple):
    """Who schedules: a task, or somebody outside Airflow, whose delays then belong to their target."""

    actor: str
    dag_id: str
    task_id: str
    columns: dict[str, Any]

    @classmethod
    def task(cls, attempt: Attempt) -> "Booker":
        return cls(attempt.actor, attempt.dag_id, attempt.task_id, attempt.columns())

    @classmethod
    def outsider(cls, actor: str, target: str, team: str | None) -> "Booker":
        names = {
            "dag_id": target,
            "workflow_id": f"{target}/",
            "run_id": "",
            "task_id": "",
            "delay_node_id": "",
        }
        return cls(actor, target, "", names | {"map_index": -1, "team": team, "owner": None})


class Result(NamedTuple):
    """``delay`` is empty if the row that answered for the time has been purged."""

    outcome: Outcome
    delay: Delay | None


def identity(entry: Request | Delay) -> tuple[str | None, int, str | None]:
    return entry.target_dag_id, entry.client_id, entry.key


def _sharing_keys_with(requests: Sequence[Request]) -> list[Condition]:
    keys, clients = {each.key for each in requests}, {each.client_id for each in requests}
    return [among(delays.c.key, keys), among(delays.c.client_id, clients)]


def lock_series(
    tx: Transaction, by: Booker, requests: Sequence[Request]
) -> tuple[dict[Any, list[Delay]], dict[int, str]]:
    """Return the rows of each request's series, and the data of those that wait."""
    query = SELECT_DELAYS.add_columns(sa.case((IS_WAITING, delays.c.continuation_data))).where(
        *_sharing_keys_with(requests),
        unindexed(delays.c.dag_id) == by.dag_id,
        delays.c.task_id == by.task_id,
        _IS_IN_A_SERIES,
    )
    rows, data = defaultdict(list), {}
    for found in sorted(tx.read(query.with_for_update()), key=itemgetter(0)):
        row = Delay._make(found[:-1])
        rows[identity(row)].append(row)
        data[row.id] = found[-1]
    return rows, data


def take_turn(tx: Transaction, by: Booker) -> None:
    locks.take(tx, f"series/{by.dag_id}/{by.task_id}")


def leave_receipts(tx: Transaction, rows: Sequence[Delay]) -> None:
    """Keep for good what ended rows answer for: whether each of their stated times fired."""
    # A time that did not fire has the complement of its part, since it may be booked again and then fire.
    fates = {
        (
            series.name(row.dag_id, row.task_id, row),
            part if row.status == Status.EXECUTED else ~part,
        ): row.status
        for row in rows
        if row.stated_at
        for part in (receipts.part_for(at) for at in series.stated_times(row) if at)
    }
    known = receipts.read(tx, {name for name, _ in fates})
    receipts.write(
        tx, [(*key, fate) for key, fate in fates.items() if key[1] not in known.get(key[0], ())], None
    )


def _purged(
    tx: Transaction, by: Booker, entries: Sequence[Entry], rows: dict[Any, list[Delay]]
) -> set[Request]:
    """Return the requests for a time that a purged row has answered for."""
    names = [series.name(by.dag_id, by.task_id, request) for request, _ in entries]
    spans = {each: _purged_spans(by, each) for each, _ in entries if each.scheduled_at <= each.created_at}
    known, found = receipts.read(tx, {*names, *(n for both in spans.values() for n in both)}), set()
    for own, (request, rule) in zip(names, entries, strict=True) if known else ():
        part, times = receipts.part_for(request.scheduled_at), known.get(own, {})
        is_in_a_span = any(part <= max(known[name]) for name in spans.get(request, ()) if name in known)
        # A list that has named another time since, and comes back to a cancelled one, asks anew.
        has_moved_on = rule.if_waiting != "add" and any(row.is_waiting for row in rows[identity(request)])
        if part in times or (rule.syncs and ~part in times and not has_moved_on) or is_in_a_span:
            found.add(request)
    return found


def _purged_spans(by: Booker, request: Request) -> list[str]:
    """Name the receipts from revision 0002, whose purges kept only the latest time, of all keys or of one."""
    name = f"purged/{by.dag_id}/{by.task_id}/{request.client_id}"
    return [receipts.digest(name), receipts.digest(f"{name}/{sha256(str(request.key).encode()).hexdigest()}")]


def _insert(tx: Transaction, by: Booker, requests: Sequence[Request]) -> list[Delay]:
    if not requests:
        return []
    fresh = [by.columns | request.columns() for request in requests]
    for row in fresh:
        row["delay_node_id"] = _node_id(by, row["target_dag_id"], row["key"], row["token"])
    bulk.insert(tx.connection, delays, fresh)
    # By key, not by run: Postgres takes a run for a few rows, and would read all of them for each batch.
    ids = dict(tx.read(sa.select(delays.c.token, delays.c.id).where(*_sharing_keys_with(requests))))
    return [Delay(id=ids[row["token"]], **without_data(row)) for row in fresh]


def _node_id(by: Booker, target: str | None, key: str | None, token: object) -> str:
    return node_id(f"{by.columns['delay_node_id']}/{target}/{key}#{str(token)[:12]}")


def _replacing(by: Booker, row: Delay, request: Request) -> dict[str, Any]:
    expires_after = request.options.expires_after
    return {
        **by.columns,
        "delay_node_id": _node_id(by, row.target_dag_id, row.key, row.token),
        "created_at": request.created_at,
        "scheduled_at": request.scheduled_at,
        "stated_at": request.stated_at,
        "continuation_data": request.continuation_data,
        "options": request.options,
        "throttle": request.throttle,
        "review_at": expires_after and request.scheduled_at + expires_after,
        "resumed_at": None,
        "set_aside_by": 0,
    }


def _refresh(tx: Transaction, same: Sequence[tuple[Delay, Request]], data: dict[int, str]) -> list[Delay]:
    """A row that still waits takes the data, the throttle and the expiry of a request for the same time."""
    changes = []
    for row, request in same:
        old, new = row.options, request.options
        is_alike = (old.rate, old.expires_after, row.throttle) == (
            new.rate,
            new.expires_after,
            request.throttle,
        )
        if (
            row.is_waiting
            and not row.lease_until
            and not (is_alike and request.continuation_data == data[row.id])
        ):
            values = {
                "continuation_data": request.continuation_data,
                "options": old.but(rate=new.rate, expires_after=new.expires_after),
                "throttle": request.throttle,
                "review_at": new.expires_after and row.scheduled_at + new.expires_after,
                "set_aside_by": row.set_aside_by if row.throttle == request.throttle else 0,
            }
            changes.append((row, values))
    # Its time is wanted again, so the newer delay no longer takes its place.
    tx.update([row for row, _ in same if row.late_cancel and row.late_cancel.supersedes], late_cancel=None)
    return tx.update_each(changes)


def _draft(by: Booker, row: Delay, request: Request) -> Delay:
    return row._replace(
        owner=by.columns["owner"], workflow_id=by.columns["workflow_id"], options=request.options
    )


def _admit(
    tx: Transaction, by: Booker, entries: Sequence[Entry], rows: dict[Any, list[Delay]]
) -> list[Admission]:
    decided = [(entry, series.admit(entry[0], rows[identity(entry[0])], entry[1])) for entry in entries]
    new = [entry for entry, each in decided if each.outcome is not Outcome.SAME]
    purged = _purged(tx, by, [entry for entry in new if entry[1].is_stated and not entry[1].collect], rows)
    # A delay that a remembered cancel is about to end takes nothing from the others.
    drafts = [
        _draft(by, each.row, entry[0])
        for entry, each in decided
        if each.row and each.outcome is Outcome.REPLACED
    ]
    doomed = {row.id for row in notices.cancelled(tx, drafts)}
    return [
        Admission(Outcome.SAME)
        if purged and entry[0] in purged
        else ALONE
        if each.row and each.row.id in doomed
        else each
        for entry, each in decided
    ]


def _decline(tx: Transaction, kept: Sequence[tuple[Delay, Request]]) -> None:
    times = {row: (*row.options.declined, request.stated_at)[-_MOST_DECLINED:] for row, request in kept}
    tx.update_each([(row, {"options": row.options.but(declined=each)}) for row, each in times.items()])


@transactional
def book(tx: Transaction, by: Booker, entries: Sequence[Entry]) -> list[Result]:
    """Carry out a batch of requests, of which no two are of one series. Return their results in order."""
    take_turn(tx, by)
    requests, now = [request for request, _ in entries], entries[0][0].created_at
    rows, data = lock_series(tx, by, requests)
    admissions = _admit(tx, by, entries, rows)
    requests = bursts.apply(tx, zip(requests, admissions, strict=True), now)
    surplus = [row for admission in admissions for row in admission.surplus]
    steering.supersede(tx, surplus, now, by.actor, "A newer request has the same key.")

    groups: dict[Outcome, list[tuple[Any, Request]]] = defaultdict(list)
    for request, admission in zip(requests, admissions, strict=True):
        if admission.row or admission.outcome is Outcome.ARMED:
            groups[admission.outcome].append((admission.row, request))
    armed = _insert(tx, by, [request for _, request in groups[Outcome.ARMED]])
    replaced = tx.update_each(
        [(row, _replacing(by, row, request)) for row, request in groups[Outcome.REPLACED]]
    )
    tx.record("armed", armed, by.actor, now)
    tx.record("replaced", replaced, by.actor, now, before=[row for row, _ in groups[Outcome.REPLACED]])
    tx.outcomes.append(("armed", armed + replaced))
    changed = replaced + _refresh(tx, groups[Outcome.SAME], data)
    throttles.declare(tx, armed + changed)
    _decline(tx, groups[Outcome.KEPT])
    # `cancel_missing` goes by the map index, so a row belongs to the instance that named it last.
    index, left = by.columns["map_index"], groups[Outcome.SAME] + groups[Outcome.KEPT]
    tx.update([row for row, _ in left if row.map_index != index], map_index=index)

    new, current = iter(armed), {row.id: row for row in changed}
    return [
        Result(outcome, next(new) if outcome is Outcome.ARMED else row and current.get(row.id, row))
        for outcome, row, *_ in admissions
    ]


def cancel_missing(
    ledger: Ledger, attempt: Attempt, is_named: Callable[[int], bool], asked_at: datetime
) -> int:
    """Cancel the calling task's waiting rows whose ids its call has not named. Return how many.

    :param asked_at: When its first try asked for this. What other runs have scheduled since then stays.
    """
    own = delays.c.dag_id == attempt.dag_id, delays.c.task_id == attempt.task_id
    waiting = Selection.in_order_of_ids(
        ledger, sa.select(delays.c.id).where(*own, IS_WAITING, _IS_IN_A_SERIES)
    )
    missing = Selection(ledger, (each for each in waiting.ids if not is_named(each)))
    return sum(_cancel_missing(ledger, attempt, ids, asked_at, ledger.now()) for ids in missing.id_batches())


@transactional
def _cancel_missing(
    tx: Transaction, attempt: Attempt, ids: Collection[int], asked_at: datetime, now: datetime
) -> int:
    # Each instance of a mapped task names only its own share.
    rows = [row for row in tx.lock(ids) if row.is_waiting and row.map_index == attempt.map_index]
    rows = [row for row in rows if row.created_at <= asked_at or row.run_id == attempt.run_id]
    rows = [row for row in rows if not (row.options.burst and row.options.burst.is_closed)]
    return len(steering.supersede(tx, rows, now, attempt.actor, "The task's latest call did not name it."))

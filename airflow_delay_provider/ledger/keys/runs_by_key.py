"""Writing the delayed runs that are known by their key: those of ``schedule_runs``, REST and the CLI.

``book`` reads what a batch of requests competes with, lets ``series`` decide, and writes the result. A row
keeps the time that was stated apart from its deadline, so stating that time again undoes nothing that has
happened to the row.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import notices, turns
from airflow_delay_provider.ledger.keys import bursts, identities, rivals, run_updates, series
from airflow_delay_provider.ledger.keys.identities import WITHDRAWN, Holder
from airflow_delay_provider.ledger.keys.series import ALONE, Admission, Outcome, Rule
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import IS_WAITING
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store import bulk, schema
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import SELECT_DELAYS, Ledger, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Attempt, Delay, DelayRequest, Status, node_id
from airflow_delay_provider.ledger.store.schema import delays

# An operator's row states no time.
_IS_BY_KEY = delays.c.stated_at.is_not(None)
Entry = tuple[DelayRequest, Rule]
Series = tuple[str | None, int, str | None]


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


class _Found(NamedTuple):
    """What the ledger holds for a batch of requests.

    :param holders: By identity, the delays that answer for the times which were stated before.
    :param rows: Those delays and the waiting ones, by id. All that can still change are locked.
    :param data: The data of the locked rows, by id.
    :param waiting: The rows that a new request competes with, oldest first.
    """

    holders: dict[str, Holder]
    rows: dict[int, Delay]
    data: dict[int, str]
    waiting: dict[Series, list[Delay]]


def series_of(run: DelayRequest | Delay) -> Series:
    """Return what tells the series of one caller apart."""
    return run.target_dag_id, run.client_id, run.key


@transactional
def book(tx: Transaction, by: Booker, entries: Sequence[Entry]) -> list[Result]:
    """Carry out a batch of requests, of which no two are of one series. Return their results in order."""
    rivals.take_turn(tx, by.dag_id, by.task_id, [request.key for request, _ in entries])
    digests = [_identity(by, request, rule) for request, rule in entries]
    found = _find(tx, by, entries, [each for each in digests if each])

    admissions = [_admit(entry, each, found) for entry, each in zip(entries, digests, strict=True)]
    _pass_over_fired_times(tx, by, entries, digests, admissions)
    updates = _plan_updates(tx, entries, admissions, found)
    _pass_over_cancelled_requests(tx, by, entries, admissions)

    results = _write(tx, by, [request for request, _ in entries], admissions, updates)
    new_holders = {
        identity: row.id
        for identity, (outcome, row) in zip(digests, results, strict=True)
        if identity and row and outcome not in (Outcome.SAME, Outcome.UPDATED)
    }
    identities.assign(tx, new_holders, stored=found.holders)
    return results


def _identity(by: Booker, request: DelayRequest, rule: Rule) -> str | None:
    if request.stated_at and series.has_identity(rule):
        return identities.digest(by.dag_id, by.task_id, request, request.stated_at)
    return None


def _find(tx: Transaction, by: Booker, entries: Sequence[Entry], digests: Collection[str]) -> _Found:
    holders = identities.holders(tx, digests)
    open_ids = _open_ids(tx, by, entries)
    # A failed run can be resumed, so it is locked as a waiting one is.
    can_change = (Status.WAITING, Status.ERROR)
    to_lock = open_ids | {each.delay_id for each in holders.values() if each.status in can_change}
    ended = [each.delay_id for each in holders.values() if each.delay_id and each.delay_id not in to_lock]
    found = _Found(holders, {row.id: row for row in queries.get_many(tx, ended)}, {}, defaultdict(list))

    query = SELECT_DELAYS.add_columns(delays.c.continuation_data).order_by(delays.c.id).with_for_update()
    ids = sorted(filter(None, to_lock))
    for values in tx.read(query.where(among(delays.c.id, ids))) if ids else ():
        row = Delay._make(values[:-1])
        found.rows[row.id], found.data[row.id] = row, values[-1]
        if row.is_waiting and row.id in open_ids:
            found.waiting[series_of(row)].append(row)
    return found


def _open_ids(tx: Transaction, by: Booker, entries: Sequence[Entry]) -> set[int]:
    requests = [request for request, _ in entries]
    conditions = [
        _IS_BY_KEY,
        among(delays.c.client_id, {request.client_id for request in requests}),
        among(sa.func.coalesce(delays.c.target_dag_id, ""), {request.target_dag_id for request in requests}),
    ]
    if all(rule.if_waiting == "add" for _, rule in entries):
        # A key can have thousands of added runs, and one more competes with none that has another time.
        times = [request.stated_at for request, rule in entries if request.stated_at and rule.is_stated]
        if not times:
            return set()
        conditions.append(delays.c.stated_at.between(min(times), max(times)))
    keys, now = {request.key for request in requests}, requests[0].created_at
    return set(rivals.open_ids(tx, by.dag_id, by.task_id, keys, now, *conditions))


def _admit(entry: Entry, identity: str | None, found: _Found) -> Admission:
    request, rule = entry
    waiting = found.waiting.get(series_of(request), ())
    holder = found.holders.get(identity) if identity else None
    if holder is None:
        return series.admit(request, waiting, rule)

    row = found.rows.get(holder.delay_id) if holder.delay_id else None
    # The row was read later than the holder, and may have changed in between.
    status = holder.status if row is None else row.status if row.stated_at else WITHDRAWN
    if status != WITHDRAWN and series.is_repeat(request, status, row, waiting, rule):
        return series.repeat(request, row, waiting, rule)

    admission = series.admit(request, waiting, rule)
    if row and status == Status.ERROR and row.stated_at == request.stated_at and not row.digest:
        # The time is booked again. If somebody then resumed the failed run, the time would fire twice.
        return admission._replace(surplus=[*admission.surplus, row])
    return admission


def _pass_over_fired_times(
    tx: Transaction,
    by: Booker,
    entries: Sequence[Entry],
    digests: Sequence[str | None],
    admissions: list[Admission],
) -> None:
    """Turn into repeats the requests for past times that have fired without an identity of their own."""
    past = {
        position: request
        for position, (request, _) in enumerate(entries)
        if digests[position]
        and admissions[position].outcome is not Outcome.SAME
        and request.stated_at
        and request.stated_at <= request.created_at
    }
    if not past:
        return
    requests = list(past.values())
    fired = identities.fired_after_a_move(tx, by.dag_id, by.task_id, requests)
    rows = {row.id: row for row in queries.get_many(tx, list(fired.values()))}
    purged = set(identities.purged_by_revision_0002(tx, by.dag_id, by.task_id, requests))
    for position, request in past.items():
        if delay_id := fired.get(digests[position] or ""):
            admissions[position] = Admission(Outcome.SAME, rows.get(delay_id))
        elif purged and request in purged:
            admissions[position] = Admission(Outcome.SAME)


def _plan_updates(
    tx: Transaction, entries: Sequence[Entry], admissions: list[Admission], found: _Found
) -> dict[int, dict[str, Any]]:
    """Turn into updates the repeats that bring something new. Return the new columns, by the row's id."""
    repeats = [
        (row, request)
        for (request, rule), (outcome, row, *_) in zip(entries, admissions, strict=True)
        if outcome is Outcome.SAME and row and run_updates.takes_updates(row, request, rule)
    ]
    updates = run_updates.changes(tx, repeats, found.data)
    for position, admission in enumerate(admissions) if updates else ():
        if admission.row and admission.row.id in updates:
            admissions[position] = admission._replace(outcome=Outcome.UPDATED)
    return updates


def _pass_over_cancelled_requests(
    tx: Transaction, by: Booker, entries: Sequence[Entry], admissions: list[Admission]
) -> None:
    """Keep a request that a remembered cancel reaches from changing the run of a later request.

    Monday's run is slow, the key is cancelled on Tuesday, and Wednesday's run books it again. What Monday's
    run then asks for is cancelled, and must not take Wednesday's row with it.
    """
    owner = {name: by.columns[name] for name in ("owner", "workflow_id")}
    drafts = {
        position: admission.row._replace(**owner, options=entries[position][0].options)
        for position, admission in enumerate(admissions)
        if admission.row and admission.outcome in (Outcome.REPLACED, Outcome.UPDATED)
    }
    cancelled = {row.id for row in notices.cancelled(tx, list(drafts.values()))}
    for position, draft in drafts.items():
        if draft.id in cancelled:
            outcome, row, *_ = admissions[position]
            admissions[position] = ALONE if outcome is Outcome.REPLACED else Admission(Outcome.SAME, row)


def _write(
    tx: Transaction,
    by: Booker,
    requests: Sequence[DelayRequest],
    admissions: Sequence[Admission],
    updates: dict[int, dict[str, Any]],
) -> list[Result]:
    now = requests[0].created_at
    requests = bursts.apply(tx, zip(requests, admissions, strict=True), now)
    surplus = [row for admission in admissions for row in admission.surplus]
    steering.supersede(tx, surplus, now, by.actor, "A newer request has the same key.")

    new: list[DelayRequest] = []
    earlier: dict[Outcome, list[tuple[Delay, DelayRequest]]] = defaultdict(list)
    for request, admission in zip(requests, admissions, strict=True):
        if admission.row:
            earlier[admission.outcome].append((admission.row, request))
        elif admission.outcome is Outcome.ARMED:
            new.append(request)

    armed = _insert(tx, by, new)
    replaced = _replace(tx, by, earlier[Outcome.REPLACED])
    outdated = [row for row, _ in earlier[Outcome.UPDATED]]
    updated = tx.update_each([(row, updates[row.id]) for row in outdated])
    tx.record("updated", updated, by.actor, now, before=outdated)
    tx.outcomes.append(("armed", armed + replaced + updated))
    turns.declare(tx, armed + replaced + updated)
    notices.note_lookbacks(tx, armed + replaced + updated)

    # `cancel_missing` goes by the map index, so a waiting row belongs to the instance that named it last.
    named = [row for each in (Outcome.SAME, Outcome.UPDATED, Outcome.KEPT) for row, _ in earlier[each]]
    index = by.columns["map_index"]
    tx.update([row for row in named if row.map_index != index and row.is_waiting], map_index=index)

    in_order, current = iter(armed), {row.id: row for row in replaced + updated}
    return [
        Result(outcome, next(in_order) if outcome is Outcome.ARMED else row and current.get(row.id, row))
        for outcome, row, *_ in admissions
    ]


def _node_id(by: Booker, target: str | None, key: str | None, token: object) -> str:
    return node_id(f"{by.columns['delay_node_id']}/{target}/{key}#{str(token)[:12]}")


def _insert(tx: Transaction, by: Booker, requests: Sequence[DelayRequest]) -> list[Delay]:
    if not requests:
        return []
    rows = [by.columns | request.columns() for request in requests]
    for row in rows:
        row["delay_node_id"] = _node_id(by, row["target_dag_id"], row["key"], row["token"])
    bulk.insert(tx.connection, delays, rows)

    # By key, not by run: Postgres takes a run for a few rows, and would read all of them for each batch.
    keys, earliest = {each.key for each in requests}, min(each.created_at for each in requests)
    query = rivals.select_waiting(by.dag_id, by.task_id, keys, delays.c.token, delays.c.id)
    ids = dict(tx.read(query.where(delays.c.created_at >= earliest)))
    for row in rows:
        row["id"] = ids[row["token"]]
        del row["continuation_data"]
    armed = [Delay(**row) for row in rows]
    tx.record("armed", armed, by.actor, earliest)
    return armed


def _replace(tx: Transaction, by: Booker, replacements: Sequence[tuple[Delay, DelayRequest]]) -> list[Delay]:
    """Move waiting rows to the times of newer requests. Their old times are then free."""
    if not replacements:
        return []
    before = [row for row, _ in replacements]
    identities.release(tx, before)
    replaced = tx.update_each([(row, _replacing(by, row, request)) for row, request in replacements])
    tx.record("replaced", replaced, by.actor, replacements[0][1].created_at, before=before)
    return replaced


def _replacing(by: Booker, row: Delay, request: DelayRequest) -> dict[str, Any]:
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
        "clock_since": request.clock_since,
        "resumed_at": None,
        "set_aside_by": 0,
    }


def already_as_asked(tx: Transaction, by: Booker, entries: Sequence[Entry]) -> dict[Series, int]:
    """Return, by series, the id of each run that alone waits for its key and is just as its request asks.

    ``book`` would answer ``same`` for these. They are most of a nightly list, and this finds them with one
    narrow read and no lock.
    """
    # Under "add" a key can have thousands of waiting runs, which this would all read.
    asked = {
        series_of(request): request for request, rule in entries if rule.is_stated and not rule.is_additive
    }
    if not asked:
        return {}
    names = ("target_dag_id", "client_id", "key", "id", "stated_at", "scheduled_at", "throttle", "options")
    has_identity = sa.exists().where(schema.identities.c.delay_id == delays.c.id)
    is_own = (delays.c.map_index == by.columns["map_index"]) & has_identity
    columns = [*(delays.c[name] for name in names), sa.case((is_own, delays.c.continuation_data))]
    query = rivals.select_waiting(by.dag_id, by.task_id, {key for _, _, key in asked}, *columns)

    found: dict[Series, int] = {}
    seen: set[Series] = set()
    for target, client_id, key, delay_id, stated_at, deadline, throttle, options, data in tx.read(query):
        if (its_series := (target, client_id, key)) in seen:
            found.pop(its_series, None)
        elif (
            (request := asked.get(its_series))
            and (stated_at, deadline) == (request.stated_at, request.scheduled_at)
            and (data, throttle) == (request.continuation_data, request.throttle)
            and run_updates.are_equal(options, request.options)
        ):
            found[its_series] = delay_id
        seen.add(its_series)
    return found


def waiting_in(tx: Transaction, by: Booker, requests: Sequence[DelayRequest]) -> list[Any]:
    """Return the id, the series and the stated time of each waiting row in the series of these requests."""
    if not requests:
        return []
    wanted = {series_of(request) for request in requests}
    columns = delays.c.id, delays.c.target_dag_id, delays.c.client_id, delays.c.key, delays.c.stated_at
    query = rivals.select_waiting(by.dag_id, by.task_id, {request.key for request in requests}, *columns)
    return [row for row in tx.read(query.where(_IS_BY_KEY)) if series_of(row) in wanted]


def cancel_missing(
    ledger: Ledger, attempt: Attempt, is_named: Callable[[int], bool], asked_at: datetime
) -> int:
    """Cancel the calling task's waiting rows whose ids its call has not named. Return how many.

    :param asked_at: When its first try asked for this. What other runs have scheduled since then stays.
    """
    own = delays.c.dag_id == attempt.dag_id, delays.c.task_id == attempt.task_id
    waiting = Selection.in_order_of_ids(ledger, sa.select(delays.c.id).where(*own, IS_WAITING, _IS_BY_KEY))
    missing = Selection(ledger, (each for each in waiting.ids if not is_named(each)))
    return sum(_cancel_missing(ledger, attempt, ids, asked_at, ledger.now()) for ids in missing.id_batches())


@transactional
def _cancel_missing(
    tx: Transaction, attempt: Attempt, ids: Collection[int], asked_at: datetime, now: datetime
) -> int:
    # Each instance of a mapped task names only its own share.
    rows = [row for row in tx.lock(ids) if row.is_waiting and row.map_index == attempt.map_index]
    rows = [row for row in rows if row.created_at <= asked_at or row.run_id == attempt.run_id]
    # No request can name a closed burst, so it is not missing.
    rows = [row for row in rows if not series.is_closed(row, now)]
    return len(steering.supersede(tx, rows, now, attempt.actor, "The task's latest call did not name it."))

"""Resume, reschedule, cancel and signal, on one delay or on millions, and holds."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from airflow_delay_provider.errors import (
    DelayConflict,
    Forbidden,
    HoldNotFound,
    InvalidArgument,
    InvalidExecutionTime,
)
from airflow_delay_provider.ledger import holds, notices, queries, steering
from airflow_delay_provider.ledger.database import BATCH_SIZE, Ledger
from airflow_delay_provider.ledger.filters import (
    EVERYTHING,
    IS_PAUSE,
    Condition,
    Filter,
    Hold,
    Scope,
    unindexed,
)
from airflow_delay_provider.ledger.model import Delay, Status, iso, utcnow
from airflow_delay_provider.ledger.queries import Selection
from airflow_delay_provider.ledger.schema import delays
from airflow_delay_provider.runtime.supervisor import GONE
from airflow_delay_provider.service import firing
from airflow_delay_provider.service.inputs import read_request_id, read_text
from airflow_delay_provider.values import parse_client_id, parse_dag_id, parse_reason

log = logging.getLogger(__name__)

# A batch of runs is started within this time, unless its keeper has died.
_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True)
class Caller:
    """Who acts.

    :param scope: The delays that the caller may steer.
    :param workflow_id: The run, if the caller is a task.
    """

    actor: str
    scope: Scope = EVERYTHING
    workflow_id: str | None = None


@dataclass(frozen=True)
class Order:
    """What to do.

    :param action: ``resume``, ``reschedule``, ``cancel`` or ``signal``.
    :param to: For ``reschedule``, the new deadline or the length of an extension.
    :param request_id: For ``reschedule``. A repeat with the same id moves no delay twice.
    :param signal_data: For ``signal``, as JSON text.
    """

    action: str
    reason: str | None = None
    to: datetime | timedelta | None = None
    request_id: str | None = None
    signal_data: str | None = None


@dataclass
class Outcome:
    """What came of an order.

    :param changed: The delays that changed, or on a dry run would.
    :param missed: How many matches did not change, by cause: a status that the delay has ended in,
        ``starting``, ``signalled``, ``resumed``, ``out_of_range``, ``forbidden`` or ``not_found``.
    :param missed_ids: The cause for each of the first 500 of those.
    :param remembered: Whether it also reaches delays that earlier runs arm later.
    """

    changed: Selection
    missed: Counter[str] = field(default_factory=Counter)
    missed_ids: dict[int, str] = field(default_factory=dict)
    remembered: bool = False

    def miss(self, delay_id: int, cause: str) -> None:
        self.missed[cause] += 1
        if len(self.missed_ids) < BATCH_SIZE:
            self.missed_ids[delay_id] = cause


def _cause(row: Delay, action: str) -> str:
    if not row.is_waiting:
        return row.status
    if action in steering.allowed(row):
        return "out_of_range" if action == "reschedule" else "signalled"
    return "starting" if row.lease_until else "signalled" if row.signalled_at else "resumed"


def _only(where: Filter, *names: str) -> bool:
    """Tell whether nothing but the named fields narrows the filter."""
    return replace(where, scope=EVERYTHING, **dict.fromkeys(names)) == Filter()  # type: ignore[arg-type]


def _check(order: Order, where: Filter, every: bool, now: datetime) -> None:
    if order.action == "signal" and (where.key is None or not _only(where, "key", "dag_id", "client_id")):
        raise InvalidArgument("a signal needs a key, which only dag_id and client_id can narrow.")
    # Only waiting delays are steered, so that status selects nothing.
    if every and where.held is None and _only(where, *(["status"] if where.status == Status.WAITING else [])):
        raise InvalidArgument("all needs a filter, such as client_id, dag_id or key_prefix.")
    if not every and where.ids is None and where.key is None:
        raise InvalidArgument(
            "give either a delay's id, or a key. To act on every match of a filter, pass all."
        )
    if isinstance(order.to, datetime) and order.to <= now:
        raise InvalidExecutionTime(
            f"the new deadline {iso(order.to)} has passed. Choose a later one, or resume the delay now."
        )


def _remember(ledger: Ledger, order: Order, where: Filter, caller: Caller) -> notices.Notice | None:
    is_by_key = where.status in (None, Status.WAITING) and _only(
        where, "status", "key", "dag_id", "client_id"
    )
    if (
        order.action not in ("cancel", "signal")
        or not where.key
        or not is_by_key
        or caller.scope.dags == frozenset()
    ):
        return None
    notice = notices.Notice(
        action=order.action,
        key=where.key,
        actor=caller.actor,
        # Not the ledger's clock: this is compared with the times that Airflow gives its runs.
        created_at=utcnow(),
        reason=order.reason,
        dag_id=where.dag_id,
        client_id=where.client_id,
        scope=caller.scope.dump(),
        workflow_id=caller.workflow_id,
    )
    return notices.remember(ledger, notice, order.signal_data)


def _candidates(order: Order, where: Filter, notice: notices.Notice | None) -> list[Condition]:
    found = where.conditions()
    if order.action == "signal":
        found.append(delays.c.on_signal.is_not(None))
    if where.status is None and where.ids is None:
        status = where.column("status")
        is_open = status == Status.WAITING.value
        if order.action == "cancel":
            is_open = sa.or_(is_open, (status == Status.ERROR.value) & ~IS_PAUSE)
        # A task that has just armed may have found the notice first.
        found.append(is_open | (delays.c.notice_id == notice.id) if notice else is_open)
    return found


def _close_ended(ledger: Ledger, ids: Sequence[int], now: datetime) -> None:
    """Close the pauses whose tasks were marked a moment ago, so that no action on them seems to work."""
    found = queries.get_many(ledger, ids, unindexed(delays.c.target_dag_id).is_(None))
    if not (pauses := [row for row in found if row.is_waiting]):
        return
    try:
        states = firing.task_states(pauses)
    except Exception as error:
        # A cancel is most needed when Airflow is unwell.
        log.debug("The tasks' states are unknown (%s).", type(error).__name__)
        return
    firing.close_ended(ledger, [row for row in pauses if states[row.id] != GONE], states, now, "airflow")


def _await_starts(ledger: Ledger, ids: list[int]) -> list[int]:
    """Give runs that are being started a moment. Return the ids of those that still are."""
    end = time.monotonic() + _PATIENCE_SECONDS
    while (
        ids := [row.id for row in queries.get_many(ledger, ids) if row.lease_until]
    ) and time.monotonic() < end:
        time.sleep(0.05)
    return ids


def _would_change(order: Order, row: Delay, now: datetime) -> bool:
    if isinstance(order.to, timedelta) and not steering.is_in_range(steering.extended(row, order.to), now):
        return False
    return order.action in steering.allowed(row)


def _carry_out(
    ledger: Ledger, order: Order, ids: Sequence[int], caller: Caller, notice: notices.Notice | None
) -> list[Delay]:
    now = ledger.now()
    if notice:
        return notices.deliver(ledger, ids, notice, now)
    if order.to is not None:
        return steering.reschedule(ledger, ids, order.to, now, caller.actor, order.reason, order.request_id)
    action = steering.cancel if order.action == "cancel" else steering.resume
    return action(ledger, ids, now, caller.actor, order.reason)


def steer(
    ledger: Ledger,
    order: Order,
    where: Filter,
    caller: Caller,
    *,
    every: bool = False,
    dry_run: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Outcome:
    """Carry out an order on what matches now, a batch at a time. The filter's scope is what the caller sees.

    :param every: Allows a filter that names neither ids nor a key.
    :param progress: Told after each batch how many matches are done, and how many there are.
    """
    order = replace(order, reason=parse_reason(order.reason), request_id=read_request_id(order.request_id))
    now = ledger.now()
    _check(order, where, every, now)
    notice = None if dry_run else _remember(ledger, order, where, caller)
    matches = Selection.where(ledger, *_candidates(order, where, notice))
    outcome, done = Outcome(Selection(ledger), remembered=notice is not None), 0
    for delay_id in where.ids or ():
        if not matches.has(delay_id):
            outcome.miss(delay_id, "not_found")
    for batch in matches.id_batches():
        ids = queries.within(ledger, batch, caller.scope)
        if dry_run:
            changed = {row.id for row in queries.get_many(ledger, ids) if _would_change(order, row, now)}
        else:
            _close_ended(ledger, ids, now)
            changed = {row.id for row in _carry_out(ledger, order, ids, caller, notice)}
            rest = queries.get_many(ledger, [each for each in ids if each not in changed])
            if again := [row.id for row in rest if row.is_waiting and row.target_dag_id]:
                _await_starts(ledger, again)
                changed |= {row.id for row in _carry_out(ledger, order, again, caller, notice)}
        outcome.changed.add(each for each in batch if each in changed)
        for row in queries.get_many(ledger, [each for each in batch if each not in changed]):
            outcome.miss(row.id, _cause(row, order.action) if caller.scope.covers(row) else "forbidden")
        done += len(batch)
        if progress:
            progress(done, len(matches))
    return outcome


def insist(outcome: Outcome, delay_id: int | None = None) -> None:
    """Raise if an action on one id did nothing, or if one on a key missed a run that is being started."""
    if delay_id is None:
        for missed, cause in outcome.missed_ids.items():
            # Its lease may be given back, and then it would fire later with nobody told.
            if cause == "starting":
                raise DelayConflict(
                    f"delay {missed} is being started, so it was not changed. Try again. "
                    f"Delays with this key that did change: {next(outcome.changed.id_batches(20), 'none')}."
                )
        return
    match outcome.missed_ids.get(delay_id):
        case "not_found":
            raise queries.not_found(delay_id)
        case "forbidden":
            raise Forbidden(f"you may not steer delay {delay_id}.")
        case "out_of_range":
            raise InvalidExecutionTime(
                "the new deadline has passed, or is over 100 years away. Choose another."
            )
        case str(cause):
            state = {"starting": "is being started", "signalled": "has got its signal"}.get(cause)
            raise DelayConflict(
                f"delay {delay_id} {state or f'has already ended as {cause}'}, so nothing was changed."
            )


def hold(
    ledger: Ledger,
    caller: Caller,
    ends: datetime | timedelta,
    *,
    client_id: object = None,
    dag_id: object = None,
    key_prefix: object = None,
    reason: object = None,
) -> Hold:
    """Keep the matching delays within the caller's scope from firing, from the moment that this returns."""
    now = ledger.now()
    if client_id is None and dag_id is None and key_prefix is None:
        raise InvalidArgument("a hold needs a client_id, a dag_id or a key_prefix.")
    if (ends_at := now + ends if isinstance(ends, timedelta) else ends) <= now:
        raise InvalidExecutionTime(f"the hold's end, {iso(ends_at)}, has passed. Choose a later one.")
    if caller.scope.dags == frozenset():
        raise Forbidden("you may steer no delays, so you may hold none.")
    wanted = Hold(
        id=0,
        client_id=None if client_id is None else parse_client_id(client_id),
        dag_id=None if dag_id is None else parse_dag_id(dag_id),
        key_prefix=read_text("key_prefix", key_prefix),
        scope=caller.scope.dump(),
        actor=caller.actor,
        reason=parse_reason(reason),
        created_at=now,
        ends_at=ends_at,
    )
    placed, starting = holds.place(ledger, wanted)
    if still := _await_starts(ledger, starting):
        raise DelayConflict(
            f"hold {placed.id} is in place, but the runs of the delays {still} may be starting already."
        )
    return placed


def _may_apply(hold: Hold, scope: Scope) -> bool:
    theirs = Scope.load(hold.scope)
    if None not in (scope.team, theirs.team) and scope.team != theirs.team:
        return False
    dags = {hold.dag_id} if hold.dag_id else theirs.dags
    return scope.dags is None or bool(scope.dags if dags is None else scope.dags & dags)


def visible_holds(ledger: Ledger, scope: Scope, *, ended: bool = False) -> list[Hold]:
    """Return, oldest first, the holds that can apply to delays in ``scope``."""
    found = holds.every(ledger) if ended else holds.active(ledger, ledger.now())
    return [hold for hold in found if _may_apply(hold, scope)]


def release(ledger: Ledger, caller: Caller, hold_id: int, sees: Scope = EVERYTHING) -> Hold:
    """End a hold. The caller must be able to steer all that it covers."""
    found = next((hold for hold in holds.every(ledger, hold_id=hold_id) if _may_apply(hold, sees)), None)
    if found is None:
        raise HoldNotFound(f"there is no hold {hold_id}. Look its id up in the list of holds.")
    if not caller.scope.includes(Scope.load(found.scope)):
        raise Forbidden(f"hold {hold_id} covers delays that you may not steer.")
    if not holds.release(ledger, hold_id, ledger.now(), caller.actor):
        raise DelayConflict(f"hold {hold_id} has already ended, so nothing was changed.")
    return holds.every(ledger, hold_id=hold_id)[0]

"""Writing the delay of an operator's task instance, which has one row through all its tries.

``service.operator_arming`` calls this. A first try inserts the row, a retry takes it over as it is, and a try
after a clear overwrites it with a new wait. ``retry_or_clear`` tells which of these a try is.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import notices, signals, turns
from airflow_delay_provider.ledger.keys import bursts, key_claims, rivals, series
from airflow_delay_provider.ledger.keys.key_claims import KeyClaim
from airflow_delay_provider.ledger.keys.series import ALONE, Admission, Outcome, Rule
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store.database import (
    SELECT_DELAYS,
    Ledger,
    Source,
    Transaction,
    transactional,
    without_data,
)
from airflow_delay_provider.ledger.store.model import Attempt, Delay, DelayRequest, Status
from airflow_delay_provider.ledger.store.retry_or_clear import Try, classify
from airflow_delay_provider.ledger.store.schema import delays, history

_SIGNALS = ("signals_received", "signalled_at")


def lock_own(tx: Transaction, attempt: Attempt) -> tuple[Delay, Try] | None:
    """Lock the task instance's row. A try that has been superseded is refused."""
    own = delays.c.workflow_id == attempt.workflow_id, delays.c.delay_node_id == attempt.node_id
    for row in tx.lock_found(SELECT_DELAYS.where(*own)):
        assert row.owner
        if (kind := classify(attempt, row.owner, bool(row.task_ended_at))) is Try.SUPERSEDED:
            raise DelayConflict(f"delay {row.id} belongs to a newer try of this task, which goes on with it.")
        return row, kind
    return None


def _is_kept(row: Delay, kind: Try) -> bool:
    """Tell whether the try goes on with the row as it is. If not, it arms the delay again."""
    is_cancelled = row.status == Status.CANCELLED
    if kind is Try.UNSURE:
        # The try may be a retry, so it must not undo a cancel, or start a delayed run a second time.
        return is_cancelled or bool(not row.is_pause and (row.executed_at or row.lease_until))
    if kind is Try.CLEAR:
        # A cancel that no try has seen counts as coming after the clear, and so stands.
        return is_cancelled and bool(row.unseen_since)
    return True


def _take_over(tx: Transaction, attempt: Attempt, row: Delay, kind: Try) -> Delay:
    """Make this try the owner of an earlier try's row, and leave the wait as it is."""
    if kind is Try.OWNER:
        return row
    if kind is not Try.CLEAR:
        # A retry keeps the first try's `triggered_at`, so that the cancels sent since then still reach it.
        attempt = attempt._replace(triggered_at=row.triggered_at)
    # This try sees the row as it now is. Only a fired row keeps its mark, until its task has ended.
    unseen_since = row.unseen_since if row.status == Status.EXECUTED else None
    return tx.update([row], owner=attempt.owner, task_ended_at=None, unseen_since=unseen_since)[0]


@transactional
def adopt(tx: Transaction, attempt: Attempt) -> tuple[Delay | None, Try | None]:
    """Return the delay that an earlier try armed, if this try goes on with it, and what this try is."""
    if (own := lock_own(tx, attempt)) is None:
        return None, None
    row, kind = own
    if not _is_kept(row, kind):
        return None, kind
    return _take_over(tx, attempt, row, kind), kind


def armed_first(source: Source, attempt: Attempt, request: DelayRequest) -> list[KeyClaim]:
    """Return the claims of the DAG's runs that armed the key before this run did, oldest first."""
    return key_claims.earlier(source, attempt, request)


def _first_run(
    tx: Transaction, attempt: Attempt, request: DelayRequest, ended_runs: Collection[str]
) -> str | None:
    """Return the id of the run of which this one is a duplicate under ``if_waiting="keep"``, if any."""
    for claim in armed_first(tx, attempt, request):
        if claim.run_id not in ended_runs or claim.has_waiting_run:
            return claim.run_id
    return None


def _debounce(tx: Transaction, attempt: Attempt, request: DelayRequest, rule: Rule) -> Admission:
    """Lock the waiting delays of the same task, client and key, and say what the new one does to them."""
    draft = Delay(id=0, **without_data(attempt.columns() | request.columns()))
    # If a remembered cancel is about to end the new delay, it must not replace the waiting ones first.
    if notices.cancelled(tx, [draft]):
        return ALONE
    is_same_client = delays.c.client_id == request.client_id
    ids = rivals.open_ids(
        tx, attempt.dag_id, attempt.task_id, [request.key], request.created_at, is_same_client
    )
    own = attempt.workflow_id, attempt.node_id
    waiting = [row for row in tx.lock(ids) if row.is_waiting and (row.workflow_id, row.delay_node_id) != own]
    return series.admit(request, waiting, rule, attempt)


@transactional
def arm(
    tx: Transaction,
    attempt: Attempt,
    request: DelayRequest,
    reason: str | None = None,
    rule: Rule = Rule(),  # noqa: B008
    ended_runs: Collection[str] = (),
) -> Delay:
    """Write the task's delay, unless this try goes on with one that is already there.

    :param ended_runs: For ``if_waiting="keep"``, those runs of ``armed_first`` that are known to have ended.
    """
    if rule.if_waiting != "add":
        # Under "keep" the key belongs to a run, in whichever of the DAG's tasks it was armed.
        task_id = "" if rule.if_waiting == "keep" else attempt.task_id
        rivals.take_turn(tx, attempt.dag_id, task_id, [request.key])
    # A first try seldom has a row, so it skips this query. If it does have one, its insert fails on the
    # unique key, and the transaction is run again with `is_repeat` set.
    own = lock_own(tx, attempt) if attempt.try_number > 1 or tx.is_repeat else None
    if own and _is_kept(*own):
        return _take_over(tx, attempt, *own)
    now, admission, first_run = request.created_at, ALONE, None
    if own and own[0].digest and (burst := own[0].options.burst):
        # A cleared task waits again with the items that it had collected. If its burst had ended, later
        # delays may have begun a new one, so this one is closed to further items.
        burst = burst if own[0].is_waiting else burst.but(is_closed=True, began_at=now)
        deadline = series.capped(request, burst, rule)
        request = request._replace(scheduled_at=deadline, options=request.options.but(burst=burst))
    elif rule.if_waiting == "keep":
        first_run = _first_run(tx, attempt, request, ended_runs)
    elif rule.if_waiting == "replace":
        admission = _debounce(tx, attempt, request, rule)
        (request,) = bursts.apply(tx, [(request, admission)], attempt.run_after)
    if own is None:
        columns = attempt.columns() | request.columns()
        armed = Delay(id=tx.insert(delays, columns), **without_data(columns))
        tx.record("armed", [armed], attempt.actor, now, reason)
    else:
        armed = _replace(tx, *own, attempt, request, reason)
    turns.declare(tx, [armed])
    notices.note_lookbacks(tx, [armed])
    tx.outcomes.append(("armed", [armed]))
    if first_run:
        duplicate = f"It is a duplicate: the run {first_run} armed the same key first."
        return steering.cancel(tx, [armed], now, "if_waiting", duplicate)[0]
    armed = _give_way(tx, armed, admission, now)
    return signals.carry_over(tx, armed, own and own[0], now) if armed.is_waiting else armed


def _give_way(tx: Transaction, armed: Delay, admission: Admission, now: datetime) -> Delay:
    """Carry out a debounce: cancel the new delay, or those that it replaces. Return the new delay.

    An operator's row belongs to its task. So the loser is cancelled, and its row is never reused for the
    winner.
    """
    rival, has_digest = admission.row, bool(admission.burst and admission.burst.digest)
    if rival and admission.outcome is Outcome.KEPT:
        reason = bursts.reason_to_give_way(rival, took_its_item=has_digest)
        return steering.cancel(tx, [armed], now, "debounce", reason)[0]
    for had_digest in (False, True):
        surplus = [row for row in admission.surplus if bool(row.digest) == had_digest]
        reason = bursts.reason_to_give_way(armed, took_its_item=had_digest)
        steering.supersede(tx, surplus, now, "debounce", reason)
    if rival:
        reason = bursts.reason_to_give_way(armed, took_its_item=bool(rival.digest))
        # The rival's burst, with its digest, now belongs to the new delay.
        steering.close_cancelled(tx, [rival], now, "debounce", reason, options=rival.options.but(burst=None))
    return armed


def _replace(
    tx: Transaction, row: Delay, kind: Try, attempt: Attempt, request: DelayRequest, reason: str | None
) -> Delay:
    """Arm the delay again in the task's existing row, after a clear or a try that may be one."""
    kept: dict[str, Any] = {}
    if kind is Try.UNSURE:
        # It may be a retry, which must neither cut the wait short, lose a signal nor escape a cancel.
        later = row.scheduled_at if row.signalled_at else max(request.scheduled_at, row.scheduled_at)
        request = request._replace(scheduled_at=later)
        attempt = attempt._replace(triggered_at=row.triggered_at)
        # Signals that ended the wait are kept here. If they were too few, `signals.carry_over` gives them
        # back.
        kept = {name: getattr(row, name) for name in (*_SIGNALS, "clock_since")} if row.signalled_at else {}
        reason = "Airflow does not tell whether this try is a retry or a clear, so it waits again."
    if row.is_waiting and row.unseen_since:
        # The delay was moved or resumed while no try was there to see it, as between a clear and this try.
        options = request.options.but(time_window=row.options.time_window)
        request = request._replace(scheduled_at=row.scheduled_at, options=options)
        kept = {name: getattr(row, name) for name in (*_SIGNALS, "resumed_at", "clock_since")}
        reason = "It keeps the deadline that it was given while no try was there to follow."
    # Only the row records that it fired, and it is about to be overwritten.
    if firing := row.firing():
        tx.insert(history, {"delay_id": row.id, **firing._asdict()})
    (replaced,) = tx.update([row], **Delay._field_defaults | attempt.columns() | request.columns() | kept)
    tx.record("replaced", [replaced], attempt.actor, request.created_at, reason, before=[row])
    return replaced


def assign_team(ledger: Ledger, dag_id: str, team: str) -> None:
    """Give a DAG's team to the rows that were written before it had one."""
    for ids in Selection.where(ledger, delays.c.dag_id == dag_id, delays.c.team.is_(None)).id_batches():
        _assign_team(ledger, ids, team)


@transactional
def _assign_team(tx: Transaction, ids: list[int], team: str) -> None:
    tx.update(tx.lock(ids), team=team)

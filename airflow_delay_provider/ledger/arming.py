"""Writing the delay of an operator's task instance, which has one row through all its tries."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger import bursts, locks, notices, series, steering, throttles
from airflow_delay_provider.ledger.database import (
    SELECT_DELAYS,
    Ledger,
    Source,
    Transaction,
    transactional,
    without_data,
)
from airflow_delay_provider.ledger.filters import IS_WAITING, unindexed
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, Status
from airflow_delay_provider.ledger.queries import Selection
from airflow_delay_provider.ledger.schema import delays, history
from airflow_delay_provider.ledger.series import ALONE, Admission, Outcome, Rule
from airflow_delay_provider.ledger.tries import Try, classify

_BY_KEY = SELECT_DELAYS.with_hint(delays, "FORCE INDEX (ix_workflow_delays_by_key)", "mysql")
_SIGNALS = ("signals_received", "signalled_at")
# A run that armed a key before this many others did is taken to have ended.
_RECENT = 40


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
    """Tell whether the try keeps the row as it is."""
    is_cancelled = row.status == Status.CANCELLED
    if kind is Try.UNSURE:
        # Only a certain clear undoes a cancel, or starts a second run.
        return is_cancelled or bool(not row.is_pause and (row.executed_at or row.lease_until))
    # A clear does not undo a cancel that came after it.
    return kind is not Try.CLEAR or (is_cancelled and bool(row.unseen_since))


def _take_over(tx: Transaction, attempt: Attempt, row: Delay, kind: Try) -> Delay:
    if kind is Try.OWNER:
        return row
    owner = (attempt if kind is Try.CLEAR else attempt._replace(triggered_at=row.triggered_at)).owner
    unseen_since = row.unseen_since if row.status == Status.EXECUTED else None
    return tx.update([row], owner=owner, task_ended_at=None, unseen_since=unseen_since)[0]


@transactional
def adopt(tx: Transaction, attempt: Attempt) -> tuple[Delay | None, Try | None]:
    """Return the delay that an earlier try armed, if this try goes on with it, and what this try is."""
    if (own := lock_own(tx, attempt)) is None:
        return None, None
    return _take_over(tx, attempt, *own) if _is_kept(*own) else None, own[1]


def _of_key(attempt: Attempt, request: Request) -> sa.Select[Any]:
    query = _BY_KEY.where(delays.c.key == request.key, delays.c.client_id == request.client_id)
    return query.where(unindexed(delays.c.dag_id) == attempt.dag_id)


def _is_own(row: Delay, attempt: Attempt) -> bool:
    return (row.workflow_id, row.delay_node_id) == (attempt.workflow_id, attempt.node_id)


def armed_first(source: Source, attempt: Attempt, request: Request) -> list[Delay]:
    """Return the waiting and fired delays of the DAG's runs that armed the key before this run did."""
    query = _of_key(attempt, request)
    # With "+ 0", no planner reads the whole table for its order.
    query = query.where(delays.c.status.in_(["waiting", "executed"])).order_by((delays.c.id + 0).desc())
    found = [row for row in map(Delay._make, source.read(query.limit(_RECENT))) if not row.stated_at]
    # A cleared task arms anew, so its old row gives it no precedence.
    found = [row for row in found if not _is_own(row, attempt)]
    own = [row.created_at for row in found if row.run_id == attempt.run_id]
    return [row for row in found if not own or row.created_at < min(own)]


def _admit(
    tx: Transaction, attempt: Attempt, request: Request, rule: Rule, ended_runs: Collection[str]
) -> Admission:
    if rule.if_waiting == "keep":
        rivals = armed_first(tx, attempt, request)
        # A run that has ended still holds the key while its delayed run waits.
        rivals = [
            row for row in rivals if row.run_id not in ended_runs or (row.is_waiting and not row.is_pause)
        ]
        return series.admit(request, rivals, rule, attempt)
    draft = Delay(id=0, **without_data(attempt.columns() | request.columns()))
    # A delay that a remembered cancel is about to end takes nothing from the others.
    if notices.cancelled(tx, [draft]):
        return ALONE
    rivals = sorted(
        tx.lock_found(_of_key(attempt, request).where(IS_WAITING, delays.c.task_id == attempt.task_id))
    )
    return series.admit(request, [row for row in rivals if not _is_own(row, attempt)], rule, attempt)


@transactional
def arm(
    tx: Transaction,
    attempt: Attempt,
    request: Request,
    reason: str | None = None,
    rule: Rule = Rule(),  # noqa: B008
    ended_runs: Collection[str] = (),
) -> Delay:
    """Write the task's delay, unless this try goes on with one that is already there.

    :param ended_runs: For ``if_waiting="keep"``, those runs of ``armed_first`` that are known to have ended.
    """
    if rule.if_waiting != "add":
        locks.take(tx, f"series/{attempt.dag_id}/{'' if rule.if_waiting == 'keep' else attempt.task_id}")
    # A first try seldom finds a row, so it saves the round trip. The unique key tells it when there is one.
    own = lock_own(tx, attempt) if attempt.try_number > 1 or tx.is_repeat else None
    if own and _is_kept(*own):
        return _take_over(tx, attempt, *own)
    now, admission = request.created_at, ALONE
    if own and own[0].digest and (burst := own[0].options.burst):
        # A cleared task waits again with its digest. If that had ended, later delays have begun another.
        burst = burst if own[0].is_waiting else burst.but(is_closed=True, began_at=now)
        deadline = series.capped(request, burst, rule)
        request = request._replace(scheduled_at=deadline, options=request.options.but(burst=burst))
    elif rule.if_waiting != "add":
        admission = _admit(tx, attempt, request, rule, ended_runs)
        (request,) = bursts.apply(tx, [(request, admission)], attempt.run_after)
    if own is None:
        columns = attempt.columns() | request.columns()
        armed = Delay(id=tx.insert(delays, columns), **without_data(columns))
        tx.record("armed", [armed], attempt.actor, now, reason)
    else:
        armed = _replace(tx, *own, attempt, request, reason)
    throttles.declare(tx, [armed])
    tx.outcomes.append(("armed", [armed]))
    return _give_way(tx, armed, admission, rule, now)


def _give_way(tx: Transaction, armed: Delay, admission: Admission, rule: Rule, now: datetime) -> Delay:
    """Cancel the new delay or its rivals. An operator's row is its task's, so none takes another's place."""
    if (rival := admission.row) and admission.outcome is Outcome.KEPT:
        if rule.if_waiting == "keep":
            actor, reason = (
                "if_waiting",
                f"It is a duplicate: the run {rival.run_id} armed the same key first.",
            )
        else:
            actor, reason = "debounce", f"The newer run {rival.run_id} has the same key."
        return steering.cancel(tx, [armed], now, actor, reason)[0]
    reason = f"The newer run {armed.run_id} has the same key."
    steering.supersede(tx, admission.surplus, now, "debounce", reason)
    if rival:
        # Its burst has gone to the new delay.
        steering.close_cancelled(tx, [rival], now, "debounce", reason, options=rival.options.but(burst=None))
    return armed


def _replace(
    tx: Transaction, row: Delay, kind: Try, attempt: Attempt, request: Request, reason: str | None
) -> Delay:
    kept: dict[str, Any] = {}
    if kind is Try.UNSURE:
        # It may be a retry, which must neither cut the wait short, lose a signal nor escape a cancel.
        later = row.scheduled_at if row.signalled_at else max(request.scheduled_at, row.scheduled_at)
        request, attempt = (
            request._replace(scheduled_at=later),
            attempt._replace(triggered_at=row.triggered_at),
        )
        kept = {name: getattr(row, name) for name in _SIGNALS}
        reason = "Airflow does not tell whether this try is a retry or a clear, so it waits again."
    if row.is_waiting and row.unseen_since:
        options = request.options.but(time_window=row.options.time_window)
        request = request._replace(scheduled_at=row.scheduled_at, options=options)
        kept = {name: getattr(row, name) for name in (*_SIGNALS, "resumed_at")}
        reason = "It keeps the deadline that it was given while no try was there to follow."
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

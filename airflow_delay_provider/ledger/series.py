"""A series is the delays of one caller, target, client and key. ``admit`` says what a new one does to them.

Nothing here reads or writes: ``arming`` does that for the operators, and ``booking`` for the other callers.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple
from uuid import uuid4

from airflow_delay_provider.ledger import receipts
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, Status
from airflow_delay_provider.ledger.options import Burst
from airflow_delay_provider.ledger.steering import in_window
from airflow_delay_provider.values import MAX_DATA_BYTES


class Rule(NamedTuple):
    """``if_waiting`` and ``debounce``, of which the second is ``replace`` with a cap or a digest.

    :param syncs: Whether the request is an entry of a list that is sent again and again. Then the same time
        leaves a person's cancel standing.
    """

    if_waiting: str = "add"
    max_wait: timedelta | None = None
    collect: bool = False
    syncs: bool = False


class Outcome(StrEnum):
    ARMED = "armed"
    REPLACED = "replaced"
    # Its time was asked for before.
    SAME = "same"
    KEPT = "kept"


CHANGING = (Outcome.ARMED, Outcome.REPLACED)


class Admission(NamedTuple):
    """What a new delay does.

    :param row: The earlier delay that it replaces, repeats or gives way to.
    :param surplus: Other waiting delays that it makes one too many.
    :param full: An earlier delay whose digest has no room for it, and which therefore ends now.
    :param burst: That of the delay that goes on. The new data is added to its digest, if it has one.
    :param deadline: That of the new delay, under ``max_wait``.
    """

    outcome: Outcome
    row: Delay | None = None
    surplus: Sequence[Delay] = ()
    full: Delay | None = None
    burst: Burst | None = None
    deadline: datetime | None = None


ALONE = Admission(Outcome.ARMED)


def name(dag_id: str, task_id: str, entry: Request | Delay) -> str:
    """Return the digest of a series. Its caller is a task, or else the target DAG with no task."""
    return receipts.digest("series", dag_id, task_id, entry.target_dag_id, entry.client_id, entry.key)


def stated_times(row: Delay) -> tuple[datetime | None, ...]:
    """Return the times that a row answers for. One that has fired also answers for when it really did."""
    fired = (row.scheduled_at,) if row.status == Status.EXECUTED else ()
    return row.stated_at, *row.options.declined, *fired


def _repeated(at: datetime, earlier: Sequence[Delay], rule: Rule) -> Delay | None:
    """Return the row that already answers for a stated time."""
    same = [row for row in earlier if at == row.stated_at or at in stated_times(row)]
    if not same or (len(same) == 1 and same[0].stated_at == at and same[0].is_waiting):
        return same[0] if same else None
    if fired := [row for row in same if row.status == Status.EXECUTED or row.lease_until]:
        return fired[-1]
    if waiting := [
        row for row in same if row.is_waiting and (row.stated_at == at or rule.if_waiting == "keep")
    ]:
        return waiting[-1]
    # A list that has named another time since, and comes back to this one, asks anew.
    stands = [row for row in same if not row.is_waiting and (rule.if_waiting == "add" or row is earlier[-1])]
    return stands[-1] if stands and rule.syncs else None


def _is_newer(row: Delay, by: Attempt | None) -> bool:
    """Runs can arm their operators in any order. Any other request is the newest, because it is the last."""
    return bool(by and row.owner and (row.owner.run_after, row.run_id) > (by.run_after, by.run_id))


def _grown(burst: Burst | None, new: Request, rule: Rule) -> Burst | None:
    if burst is None and not (rule.collect or rule.max_wait):
        return None
    burst = burst or Burst(began_at=new.created_at)
    if not (rule.collect or burst.digest):
        return burst
    size = burst.size + len(new.continuation_data.encode()) + 1
    return burst.model_copy(update={"digest": burst.digest or uuid4().hex, "size": size})


def admit(new: Request, earlier: Sequence[Delay], rule: Rule, by: Attempt | None = None) -> Admission:
    """Say what a request does to its rivals, which are given oldest first. ``by`` is an operator's try."""
    if not earlier and not (rule.collect or rule.max_wait):
        return ALONE
    waiting = [row for row in earlier if row.is_waiting and not row.late_cancel]
    # With a digest, each request brings an item of its own, whatever its time.
    if new.stated_at and not rule.collect and (same := _repeated(new.stated_at, earlier, rule)):
        replaces = rule.if_waiting == "replace" and same.is_waiting
        others = [row for row in waiting if row is not same and (replaces or row.stated_at == new.stated_at)]
        return Admission(Outcome.SAME, same, others)
    if rule.if_waiting == "add":
        return ALONE
    if rule.if_waiting == "keep":
        rivals = earlier if by else waiting
        return Admission(Outcome.KEPT, rivals[-1]) if rivals else ALONE

    # A digest that is full, or whose run is being started, is on its way with its items.
    waiting = [r for r in waiting if not (r.options.burst and (r.options.burst.is_closed or r.lease_until))]
    carrier = next((row for row in reversed(waiting) if row.options.burst), None)
    burst, full = _grown(carrier and carrier.options.burst, new, rule), None
    if carrier and burst and burst.size > MAX_DATA_BYTES:
        waiting.remove(full := carrier)
        carrier, burst = None, _grown(None, new, rule)
    if newer := [row for row in waiting if _is_newer(row, by)]:
        return Admission(Outcome.KEPT, carrier or newer[-1], (), full, burst)
    cap = in_window(new, burst.began_at + rule.max_wait) if burst and rule.max_wait else new.scheduled_at
    last = next((row for row in reversed(waiting) if not row.lease_until), None)
    outcome, surplus = (
        Outcome.REPLACED if last else Outcome.ARMED,
        [row for row in waiting if row is not last],
    )
    return Admission(outcome, last, surplus, full, burst, min(new.scheduled_at, cap))

"""A series is the delays of one caller, target, client and key. ``admit`` says what a new one does to them.

Nothing here reads or writes: ``arming`` does that for the operators, and ``booking`` for the other callers.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple
from uuid import uuid4

from airflow_delay_provider.ledger import receipts
from airflow_delay_provider.ledger.burst_state import Burst
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, Status
from airflow_delay_provider.ledger.steering import in_window
from airflow_delay_provider.values import MAX_DATA_BYTES


class Rule(NamedTuple):
    """``if_waiting`` and ``debounce``, of which the second is ``replace`` with a cap or a digest.

    :param syncs: Whether the request is an entry of a list that is sent again and again. Then the same time
        leaves a person's cancel standing.
    :param is_stated: Whether the caller has named the time, so that naming it again is a repeat.
    :param max_items: How many requests make a burst due.
    """

    if_waiting: str = "add"
    max_wait: timedelta | None = None
    collect: bool = False
    syncs: bool = False
    is_stated: bool = False
    max_items: int | None = None

    @property
    def is_additive(self) -> bool:
        """Whether each request counts, rather than only the first or the last of a key."""
        return self.if_waiting == "add" or self.collect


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
    :param surplus: Other delays that it makes one too many. Their digests join its own.
    :param full: Earlier delays whose digests have no room for it, and which therefore end now.
    :param burst: That of the delay that goes on. The new data is added to its digest, if it has one.
    :param deadline: That of the new delay, under ``max_wait``.
    """

    outcome: Outcome
    row: Delay | None = None
    surplus: Sequence[Delay] = ()
    full: Sequence[Delay] = ()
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


def _is_on_its_way(row: Delay) -> bool:
    """A burst that is full, has been resumed or is being started takes no more delays."""
    return bool(row.options.burst and (row.options.burst.is_closed or row.resumed_at or row.lease_until))


def _grown(carriers: Sequence[Delay], new: Request, rule: Rule, began_at: datetime) -> Burst | None:
    """Return the burst that those of some delays make with a new request."""
    bursts = [row.options.burst for row in carriers if row.options.burst]
    digest = next((burst.digest for burst in bursts if burst.digest), None)
    if not (rule.collect or digest):
        return Burst(began_at=began_at) if bursts or rule.max_wait else None
    size = sum(burst.size - 1 for burst in bursts) + len(new.continuation_data.encode()) + 2
    return Burst(began_at=began_at, digest=digest or uuid4().hex, size=size)


def capped(new: Request, burst: Burst | None, rule: Rule, carriers: Sequence[Delay] = ()) -> datetime:
    """Return a request's deadline under ``max_wait``. A person who has put a burst off has moved its cap."""
    if not (burst and rule.max_wait):
        return new.scheduled_at
    cap = in_window(new, burst.began_at + rule.max_wait)
    return min(new.scheduled_at, max([cap, *(row.scheduled_at for row in carriers)]))


def _replace(new: Request, waiting: Sequence[Delay], rule: Rule, by: Attempt | None) -> Admission:
    waiting = [row for row in waiting if not _is_on_its_way(row)]
    began_at = min([new.created_at, *(row.options.burst.began_at for row in waiting if row.options.burst)])
    # The items of one mapped task share a cap, and all go on.
    rivals = [row for row in waiting if not (by and row.run_id == by.run_id)]
    newer = [row for row in rivals if _is_newer(row, by)][-1:]
    carriers = [row for row in newer or rivals if row.options.burst]
    burst = _grown(carriers, new, rule, began_at)
    if burst and burst.size > MAX_DATA_BYTES and (full := [row for row in rivals if row.digest]):
        return _replace(new, [row for row in waiting if row not in full], rule, by)._replace(full=full)
    if newer:
        return Admission(Outcome.KEPT, newer[0], burst=burst)
    last = next((row for row in reversed(rivals) if not row.lease_until), None)
    outcome, surplus = Outcome.REPLACED if last else Outcome.ARMED, [r for r in rivals if r is not last]
    return Admission(outcome, last, surplus, (), burst, capped(new, burst, rule, carriers))


def admit(new: Request, earlier: Sequence[Delay], rule: Rule, by: Attempt | None = None) -> Admission:
    """Say what a request does to its rivals, which are given oldest first. ``by`` is an operator's try."""
    if not earlier and not (rule.collect or rule.max_wait):
        return ALONE
    waiting, failed = [row for row in earlier if row.is_waiting and not row.late_cancel], []
    # With a digest, each request brings an item of its own, whatever its time.
    if new.stated_at and rule.is_stated and not rule.collect:
        if same := _repeated(new.stated_at, earlier, rule):
            # Release 0.1.0 could leave several rows for one time.
            replaces = rule.if_waiting == "replace" and same.is_waiting
            others = [row for row in waiting if replaces or row.stated_at == new.stated_at]
            return Admission(Outcome.SAME, same, [r for r in others if r is not same and not r.digest])
        # Somebody could resume one of these, and the time would fire twice.
        failed = [
            r for r in earlier if r.status == Status.ERROR and r.stated_at == new.stated_at and not r.digest
        ]
    if rule.if_waiting == "replace":
        decided = _replace(new, waiting, rule, by)
    elif rule.if_waiting == "keep" and (rivals := earlier if by else waiting):
        decided = Admission(Outcome.KEPT, rivals[-1])
    else:
        decided = ALONE
    return decided._replace(surplus=[*decided.surplus, *failed]) if failed else decided

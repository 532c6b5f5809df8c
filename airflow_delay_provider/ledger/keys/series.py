"""A series is the delays of one caller, target, client and key. This says what a new request does to them.

Nothing here reads or writes: ``arming`` does that for the operators, and ``runs_by_key`` for the other
callers.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple
from uuid import uuid4

from airflow_delay_provider.ledger.steering import in_window
from airflow_delay_provider.ledger.store.burst_state import Burst
from airflow_delay_provider.ledger.store.model import Attempt, Delay, DelayRequest, Status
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


def has_identity(rule: Rule) -> bool:
    """Tell whether the key and the time name the run. In a digest each request is an item of its own."""
    return rule.is_stated and not rule.collect


class Outcome(StrEnum):
    """What a request for a delayed run did."""

    ARMED = "armed"
    # The waiting run of its key has moved to its time.
    REPLACED = "replaced"
    # Its time was asked for before, and that run has taken its new data or options.
    UPDATED = "updated"
    # Its time was asked for before, and nothing has changed.
    SAME = "same"
    # The waiting run of its key stays as it is, and answers for this time too.
    KEPT = "kept"


# The outcomes that begin a wait.
CHANGING = (Outcome.ARMED, Outcome.REPLACED)


class Admission(NamedTuple):
    """What a new delay does.

    :param row: The earlier delay that it replaces, repeats or gives way to.
    :param surplus: Other delays that it makes one too many. Their digests join its own.
    :param full: Earlier delays whose digests have no room for it, and which therefore end now.
    :param burst: That of the delay that goes on. The new data is added to its digest, if it has one.
    :param deadline: That of the new delay, under ``max_wait`` and ``max_items``.
    """

    outcome: Outcome
    row: Delay | None = None
    surplus: Sequence[Delay] = ()
    full: Sequence[Delay] = ()
    burst: Burst | None = None
    deadline: datetime | None = None


ALONE = Admission(Outcome.ARMED)


def is_repeat(
    new: DelayRequest, status: str, holder: Delay | None, waiting: Sequence[Delay], rule: Rule
) -> bool:
    """Tell whether a request for a time that was stated before means the run that it had then.

    :param status: That of the delay which answers for the time.
    :param holder: That delay, unless it has been purged.
    :param waiting: The waiting delays of the series.
    """
    if status == Status.EXECUTED or (holder and holder.lease_until):
        return True
    if holder and holder.is_waiting:
        # "keep" let the run of 1 May answer for 9 May too. A request to replace it with 9 May still moves it.
        return holder.stated_at == new.stated_at or rule.if_waiting != "replace"
    # The run was cancelled or has failed. REST and the command line may book its time again, but a nightly
    # list would undo the cancel each night. The exception is a list that said 1 May, then 9 May, and goes
    # back to 1 May while the run of 9 May waits: that is a new request, so the old cancel does not apply.
    has_moved_on = bool(waiting) and rule.if_waiting != "add"
    return rule.syncs and not has_moved_on


def repeat(new: DelayRequest, holder: Delay | None, waiting: Sequence[Delay], rule: Rule) -> Admission:
    """Say what a request does that ``is_repeat``."""
    if holder is None or holder.stated_at != new.stated_at:
        return Admission(Outcome.SAME, holder)
    others = [row for row in waiting if row.id != holder.id and not row.digest]
    if not (rule.if_waiting == "replace" and holder.is_waiting):
        # A ledger from revision 0001 can hold several rows for one time.
        others = [row for row in others if row.stated_at == new.stated_at]
    return Admission(Outcome.SAME, holder, others)


def admit(new: DelayRequest, waiting: Sequence[Delay], rule: Rule, by: Attempt | None = None) -> Admission:
    """Say what a new request does to the waiting delays of its series, which are given oldest first.

    :param by: The try, if an operator sends the request.
    """
    if rule.if_waiting == "replace" and (waiting or _begins_a_burst(rule)):
        if by is None and len(waiting) == 1 and _is_plain(waiting[0]) and not _begins_a_burst(rule):
            # What `_replace` would say, in a fraction of its time. A nightly list can move a million runs.
            return Admission(Outcome.REPLACED, waiting[0])
        return _replace(new, [row for row in waiting if not is_closed(row, new.created_at)], rule, by)
    if rule.if_waiting == "keep" and waiting:
        return Admission(Outcome.KEPT, waiting[-1])
    return ALONE


def is_closed(row: Delay, now: datetime) -> bool:
    """Tell whether the row has a burst that takes no more requests, whatever keeps the row waiting."""
    burst = row.options.burst
    return bool(burst and (burst.is_closed or row.scheduled_at <= now or row.resumed_at or row.lease_until))


def capped(new: DelayRequest, burst: Burst | None, rule: Rule, carriers: Sequence[Delay] = ()) -> datetime:
    """Return a request's deadline under ``max_wait``. A person who has put a burst off has moved its cap."""
    if not (burst and rule.max_wait):
        return new.scheduled_at
    cap = in_window(new, burst.began_at + rule.max_wait)
    return min(new.scheduled_at, max([cap, *(row.scheduled_at for row in carriers)]))


def _begins_a_burst(rule: Rule) -> bool:
    return bool(rule.collect or rule.max_wait or rule.max_items)


def _is_plain(row: Delay) -> bool:
    return not (row.options.burst or row.lease_until)


def _is_newer(row: Delay, by: Attempt | None) -> bool:
    """Runs can arm their operators in any order. Any other request is the newest, because it is the last."""
    return bool(by and row.owner and (row.owner.run_after, row.run_id) > (by.run_after, by.run_id))


def _grown(carriers: Sequence[Delay], new: DelayRequest, rule: Rule, began_at: datetime) -> Burst | None:
    """Return the burst that those of some delays make with a new request."""
    bursts = [row.options.burst for row in carriers if row.options.burst]
    if not (bursts or _begins_a_burst(rule)):
        return None
    count = sum(burst.count for burst in bursts) + 1
    is_full = bool(rule.max_items and count >= rule.max_items)
    grown = Burst(
        began_at=began_at, count=count, is_closed=is_full, max_items=rule.max_items, max_wait=rule.max_wait
    )
    digest = next((burst.digest for burst in bursts if burst.digest), None)
    if not (rule.collect or digest):
        return grown
    # As JSON, a list takes one byte, and each item its own bytes and one more.
    size = 1 + sum(burst.size - 1 for burst in bursts) + len(new.continuation_data.encode()) + 1
    return grown.but(digest=digest or uuid4().hex, size=size)


def _overflows(burst: Burst, rule: Rule) -> bool:
    return burst.size > MAX_DATA_BYTES or bool(rule.max_items and burst.count > rule.max_items)


def _replace(new: DelayRequest, waiting: Sequence[Delay], rule: Rule, by: Attempt | None) -> Admission:
    began_at = min([new.created_at, *(row.options.burst.began_at for row in waiting if row.options.burst)])
    # The items of one mapped task share a cap, and all go on.
    rivals = [row for row in waiting if not (by and row.run_id == by.run_id)]
    newer = next((row for row in reversed(rivals) if _is_newer(row, by)), None)
    carriers = [row for row in ([newer] if newer else rivals) if row.options.burst]
    burst = _grown(carriers, new, rule, began_at)

    if burst and _overflows(burst, rule) and (full := [row for row in rivals if row.digest]):
        return _replace(new, [row for row in waiting if row not in full], rule, by)._replace(full=full)
    if newer:
        return Admission(Outcome.KEPT, newer, burst=burst)

    deadline = capped(new, burst, rule, carriers)
    if burst and burst.is_closed:
        deadline = min(deadline, in_window(new, new.created_at))
    # A run that is being started cannot move, so the request gets a row of its own.
    last = next((row for row in reversed(rivals) if not row.lease_until), None)
    surplus = [row for row in rivals if row is not last]
    return Admission(Outcome.REPLACED if last else Outcome.ARMED, last, surplus, (), burst, deadline)

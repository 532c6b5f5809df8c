"""The ledger's side of the start check: may the work after a fired delay start now?

The first task after a delay asks just before its own code. The answer and the record of the start are one
transaction on the delay's row. So of a cancel and a start that race, the one that locks the row first wins.
``operators.on_worker.start_check`` is the caller. The keeper records the starts of work that cannot ask.
"""

from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import gate, start_turns
from airflow_delay_provider.ledger.lifecycle import firing, following
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import Ledger, Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay, Status
from airflow_delay_provider.ledger.store.schema import HAS_A_RUN, delays


class Progress(NamedTuple):
    """How far one delay has come. A mapped delay has a thousand rows, so no more of each is read."""

    id: int
    map_index: int
    status: str
    executed_at: datetime | None
    started_at: datetime | None


class StartVerdict(NamedTuple):
    """What the task is to do. With neither field, it runs.

    :param cancelled: A delay that was cancelled after it had fired. The task skips itself.
    :param waiting: The delay that keeps the task waiting longest, until its ``expected_at``.
    """

    cancelled: Delay | None = None
    waiting: Delay | None = None


_PROGRESS = sa.select(*(delays.c[name] for name in Progress._fields))


def of_task(source: Source, workflow_id: str, task_id: str, map_index: int | None = None) -> list[Progress]:
    """Return the rows of one task in one run, in the order of their map indexes."""
    query = _PROGRESS.where(delays.c.workflow_id == workflow_id, delays.c.task_id == task_id)
    if map_index is not None:
        query = query.where(delays.c.map_index == map_index)
    rows = sorted(map(Progress._make, source.read(query)), key=lambda row: (row.map_index, row.id))
    # Each pass of a loop has a row of its own. Passes follow each other, so the newest is the one that
    # counts.
    newest_by_index = {row.map_index: row for row in rows}
    return list(newest_by_index.values())


def with_an_output(items: Sequence[Progress], outputs: int) -> list[Progress]:
    """Return the items of a mapped delay that produced an output, in their order.

    After ``send.expand(x=wait.output)``, ``send[2]`` follows the third of these, whatever that item's own map
    index is. An item that was cancelled after it had fired usually has an output. It has none if its own task
    saw the cancel first, and stopped the work itself. The ledger does not record which happened, so
    ``outputs``, the number of instances of ``send``, decides.
    """
    fired = [item for item in items if item.executed_at and item.status != Status.ERROR]
    not_cancelled = [item for item in fired if item.status == Status.EXECUTED]
    return not_cancelled if len(not_cancelled) == outputs else fired


def output_finder(ledger: Ledger) -> Callable[[Delay, int], int | None]:
    """Return a function that gives an item's place in ``with_an_output``. It reads each mapped delay once."""

    @cache
    def places(workflow_id: str, task_id: str, outputs: int) -> dict[int, int]:
        items = with_an_output(of_task(ledger, workflow_id, task_id), outputs)
        return {item.id: place for place, item in enumerate(items)}

    return lambda delay, outputs: places(delay.workflow_id, delay.task_id, outputs).get(delay.id)


def of_delayed_run(ledger: Ledger, token: str) -> list[Progress]:
    """Return the delay that has started the run with this token, if the ledger still has it."""
    return list(map(Progress._make, ledger.read(_PROGRESS.where(delays.c.token == token, HAS_A_RUN))))


def was_cancelled(ledger: Ledger, token: str) -> bool:
    """Tell whether the run with this token was cancelled, even if its row is purged or armed again."""
    return receipts.find(ledger, steering.cancel_receipt(token), 0) is not None


@transactional
def ask(
    tx: Transaction,
    ids: Collection[int],
    clock: Callable[[], datetime],
    grace: timedelta,
    run_after: datetime | None = None,
) -> StartVerdict:
    """Judge a task that follows these delays. It starts the work of all of them, or of none.

    :param clock: Gives the ledger's time. It is read after each wait for a lock, because a throttle counts
        from the moment at which the task really goes on.
    :param run_after: The ``run_after`` of the task's run. A pause with a different one is left over from a
        deleted run that had the same id, and is ignored.
    """
    rows = [row for row in tx.lock(ids) if not _is_of_another_run(row, run_after)]
    now = clock()
    # A leased row is a delayed run that the keeper is still starting. One of its tasks is asking, so the run
    # exists, and the row can be recorded as fired.
    fired_now = firing.execute(tx, [row for row in rows if row.lease_until], now)
    if cancelled := _first_cancelled(rows):
        return StartVerdict(cancelled=cancelled)
    followed = [row for row in [*rows, *fired_now] if row.is_followed]
    # The throttles are asked last, so that a task which is held does not take a place in their lines.
    free = gate.passing(tx, followed, now, grace)
    if len(free) == len(followed):
        free = start_turns.let_through(tx, free, clock)
    if len(free) == len(followed):
        _record_start(tx, followed, clock())
        return StartVerdict()
    return _put_off(tx, followed, free)


def _is_of_another_run(row: Delay, run_after: datetime | None) -> bool:
    return bool(run_after and row.is_pause and row.owner and row.owner.run_after != run_after)


def _first_cancelled(rows: Sequence[Delay]) -> Delay | None:
    return next((row for row in rows if row.is_cancelled_late), None)


def _put_off(tx: Transaction, followed: Sequence[Delay], free: Sequence[Delay]) -> StartVerdict:
    """Make the task wait for the delays that are not ``free``, and record when it is expected back.

    If one of them has just expired, the verdict is that the task skips itself.
    """
    free_ids = {row.id for row in free}
    stopped = queries.get_many(tx, [row.id for row in followed if row.id not in free_ids])
    if expired := _first_cancelled(stopped):
        return StartVerdict(cancelled=expired)
    longest = max(stopped, key=_expected_at)
    # The free rows wait only for the task's other delay. They get its time, so that the keeper does not
    # report their work as stalled.
    beside = tx.update(free, set_aside_by=0, expected_at=longest.expected_at)
    looks = [(row, following.before_expiry(row, _expected_at(row))) for row in [*stopped, *beside]]
    tx.update_each([(row, {"review_at": at, "error_message": None}) for row, at in looks])
    return StartVerdict(waiting=longest)


def _expected_at(row: Delay) -> datetime:
    assert row.expected_at
    return row.expected_at


def _record_start(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    start_turns.count(tx, rows, now)
    values = {"started_at": now, "set_aside_by": 0, "error_message": None}
    # A row with `expected_at` has put a task off before. That may be another task than the one that starts
    # now, so the row is due for review at once, and the keeper wakes any task that still waits.
    put_off = [row for row in rows if row.is_followed and row.expected_at]
    started = tx.update(put_off, **values, review_at=now, expected_at=now)
    started += tx.update([row for row in rows if row not in put_off], **values, review_at=None)
    tx.outcomes.append(("started", started))
    return started


@transactional
def count_as_started(tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Record the start of work that cannot ask the start check, such as a task that is not in Python.

    The caller does this just before it lets the work go. Return the rows whose work may go, which leaves out
    those that were cancelled or armed again since the caller read them.
    """
    armings = {row.id: row.created_at for row in rows}
    locked = [row for row in tx.lock(armings) if row.created_at == armings[row.id]]
    to_start = [row for row in locked if "cancel" in row.actions and (row.is_followed or row.lease_until)]
    # One row at a time, because each has a task of its own, which takes its own turn in a throttle.
    started = {row.id: _record_start(tx, [row], now)[0] for row in to_start}
    return [started.get(row.id, row) for row in locked if row.status == Status.EXECUTED or row.lease_until]


def runs_put_off(ledger: Ledger) -> set[tuple[str, str]]:
    """Return the DAG id and run id of each run in which a task waits at the start check."""
    columns = delays.c.dag_id, delays.c.run_id, delays.c.target_dag_id, delays.c.token
    # Two queries in place of `!= 0`, so that each reads a range of the queues' index. Both ranges are empty
    # unless a task waits.
    fired = sa.select(*columns).where(delays.c.status == Status.EXECUTED.value)
    query = sa.union_all(fired.where(delays.c.set_aside_by < 0), fired.where(delays.c.set_aside_by > 0))
    return {
        (target, Delay.run_id_for(token)) if target else (dag_id, run_id)
        for dag_id, run_id, target, token in ledger.read(query)
    }

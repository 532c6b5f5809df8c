"""A key and a stated time are one run. This table says which run, for ``runs_by_key`` and ``purging``.

An identity is the digest of a caller, a target, a client, a key and a time. It is the table's primary key, so
no time can have two runs. It points to the delay that answers for the time: the one that was armed for it, or
the one that ``if_waiting="keep"`` kept in its place. When a purge deletes that delay, the identity stays and
says how the delay ended. It holds no key and no data.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.store import bulk, receipts
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.model import Delay, DelayRequest, Status
from airflow_delay_provider.ledger.store.schema import delays, identities

# The status of a delay that a newer request or `cancel_missing` has cancelled. Its times are free again.
WITHDRAWN = "withdrawn"


class Holder(NamedTuple):
    """The delay that answers for a time. Its id is empty once it has been purged."""

    delay_id: int | None
    status: str


def digest(dag_id: str, task_id: str, run: DelayRequest | Delay, at: datetime) -> str:
    """Return the identity of a run. Its caller is a task, or else the target DAG with no task."""
    # In two steps, because the digest of the series is all that revision 0003 kept of a purged run.
    series = receipts.digest(f"series\0{dag_id}\0{task_id}\0{run.target_dag_id}\0{run.client_id}\0{run.key}")
    return receipts.digest(f"{series}\0{receipts.part_for(at)}")


def holders(tx: Transaction, digests: Collection[str]) -> dict[str, Holder]:
    """Return the holder of each of these identities that is stored. It locks nothing."""
    if not digests:
        return {}
    # One statement, so that a purge cannot take the delay between reading its id and reading its status.
    status = sa.case(
        (identities.c.delay_id.is_(None), identities.c.purged_as),
        (delays.c.stated_at.is_(None), WITHDRAWN),
        else_=delays.c.status,
    )
    query = sa.select(identities.c.digest, identities.c.delay_id, status)
    query = query.outerjoin_from(identities, delays, delays.c.id == identities.c.delay_id)
    found = tx.read(query.where(among(identities.c.digest, digests)))
    return {identity: Holder(delay_id, status) for identity, delay_id, status in found}


def assign(tx: Transaction, delay_ids: Mapping[str, int], stored: Collection[str]) -> None:
    """Give each identity to a delay. Those among ``stored`` are taken from their earlier holders."""
    if taken := [identity for identity in delay_ids if identity in stored]:
        tx.execute(identities.delete().where(among(identities.c.digest, taken)))
    # In the order of the index, which the databases fill faster.
    rows = [{"digest": identity, "delay_id": delay_ids[identity]} for identity in sorted(delay_ids)]
    bulk.insert(tx.connection, identities, rows)


def release(tx: Transaction, rows: Sequence[Delay]) -> None:
    """Free the times that these delays answer for."""
    if rows:
        tx.execute(identities.delete().where(among(identities.c.delay_id, [row.id for row in rows])))


def detach(tx: Transaction, rows: Sequence[Delay]) -> None:
    """Let the identities of delays that are about to be purged answer without them."""
    release(tx, [row for row in rows if row.target_dag_id and not row.stated_at])
    by_key = [row for row in rows if row.stated_at]
    _keep_times_of_firing(tx, [row for row in by_key if row.status == Status.EXECUTED])
    for status in {row.status for row in by_key}:
        theirs = among(identities.c.delay_id, [row.id for row in by_key if row.status == status])
        tx.execute(identities.update().where(theirs).values(delay_id=None, purged_as=status))


def _keep_times_of_firing(tx: Transaction, fired: Sequence[Delay]) -> None:
    """Store what ``fired_after_a_move`` can no longer read from these rows once they are gone."""
    moved = {row.id: row for row in fired if row.scheduled_at != row.stated_at}
    if not moved:
        return
    stated_a_time = tx.read(sa.select(identities.c.delay_id).where(among(identities.c.delay_id, moved)))
    rows = [moved[delay_id] for (delay_id,) in stated_a_time]
    wanted = {digest(row.dag_id, row.task_id, row, row.scheduled_at): row.id for row in rows}
    stored = holders(tx, wanted)
    waiting = {identity for identity, holder in stored.items() if holder.status == Status.WAITING}
    assign(tx, {identity: wanted[identity] for identity in wanted.keys() - waiting}, stored)


def fired_after_a_move(
    tx: Transaction, dag_id: str, task_id: str, requests: Sequence[DelayRequest]
) -> dict[str, int]:
    """Return, by identity, the ids of the delays that fired at the times which these requests state.

    A reminder was booked for 1 May, a person moved it to 3 May, and it fired. A list that then says 3 May
    means that same reminder.
    """
    times = [request.stated_at for request in requests if request.stated_at]
    query = sa.select(delays.c.id, delays.c.target_dag_id, delays.c.client_id, delays.c.key)
    query = query.add_columns(delays.c.scheduled_at, delays.c.dag_id, delays.c.task_id).where(
        among(delays.c.key, {request.key for request in requests}),
        delays.c.status == Status.EXECUTED.value,
        delays.c.scheduled_at.between(min(times), max(times)),
        delays.c.scheduled_at != delays.c.stated_at,
    )
    found = tx.read(query.with_hint(delays, "FORCE INDEX (ix_workflow_delays_by_key)", "mysql"))
    return {
        digest(row.dag_id, row.task_id, row, row.scheduled_at): row.id
        for row in found
        if (row.dag_id, row.task_id) == (dag_id, task_id)
    }


def purged_by_revision_0002(
    tx: Transaction, dag_id: str, task_id: str, requests: Sequence[DelayRequest]
) -> list[DelayRequest]:
    """Return the requests whose time may have been purged from a ledger at revision 0002.

    Those purges kept only the latest time that they deleted, for a whole client or for one key. No identity
    can be made from that, so every time up to it counts as fired.
    """

    def names_for(request: DelayRequest) -> tuple[str, str]:
        of_client = f"purged/{dag_id}/{task_id}/{request.client_id}"
        of_key = f"{of_client}/{sha256(str(request.key).encode()).hexdigest()}"
        return receipts.digest(of_client), receipts.digest(of_key)

    names = [names_for(request) for request in requests]
    stored = receipts.read(tx, {name for pair in names for name in pair})
    latest = {name: max(parts) for name, parts in stored.items()}
    return [
        request
        for request, pair in zip(requests, names, strict=True)
        if request.stated_at
        and any(receipts.part_for(request.stated_at) <= latest[name] for name in pair if name in latest)
    ]

"""Receipts, the one record that something has been done.

A receipt is written in the transaction that does the work. Its name and part are the table's primary key, so
of two transactions that would do the same work, one fails, is tried again, and then finds the receipt.

A name is a ``digest``, a part is a number, and the answer is any JSON. The services use ``once`` for requests
that have an id. Notices, throttles and cancels keep their own receipts through ``read`` and ``write``.

| The name stands for | Its parts are |
|---|---|
| A request, by its action and id | The steps that carried it out |
| A task instance | Its tries, each with the round that it belongs to. A clear begins a new round. |
| The calls of one try that ask for the same thing | Those calls, counted from 0 |
| A signal | The runs that have used it |
| A remembered cancel | The rows that met it as they were armed or came due |
| ``lookback`` | Each length that was the longest so far, in microseconds |
| A throttle's firings, or its starts | The moments at which they happened, in microseconds |
| A delayed run that was cancelled when its run may have existed | Only 0 |
"""

import json
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.store import bulk
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Source, Transaction, transactional
from airflow_delay_provider.ledger.store.model import Attempt, utcnow
from airflow_delay_provider.ledger.store.options import Owner
from airflow_delay_provider.ledger.store.retry_or_clear import Try, classify
from airflow_delay_provider.ledger.store.schema import receipts

LIFE = timedelta(days=30)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


def digest(*parts: object) -> str:
    """Make a receipt's name. Existing ledgers hold such names, so the way they are made must never change."""
    return sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def part_for(moment: datetime) -> int:
    """Turn a moment into a part: the microseconds since 1970."""
    return (moment - EPOCH) // MICROSECOND


def read(source: Source, names: Collection[str]) -> dict[str, dict[int, Any]]:
    """Return the answers by name and part, in the order of the parts. A name with none is left out."""
    query = sa.select(receipts.c.name, receipts.c.part, receipts.c.answer).where(
        among(receipts.c.name, names)
    )
    found: dict[str, dict[int, Any]] = {}
    for name, part, answer in sorted(map(tuple, source.read(query))) if names else ():
        found.setdefault(name, {})[part] = json.loads(answer)
    return found


def parts_of(source: Source, name: str, first: int = 0) -> list[Any]:
    """Return the answers of one name, in the order of their parts, from the part ``first`` on."""
    query = sa.select(receipts.c.answer).where(receipts.c.name == name, receipts.c.part >= first)
    return [json.loads(answer) for (answer,) in source.read(query.order_by(receipts.c.part))]


def find(source: Source, name: str, part: int) -> Any:
    """Return the answer of one receipt, or ``None`` if there is no such receipt."""
    query = sa.select(receipts.c.answer).where(receipts.c.name == name, receipts.c.part == part)
    return next((json.loads(answer) for (answer,) in source.read(query)), None)


def having(source: Source, names: Collection[str], part: int) -> set[str]:
    """Return the names that have a receipt with this part."""
    query = sa.select(receipts.c.name).where(among(receipts.c.name, names), receipts.c.part == part)
    return {name for (name,) in source.read(query)}


def parts_among(source: Source, name: str, parts: Collection[int]) -> set[int]:
    """Return those of the parts for which the name has a receipt."""
    query = sa.select(receipts.c.part).where(receipts.c.name == name, among(receipts.c.part, parts))
    return {part for (part,) in source.read(query)}


def next_part(source: Source, name: str) -> int:
    """Return the number after the name's highest part, or 0 if the name has no receipt."""
    query = sa.select(sa.func.max(receipts.c.part)).where(receipts.c.name == name)
    last: int | None = source.read(query)[0][0]
    return 0 if last is None else last + 1


def write(tx: Transaction, entries: Iterable[tuple[str, int, Any]], life: timedelta | None = LIFE) -> None:
    """Add receipts, each with a name, a part and an answer. With no ``life`` they are kept for good."""
    kept_until = life and utcnow() + life
    rows = [
        {"name": name, "part": part, "answer": json.dumps(answer), "kept_until": kept_until}
        for name, part, answer in entries
    ]
    bulk.insert(tx.connection, receipts, rows)


class Ticket(NamedTuple):
    """A request that has an id.

    :param name: The digest of its action and id.
    :param content: The digest of what it asks for.
    :param conflict: What to say if the id is known with other content.
    """

    name: str
    content: str
    conflict: str


@transactional
def once(
    tx: Transaction, ticket: Ticket | None, part: int, work: Callable[[Transaction], dict[str, Any]]
) -> tuple[dict[str, Any], bool]:
    """Do ``work`` as the step ``part`` of a request, unless that step has a receipt.

    Return the step's answer, and whether it came from the receipt. Without a ticket the work is always done.
    """
    if ticket is None:
        return work(tx), False
    if (answer := find(tx, ticket.name, part)) is None:
        answer = work(tx) | {"content": ticket.content}
        write(tx, [(ticket.name, part, answer)])
        return answer, False
    # A receipt that was migrated from revision 0002 has no "content", and so matches any request.
    if answer.get("content", ticket.content) != ticket.content:
        raise DelayConflict(ticket.conflict)
    return answer, True


@transactional
def round_of(tx: Transaction, attempt: Attempt) -> str:
    """Return the name of the try's *round*: a first try and its retries. A clear begins a new round.

    The name is the task instance id of the round's first try.
    """
    name = digest("task", attempt.workflow_id, attempt.node_id)
    tries = read(tx, [name]).get(name, {})
    this_round, kind = attempt.ti_id, Try.CLEAR
    if tries:
        last = tries[max(tries)]
        kind = classify(attempt, Owner.model_validate_json(last["owner"]))
        if kind is not Try.CLEAR:
            this_round = last["round"]
    # The last try itself, or an older one, has nothing to add to the record.
    if kind not in (Try.OWNER, Try.SUPERSEDED):
        write(tx, [(name, max(tries, default=-1) + 1, {"round": this_round, "owner": attempt.owner.dump()})])
    return this_round


@transactional
def derive_id(tx: Transaction, attempt: Attempt, subject: str) -> str:
    """Make an id for a task's request that has no ``request_id``, so that a retry does not repeat it.

    If a task extends one key twice and then fails, its retry's first two calls for that key get the same two
    ids, and do nothing. A third call gets a new id. So does every call after a clear.
    """
    # Counted in the ledger, because a try that defers goes on in another process.
    calls = digest("calls", attempt.ti_id, subject)
    number = next_part(tx, calls)
    write(tx, [(calls, number, True)])
    return digest(round_of(tx, attempt), subject, number)

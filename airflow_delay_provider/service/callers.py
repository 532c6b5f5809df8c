"""Who asks for a change, and the ticket by which the ledger knows a repeat of the request.

The hook, the REST API and the command line each make a ``Caller``. The services that change delays call
``ticket``, and pass the result to ``receipts.once``.
"""

import json
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

from airflow_delay_provider.commands import Given, Where, fields_of
from airflow_delay_provider.ledger.reading.filters import EVERYTHING, Scope
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Attempt
from airflow_delay_provider.ledger.store.receipts import Ticket

# A request that is sent again may differ in these, and is still a repeat.
_NOT_CONTENT = {"request_id", "reason", "timezone", "preview"}


@dataclass(frozen=True)
class Caller:
    """Who acts.

    :param scope: The delays that the caller may steer.
    :param attempt: The try, if the caller is a task.
    """

    actor: str
    scope: Scope = EVERYTHING
    attempt: Attempt | None = None

    def name_of(self, action: str, request_id: str) -> str:
        """Name a request's receipts. Each team has its own ids."""
        return receipts.digest(action, self.scope.team or "", request_id)


def known_id(action: str) -> str:
    """Return the message for a ``request_id`` that comes again with other content."""
    return (
        f"this request_id was used for another {action}, so nothing was done. Give each request its own id."
    )


def _digest(given: Given) -> str:
    def plain(value: Any) -> Any:
        return asdict(value) if is_dataclass(type(value)) else str(value)

    # Two requests that differ only in the order of their ids, or of their data's fields, get one digest.
    same = {"ids": sorted(given.get("ids", ())), "data": json.loads(given.get("data", "{}"))}
    return receipts.digest(json.dumps(given | same, sort_keys=True, default=plain))


def ticket(ledger: Ledger, action: str, given: Given, caller: Caller) -> Ticket | None:
    """Return the ticket of a request that has an id, or that comes from a task."""
    content = {name: value for name, value in given.items() if name not in _NOT_CONTENT}
    if "request_id" in given:
        return Ticket(caller.name_of(action, given["request_id"]), _digest(content), known_id(action))
    if caller.attempt is None:
        return None
    # A task's calls are numbered, so that a retry's calls can be matched with them. A retry may name fewer
    # keys, or name them in another order, so each *subject* has its own numbers: the action and what it
    # names. A stated deadline is part of the subject. A retry that states another one makes a new request,
    # which is safe, because setting a deadline again does no harm.
    naming = {*fields_of(Where), "hold_id", "until", "by"}
    subject = _digest({name: value for name, value in content.items() if name in naming} | {"action": action})
    conflict = (
        f"an earlier try of this task sent this {action} with other content, so nothing was done. "
        "Send the same in each try, or pass a request_id to say which calls are the same."
    )
    return Ticket(receipts.derive_id(ledger, caller.attempt, subject), _digest(content), conflict)

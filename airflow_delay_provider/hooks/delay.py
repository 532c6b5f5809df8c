"""See and steer delays. The page, the REST API and the CLI all act through this hook."""

import builtins
import getpass
import json
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta
from typing import Any

import pendulum
from airflow.sdk import BaseHook, get_current_context
from airflow.sdk.configuration import conf

from airflow_delay_provider.errors import DelayConflict, InvalidArgument, InvalidDelayAmount
from airflow_delay_provider.ledger import queries, steering
from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import Delay, Event, Status, utcnow
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.context import attempt_of
from airflow_delay_provider.service.runs import DelayedRun, schedule_runs
from airflow_delay_provider.timing.amounts import span
from airflow_delay_provider.timing.moments import parse_moment
from airflow_delay_provider.values import parse_client_id, parse_dag_id, parse_key, parse_reason

Delays = builtins.list[Delay]


def read_moment(value: object) -> datetime:
    """Read a moment that a person gave. Without an offset it is in ``[core] default_timezone``."""
    name = str(conf.get("core", "default_timezone"))
    return parse_moment(value, pendulum.tz.local_timezone() if name == "system" else pendulum.timezone(name))


def read_filter(
    *,
    status: str | None = None,
    dag_id: str | None = None,
    key: object = None,
    client_id: object = None,
    due_from: object = None,
    due_before: object = None,
) -> queries.Filter:
    """Build a filter from what a person gave."""
    if status is not None:
        status = status.strip().lower().replace("canceled", "cancelled")
        if status not in tuple(Status):
            raise InvalidArgument(f"status {status!r:.60} is none of {', '.join(Status)}.")
    if key is not None and parse_key(key) is None:
        raise InvalidArgument("key is empty. Give the key that the delay was armed with.")
    return queries.Filter(
        status=status,
        dag_id=None if dag_id is None else parse_dag_id(dag_id),
        key=parse_key(key),
        client_id=None if client_id is None else parse_client_id(client_id),
        due_from=None if due_from is None else read_moment(due_from),
        due_before=None if due_before is None else read_moment(due_before),
    )


def _conflict(delay: Delay) -> DelayConflict:
    state = "is being started" if delay.is_waiting else f"has already ended as {delay.status}"
    return DelayConflict(f"delay {delay.id} {state}, so nothing was changed.")


class DelayHook(BaseHook):
    """The installation's delays.

    An action returns the delays that it changed. By id, one that comes too late raises ``DELAY_CONFLICT``.

    :param actor: Who the history names. Default: the running task, else the system user.
    :param may_steer: Narrows an action by key to the delays for which it returns true.
    """

    def __init__(self, actor: str | None = None, may_steer: Callable[[Delay], bool] | None = None) -> None:
        super().__init__()
        self._actor = actor
        self._may_steer = may_steer

    @property
    def actor(self) -> str:
        try:
            return self._actor or attempt_of(get_current_context()).actor
        except RuntimeError:
            return f"system user {getpass.getuser()}"

    def list(self, *, limit: int = 100, offset: int = 0, **where: Any) -> Delays:
        """Return delays, earliest deadline first.

        Narrow them by ``status``, ``dag_id``, ``key``, ``client_id``, ``due_from`` and ``due_before``.
        """
        return queries.search(open_ledger(), read_filter(**where), limit=limit, offset=offset)

    def get(self, delay_id: int | str) -> Delay:
        if not str(delay_id).strip().isdecimal():
            raise InvalidArgument(f"{delay_id!r:.60} is no delay id. Pass a number, or a key as key=.")
        return queries.get(open_ledger(), int(delay_id))

    def data(self, delay_id: int | str) -> dict[str, Any]:
        found = self.get(delay_id).id
        return dict(json.loads(queries.data_of(open_ledger(), [found])[found]))

    def history(self, delay_id: int | str) -> builtins.list[Event]:
        return queries.history_of(open_ledger(), self.get(delay_id).id)

    def resume(
        self,
        delay_id: int | str | None = None,
        *,
        key: str | None = None,
        dag_id: str | None = None,
        client_id: int | None = None,
        reason: str | None = None,
    ) -> Delays:
        """End the wait now: of one delay, or of all that wait with ``key``, in one DAG or client if given."""
        return self._steer(steering.resume, delay_id, reason, key=key, dag_id=dag_id, client_id=client_id)

    def cancel(
        self,
        delay_id: int | str | None = None,
        *,
        key: str | None = None,
        dag_id: str | None = None,
        client_id: int | None = None,
        reason: str | None = None,
    ) -> Delays:
        """Call delays off, so that what follows them never runs. The arguments are those of ``resume``."""
        return self._steer(steering.cancel, delay_id, reason, key=key, dag_id=dag_id, client_id=client_id)

    def reschedule(
        self,
        delay_id: int | str,
        *,
        until: datetime | date | str | None = None,
        delay_amount: float | str | None = None,
        delay_unit: str | None = None,
        extend: bool = False,
        reason: str | None = None,
    ) -> Delays:
        """Move a deadline to ``until``, or to an amount from now, or with ``extend`` by that amount."""
        if (until is None) == (delay_amount is None) or (until is not None and (extend or delay_unit)):
            raise InvalidDelayAmount(
                "give either until, or delay_amount and delay_unit. Only these can extend."
            )
        to: datetime | timedelta
        if until is not None:
            to = read_moment(until)
        else:
            to = span(delay_amount, delay_unit) if extend else utcnow() + span(delay_amount, delay_unit)
        found = self.get(delay_id).id
        moved = steering.reschedule(open_ledger(), found, to, utcnow(), self.actor, parse_reason(reason))
        if not moved:
            raise _conflict(self.get(found))
        return moved

    def schedule_runs(self, runs: Iterable[DelayedRun]) -> int:
        """From a task, schedule any number of runs in constant memory. Return how many were written."""
        context = get_current_context()
        return schedule_runs(open_ledger(), attempt_of(context), runs, context["dag"].timezone)

    def _steer(
        self, action: Callable[..., Delays], delay_id: int | str | None, reason: str | None, **where: Any
    ) -> Delays:
        reason = parse_reason(reason)
        if delay_id is not None and all(value is None for value in where.values()):
            found = self.get(delay_id).id
            if changed := action(open_ledger(), [found], utcnow(), self.actor, reason):
                return changed
            raise _conflict(self.get(found))
        if delay_id is not None or where["key"] is None:
            raise InvalidArgument(
                "give either a delay's id, or a key. dag_id and client_id only narrow a key."
            )
        matches = queries.search(open_ledger(), read_filter(status=Status.WAITING, **where))
        ids = [delay.id for delay in filter(self._may_steer, matches)]
        changed = [
            row
            for batch in batched(ids)
            for row in action(open_ledger(), batch, utcnow(), self.actor, reason)
        ]
        for missed in map(self.get, sorted(set(ids) - {row.id for row in changed})):
            # Its lease may be given back, and then it would fire later with nobody told.
            if missed.is_waiting:
                raise DelayConflict(
                    f"delay {missed.id} is being started, so it was not changed. Try again. "
                    f"Delays with this key that did change: {[row.id for row in changed] or 'none'}."
                )
        return changed

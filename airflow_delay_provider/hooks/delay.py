"""``DelayHook``."""

import builtins
import getpass
import json
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, Unpack

from airflow.sdk import BaseHook

from airflow_delay_provider.errors import InvalidArgument
from airflow_delay_provider.ledger import queries
from airflow_delay_provider.ledger.filters import Filter, Hold, Scope
from airflow_delay_provider.ledger.model import Delay, Event
from airflow_delay_provider.runtime import context
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service import actions, scheduling, views
from airflow_delay_provider.service.actions import Caller, Order
from airflow_delay_provider.service.inputs import Where, read_deadline, read_filter, read_id, read_whole
from airflow_delay_provider.service.scheduling import DelayedRun
from airflow_delay_provider.values import Moment, encode_data


class Changed(list[Delay]):
    """The delays that an action by id or key changed."""

    #: Whether the action also reaches the delays that earlier runs arm later.
    remembered = False


class DelayHook(BaseHook):
    """The installation's delays. In a task under ``[core] multi_team``, those of the task's team.

    An action takes a delay's id, or a ``key``, or with ``all=True`` any filter. It returns the delays that it
    changed; with ``all`` their rows are read only when asked for. By id, one that comes too late
    raises ``DELAY_CONFLICT``. With ``dry_run`` it changes nothing.

    :param actor: Who the history names. Default: the running task, else the system user.
    """

    def __init__(self, actor: str | None = None) -> None:
        super().__init__()
        self._actor = actor

    def _caller(self) -> Caller:
        if (task := context.current()) is None:
            return Caller(self._actor or f"system user {getpass.getuser()}")
        attempt = context.attempt_of(task)
        return Caller(self._actor or attempt.actor, Scope(team=context.team_of(task)), attempt.workflow_id)

    def _filter(self, where: Where) -> Filter:
        return read_filter(open_ledger(), open_ledger().now(), self._caller().scope, **where)

    def list(
        self, *, limit: int | None = None, offset: int = 0, **where: Unpack[Where]
    ) -> builtins.list[Delay]:
        """Return the delays that match, earliest deadline first: all of them, unless there is a ``limit``."""
        most, skipped = read_whole("limit", limit), read_whole("offset", offset) or 0
        return queries.search(open_ledger(), self._filter(where), limit=most, offset=skipped)

    def get(self, delay_id: int | str) -> Delay:
        delay = queries.get(open_ledger(), read_id(delay_id))
        if not self._caller().scope.covers(delay):
            raise queries.not_found(delay.id)
        return delay

    def data(self, delay_id: int | str) -> dict[str, Any]:
        found = self.get(delay_id).id
        return dict(json.loads(queries.data_of(open_ledger(), [found])[found]))

    def history(self, delay_id: int | str) -> builtins.list[Event]:
        return views.history(open_ledger(), self.get(delay_id))

    def resume(
        self,
        delay_id: int | str | None = None,
        *,
        reason: str | None = None,
        all: bool = False,
        dry_run: bool = False,
        **where: Unpack[Where],
    ) -> Sequence[Delay]:
        """End the wait now, as the deadline would."""
        return self._steer(Order("resume", reason), delay_id, where, all, dry_run)

    def cancel(
        self,
        delay_id: int | str | None = None,
        *,
        reason: str | None = None,
        all: bool = False,
        dry_run: bool = False,
        **where: Unpack[Where],
    ) -> Sequence[Delay]:
        """Call delays off, so that nothing follows them. By key, also those that earlier runs arm later."""
        return self._steer(Order("cancel", reason), delay_id, where, all, dry_run)

    def reschedule(
        self,
        delay_id: int | str | None = None,
        *,
        until: Moment | None = None,
        duration: timedelta | str | None = None,
        delay_amount: float | str | None = None,
        delay_unit: str | None = None,
        extend: bool = False,
        request_id: str | None = None,
        reason: str | None = None,
        all: bool = False,
        dry_run: bool = False,
        **where: Unpack[Where],
    ) -> Sequence[Delay]:
        """Move deadlines to ``until``, or to a length of time from now, or with ``extend`` by that length.

        :param request_id: Any text. A repeat with the same one, as in a retry, moves no delay twice.
        """
        length = {"duration": duration, "delay_amount": delay_amount, "delay_unit": delay_unit}
        to = read_deadline(open_ledger().now(), until=until, extend=extend, zone=None, **length)
        return self._steer(Order("reschedule", reason, to, request_id), delay_id, where, all, dry_run)

    def signal(
        self,
        *,
        key: str | int,
        data: Any = None,
        dag_id: str | None = None,
        client_id: int | str | None = None,
        reason: str | None = None,
    ) -> Sequence[Delay]:
        """End the delays with this key and an ``on_signal``, also those that earlier runs arm later."""
        order = Order("signal", reason, signal_data=encode_data(data))
        return self._steer(order, None, {"key": key, "dag_id": dag_id, "client_id": client_id}, False, False)

    def _steer(
        self, order: Order, delay_id: int | str | None, where: Where, every: bool, dry_run: bool
    ) -> Sequence[Delay]:
        if not isinstance(every, bool) or not isinstance(dry_run, bool):
            raise InvalidArgument("all and dry_run take True or False.")
        one = None if delay_id is None else read_id(delay_id)
        if one is not None:
            if any(value is not None for value in where.values()):
                raise InvalidArgument("give either a delay's id, or a key or filter, but not both.")
            where = {"ids": [one]}
        outcome = actions.steer(
            open_ledger(), order, self._filter(where), self._caller(), every=every, dry_run=dry_run
        )
        if outcome.missed:
            self.log.info("These matches did not change: %s.", dict(outcome.missed))
        if outcome.remembered:
            self.log.info("The %s is remembered for the runs that were triggered before it.", order.action)
        if every:
            return outcome.changed
        actions.insist(outcome, one)
        changed = Changed(outcome.changed)
        changed.remembered = outcome.remembered
        return changed

    def schedule_runs(
        self,
        runs: Iterable[DelayedRun],
        *,
        if_waiting: Literal["replace", "keep", "add"] = "replace",
        cancel_missing: bool = False,
    ) -> int:
        """From a task, schedule any number of runs. Return how many were armed or replaced.

        :param if_waiting: What a new time does to a run that waits under the same key.
        :param cancel_missing: Also cancel this task's waiting runs that ``runs`` does not name.
        """
        if (task := context.current()) is None:
            raise InvalidArgument(
                "schedule_runs works only in a task. Elsewhere, use `airflow delays schedule`."
            )
        attempt, zone = context.attempt_of(task), context.zone_of(task["dag"])
        return scheduling.schedule_runs(open_ledger(), attempt, runs, zone, if_waiting, cancel_missing)

    def hold(
        self,
        *,
        client_id: int | str | None = None,
        dag_id: str | None = None,
        key_prefix: str | None = None,
        duration: timedelta | str | None = None,
        until: Moment | None = None,
        reason: str | None = None,
    ) -> Hold:
        """Keep matching delays, also those armed later, from firing for ``duration`` or ``until`` a time."""
        ends = read_deadline(open_ledger().now(), until=until, duration=duration)
        matching = {"client_id": client_id, "dag_id": dag_id, "key_prefix": key_prefix}
        return actions.hold(open_ledger(), self._caller(), ends, reason=reason, **matching)

    def release(self, hold_id: int | str) -> Hold:
        """End a hold. The delays that fell due meanwhile fire, oldest first."""
        caller = self._caller()
        return actions.release(open_ledger(), caller, read_id(hold_id, "hold"), caller.scope)

    def holds(self, *, ended: bool = False) -> builtins.list[Hold]:
        """Return the holds that last, or with ``ended`` all of them."""
        return actions.visible_holds(open_ledger(), self._caller().scope, ended=ended)

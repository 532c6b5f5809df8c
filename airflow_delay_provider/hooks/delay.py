"""``DelayHook``, by which tasks and scripts see and steer delays.

It only translates: ``commands`` reads the arguments, ``service`` does the work, and ``records`` shapes the
answer.
"""

import builtins
import getpass
import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack, cast, overload

from airflow.sdk import BaseHook

from airflow_delay_provider import commands, flow
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.worker import context
from airflow_delay_provider.errors import InvalidArgument
from airflow_delay_provider.hooks.records import Changed, DelayRecord, Record, records
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Scope
from airflow_delay_provider.ledger.store.model import Event
from airflow_delay_provider.service import (
    action_reports,
    actions,
    filtering,
    hold_commands,
    scheduling,
    signal_links,
    views,
)
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.filtering import read
from airflow_delay_provider.service.run_arguments import DelayedRun

# A hold's scope is stored JSON that lists DAGs, which means nothing to a caller.
_HOLD_FIELDS = [name for name in Hold._fields if name != "scope"]


class AnsweredHold(Hold):
    """What ``hold`` and ``release`` return, for type checkers. At run time it is a ``Record``."""

    repeat: bool


class DelayHook(BaseHook):
    """The installation's delays. In a task under ``[core] multi_team``, those of the task's team.

    An action takes a delay's id, or a ``key``, or with ``all=True`` any filter. It returns the delays that it
    changed. By id, one that comes too late raises ``DELAY_CONFLICT``. Every change takes a ``request_id``.
    In a task it needs none: a retry repeats nothing.
    ``commands`` explains the arguments.

    :param actor: Who the history names. Default: the running task, else the system user.
    """

    def __init__(self, actor: str | None = None) -> None:
        super().__init__()
        self._actor = actor

    def _caller(self) -> Caller:
        if (task := context.current()) is None:
            return Caller(self._actor or f"system user {getpass.getuser()}")
        attempt = context.attempt_of(task)
        return Caller(self._actor or attempt.actor, Scope(team=context.team_of(task)), attempt)

    def list(
        self, *, limit: int | None = None, offset: int = 0, **where: Unpack[commands.Where]
    ) -> builtins.list[DelayRecord]:
        """Return the delays that match, earliest deadline first: all of them, unless there is a ``limit``."""
        most = None if limit is None else flow.read_whole("limit", limit)
        matching = filtering.resolve(open_ledger(), read(commands.Where, where), self._caller().scope)
        skipped = flow.read_whole("offset", offset or 0)
        return records(queries.search(open_ledger(), matching, limit=most, offset=skipped))

    def get(self, delay_id: int | str) -> DelayRecord:
        """Return a delay without its data, or raise ``DELAY_NOT_FOUND``."""
        delay = queries.get(open_ledger(), commands.read_id(delay_id))
        if not self._caller().scope.covers(delay):
            raise queries.not_found(delay.id)
        return records([delay])[0]

    def data(self, delay_id: int | str) -> dict[str, Any]:
        """Return the data that a delay was given."""
        found = self.get(delay_id).id
        return dict(json.loads(queries.data_of(open_ledger(), [found])[found]))

    def history(self, delay_id: int | str) -> builtins.list[Event]:
        """Return what has happened to a delay, oldest first."""
        return views.history(open_ledger(), self.get(delay_id))

    def resume(self, delay_id: int | str | None = None, **command: Unpack[commands.Action]) -> Changed:
        """End the wait now, as the deadline would."""
        return self._steer("resume", read(commands.Action, command), delay_id)

    def cancel(self, delay_id: int | str | None = None, **command: Unpack[commands.Action]) -> Changed:
        """Call delays off, so that nothing follows them. Also those that earlier runs arm later."""
        return self._steer("cancel", read(commands.Action, command), delay_id)

    def reschedule(
        self, delay_id: int | str | None = None, **command: Unpack[commands.Reschedule]
    ) -> Changed:
        """Move deadlines to ``until``, or to a length of time from now, or with ``extend`` by that length."""
        return self._steer("reschedule", read(commands.Reschedule, command), delay_id)

    def signal(self, delay_id: int | str | None = None, **command: Unpack[commands.Signal]) -> Changed:
        """Answer the delays with this key and an ``on_signal``, also those that earlier runs arm later."""
        return self._steer("signal", read(commands.Signal, command), delay_id)

    def signal_link(self, **command: Unpack[commands.SignalLink]) -> str:
        """From a task, make an address at which anybody can signal ``key`` in this run, without a login."""
        given, attempt = read(commands.SignalLink, command), self._caller().attempt
        if attempt is None:
            raise InvalidArgument("signal_link works only in a task, because a link answers that task's run.")
        # Imported here, so that only links are lost if Airflow moves it.
        from airflow.sdk.log import mask_secret

        address, token = signal_links.make(open_ledger(), given, attempt)
        # Airflow logs what a task returns, and whoever has the token can answer.
        mask_secret(token)
        return address

    def _steer(self, action: str, given: Mapping[str, Any], delay_id: int | str | None) -> Changed:
        one = None if delay_id is None else commands.read_id(delay_id)
        report = actions.steer(open_ledger(), action, commands.by_id(given, one), self._caller())
        if report.repeat:
            self.log.info("This %s had been carried out before, so it changed nothing again.", action)
        if report.missed:
            self.log.info("These matches did not change: %s.", dict(report.missed))
        if report.remembered:
            self.log.info("The %s is remembered for the runs that were triggered before it.", action)
        if "all" not in given:
            action_reports.raise_if_missed(report, one)
        return Changed(report)

    def schedule_runs(
        self,
        runs: Iterable[DelayedRun],
        *,
        if_waiting: Literal["replace", "keep", "add"] = "replace",
        cancel_missing: bool = False,
        request_id: str | None = None,
    ) -> int:
        """From a task, schedule any number of runs. Return how many were armed or replaced.

        :param if_waiting: What a new time does to a run that waits under the same key.
        :param cancel_missing: Also cancel this task's waiting runs that ``runs`` does not name.
        """
        if (task := context.current()) is None:
            raise InvalidArgument(
                "schedule_runs works only in a task. Elsewhere, use `airflow delays schedule`."
            )
        zone = context.zone_of(task["dag"])
        return scheduling.schedule_runs(
            open_ledger(), self._caller(), runs, zone, if_waiting, cancel_missing, request_id
        )

    def hold(self, **command: Unpack[commands.PlaceHold]) -> AnsweredHold:
        """Keep matching delays, also those armed later, from firing for ``duration`` or ``until`` a time."""
        return _answered(hold_commands.hold(open_ledger(), read(commands.PlaceHold, command), self._caller()))

    @overload
    def release(self, hold_id: int | str, **command: Unpack[commands.Release]) -> AnsweredHold: ...

    @overload
    def release(self, **command: Unpack[commands.Release]) -> builtins.list[AnsweredHold]: ...

    def release(
        self, hold_id: int | str | None = None, **command: Unpack[commands.Release]
    ) -> AnsweredHold | builtins.list[AnsweredHold]:
        """End the hold with an id and return it, or end the holds of a ``key`` and return a list of them.

        The delays that fell due meanwhile fire, oldest first.
        """
        caller, given = self._caller(), read(commands.Release, command)
        hold_commands.check_release(hold_id, given)
        if hold_id is None:
            return [_answered(each) for each in hold_commands.release_by_key(open_ledger(), given, caller)]
        return _answered(hold_commands.release(open_ledger(), hold_id, given, caller, caller.scope))

    def holds(self, *, ended: bool = False, **which: Unpack[commands.WhichHolds]) -> builtins.list[Hold]:
        """Return the holds that last, or with ``ended`` all of them."""
        given = read(commands.WhichHolds, which)
        found = hold_commands.visible(open_ledger(), self._caller().scope, given, ended=ended)
        return [cast(Hold, Record(hold, _HOLD_FIELDS)) for hold in found]


def _answered(answer: hold_commands.HoldOutcome) -> AnsweredHold:
    return cast(AnsweredHold, Record(answer.hold, _HOLD_FIELDS, repeat=answer.repeat))

"""``skip_delays``, with which the tests of your own DAGs pass through delays without waiting.

The provider itself never imports this module.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.connections import ledger_connection
from airflow_delay_provider.errors import InvalidArgument
from airflow_delay_provider.ledger.conditions import throttles, turns
from airflow_delay_provider.ledger.lifecycle import starts
from airflow_delay_provider.ledger.lifecycle.firing import Claim
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Ledger, Source
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.operators.on_worker.pause import Pause, Result
from airflow_delay_provider.service import actions, filtering, reconciling, signal_links, targets
from airflow_delay_provider.service.action_reports import Report
from airflow_delay_provider.service.callers import Caller


@dataclass(frozen=True, kw_only=True)
class Signal:
    """A signal for ``skip_delays`` that names its sender. The fields are those of ``DelayHook.signal``."""

    data: Any = None
    by: str | int | None = None


@dataclass(frozen=True)
class SkippedDelay:
    """A delay as it was armed.

    :param duration: How long it would have waited.
    :param output: What the next task, or the run of ``trigger_dag_id``, receives.
    :param status: ``executed`` or ``cancelled``. A delayed run that nobody has cancelled is ``waiting``.
    """

    dag_id: str
    task_id: str
    map_index: int
    key: str | None
    client_id: int
    scheduled_at: datetime
    duration: timedelta
    output: dict[str, Any]
    trigger_dag_id: str | None
    status: str = "waiting"


def _record(ledger: Ledger, delay: Delay) -> SkippedDelay:
    return SkippedDelay(
        dag_id=delay.dag_id,
        task_id=delay.task_id,
        map_index=delay.map_index,
        key=delay.key,
        client_id=delay.client_id,
        scheduled_at=delay.scheduled_at,
        duration=delay.scheduled_at - delay.created_at,
        output=queries.output_of(ledger, delay),
        trigger_dag_id=delay.target_dag_id,
    )


def _signals_in(given: Any, delay: Delay) -> list[Signal]:
    """Return the signals that a value of ``signal`` stands for."""
    # For a delay that needs one signal, a list of plain values is the data of that signal.
    is_one_per_signal = isinstance(given, list) and (
        delay.options.signals > 1 or any(isinstance(each, Signal) for each in given)
    )
    listed = given if is_one_per_signal else [given]
    return [each if isinstance(each, Signal) else Signal(data=each) for each in listed]


def _expiry_in_throttle(source: Source, delay: Delay) -> datetime | None:
    """Return when the delay expires, if the delays that have fired keep its throttle full until then."""
    rate, expires_at = delay.options.rate, delay.expires_at
    if not (delay.throttle and rate and expires_at):
        return None
    fired = turns.firings(delay.throttle).count_since(source, expires_at - rate.per)
    return expires_at if fired >= rate.limit else None


def _let_through(source: Source, rows: Sequence[Delay], now: datetime) -> list[Delay]:
    """Stand in for ``throttles.let_through``: keep back only the rows that would expire in the queue."""
    return [row for row in rows if not _expiry_in_throttle(source, row)]


def _base_of_links() -> str:
    """Return the configured beginning of links. A test needs none, because nobody opens its links."""
    try:
        return signal_links.base_url()
    except InvalidArgument:
        return "https://airflow.invalid"


@contextmanager
def skip_delays(
    *, cancel: Collection[str] = (), signal: Mapping[str, Any] | None = None
) -> Iterator[list[SkippedDelay]]:
    """Let ``dag.test()`` pass through every delay at once, and yield the list that records them.

    Rows go to a throwaway ledger, which ``DelayHook`` uses too. Delayed runs are recorded and not started.
    It patches this process alone, so no setting can turn it on.

    :param cancel: The ids of tasks whose delays are cancelled.
    :param signal: Maps the ids of tasks whose delays get a signal to its data, or to a ``Signal``. For a
        delay that needs several, a list has one entry for each signal.
    """
    signals = dict(signal or {})
    cancels = {cancel} if isinstance(cancel, str) else set(cancel)
    records: list[SkippedDelay] = []
    signalled: set[int] = set()
    positions: dict[int, int] = {}
    tester, steer = Caller("skip_delays"), actions.steer

    def record_armed(delay: Delay) -> None:
        position = positions.get(delay.id)
        if position is not None and records[position].status == "waiting":
            # A request that replaces a waiting one keeps its row, and so its place in the list.
            records[position] = _record(ledger, delay)
        else:
            positions[delay.id] = len(records)
            records.append(_record(ledger, delay))
        if delay.task_id in cancels:
            actions.steer(ledger, "cancel", {"ids": (delay.id,)}, tester)

    def record_ended(delay: Delay, status: str) -> None:
        # `dag.test()` runs its tasks without the start check, so nothing else would record the start.
        starts.count_as_started(ledger, [delay], ledger.now())
        position = positions[delay.id]
        records[position] = replace(records[position], status=status, output=queries.output_of(ledger, delay))

    def observe(outcome: str, delays: Sequence[Delay]) -> None:
        """The ledger calls this after each commit that has armed, ended or started delays."""
        for delay in delays:
            if outcome == "armed":
                record_armed(delay)
            elif outcome != "started":
                record_ended(delay, outcome)

    def steer_and_record(*arguments: Any, **options: Any) -> Report:
        """Stand in for ``actions.steer``. The ledger tells its observer nothing of a deadline that moves."""
        report = steer(*arguments, **options)
        for delay in queries.get_many(ledger, list(positions)):
            if delay.is_waiting:
                records[positions[delay.id]] = _record(ledger, delay)
        return report

    def send_signals(delay: Delay) -> None:
        if not delay.on_signal:
            raise InvalidArgument(f"{delay.task_id!r} has no on_signal, so it takes no signal. Give it one.")
        for sent in _signals_in(signals[delay.task_id], delay):
            request = {"key": delay.key, "client_id": delay.client_id, "data": sent.data, "by": sent.by}
            actions.steer(ledger, "signal", filtering.read(commands.Signal, request), tester)

    def end_now(
        pause: Pause, delay: Delay, data: str, now: datetime, until: datetime, trigger_failed: bool
    ) -> Result:
        """Stand in for ``Pause._wait``: fire the row as if its time had come, and go on without deferring."""
        if delay.task_id in signals and delay.id not in signalled:
            signalled.add(delay.id)
            send_signals(delay)
        delay = queries.get(ledger, delay.id)
        # Firing sets a held row aside. The pause then calls this again, with the hold's end as `until`.
        due_at = until if delay.set_aside_by else delay.scheduled_at
        # Firing a row at its expiry cancels it.
        due_at = max(due_at, _expiry_in_throttle(ledger, delay) or due_at)
        reconciling.fire(ledger, [Claim.of(delay)], max(ledger.now(), due_at))
        return pause.resume({})

    with TemporaryDirectory() as folder:
        ledger = ledger_connection.own_sqlite_ledger(Path(folder, "delays.db"), observe)
        # Every caller gets the throwaway ledger. A delayed run needs no target DAG and no keeper, no row
        # waits for its turn in a throttle, and no task defers.
        with (
            patch.object(ledger_connection, "_open", lambda *_: ledger),
            patch.object(targets, "require_startable", lambda *_: None),
            patch.object(signal_links, "base_url", return_value=_base_of_links()),
            patch.object(throttles, "let_through", _let_through),
            patch.object(actions, "steer", steer_and_record),
            patch.object(Pause, "_wait", end_now),
        ):
            yield records
    if unmet := (cancels | signals.keys()) - {record.task_id for record in records}:
        raise InvalidArgument(
            f"the task {min(unmet)!r} armed no delay. Check its id, and the tasks before it."
        )

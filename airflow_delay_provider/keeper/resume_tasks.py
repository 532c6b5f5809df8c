"""The keeper's job "resume tasks": firing the pauses that no trigger has, and resuming their tasks in bulk.

A task that has written its output and its skips ahead of the deadline is *prepared*, and the keeper marks it
as succeeded. Any other task whose row has changed is sent to a worker, which follows the row.
"""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.hints import scheduler
from airflow_delay_provider.airflow_internals.metadata import next_tasks, pause_tasks
from airflow_delay_provider.ledger.conditions import holds, stopped_clocks, throttles
from airflow_delay_provider.ledger.lifecycle import pauses, starts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import BATCH_SIZE, Ledger, batched
from airflow_delay_provider.ledger.store.model import Delay, Status, utcnow
from airflow_delay_provider.service import reconciling

# How long the trigger has to fire a row, and to send the task of a changed row to a worker. A trigger that
# runs fires within milliseconds, and one that is shelved does nothing, so there is no use in waiting.
LATE = timedelta(seconds=0.2)
UNSEEN = timedelta(seconds=0.5)
# A task may not see a change to its row for a long time, as in a paused DAG. So each round reads only the
# rows that changed within `_RECENT`, and older changes are read once in every `_SWEEP`.
_RECENT = timedelta(seconds=6)
_SWEEP = timedelta(seconds=4)
# A task that waits for the ledger, or for other tasks, would only come straight back from a worker.
_NOT_FOR_THE_ROW = (".LedgerTrigger", ".TasksTrigger")


def _ended_as_prepared(delay: Delay, wait: pause_tasks.Deferral) -> bool:
    """Tell whether the row has ended in the way for which the task wrote its output and skips ahead."""
    if delay.status != Status.EXECUTED or delay.has_items or not wait.kwargs.get("dag_version_id"):
        return False
    return datetime.fromisoformat(wait.kwargs["scheduled_at"]) == delay.scheduled_at


def _may_end(ledger: Ledger, delays: Sequence[Delay], now: datetime) -> set[str]:
    """Return the ids of the task instances that may succeed now, of delays that have fired.

    If a next task cannot ask the ledger, this is the last moment at which a cancel can stop it. So its work
    is counted as started first, and a delay that has just been cancelled is left out.
    """
    runs, queues = next_tasks.runs_of(delays), settings.unchecked_queues()
    checked, unchecked = list[Delay](), list[Delay]()
    for delay in delays:
        if (run := runs.get(delay.id)) and run.dag:
            will_ask = graph.all_can_ask(next_tasks.first_tasks(delay, run.dag), queues)
            (checked if will_ask else unchecked).append(delay)
    started = starts.count_as_started(ledger, unchecked, now) if unchecked else []
    return {delay.ti_id for delay in [*checked, *started]}


def follow(ledger: Ledger, delays: Sequence[Delay], now: datetime) -> None:
    """Bring a batch of rows that are late or marked into line with their tasks."""
    states = reconciling.task_states(delays)
    fired = {delay.id: delay for delay in reconciling.fire_late(ledger, delays, states, now - LATE, now)}
    paused = [fired.get(delay.id, delay) for delay in delays if delay.is_pause]
    waits = pause_tasks.deferrals([delay for delay in paused if states[delay.id] == "deferred"])
    prepared, resuming, waiting = [], [], set()
    for delay in paused:
        if (wait := waits.get(delay.ti_id)) is None:
            continue
        is_unseen = delay.id in fired or (delay.unseen_since and now - delay.unseen_since >= UNSEEN)
        if _ended_as_prepared(delay, wait):
            prepared.append(wait)
        elif is_unseen and not wait.classpath.endswith(_NOT_FOR_THE_ROW):
            resuming.append(wait)
        else:
            waiting.add(delay.id)
    outdated = pause_tasks.edited_since_launch(prepared) | pause_tasks.without_their_xcoms(prepared)
    up_to_date = {str(wait.ti_id) for wait in prepared if wait.ti_id not in outdated}
    ending = _may_end(ledger, [delay for delay in paused if delay.ti_id in up_to_date], now)
    succeeded = pause_tasks.succeed([wait for wait in prepared if str(wait.ti_id) in ending])
    pause_tasks.send_to_worker(resuming + [wait for wait in prepared if str(wait.ti_id) not in ending])
    states = {**states, **{delay.id: "success" for delay in paused if delay.ti_id in succeeded}}
    reconciling.close_ended(ledger, delays, states, now, "keeper")
    if settings.scheduler_hints():
        scheduler.wake([delay for delay in paused if delay.id not in waiting], utcnow())


def _seconds_until_next_look(deadline: datetime | None, now: datetime, spent: float) -> float:
    """Return how long the next deadline lets the job rest, after a round that has taken ``spent`` seconds."""
    if deadline is None:
        return 1.0
    # Just after the deadline, when its trigger has fired the row.
    if (until_fired := (deadline - now).total_seconds() - spent + 0.05) > 0:
        return until_fired
    # A row that has only just come due is about to be fired, by its trigger or by the next round. One that
    # has been due for longer cannot be fired now, as when someone has it locked.
    return 0.05 if now - deadline < 2 * LATE else 0.25


class Resumer:
    def __init__(self) -> None:
        self._swept_at: datetime | None = None

    def work(self) -> float:
        ledger, began = open_ledger(), time.monotonic()
        now = ledger.now()
        stopped_clocks.restart_ended(ledger, now)
        has_more = holds.put_back(ledger, now)
        next_turn = throttles.put_back(ledger, now)
        deadline = pauses.next_deadline(ledger)
        if deadline and deadline <= now - LATE and (late := pauses.due(ledger, now - LATE)):
            follow(ledger, late, now)
            has_more |= len(late) == BATCH_SIZE
        had_recent_changes = self._follow_changed_rows(ledger, now)
        if has_more:
            return 0.05
        spent = time.monotonic() - began
        pause = min(_seconds_until_next_look(deadline, now, spent), 0.25 if had_recent_changes else 1.0)
        # Resting twice as long as it has worked keeps the job to a third of a core. Only a throttle's next
        # turn may cut that short, or the throttle would fall below its rate.
        pause = max(pause, 2 * spent)
        if next_turn:
            pause = min(pause, max(0.01, (next_turn - now).total_seconds() - spent))
        return min(pause, 1.0)

    def _follow_changed_rows(self, ledger: Ledger, now: datetime) -> bool:
        """Follow the rows whose change their tasks have not seen. Tell whether any such change is recent."""
        changed = recent = pauses.changed(ledger, now - _RECENT)
        if self._swept_at is None or abs(now - self._swept_at) >= _SWEEP:
            self._swept_at = now
            changed = list(dict.fromkeys(recent + pauses.changed(ledger)))
        for ids in batched(changed):
            follow(ledger, queries.get_many(ledger, ids), now)
        return bool(recent)

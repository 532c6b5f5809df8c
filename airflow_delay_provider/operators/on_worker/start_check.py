"""The start check, as a worker runs it just before the code of the first task after a delay.

``policy`` calls this for a task that follows a pause, or that begins a delayed run. It finds the task's
delays, asks the ledger, and then lets the task run, skips it, or hands it back to Airflow until it may start.
"""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any, NoReturn

from airflow.sdk.exceptions import AirflowFailException, AirflowRescheduleException, AirflowSkipException

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.worker import relaunch, supervisor
from airflow_delay_provider.airflow_internals.worker.operator import is_item_for_item, succeed_without_running
from airflow_delay_provider.errors import LedgerError
from airflow_delay_provider.ledger.lifecycle import starts
from airflow_delay_provider.ledger.lifecycle.starts import Progress
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import THROTTLE, WINDOW, Delay, Status, iso, utcnow

log = logging.getLogger("airflow.task")

# A task asks to be launched this much ahead of its time, because the scheduler is at least that late.
_LEAD = timedelta(seconds=1)
# The keeper wakes a task whose wait ends early. In case there is none, the task also comes back by itself,
# after this long at first and then less and less often.
_FIRST_RETURN = timedelta(minutes=10)
_LONGEST_PAUSE_IN_AN_OUTAGE = timedelta(minutes=10)


def _clock_of(ledger: Ledger) -> Callable[[], datetime]:
    """Read the ledger's clock once, and let it run on here."""
    read, read_at = ledger.now(), time.monotonic()
    return lambda: read + timedelta(seconds=time.monotonic() - read_at)


def _come_back_after(pause: timedelta) -> NoReturn:
    """Hand the task back to Airflow. It takes a length, because Airflow's clock is not the ledger's."""
    raise AirflowRescheduleException(utcnow() + max(pause, relaunch.shortest_gap()))


def _why_it_waits(delay: Delay) -> str:
    if delay.set_aside_by == THROTTLE:
        return f"waits for its turn in the throttle {delay.throttle!r}"
    if delay.set_aside_by == WINDOW:
        return "waits for its window to open"
    return f"is held by hold {delay.set_aside_by}"


class StartCheck:
    """One launch of a task that may be the first after a delay.

    :param task: The task as its DAG defines it, which for a mapped task is not the instance that runs.
    :param pauses: The tasks of the pauses that it follows.
    :param token: That of the delayed run that it may begin.
    """

    def __init__(self, task: Any, context: Any, pauses: Sequence[Any], token: str | None) -> None:
        self.task, self.context, self.pauses, self.token = task, context, pauses, token
        self.ti, self.dag_run = context["ti"], context["dag_run"]

    def run(self) -> None:
        """Return if the task may start. Otherwise raise what tells Airflow to skip it or to put it off."""
        if supervisor.is_resuming(self.ti) or not graph.can_ask(self.task, settings.unchecked_queues()):
            return
        try:
            ledger = open_ledger()
            delays = self._find_delays(ledger)
            if unstarted := [each.id for each in delays if each.started_at is None]:
                self._ask(ledger, unstarted)
        except LedgerError as error:
            self._wait_for_ledger(error)
        else:
            self._spare_sensor_timeout(delays)

    def _find_delays(self, ledger: Ledger) -> list[Progress]:
        """Return the delays that have fired for this instance of the task."""
        found = [each for pause in self.pauses for each in self._fired_items(ledger, pause)]
        if self.token:
            started_by = starts.of_delayed_run(ledger, self.token)
            if not started_by and starts.was_cancelled(ledger, self.token):
                raise AirflowSkipException("The delay that started this run was cancelled.")
            found += started_by
        return found

    def _fired_items(self, ledger: Ledger, pause: Any) -> list[Progress]:
        """Return the rows of one pause that lead to this instance. A mapped pause has one for each item."""
        index = self.ti.map_index
        own_item = index if graph.share_a_mapped_group(self.task, pause) else None
        workflow_id = f"{self.ti.dag_id}/{self.ti.run_id}"
        items = starts.of_task(ledger, workflow_id, pause.task_id, own_item)
        self._refuse_to_run_early(ledger, pause, items)
        fired = [item for item in items if item.executed_at]
        if not graph.has_an_instance_per_output(self.task, pause):
            return fired
        if not is_item_for_item(graph.mapping_over(self.task, pause)):
            return []
        if any(item.status != Status.EXECUTED for item in fired):
            fired = starts.with_an_output(items, outputs=len(self._states_of(self.task)))
        return fired[index : index + 1]

    def _states_of(self, task: Any) -> dict[int, str | None]:
        return supervisor.instance_states(self.ti.dag_id, self.ti.run_id, task.task_id)

    def _refuse_to_run_early(self, ledger: Ledger, pause: Any, items: Sequence[Progress]) -> None:
        """Fail if a delay has not ended and its task instance is gone, as after ``airflow db clean``.

        Where an upstream task is mapped, Airflow waits only for the instances that still exist.
        """
        unended = [item for item in items if item.status in (Status.WAITING, Status.ERROR)]
        existing = self._states_of(pause) if unended else {}
        deleted = [item.id for item in unended if item.map_index not in existing]
        for row in queries.get_many(ledger, deleted):
            # A run that was made again, or cleared after its end, has another start.
            if row.owner and row.owner.run_started_at == self.dag_run.start_date:
                raise AirflowFailException(
                    f"The task of delay {row.id}, {row.delay_node_id}, was deleted before the delay had "
                    "ended, as by `airflow db clean`, so this task would run early. Start a new run, or "
                    "clear this task after the run has ended to run it regardless. "
                    "Clean with `airflow delays db-clean`."
                )

    def _ask(self, ledger: Ledger, ids: Sequence[int]) -> None:
        clock = _clock_of(ledger)
        # A task that went back to Airflow could not return any sooner, so a shorter wait is spent here.
        leave_worker_at = clock() + relaunch.shortest_gap()
        while True:
            cancelled, waiting = starts.ask(ledger, ids, clock, settings.grace(), self.dag_run.run_after)
            if cancelled:
                self._skip(cancelled)
            if waiting is None or waiting.expected_at is None:
                return
            if waiting.expected_at > leave_worker_at:
                self._put_off(waiting, waiting.expected_at, clock())
            time.sleep(max(0.0, (waiting.expected_at - clock()).total_seconds()))

    def _skip(self, delay: Delay) -> NoReturn:
        reason = f": {delay.error_message!r}" if delay.error_message else ""
        message = f"Delay {delay.id} was cancelled before its work started{reason}."
        is_one_item = any(graph.has_an_instance_per_output(self.task, pause) for pause in self.pauses)
        is_needed_by_all = any(each.trigger_rule == "all_success" for each in self.task.downstream_list)
        if is_one_item and self.task.is_mapped and is_needed_by_all:
            # One skipped instance would make Airflow skip what follows all the others.
            log.info("%s This task does nothing, and succeeds with no output.", message)
            succeed_without_running(self.context["task"])
        raise AirflowSkipException(message)

    def _put_off(self, delay: Delay, until: datetime, now: datetime) -> NoReturn:
        log.info("Delay %d %s, so this task is put off until %s.", delay.id, _why_it_waits(delay), iso(until))
        next_return = now + max(_FIRST_RETURN, now - delay.scheduled_at)
        back_at = min(until - _LEAD, next_return, delay.expires_at or until)
        _come_back_after(back_at - now)

    def _wait_for_ledger(self, error: LedgerError) -> None:
        if self._has_other_work_succeeded():
            log.warning("%s The work after the delay has started before, so this task goes on.", error)
            return
        doublings = min(self.context.get("task_reschedule_count") or 0, 10)
        pause = min(relaunch.shortest_gap() * 2**doublings, _LONGEST_PAUSE_IN_AN_OUTAGE)
        log.warning(
            "%s This task follows a delay that may have been cancelled, so it asks again in %d seconds. "
            "If the workers of the queue %r have no way to the ledger, list it in [delay] unchecked_queues.",
            error,
            pause.total_seconds(),
            self.task.queue,
        )
        _come_back_after(pause)

    def _has_other_work_succeeded(self) -> bool:
        """Tell from Airflow alone whether all the task's delays are over. A mapped one cannot be told."""
        if any(pause.get_needs_expansion() for pause in self.pauses):
            return False
        works = [graph.first_tasks(pause) for pause in self.pauses]
        if self.token:
            works.append(graph.first_tasks_of_a_run(self.task.dag))
        return all(any("success" in self._states_of(task).values() for task in work) for work in works)

    def _spare_sensor_timeout(self, delays: Sequence[Progress]) -> None:
        """A sensor in reschedule mode counts its timeout from its first reschedule, even if that was ours."""
        sensor = self.context["task"]
        if delays and getattr(sensor, "reschedule", False) and self.context.get("task_reschedule_count"):
            started_at = max(each.started_at or utcnow() for each in delays)
            first_put_off_at = self.ti.get_first_reschedule_date(self.context) or started_at
            sensor.timeout += max(0.0, (started_at - first_put_off_at).total_seconds())

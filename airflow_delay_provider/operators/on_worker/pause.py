"""What a worker does at each launch of a ``DelayOperator``: arm its row, or find it, and then follow it.

To follow the row is to do what it says. While it waits, the task defers, for which ``deferring`` has the
ways. Once it has fired or was cancelled, ``ending`` ends the task.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.connections.ledger_connection import (
    SHARE_THE_LEDGER,
    open_ledger,
)
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.airflow_internals.worker.context import attempt_of
from airflow_delay_provider.errors import DelayConflict, DelayError, DelayNotFound, LedgerNotShared
from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.lifecycle import pauses
from airflow_delay_provider.ledger.lifecycle.firing import Claim
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay, Status, iso
from airflow_delay_provider.operators.branches import BranchingDelay
from airflow_delay_provider.operators.on_worker import launch, moving_in
from airflow_delay_provider.operators.on_worker.deferring import RESUME, Deferring
from airflow_delay_provider.operators.on_worker.ending import Ending
from airflow_delay_provider.service import reconciling
from airflow_delay_provider.service.operator_arming import stored_data
from airflow_delay_provider.triggers.watcher import WaitVerdict

# What the task returns: the delay's output, or nothing for a cancelled item of a mapped delay.
Result = dict[str, Any] | None


class Pause:
    """One launch of a ``DelayOperator`` on a worker.

    :param next_method: The name that the task gave as it deferred, or ``__fail__`` after a timeout or a
        failure of its trigger. A launch that follows no deferral has none.
    """

    def __init__(self, operator: BranchingDelay, context: Context, next_method: str | None = None) -> None:
        self.operator = operator
        self.context = context
        self.attempt = attempt_of(context)
        self.log = operator.log
        self.deferring = Deferring(operator, context, next_method)
        self.ending = Ending(operator, context, self.deferring)
        # The task's row, once this launch has armed it or found it.
        self.delay: Delay | None = None

    def start(self) -> Result:
        """Arm the task's delay, or take over the one that an earlier try has armed."""
        with self._closing_row_on_failure():
            return self._move_in() if self.context.get("task_reschedule_count") else self._arm()

    def resume(self, wake: dict[str, Any]) -> Result:
        """Go on after a deferral.

        :param wake: Airflow's ``next_kwargs``: the trigger's ``event``, or the ``traceback`` of its failure.
        """
        with self._closing_row_on_failure(), self.deferring.waiting_out_outages():
            if self.deferring.may_lack_a_row() and pauses.catch_up(open_ledger(), self.attempt) is None:
                return self._move_in()
            delay = self._note_row(self._read_row())
            # The branches were announced for the DAG and the row as an earlier launch saw them.
            supervisor.take_back_announcement(self.attempt)
            if delay.ti_id != self.attempt.ti_id:
                # The task was cleared while it ran, and Airflow has begun the new try at the same method.
                return self._arm()
            if wake.get("event") == WaitVerdict.MISSING:
                raise LedgerNotShared(
                    f"the triggerer did not find delay {delay.id}, so it reads another ledger than this "
                    f"worker. {SHARE_THE_LEDGER}"
                )
            if trigger_failed := "traceback" in wake:
                traceback = "".join(wake["traceback"] or ["It gave no reason."])
                self.log.warning("The trigger failed:\n%s", traceback)
            data = stored_data(open_ledger(), delay)
            return self._follow(delay, data, open_ledger().now(), trigger_failed)

    def _arm(self, waited: timedelta | None = None) -> Result:
        def own_terms() -> dict[str, Any]:
            next_module, on_signal = self.operator.next_task_id(), self.operator.signal_task_id()
            return {"next_module": next_module, "on_signal": on_signal, "waited": waited}

        delay, data, now = launch.arm(self.operator, self.context, own_terms)
        self._note_row(delay)
        # Until here an outage fails the try, which Airflow retries. From here on it costs no retry.
        with self.deferring.waiting_out_outages():
            return self._follow(delay, data, now)

    def _move_in(self) -> Result:
        """Arm the delay of a task that has been launched before, and may have waited as a stock sensor."""
        # A retry would forget the first start, and a task that began as a sensor may have no retries.
        with self.deferring.waiting_out_outages():
            return self._arm(moving_in.time_waited(open_ledger(), self.operator.definition, self.context))

    def _note_row(self, delay: Delay) -> Delay:
        self.delay = delay
        self.deferring.next_method = RESUME
        return delay

    def _read_row(self) -> Delay:
        delay = pauses.catch_up(open_ledger(), self.attempt)
        if delay is None and not settings.conn_id():
            raise LedgerNotShared(f"this worker's delays.db lacks the task's row. {SHARE_THE_LEDGER}")
        if delay is None:
            raise DelayNotFound("the task's row is not in the ledger. Clear the task to arm it again.")
        return delay

    def _follow(self, delay: Delay, data: str, now: datetime, trigger_failed: bool = False) -> Result:
        """Do what the row says: wait, succeed, skip or fail."""
        delay = self._bring_up_to_date(delay, now)
        if delay.is_waiting:
            return self._wait(delay, data, now, self._earliest_end(delay, now), trigger_failed)
        if delay.status == Status.EXECUTED or delay.is_cancelled_late:
            output = queries.output_of(open_ledger(), delay, data)
            if self.ending.succeed(delay, data, output, now):
                return output
            # A cancel has come since the firing, and only this task can still stop the work.
            delay = self._read_row()
        elif delay.status != Status.CANCELLED:
            raise DelayConflict(
                f"delay {delay.id} has ended as an error: {delay.error_message} Clear the task."
            )
        self.ending.skip(delay)
        return None

    def _bring_up_to_date(self, delay: Delay, now: datetime) -> Delay:
        """Fire the row if it is due. To read it again also records that the task has seen a change."""
        is_due = delay.is_waiting and delay.scheduled_at <= now
        if is_due:
            reconciling.fire(open_ledger(), [Claim.of(delay)], now)
        was_steered = delay.unseen_since and delay.status != Status.EXECUTED
        return self._read_row() if is_due or was_steered else delay

    def _earliest_end(self, delay: Delay, now: datetime) -> datetime:
        """Return the deadline, or the end of the hold that keeps a due delay. Log what keeps it."""
        if delay.set_aside_by == THROTTLE:
            self.log.info("Delay %d waits for its turn in the throttle %r.", delay.id, delay.throttle)
        is_held = delay.set_aside_by > 0
        if is_held and (hold := holds.holding(delay, CoverageIndex(holds.active(open_ledger(), now)))):
            self.log.info("Delay %d is held by hold %d until %s.", delay.id, hold.id, iso(hold.ends_at))
            return hold.ends_at
        return delay.scheduled_at

    def _wait(self, delay: Delay, data: str, now: datetime, until: datetime, trigger_failed: bool) -> Result:
        """Defer the task. ``testing.skip_delays`` replaces this method."""
        self.log.info("Delay %d resumes %s.", delay.id, launch.describe_deadline(delay, now))
        self._warn_of_run_timeout(until)
        self.context["ti"].xcom_push("delay", delay.waiting_output(data))
        is_prepared = self.ending.prepare(delay, data)
        if trigger_failed:
            self.deferring.on_stock_timer(delay, now, until)
        self.deferring.until_deadline(delay, now, until, is_prepared=is_prepared)

    def _warn_of_run_timeout(self, deadline: datetime) -> None:
        limit, started = self.operator.dag.dagrun_timeout, self.context["dag_run"].start_date
        if limit and started and deadline > started + limit:
            self.log.warning(
                "This delay will outlast its run, whose dagrun_timeout ends at %s and cancels it. "
                "Raise dagrun_timeout, or use DelayedRunOperator.",
                iso(started + limit),
            )

    @contextmanager
    def _closing_row_on_failure(self) -> Iterator[None]:
        """Close the row as an error if the task fails for good. A retry goes on with the row as it is."""
        try:
            with launch.retrying_only_outages():
                yield
        except AirflowSkipException:
            raise
        except Exception as error:
            is_last_try = self.attempt.try_number > self.attempt.max_tries
            if is_last_try or isinstance(error, launch.FinalDelayError):
                self._close_row(error)
            raise

    def _close_row(self, error: Exception) -> None:
        # The text of an error that is not ours could quote the delay's data.
        reason = str(error) if isinstance(error, DelayError) else f"Its task raised {type(error).__name__}."
        # If this fails too, the keeper or the monitor closes the row.
        with suppress(DelayError):
            ledger = open_ledger()
            if delay := self.delay or pauses.catch_up(ledger, self.attempt):
                owners, ending = {delay.id: self.attempt.ti_id}, (Status.ERROR, reason)
                pauses.settle(ledger, owners, ledger.now(), self.attempt.actor, ending, has_failed=True)
        if self.delay:
            self.ending.take_back_preparation()

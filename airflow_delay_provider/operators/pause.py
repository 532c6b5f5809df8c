"""What a worker does for a ``DelayOperator``: arm the row, then follow it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, NoReturn

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_delay_provider import settings
from airflow_delay_provider.errors import (
    DelayConflict,
    DelayError,
    DelayNotFound,
    LedgerError,
    LedgerNotShared,
)
from airflow_delay_provider.ledger import holds, pauses, queries
from airflow_delay_provider.ledger.firing import Claim
from airflow_delay_provider.ledger.model import Delay, Status, iso, utcnow
from airflow_delay_provider.operators import branching, launch
from airflow_delay_provider.operators.delay import DelayOperator
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.runtime.connection import SHARE_THE_LEDGER, open_ledger
from airflow_delay_provider.runtime.context import attempt_of
from airflow_delay_provider.runtime.operator import needs_worker, succeed_as_if_skipped
from airflow_delay_provider.service import firing
from airflow_delay_provider.service.arming import stored_data
from airflow_delay_provider.triggers.delay import DelayTrigger, LedgerTrigger
from airflow_delay_provider.triggers.watcher import Verdict

# On MySQL, the column that holds a trigger's timeout ends in 2038.
LONGEST_TIMEOUT = timedelta(days=365)
_LONGEST_OUTAGE_TIMEOUT = timedelta(minutes=10)
_RESUME = "resume_execution"

Result = dict[str, Any] | None


class Pause:
    """One launch of a ``DelayOperator`` on a worker."""

    def __init__(self, operator: DelayOperator, context: Context) -> None:
        self.operator = operator
        self.context = context
        self.ti: Any = context["ti"]
        self.attempt = attempt_of(context)
        self.log = operator.log
        self.delay: Delay | None = None

    def start(self) -> Result:
        with self._closing_on_failure():
            return self._arm()

    def resume(self, wake: dict[str, Any]) -> Result:
        with self._closing_on_failure():
            with self._waiting_out_outages():
                self.delay = delay = self._read()
                is_own = delay.ti_id == self.attempt.ti_id
                data, now = stored_data(open_ledger(), delay) if is_own else "", open_ledger().now()
            if not is_own:
                # Airflow starts a task that was cleared while it ran at the method that it was in.
                return self._arm()
            if wake.get("event") == Verdict.MISSING:
                raise LedgerNotShared(
                    f"the triggerer did not find delay {delay.id}, so it reads another ledger than this "
                    f"worker. {SHARE_THE_LEDGER}"
                )
            if trigger_failed := "traceback" in wake:
                self.log.warning(
                    "The trigger failed:\n%s", "".join(wake["traceback"] or ["It gave no reason."])
                )
            return self._follow(delay, data, now, trigger_failed)

    def _arm(self) -> Result:
        operator = self.operator
        self.delay, data, now = launch.arm(
            operator,
            self.context,
            lambda: {"next_module": operator.next_task_id(), "on_signal": operator.signal_task_id()},
        )
        return self._follow(self.delay, data, now)

    def _read(self) -> Delay:
        delay = pauses.catch_up(open_ledger(), self.attempt)
        if delay is None and not settings.conn_id():
            raise LedgerNotShared(f"this worker's delays.db lacks the task's row. {SHARE_THE_LEDGER}")
        if delay is None:
            raise DelayNotFound("the task's row is not in the ledger. Clear the task to arm it again.")
        return delay

    def _follow(self, delay: Delay, data: str, now: datetime, trigger_failed: bool = False) -> Result:
        with self._waiting_out_outages():
            is_due = delay.is_waiting and delay.scheduled_at <= now
            if is_due:
                firing.fire(open_ledger(), [Claim.of(delay)], now)
            if is_due or (delay.changed_at and delay.status != Status.EXECUTED):
                delay = self._read()
            hold = holds.holding(delay, holds.active(open_ledger(), now)) if delay.hold_id else None
            signal = queries.signal_of(open_ledger(), delay)
        if hold:
            self.log.info("Delay %d is held by hold %d until %s.", delay.id, hold.id, iso(hold.ends_at))
        if delay.is_waiting:
            return self._wait(delay, data, now, hold.ends_at if hold else delay.scheduled_at, trigger_failed)
        if delay.status == Status.EXECUTED:
            return self._succeed(delay, data, signal)
        if delay.status == Status.CANCELLED:
            return self._skip(delay)
        raise DelayConflict(f"delay {delay.id} has ended as an error: {delay.error_message} Clear the task.")

    def _wait(self, delay: Delay, data: str, now: datetime, until: datetime, trigger_failed: bool) -> Result:
        self.log.info("Delay %d resumes %s.", delay.id, launch.describe_deadline(delay, now))
        self._warn_of_run_timeout(until)
        self.ti.xcom_push("delay", delay.waiting_output(data))
        skipped = branching.not_chosen(self.operator, delay)
        ends_task = not (
            needs_worker(self.operator) or delay.signalled_at or (skipped and delay.map_index >= 0)
        )
        if ends_task:
            # Pushed now, because a trigger's XComs are slow, or else arrive encoded twice.
            if self.operator.do_xcom_push:
                self.ti.xcom_push("return_value", output := delay.output(data))
                launch.push_fields(self.operator, self.context, output)
            if skipped:
                supervisor.announce_skips(self.attempt, skipped)
        left = max(until - now, timedelta())
        trigger: Any = DelayTrigger(
            delay_id=delay.id,
            ti_id=delay.ti_id,
            scheduled_at=delay.scheduled_at.isoformat(),
            ends_task=ends_task,
            has_window=bool(delay.time_window),
        )
        if trigger_failed:
            # Ours would fail again at once, so Airflow's own timer passes a while first.
            from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger

            left = min(left, 2 * settings.grace())
            trigger = TimeDeltaTrigger(left)
        timeout = min(left + settings.grace(), LONGEST_TIMEOUT)
        self.operator.defer(trigger=trigger, method_name=_RESUME, timeout=timeout)

    @contextmanager
    def _waiting_out_outages(self) -> Iterator[None]:
        try:
            yield
        except LedgerNotShared:
            raise
        except LedgerError as error:
            self._wait_for_ledger(error)

    def _wait_for_ledger(self, error: LedgerError) -> NoReturn:
        self.log.warning("%s The delay waits until the ledger is back.", error)
        waiting = self.ti.xcom_pull(
            task_ids=self.attempt.task_id, key="delay", map_indexes=self.attempt.map_index
        )
        deadline = datetime.fromisoformat(waiting["_meta_"]["executeAt"]) if waiting else utcnow()
        # The longer the outage, the less often the watchdog takes a worker.
        timeout = max(settings.grace(), min(abs(utcnow() - deadline), _LONGEST_OUTAGE_TIMEOUT))
        self.operator.defer(trigger=LedgerTrigger(), method_name=_RESUME, timeout=timeout)  # type: ignore[no-untyped-call]

    def _warn_of_run_timeout(self, deadline: datetime) -> None:
        limit, started = self.operator.dag.dagrun_timeout, self.context["dag_run"].start_date
        if limit and started and deadline > started + limit:
            self.log.warning(
                "This delay will outlast its run, whose dagrun_timeout ends at %s and cancels it. "
                "Raise dagrun_timeout, or use DelayedRunOperator.",
                iso(started + limit),
            )

    def _succeed(self, delay: Delay, data: str, signal: str | None) -> Result:
        if signal is None:
            self.log.info("Delay %d reached its deadline, %s.", delay.id, iso(delay.scheduled_at))
        else:
            self.log.info("Delay %d got a signal.", delay.id)
            # The skips that were announced are those of the deadline.
            supervisor.take_back_result(self.attempt)
        self.ti.xcom_push("delay", delay.waiting_output(data))
        launch.push_fields(self.operator, self.context, output := delay.output(data, signal))
        branching.skip(self.operator, self.attempt, branching.not_chosen(self.operator, delay))
        return output

    def _skip(self, delay: Delay) -> Result:
        supervisor.take_back_result(self.attempt, launch.pushed_fields(self.operator))
        branching.skip(
            self.operator, self.attempt, branching.stopped_by_cancel(self.operator, delay.map_index)
        )
        reason = f": {delay.error_message!r}" if delay.error_message else ""
        per_item = branching.mapped_over_the_outputs(self.operator) if delay.map_index >= 0 else []
        if not any(task.trigger_rule == "all_success" for task in per_item):
            raise AirflowSkipException(f"Delay {delay.id} was cancelled{reason}.")
        # One skipped item would make Airflow skip the tasks that are mapped over all the others.
        self.log.info("Delay %d was cancelled%s. Its task succeeds with no output.", delay.id, reason)
        succeed_as_if_skipped(self.operator)
        return None

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            with launch.retrying_only_outages():
                yield
        except AirflowSkipException:
            raise
        except Exception as error:
            if isinstance(error, launch.FinalDelayError) or self.attempt.try_number > self.attempt.max_tries:
                self._close(error)
            raise

    def _close(self, error: Exception) -> None:
        # Another error's text could quote the data.
        reason = str(error) if isinstance(error, DelayError) else f"Its task raised {type(error).__name__}."
        # If this fails too, the keeper or the monitor closes the row.
        with suppress(DelayError):
            if delay := self.delay or pauses.catch_up(open_ledger(), self.attempt):
                owner, now = {delay.id: self.attempt.ti_id}, open_ledger().now()
                pauses.settle(
                    open_ledger(), owner, now, self.attempt.actor, (Status.ERROR, reason), has_failed=True
                )
        if self.delay:
            supervisor.take_back_result(self.attempt, launch.pushed_fields(self.operator))

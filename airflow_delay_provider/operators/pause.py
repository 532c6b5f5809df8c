"""What a worker does for a ``DelayOperator``: arm the row, then follow it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, NoReturn

from airflow.sdk import Context
from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_KEY
from airflow.sdk.exceptions import AirflowSkipException
from airflow.sdk.listener import get_listener_manager

from airflow_delay_provider import settings
from airflow_delay_provider.errors import (
    DelayConflict,
    DelayError,
    DelayNotFound,
    LedgerError,
    LedgerNotShared,
)
from airflow_delay_provider.ledger import firing, queries
from airflow_delay_provider.ledger.model import Delay, Status, iso, utcnow
from airflow_delay_provider.operators import branching
from airflow_delay_provider.operators.base import BaseDelayOperator
from airflow_delay_provider.operators.delay import DelayOperator
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.runtime.connection import SHARE_THE_LEDGER, open_ledger
from airflow_delay_provider.runtime.context import attempt_of
from airflow_delay_provider.service.arming import (
    FinalDelayError,
    arm,
    describe_deadline,
    retrying_only_outages,
)
from airflow_delay_provider.service.lateness import postpone_if_closed
from airflow_delay_provider.triggers.delay import DelayTrigger, LedgerTrigger
from airflow_delay_provider.triggers.watcher import Verdict

# On MySQL, the column that holds a trigger's timeout ends in 2038.
LONGEST_TIMEOUT = timedelta(days=365)
_LONGEST_OUTAGE_TIMEOUT = timedelta(minutes=10)
_RESUME = "resume_execution"


class Pause:
    """One launch of a ``DelayOperator`` on a worker."""

    def __init__(self, operator: DelayOperator, context: Context) -> None:
        self.operator = operator
        self.context = context
        self.ti: Any = context["ti"]
        self.attempt = attempt_of(context)
        self.log = operator.log
        self.delay: Delay | None = None

    def start(self) -> dict[str, Any]:
        with self._closing_on_failure():
            return self._arm()

    def resume(self, wake: dict[str, Any]) -> dict[str, Any]:
        with self._closing_on_failure():
            try:
                self.delay = self._read()
                data = queries.data_of(open_ledger(), [self.delay.id])[self.delay.id]
            except LedgerNotShared:
                raise
            except LedgerError as error:
                self._wait_for_ledger(error)
            if self.delay.ti_id != self.attempt.ti_id:
                # Airflow starts a task that was cleared while it ran at the method that it was in.
                return self._arm()
            if wake.get("event") == Verdict.MISSING:
                raise LedgerNotShared(
                    f"the triggerer did not find delay {self.delay.id}, so it reads another ledger than this "
                    f"worker. {SHARE_THE_LEDGER}"
                )
            trigger_failed = "traceback" in wake
            if trigger_failed:
                self.log.warning(
                    "The trigger failed:\n%s", "".join(wake["traceback"] or ["It gave no reason."])
                )
            return self._follow(self.delay, data, trigger_failed)

    def _arm(self) -> dict[str, Any]:
        self.delay, data = arm(self.operator, self.context, next_module=self.operator.next_task_id())
        return self._follow(self.delay, data)

    def _read(self) -> Delay:
        delay = firing.catch_up(open_ledger(), self.attempt)
        if delay is None and not settings.conn_id():
            raise LedgerNotShared(f"this worker's delays.db lacks the task's row. {SHARE_THE_LEDGER}")
        if delay is None:
            raise DelayNotFound("the task's row is not in the ledger. Clear the task to arm it again.")
        if delay.ti_id > self.attempt.ti_id:
            raise DelayConflict(f"delay {delay.id} belongs to a newer try. Clear the task to arm it again.")
        return delay

    def _follow(self, delay: Delay, data: str, trigger_failed: bool = False) -> dict[str, Any]:
        if delay.is_waiting and delay.scheduled_at <= utcnow():
            try:
                if postpone_if_closed(open_ledger(), delay, utcnow()):
                    self.log.info("The deadline moved: it came to fire late, with its window closed.")
                else:
                    firing.fire(open_ledger(), [firing.Claim.of(delay)], utcnow())
                delay = self._read()
            except LedgerError as error:
                self._wait_for_ledger(error)
        if delay.is_waiting:
            return self._wait(delay, data, trigger_failed)
        if delay.status == Status.EXECUTED:
            return self._succeed(delay, data)
        if delay.status == Status.CANCELLED:
            self._skip(delay)
        raise DelayConflict(f"delay {delay.id} has ended as an error: {delay.error_message} Clear the task.")

    def _wait(self, delay: Delay, data: str, trigger_failed: bool) -> dict[str, Any]:
        self.log.info("Delay %d resumes %s.", delay.id, describe_deadline(delay))
        self._warn_of_run_timeout(delay.scheduled_at)
        self.ti.xcom_push("delay", delay.waiting_output(data))
        skipped = branching.not_chosen(self.operator, delay.next_module)
        ends_task = not self._needs_worker() and not (skipped and delay.map_index >= 0)
        if ends_task:
            # Pushed now, because a trigger's XComs are slow, or else arrive encoded twice.
            if self.operator.do_xcom_push:
                self.ti.xcom_push("return_value", delay.output(data))
            if skipped:
                branching.announce(self.ti, skipped)
        left = max(delay.scheduled_at - utcnow(), timedelta())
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

    def _needs_worker(self) -> bool:
        """Tell whether success means more than a state, which is all that a trigger can set."""
        operator = self.operator
        return bool(
            operator.on_success_callback
            or operator.outlets
            or operator.multiple_outputs
            or operator._post_execute_hook
            or type(operator).post_execute is not BaseDelayOperator.post_execute
            or next(operator.iter_mapped_dependants(), None)
            or get_listener_manager().hook.on_task_instance_success.get_hookimpls()
        )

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

    def _succeed(self, delay: Delay, data: str) -> dict[str, Any]:
        self.log.info("Delay %d reached its deadline, %s.", delay.id, iso(delay.scheduled_at))
        self.ti.xcom_push("delay", delay.waiting_output(data))
        skipped = branching.not_chosen(self.operator, delay.next_module)
        branching.skip(self.operator, self.ti, skipped, delay.map_index)
        return delay.output(data)

    def _skip(self, delay: Delay) -> NoReturn:
        supervisor.delete_xcom(self.attempt, "return_value")
        stopped = branching.stopped_by_cancel(self.operator, delay.map_index)
        branching.skip(self.operator, self.ti, stopped, delay.map_index)
        reason = f": {delay.error_message!r}" if delay.error_message else ""
        raise AirflowSkipException(f"Delay {delay.id} was cancelled{reason}.")

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            with retrying_only_outages():
                yield
        except AirflowSkipException:
            raise
        except Exception as error:
            is_final = isinstance(error, FinalDelayError) or self.attempt.try_number > self.attempt.max_tries
            if self.delay and is_final:
                # Another error's text could quote the data.
                reason = (
                    str(error)
                    if isinstance(error, DelayError)
                    else f"Its task raised {type(error).__name__}."
                )
                owner = {self.delay.id: self.attempt.ti_id}
                # If this fails too, the monitor closes the row.
                with suppress(LedgerError):
                    firing.settle(open_ledger(), owner, Status.ERROR, utcnow(), self.attempt.actor, reason)
                for key in ("return_value", XCOM_SKIPMIXIN_KEY):
                    supervisor.delete_xcom(self.attempt, key)
            raise

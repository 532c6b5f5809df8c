"""What a worker does for a ``DelayOperator``: arm the row, then follow it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, NoReturn

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.connections.ledger_connection import (
    SHARE_THE_LEDGER,
    open_ledger,
)
from airflow_delay_provider.airflow_internals.stats import task_metrics
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.airflow_internals.worker.context import attempt_of
from airflow_delay_provider.airflow_internals.worker.operator import (
    is_item_for_item,
    needs_worker,
    succeed_as_if_skipped,
)
from airflow_delay_provider.errors import (
    DelayConflict,
    DelayError,
    DelayNotFound,
    LedgerError,
    LedgerNotShared,
    MissingNextModule,
)
from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.lifecycle import pauses, starts
from airflow_delay_provider.ledger.lifecycle.firing import Claim
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import THROTTLE, Delay, Status, iso, utcnow
from airflow_delay_provider.operators.branches import BranchingDelay, is_made_late
from airflow_delay_provider.operators.on_worker import branch_choice, launch, moving_in, shared_branches
from airflow_delay_provider.service import reconciling
from airflow_delay_provider.service.operator_arming import stored_data
from airflow_delay_provider.triggers.delay import DelayTrigger, LedgerTrigger
from airflow_delay_provider.triggers.task_states import TasksTrigger, fingerprint
from airflow_delay_provider.triggers.watcher import WaitVerdict

# On MySQL, the column that holds a trigger's timeout ends in 2038.
LONGEST_TIMEOUT = timedelta(days=365)
_LONGEST_PATIENCE = timedelta(minutes=10)
# A worker reads an edit at once, and the scheduler when it is parsed, by default within a minute.
_LONGEST_PARSE = timedelta(minutes=5)
# The method that a task names as it defers. `resume_execution` is called whatever the name, so the name only
# records how far the task had come: it has a row, or it has waited as a stock sensor and has none yet.
_RESUME = "resume_execution"
_MOVE_IN = "move_in"

Result = dict[str, Any] | None


def _timeout(since: datetime) -> timedelta:
    """The longer a task has been kept from ending, the less often the watchdog takes a worker."""
    return max(settings.grace(), min(abs(utcnow() - since), _LONGEST_PATIENCE))


class Pause:
    """One launch of a ``DelayOperator`` on a worker."""

    def __init__(self, operator: BranchingDelay, context: Context) -> None:
        self.operator = operator
        self.context = context
        self.ti: Any = context["ti"]
        self.attempt = attempt_of(context)
        self.log = operator.log
        self.delay: Delay | None = None
        self.next_method: str | None = None

    def start(self) -> Result:
        """Arm the task's delay, or take over the one that an earlier try has armed."""
        with self._closing_on_failure():
            return self._move_in() if self.context.get("task_reschedule_count") else self._arm()

    def resume(self, wake: dict[str, Any], next_method: str = _RESUME) -> Result:
        """Go on after a deferral.

        :param wake: Airflow's ``next_kwargs``: the trigger's ``event``, or the ``traceback`` of its failure.
        :param next_method: The name that the task gave as it deferred, or ``__fail__`` after a timeout.
        """
        self.next_method = next_method
        with self._closing_on_failure():
            with self._waiting_out_outages():
                if self._may_be_moving_in() and pauses.catch_up(open_ledger(), self.attempt) is None:
                    return self._move_in()
                self.delay = delay = self._read()
                is_own = delay.ti_id == self.attempt.ti_id
                data, now = stored_data(open_ledger(), delay) if is_own else "", open_ledger().now()
            # It was made for the DAG and the row of an earlier launch.
            supervisor.take_back_announcement(self.attempt)
            if not is_own:
                # Airflow starts a task that was cleared while it ran at the method that it was in.
                return self._arm()
            if wake.get("event") == WaitVerdict.MISSING:
                raise LedgerNotShared(
                    f"the triggerer did not find delay {delay.id}, so it reads another ledger than this "
                    f"worker. {SHARE_THE_LEDGER}"
                )
            if trigger_failed := "traceback" in wake:
                self.log.warning(
                    "The trigger failed:\n%s", "".join(wake["traceback"] or ["It gave no reason."])
                )
            return self._follow(delay, data, now, trigger_failed)

    def _arm(self, waited: timedelta | None = None) -> Result:
        def own_terms() -> dict[str, Any]:
            next_module, on_signal = self.operator.next_task_id(), self.operator.signal_task_id()
            return {"next_module": next_module, "on_signal": on_signal, "waited": waited}

        self.delay, data, now = launch.arm(self.operator, self.context, own_terms)
        return self._follow(self.delay, data, now)

    def _may_be_moving_in(self) -> bool:
        """Tell whether nothing shows that the task has waited as a delay. If it has, it must have a row.

        A timeout replaces the method's name with ``__fail__``, for our watchdog and for a sensor alike. The
        XCom tells those two apart.
        """
        return self.next_method != _RESUME and self._announced_deadline() is None

    def _move_in(self) -> Result:
        """Arm the delay of a task that has been launched before, and may have waited as a stock sensor."""
        # A retry would forget the first start, and a task that began as a sensor may have no retries.
        with self._waiting_out_outages():
            return self._arm(moving_in.time_waited(open_ledger(), self._definition, self.context))

    def _announced_deadline(self) -> datetime | None:
        """Return the deadline in the XCom ``delay``, which the task writes before it waits for its row."""
        waiting = self.ti.xcom_pull(
            task_ids=self.attempt.task_id, key="delay", map_indexes=self.attempt.map_index
        )
        return datetime.fromisoformat(waiting["_meta_"]["executeAt"]) if waiting else None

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
                reconciling.fire(open_ledger(), [Claim.of(delay)], now)
            if is_due or (delay.unseen_since and delay.status != Status.EXECUTED):
                delay = self._read()
            hold = (
                holds.holding(delay, CoverageIndex(holds.active(open_ledger(), now)))
                if delay.is_waiting and delay.set_aside_by > 0
                else None
            )
            has_fired = delay.status == Status.EXECUTED or delay.is_cancelled_late
            output = queries.output_of(open_ledger(), delay, data) if has_fired else None
        if hold:
            self.log.info("Delay %d is held by hold %d until %s.", delay.id, hold.id, iso(hold.ends_at))
        elif delay.is_waiting and delay.set_aside_by == THROTTLE:
            self.log.info("Delay %d waits for its turn in the throttle %r.", delay.id, delay.throttle)
        if delay.is_waiting:
            return self._wait(delay, data, now, hold.ends_at if hold else delay.scheduled_at, trigger_failed)
        if output is not None:
            return self._succeed(delay, data, output, now)
        if delay.status == Status.CANCELLED:
            return self._skip(delay)
        raise DelayConflict(f"delay {delay.id} has ended as an error: {delay.error_message} Clear the task.")

    def _wait(self, delay: Delay, data: str, now: datetime, until: datetime, trigger_failed: bool) -> Result:
        self.log.info("Delay %d resumes %s.", delay.id, launch.describe_deadline(delay, now))
        self._warn_of_run_timeout(until)
        self.ti.xcom_push("delay", delay.waiting_output(data))
        left = max(until - now, timedelta())
        trigger: Any = DelayTrigger(delay.id, delay.ti_id, delay.scheduled_at.isoformat())
        # A branch that is gone may be back by the deadline. If not, a worker fails the task then.
        with suppress(MissingNextModule):
            if self._prepare_ending(delay, data):
                trigger.dag_version_id = str(self.ti.dag_version_id)
                trigger.metric_tags = task_metrics.tags_of(self.ti)
        if trigger_failed:
            # Ours would fail again at once, so Airflow's own timer passes a while first.
            from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger

            left = min(left, 2 * settings.grace())
            trigger = TimeDeltaTrigger(left)
        # The keeper puts a throttled delay's watchdog off. Without one, it comes less often as time passes.
        spare = max(4 * settings.grace(), now - delay.scheduled_at) if delay.throttle else settings.grace()
        timeout = min(left + spare, LONGEST_TIMEOUT)
        self.operator.defer(trigger=trigger, method_name=_RESUME, timeout=timeout)

    def _prepare_ending(self, delay: Delay, data: str) -> bool:
        """Write ahead what the deadline gives. Tell whether the task's state is then all that is missing."""
        own = branch_choice.choice(self.operator, delay)
        shared = shared_branches.voters(self.operator, delay.map_index, own)
        # The scheduler misses a mapped task's announcement, or applies it before this instance has ended.
        if own and delay.map_index < 0:
            # This also holds for a task that a person marks as succeeded.
            branch_choice.announce(self.operator, self.attempt, own.refused | own.skipped.difference(shared))
        has_skips_left = shared or (own and own.skipped and delay.map_index >= 0)
        if has_skips_left or delay.has_items or needs_worker(self.operator) or supervisor.is_inline():
            return False
        if self.operator.do_xcom_push:
            self.ti.xcom_push("return_value", output := delay.output(data))
            launch.push_fields(self.operator, self.context, output)
        return True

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
        method = _MOVE_IN if self.delay is None and self._may_be_moving_in() else _RESUME
        timeout = _timeout(self._announced_deadline() or utcnow())
        self.operator.defer(trigger=LedgerTrigger(), method_name=method, timeout=timeout)  # type: ignore[no-untyped-call]

    def _wait_for_tasks(self, delay: Delay, why: str, states: Mapping[str, Mapping[int, str | None]]) -> None:
        if states and not supervisor.is_inline():
            self.log.info("Delay %d has ended. Its task waits %s: %s.", delay.id, why, ", ".join(states))
            trigger = TasksTrigger(
                self.attempt.dag_id, self.attempt.run_id, list(states), fingerprint(states)
            )
            self.operator.defer(trigger=trigger, method_name=_RESUME, timeout=_timeout(delay.scheduled_at))

    def _warn_of_run_timeout(self, deadline: datetime) -> None:
        limit, started = self.operator.dag.dagrun_timeout, self.context["dag_run"].start_date
        if limit and started and deadline > started + limit:
            self.log.warning(
                "This delay will outlast its run, whose dagrun_timeout ends at %s and cancels it. "
                "Raise dagrun_timeout, or use DelayedRunOperator.",
                iso(started + limit),
            )

    def _wait_for_scheduler(self, delay: Delay, now: datetime) -> None:
        """Until it has today's branches, the scheduler would run or skip those of the DAG before the edit."""
        if now - (delay.executed_at or now) < _LONGEST_PARSE:
            states = supervisor.states_of(
                self.attempt.dag_id, self.attempt.run_id, graph.child_ids(self.operator)
            )
            unknown = {name: each for name, each in states.items() if set(each.values()) <= {"removed"}}
            self._wait_for_tasks(delay, "for the scheduler to learn of new tasks", unknown)

    def _branch(self, delay: Delay, own: branch_choice.Choice | None, stopped: set[str]) -> None:
        """Skip the ``stopped`` tasks, and those that this delay and the delays beside it did not choose."""
        operator, attempt = self.operator, self.attempt
        voters = shared_branches.voters(operator, delay.map_index, own)
        shared = {task_id: others for task_id, others in voters.items() if task_id not in stopped}
        alone = stopped | (own.refused | own.skipped.difference(shared) if own else set())
        together: list[branch_choice.Instance] = []
        if shared:
            with self._waiting_out_outages():
                together, awaited = shared_branches.count(open_ledger(), operator, attempt, own, shared)
            self._wait_for_tasks(delay, "for the delays that share its branches", awaited)
        # What the votes gave is not announced where it can be helped: after a clear they may give another.
        late = {name for name, _ in together if is_made_late(operator, operator.dag.get_task(name))}
        # A branch that the row names may be gone from the file, and still be known to the scheduler.
        if own or alone or late or delay.next_module or delay.on_signal:
            branch_choice.announce(operator, attempt, alone | late)
        # The scheduler misses an announcement from a mapped task or group.
        supervisor.skip_tasks(branch_choice.instances(operator, attempt, alone) + together)

    @property
    def _definition(self) -> Any:
        """The task as its DAG defines it, which for a mapped task is not the instance that runs."""
        return self.operator.dag.get_task(self.operator.task_id)

    def _will_next_tasks_ask(self, own: branch_choice.Choice | None) -> bool:
        """Tell whether every task that can start next will ask the ledger about this very delay."""
        pause = self._definition
        tasks = graph.first_tasks(pause, own.skipped if own else ())
        per_output = [task for task in tasks if graph.has_an_instance_per_output(task, pause)]
        knows_its_item = all(is_item_for_item(graph.mapping_over(task, pause)) for task in per_output)
        return knows_its_item and graph.all_can_ask(tasks, settings.unchecked_queues())

    def _succeed(self, delay: Delay, data: str, output: dict[str, Any], now: datetime) -> Result:
        """End the task of a delay that has fired. If a cancel has come since, the next tasks obey it."""
        if own := branch_choice.choice(self.operator, delay):
            self._wait_for_scheduler(delay, now)
        if not self._will_next_tasks_ask(own):
            # This is the last moment at which a cancel can stop them.
            with self._waiting_out_outages():
                is_started = starts.count_as_started(open_ledger(), [delay], now)
            if not is_started:
                return self._skip(self._read())
        elif delay.is_cancelled_late:
            self.log.info("Delay %d was cancelled after it fired, so the next tasks will skip.", delay.id)
            succeed_as_if_skipped(self.operator)
        if not delay.signalled_at:
            self.log.info("Delay %d reached its deadline, %s.", delay.id, iso(delay.scheduled_at))
        else:
            self.log.info("Delay %d got a signal.", delay.id)
        self._branch(delay, own, set())
        self.ti.xcom_push("delay", delay.waiting_output(data))
        launch.push_fields(self.operator, self.context, output)
        return output

    def _skip(self, delay: Delay) -> Result:
        supervisor.take_back_output(self.attempt, launch.pushed_fields(self.operator))
        self._branch(delay, None, branch_choice.stopped_by_cancel(self._definition))
        reason = f": {delay.error_message!r}" if delay.error_message else ""
        per_item = branch_choice.mapped_over_the_outputs(self._definition)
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
            supervisor.take_back_output(self.attempt, launch.pushed_fields(self.operator))
            supervisor.take_back_announcement(self.attempt)

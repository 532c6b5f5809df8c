"""The ways in which the task of a pause defers, for ``pause`` and ``ending``.

Every deferral has a timeout, the *watchdog*. If neither a trigger nor the keeper has woken the task by then,
Airflow sends it to a worker, which reads the row. So a timeout never fails the task.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, NoReturn

from airflow.sdk import Context

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.stats import task_metrics
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.errors import LedgerError, LedgerNotShared
from airflow_delay_provider.ledger.store.model import Delay, utcnow
from airflow_delay_provider.operators.branches import BranchingDelay
from airflow_delay_provider.triggers.delay import DelayTrigger, LedgerTrigger
from airflow_delay_provider.triggers.task_states import TasksTrigger, fingerprint

# The methods that a task names as it defers. `resume_execution` is called whatever the name, so the name only
# records how far the task has come: it has a row, or it has waited as a stock sensor and has none yet.
RESUME = "resume_execution"
_MOVE_IN = "move_in"

# On MySQL, the column that holds a trigger's timeout ends in 2038.
LONGEST_TIMEOUT = timedelta(days=365)
_LONGEST_TIMEOUT_WHILE_KEPT = timedelta(minutes=10)


def _timeout_while_kept(deadline: datetime) -> timedelta:
    """Return the watchdog of a task that an outage or another task keeps from ending.

    It is the distance to the deadline, so a task that is 2 minutes overdue takes a worker again in 2 minutes.
    """
    return max(settings.grace(), min(abs(utcnow() - deadline), _LONGEST_TIMEOUT_WHILE_KEPT))


def _timeout_after(delay: Delay, now: datetime, left: timedelta) -> timedelta:
    """Return the watchdog of a task whose trigger is expected to end when ``left`` has passed."""
    spare = settings.grace()
    if delay.throttle:
        # The delay may queue for hours, and the keeper then keeps putting its watchdog off. If no keeper
        # runs, the watchdog comes less and less often as the deadline recedes.
        spare = max(4 * spare, now - delay.scheduled_at)
    return min(left + spare, LONGEST_TIMEOUT)


class Deferring:
    """Defers the task of one launch.

    :param next_method: As ``Pause`` has it. It becomes ``RESUME`` once the launch has met the task's row.
    """

    def __init__(self, operator: BranchingDelay, context: Context, next_method: str | None) -> None:
        self.operator = operator
        self.ti: Any = context["ti"]
        self.next_method = next_method

    def may_lack_a_row(self) -> bool:
        """Tell whether nothing shows that the task has waited as a delay. If it has, a missing row is lost.

        A timeout replaces the method's name with ``__fail__``, for our watchdog and for a stock sensor alike.
        The XCom ``delay`` tells those two apart.
        """
        return self.next_method != RESUME and self._deadline_in_xcom() is None

    def until_deadline(self, delay: Delay, now: datetime, until: datetime, *, is_prepared: bool) -> NoReturn:
        """Wait until the row fires or changes.

        :param is_prepared: Whether the keeper may end the task without a worker, unless the DAG is edited.
        """
        trigger = DelayTrigger(delay.id, delay.ti_id, delay.scheduled_at.isoformat())
        if is_prepared:
            trigger.dag_version_id = str(self.ti.dag_version_id)
            trigger.metric_tags = task_metrics.tags_of(self.ti)
        self._defer(trigger, _timeout_after(delay, now, max(until - now, timedelta())))

    def on_stock_timer(self, delay: Delay, now: datetime, until: datetime) -> NoReturn:
        """Pass a while on Airflow's own trigger, after ours has failed. Ours would fail again at once."""
        from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger

        left = min(max(until - now, timedelta()), 2 * settings.grace())
        self._defer(TimeDeltaTrigger(left), _timeout_after(delay, now, left))

    def until_tasks_change(self, delay: Delay, why: str, states: Mapping[str, supervisor.States]) -> None:
        """Wait, with a row that has ended, until one of these tasks appears or finishes. With none, go on."""
        # Under `dag.test()` no other task runs while this one is deferred, so it would wait for ever.
        if states and not supervisor.is_inline():
            self.operator.log.info(
                "Delay %d has ended. Its task waits %s: %s.", delay.id, why, ", ".join(states)
            )
            trigger = TasksTrigger(self.ti.dag_id, self.ti.run_id, list(states), fingerprint(states))
            self._defer(trigger, _timeout_while_kept(delay.scheduled_at))

    @contextmanager
    def waiting_out_outages(self) -> Iterator[None]:
        """If the ledger fails in the block, wait until it is back. That spends none of the task's retries."""
        try:
            yield
        except LedgerNotShared:
            raise
        except LedgerError as error:
            self.operator.log.warning("%s The delay waits until the ledger is back.", error)
            timeout = _timeout_while_kept(self._deadline_in_xcom() or utcnow())
            trigger = LedgerTrigger()  # type: ignore[no-untyped-call]
            self._defer(trigger, timeout, _MOVE_IN if self.may_lack_a_row() else RESUME)

    def _deadline_in_xcom(self) -> datetime | None:
        """Read the XCom ``delay``, which the task writes before it first waits for its row."""
        index = -1 if self.ti.map_index is None else self.ti.map_index
        waiting = self.ti.xcom_pull(task_ids=self.ti.task_id, key="delay", map_indexes=index)
        return datetime.fromisoformat(waiting["_meta_"]["executeAt"]) if waiting else None

    def _defer(self, trigger: Any, timeout: timedelta, method: str = RESUME) -> NoReturn:
        self.operator.defer(trigger=trigger, method_name=method, timeout=timeout)

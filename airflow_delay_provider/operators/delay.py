"""``DelayOperator``, which pauses its DAG run. DAG files load this, and on a worker it calls ``pause``."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from airflow.sdk import Context, XComArg

from airflow_delay_provider.airflow_internals.worker.operator import AbstractOperator
from airflow_delay_provider.operators.base import BaseDelayOperator, check_literals
from airflow_delay_provider.operators.branches import BRANCHES, BranchingDelay

if TYPE_CHECKING:
    from airflow_delay_provider.operators.base import DelayArguments, PartialArguments


def _as_id(task: Any) -> Any:
    """A branch can be given as a task, or as its id, which may be a template."""
    return task.task_id if isinstance(task, AbstractOperator) else task


class DelayOperator(BranchingDelay):
    """Pause the DAG run without holding a worker, and return ``data`` plus ``delayInfo``.

    The other arguments are those of ``BaseDelayOperator``.

    :param next_module: The direct downstream task, or its id, that continues at the deadline. The others are
        skipped. Default: all continue.
    :param on_signal: The direct downstream task, or its id, that continues if a signal for ``key`` comes
        first. The others are then skipped. At the deadline it is skipped, unless it is ``next_module``.
    :param signals: How many signals take the ``on_signal`` branch, from 1, the default, to 100.
    """

    template_fields: Sequence[str] = (*BaseDelayOperator.template_fields, *BRANCHES, "signals")

    def __init__(
        self,
        *,
        next_module: str | AbstractOperator | XComArg | None = None,
        on_signal: str | AbstractOperator | XComArg | None = None,
        signals: int | str | XComArg | None = None,
        **kwargs: "Unpack[DelayArguments]",
    ) -> None:
        super().__init__(**kwargs)
        self.next_module = _as_id(next_module)
        self.on_signal = _as_id(on_signal)
        self.signals = signals
        # The base class has checked the other arguments, but not, say, that `on_signal` has a key.
        if (on_signal is not None or signals is not None) and not self.is_mapped_instance:
            check_literals(vars(self))

    @classmethod
    def partial(cls, **kwargs: "Unpack[PartialArguments]") -> Any:
        given: dict[str, Any] = {
            name: _as_id(value) if name in BRANCHES else value for name, value in kwargs.items()
        }
        return super().partial(**given)

    def execute(self, context: Context) -> dict[str, Any] | None:
        from airflow_delay_provider.operators.on_worker.pause import Pause

        return Pause(self, context).start()

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> dict[str, Any] | None:
        """Follow the row, whatever woke the task: its trigger, the keeper, the watchdog or a failure."""
        from airflow_delay_provider.operators.on_worker.pause import Pause

        return Pause(self, context, next_method).resume(next_kwargs or {})

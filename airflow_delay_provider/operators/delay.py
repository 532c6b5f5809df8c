"""``DelayOperator``."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from airflow.sdk import Context, XComArg

from airflow_delay_provider.errors import MissingNextModule
from airflow_delay_provider.operators.base import BaseDelayOperator, is_literal, read_key
from airflow_delay_provider.runtime.operator import AbstractOperator, SkipMixin, skip_when_announced

if TYPE_CHECKING:
    from airflow_delay_provider.operators.arguments import DelayArguments, PartialArguments

_BRANCHES = ("next_module", "on_signal")
# In a mapped group, Airflow makes the instances of a task with one of these too late for a delay to skip one.
_LATE_RULES = ("one_success", "one_failed", "one_done", "none_failed_min_one_success")


def _as_id(task: Any) -> Any:
    return task.task_id if isinstance(task, AbstractOperator) else task


class DelayOperator(BaseDelayOperator, SkipMixin):
    """Pause the DAG run without holding a worker, and return ``data`` plus ``delayInfo``.

    The other arguments are those of ``BaseDelayOperator``.

    :param next_module: The direct downstream task, or its id, that continues at the deadline. The others are
        skipped. Default: all continue.
    :param on_signal: The direct downstream task, or its id, that continues if a signal for ``key`` comes
        first. The others are then skipped. At the deadline it is skipped, unless it is ``next_module``.
    """

    template_fields: Sequence[str] = (*BaseDelayOperator.template_fields, *_BRANCHES)
    _can_skip_downstream = True

    def __init__(
        self,
        *,
        next_module: str | AbstractOperator | XComArg | None = None,
        on_signal: str | AbstractOperator | XComArg | None = None,
        **kwargs: "Unpack[DelayArguments]",
    ) -> None:
        super().__init__(**kwargs)
        self.next_module = _as_id(next_module)
        self.on_signal = _as_id(on_signal)
        if on_signal is not None and not self.is_mapped_instance and is_literal(self.key):
            read_key(vars(self))

    @classmethod
    def partial(cls, **kwargs: "Unpack[PartialArguments]") -> Any:
        given: dict[str, Any] = {
            name: _as_id(value) if name in _BRANCHES else value for name, value in kwargs.items()
        }
        return super().partial(**given)

    def prepare_template(self) -> None:
        # Airflow calls this on the finished graph, so a mistake in it is an import error.
        if is_literal(self.next_module):
            self.next_task_id()
        if is_literal(self.on_signal):
            self.signal_task_id()
        if group := self.get_closest_mapped_task_group():
            for task in self.downstream_list:
                if task.trigger_rule in _LATE_RULES and task.get_closest_mapped_task_group() is group:
                    skip_when_announced(task, self.task_id)

    def next_task_id(self) -> str:
        """Return the id of the one task that continues at the deadline, or an empty text if all do."""
        if self.next_module is not None:
            return self._child("next_module", self.next_module)
        if not self.downstream_task_ids and not self.outlets:
            raise MissingNextModule(
                f"nothing follows {self.task_id!r}. Put a task downstream of it, or give it outlets."
            )
        return ""

    def signal_task_id(self) -> str | None:
        return None if self.on_signal is None else self._child("on_signal", self.on_signal)

    def _child(self, argument: str, value: object) -> str:
        name, children = str(value).strip(), self.downstream_task_ids
        for task_id in (name, self.task_group.child_id(name) if self.task_group else name):
            if task_id in children:
                return task_id
        raise MissingNextModule(
            f"{argument} {name!r:.260} is no direct downstream task of {self.task_id!r}. "
            f"Choose from {sorted(children)}, or put it downstream."
        )

    def execute(self, context: Context) -> dict[str, Any] | None:
        from airflow_delay_provider.operators.pause import Pause

        return Pause(self, context).start()

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> dict[str, Any] | None:
        """Follow the row, whatever woke the task: its trigger, the keeper, the watchdog or a failure."""
        from airflow_delay_provider.operators.pause import Pause

        return Pause(self, context).resume(next_kwargs or {})

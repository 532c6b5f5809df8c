"""``DelayOperator``."""

from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context, XComArg
from airflow.sdk.bases.skipmixin import SkipMixin
from airflow.sdk.definitions._internal.abstractoperator import AbstractOperator

from airflow_delay_provider.errors import MissingNextModule
from airflow_delay_provider.operators.base import BaseDelayOperator, is_literal


class DelayOperator(BaseDelayOperator, SkipMixin):
    """Pause the DAG run without holding a worker, and return ``data`` plus ``delayInfo``.

    The other arguments are those of ``BaseDelayOperator``.

    :param next_module: The direct downstream task, or its id, that continues. The others are skipped.
        Default: all continue.
    """

    template_fields: Sequence[str] = (*BaseDelayOperator.template_fields, "next_module")
    _can_skip_downstream = True

    def __init__(self, *, next_module: str | AbstractOperator | XComArg | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.next_module = next_module.task_id if isinstance(next_module, AbstractOperator) else next_module

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        if isinstance(task := kwargs.get("next_module"), AbstractOperator):
            kwargs["next_module"] = task.task_id
        return super().partial(**kwargs)

    def prepare_template(self) -> None:
        # Airflow calls this on the finished graph, so a mistake in it is an import error.
        if is_literal(self.next_module):
            self.next_task_id()

    def next_task_id(self) -> str:
        """Return the id of the one task that continues, or an empty text if all do."""
        children = self.downstream_task_ids
        if self.next_module is None:
            if not children and not self.outlets:
                raise MissingNextModule(
                    f"nothing follows {self.task_id!r}. Put a task downstream of it, or give it outlets."
                )
            return ""
        name = str(self.next_module).strip()
        for task_id in (name, self.task_group.child_id(name) if self.task_group else name):
            if task_id in children:
                return task_id
        raise MissingNextModule(
            f"next_module {name!r:.260} is no direct downstream task of {self.task_id!r}. "
            f"Choose from {sorted(children)}, or put it downstream."
        )

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_delay_provider.operators.pause import Pause

        return Pause(self, context).start()

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> dict[str, Any]:
        """Follow the row, whatever woke the task: its trigger, a failure of that, or the watchdog."""
        from airflow_delay_provider.operators.pause import Pause

        return Pause(self, context).resume(next_kwargs or {})

"""The arguments of a delay that name its branches. DAG files load this, so it imports little."""

from typing import Any

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.worker.operator import SkipMixin, skip_when_announced
from airflow_delay_provider.errors import MissingNextModule
from airflow_delay_provider.operators.base import BaseDelayOperator, is_literal

BRANCHES = ("next_module", "on_signal")
# In a mapped group, Airflow makes the instances of a task with one of these too late for a delay to skip one.
_LATE_RULES = ("one_success", "one_failed", "one_done", "none_failed_min_one_success")


def child_id(task: Any, argument: str, value: object) -> str:
    """Return the full id of the direct downstream task that an argument names."""
    name, children = str(value).strip(), task.downstream_task_ids
    for task_id in (name, task.task_group.child_id(name) if task.task_group else name):
        if task_id in children:
            return task_id
    raise MissingNextModule(
        f"{argument} {name!r:.260} is no direct downstream task of {task.task_id!r}. "
        f"Choose from {sorted(children)}, or put it downstream."
    )


def is_made_late(task: Any, child: Any) -> bool:
    return child.trigger_rule in _LATE_RULES and graph.share_a_mapped_group(task, child)


class BranchingDelay(BaseDelayOperator, SkipMixin):
    """A delay that can choose among its direct downstream tasks."""

    next_module: Any
    on_signal: Any
    _can_skip_downstream = True
    # How the start check knows a pause, without importing this class.
    pauses_its_run = True

    def prepare_template(self) -> None:
        # Airflow calls this on the finished graph, so a mistake in it is an import error.
        if is_literal(self.next_module):
            self.next_task_id()
        if is_literal(self.on_signal):
            self.signal_task_id()
        for child in self.downstream_list:
            if is_made_late(self, child):
                skip_when_announced(child, self.task_id)

    def next_task_id(self) -> str:
        """Return the id of the one task that continues at the deadline, or an empty text if all do."""
        if self.next_module is not None:
            return child_id(self, "next_module", self.next_module)
        if not self.downstream_task_ids and not self.outlets:
            raise MissingNextModule(
                f"nothing follows {self.task_id!r}. Put a task downstream of it, or give it outlets."
            )
        return ""

    def signal_task_id(self) -> str | None:
        if self.on_signal is None:
            return None
        answer = self.dag.get_task(child_id(self, "on_signal", self.on_signal))
        # A signal skips what it waits for, and the deadline skips it before a later wait can choose it.
        between = graph.child_ids(self) & answer.get_flat_relative_ids(upstream=True)
        later = self.get_flat_relative_ids(upstream=False) & answer.upstream_task_ids
        has_later_wait = any(
            issubclass(self.dag.get_task(each).operator_class, BranchingDelay) for each in later
        )
        if between and (answer.trigger_rule == "all_success" or has_later_wait):
            raise MissingNextModule(
                f"on_signal {answer.task_id!r} also comes after {min(between)!r}, which a signal to "
                f"{self.task_id!r} skips. Give {self.task_id!r} an on_signal task of its own. Work that both "
                'branches lead to goes after that, with trigger_rule="none_failed_min_one_success".'
            )
        return str(answer.task_id)

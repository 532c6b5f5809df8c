"""``BranchingDelay``: reading and checking ``next_module`` and ``on_signal``, for ``DelayOperator``.

Each names a *branch*, which is a direct downstream task. ``on_worker.branch_choice`` takes the branch when
the delay ends. DAG files load this module, so it imports little.
"""

from typing import Any

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.worker.operator import SkipMixin, skip_when_announced
from airflow_delay_provider.errors import MissingNextModule
from airflow_delay_provider.operators.base import BaseDelayOperator, is_literal

BRANCHES = ("next_module", "on_signal")
_LATE_RULES = ("one_success", "one_failed", "one_done", "none_failed_min_one_success")


def child_id(task: Any, argument: str, value: object) -> str:
    """Return the full id of the direct downstream task that an argument names.

    In the task group ``billing``, the name ``refund`` also finds the task ``billing.refund``.
    """
    name, children = str(value).strip(), task.downstream_task_ids
    name_in_group = task.task_group.child_id(name) if task.task_group else name
    for task_id in (name, name_in_group):
        if task_id in children:
            return task_id
    raise MissingNextModule(
        f"{argument} {name!r:.260} is no direct downstream task of {task.task_id!r}. "
        f"Choose from {sorted(children)}, or put it downstream."
    )


def is_made_late(task: Any, child: Any) -> bool:
    """Tell whether the child's instance may not exist yet when the delay ends, and so cannot be skipped then.

    In a mapped group, Airflow expands a task with one of these trigger rules only after its upstream task has
    ended. Such a task looks up the delay's choice as it starts, and skips itself.
    """
    return child.trigger_rule in _LATE_RULES and graph.share_a_mapped_group(task, child)


class BranchingDelay(BaseDelayOperator, SkipMixin):
    """A delay that can choose among its direct downstream tasks."""

    next_module: Any
    on_signal: Any
    # Without this, the scheduler would not read which tasks the delay has chosen.
    _can_skip_downstream = True
    # How the start check knows a pause, without importing this class.
    pauses_its_run = True

    @property
    def definition(self) -> Any:
        """The task as its DAG defines it. What runs is a rendered copy, or one item of a mapped task."""
        return self.dag.get_task(self.task_id)

    def prepare_template(self) -> None:
        # Airflow calls this once the DAG's graph is complete, so a wrong branch becomes an import error.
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
        """Return the id of the task that continues after a signal, if the delay takes signals."""
        if self.on_signal is None:
            return None
        signal_task = self.dag.get_task(child_id(self, "on_signal", self.on_signal))
        self._check_that_it_can_run(signal_task)
        return str(signal_task.task_id)

    def _check_that_it_can_run(self, signal_task: Any) -> None:
        """Refuse an ``on_signal`` task that also lies behind the other branch, where it would be skipped.

        Take ``wait >> [remind, approve]`` with ``remind >> wait_again >> approve``. A signal to ``wait``
        skips ``remind``, and under "all_success" Airflow then skips ``approve`` too. Under any trigger rule,
        the deadline of ``wait`` skips ``approve`` before ``wait_again`` can choose it.
        """
        branches_before_it = graph.child_ids(self) & signal_task.get_flat_relative_ids(upstream=True)
        if not branches_before_it:
            return
        later_parents = self.get_flat_relative_ids(upstream=False) & signal_task.upstream_task_ids
        follows_a_later_wait = any(
            issubclass(self.dag.get_task(task_id).operator_class, BranchingDelay) for task_id in later_parents
        )
        if signal_task.trigger_rule == "all_success" or follows_a_later_wait:
            raise MissingNextModule(
                f"on_signal {signal_task.task_id!r} also comes after {min(branches_before_it)!r}, which a "
                f"signal to {self.task_id!r} skips. Give {self.task_id!r} an on_signal task of its own. Work "
                'that both branches lead to goes after that, with trigger_rule="none_failed_min_one_success".'
            )

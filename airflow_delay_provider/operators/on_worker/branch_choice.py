"""Which direct downstream tasks one delay skips, for ``ending`` and ``shared_branches``.

The row says what happened: a signal, or the deadline. The DAG file as it reads today says which task that
leads to, so a branch can be renamed or added while the delay waits.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.airflow_internals.worker.operator import EXPANDED, written_argument
from airflow_delay_provider.errors import MissingNextModule
from airflow_delay_provider.ledger.store.model import Attempt, Delay
from airflow_delay_provider.operators.base import is_literal
from airflow_delay_provider.operators.branches import BranchingDelay, child_id

# A task id and a map index.
Instance = tuple[str, int]


class Choice(NamedTuple):
    """The direct downstream tasks that one delay would skip if no other delay led to them.

    :param refused: The part of ``skipped`` that no other delay can make run: the ``on_signal`` task, if no
        signal came.
    """

    skipped: frozenset[str]
    refused: frozenset[str]

    def skipped_without_a_vote(self, shared: Collection[str]) -> frozenset[str]:
        """Return what is skipped whatever the delays do that also lead to the ``shared`` tasks."""
        return self.refused | self.skipped.difference(shared)


def choice(task: Any, delay: Delay) -> Choice | None:
    """Return what a delay skips at its signal, or else at its deadline. ``None`` if it has no branches.

    :param task: The running operator, or the definition of another delay that shares a branch with it.
    """
    next_module, on_signal = _named_task(task, "next_module", delay), _named_task(task, "on_signal", delay)
    if not (next_module or on_signal):
        return None
    children = graph.child_ids(task)
    # At the deadline of a delay without `next_module`, no one task is chosen, and all but `on_signal` go on.
    chosen = on_signal if on_signal and delay.signalled_at else next_module
    refused = frozenset((children & {on_signal}) - {chosen})
    if not chosen:
        return Choice(skipped=refused, refused=refused)
    # In `wait >> [check, pay]` with `check >> pay`, to choose `check` is to choose `pay` too.
    going_on = {chosen, *task.dag.get_task(chosen).get_flat_relative_ids(upstream=False)}
    return Choice(skipped=refused | (children - going_on), refused=refused)


def _named_task(task: Any, argument: str, delay: Delay) -> str | None:
    """Return the id of the task that ``next_module`` or ``on_signal`` names, if the delay has that argument.

    Plain text counts as the file has it today. A template, or a value from ``expand()``, counts as it was
    rendered at arming, which the row has kept.
    """
    definition = task.dag.get_task(task.task_id)
    written = written_argument(definition, argument)
    if written is not None and written is not EXPANDED and is_literal(written):
        return child_id(task, argument, written)

    # Only the running operator has rendered its arguments.
    rendered_now = None if task is definition else getattr(task, argument)
    # Another delay that is mapped may have got the argument from an XCom, which the file does not show.
    if written is None and rendered_now is None and not task.is_mapped:
        return None
    rendered_at_arming = getattr(delay, argument)
    if not rendered_at_arming:
        # The template may have been added to the file while the delay waited.
        return None if rendered_now is None else child_id(task, argument, rendered_now)
    if rendered_at_arming not in task.downstream_task_ids:
        raise MissingNextModule(
            f"{argument} was rendered as {rendered_at_arming!r} when delay {delay.id} was armed, and that is "
            f"no longer a direct downstream task of {task.task_id!r}. Write the task's id in {argument}, or "
            "put the task back. Then clear the delay's task, which waits again."
        )
    return str(rendered_at_arming)


def mapped_over_the_outputs(task: Any) -> list[Any]:
    """Return the direct downstream tasks that get an instance for each output of a mapped delay."""
    return [child for child in graph.children(task) if graph.has_an_instance_per_output(child, task)]


def stopped_by_cancel(task: Any) -> set[str]:
    """Return the direct downstream tasks that a cancelled delay skips."""
    # A cancelled item has no output, so a task that is mapped over the outputs gets no instance for it. If
    # item 1 of three is cancelled, that task's instance 1 belongs to item 2, and must not be skipped.
    return graph.child_ids(task) - {child.task_id for child in mapped_over_the_outputs(task)}


def instances(operator: BranchingDelay, attempt: Attempt, task_ids: Collection[str]) -> list[Instance]:
    """Return the instances of these direct downstream tasks that follow the running delay."""

    def indexes_of(task_id: str) -> Collection[int]:
        if graph.share_a_mapped_group(operator, operator.dag.get_task(task_id)):
            return [attempt.map_index]
        # A task that is mapped over a literal list has all its instances from the start of the run.
        return supervisor.instance_states(attempt.dag_id, attempt.run_id, task_id).keys()

    return [(task_id, index) for task_id in sorted(task_ids) for index in indexes_of(task_id)]


def announce(operator: BranchingDelay, attempt: Attempt, skipped: Collection[str]) -> None:
    """Have the scheduler skip these tasks once the running one has ended.

    The announcement lists the tasks that go on, so a skipped task stays skipped if it is renamed later.
    """
    supervisor.announce_followed(attempt, operator.downstream_task_ids - set(skipped))

"""Which direct downstream tasks one delay skips in today's DAG, and telling Airflow."""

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
    """What one delay would skip if it alone led to its tasks.

    :param refused: Its ``on_signal`` task, if no signal came. No other delay can make that run.
    """

    skipped: frozenset[str]
    refused: frozenset[str]


def _branch(task: Any, argument: str, delay: Delay) -> str | None:
    """Return the task that an argument names: a literal as it reads today, a template as it was rendered."""
    definition = task.dag.get_task(task.task_id)
    written = written_argument(definition, argument)
    # Only the running task has rendered its arguments. Another that is mapped may get them from an XCom.
    rendered = None if task is definition else getattr(task, argument)
    if written is None and rendered is None and not task.is_mapped:
        return None
    if written is not None and written is not EXPANDED and is_literal(written):
        return child_id(task, argument, written)
    if not (stored := getattr(delay, argument)):
        # The template may have been added in mid-wait.
        return None if rendered is None else child_id(task, argument, rendered)
    if stored not in task.downstream_task_ids:
        raise MissingNextModule(
            f"{argument} was rendered as {stored!r} when delay {delay.id} was armed, and that is no longer a "
            f"direct downstream task of {task.task_id!r}. Write the task's id in {argument}, or put "
            "the task back. Then clear the delay's task, which waits again."
        )
    return str(stored)


def choice(task: Any, delay: Delay) -> Choice | None:
    """Return what a delay skips at its signal, or else at its deadline. ``None`` if it has no branches."""
    next_module, on_signal = _branch(task, "next_module", delay), _branch(task, "on_signal", delay)
    if not (next_module or on_signal):
        return None
    chosen = on_signal if on_signal and delay.signalled_at else next_module
    skipped = refused = (graph.child_ids(task) & {on_signal}) - {chosen}
    if chosen:
        goes_on = {chosen, *task.dag.get_task(chosen).get_flat_relative_ids(upstream=False)}
        skipped = refused | (graph.child_ids(task) - goes_on)
    return Choice(frozenset(skipped), frozenset(refused))


def mapped_over_the_outputs(task: Any) -> list[Any]:
    """Return the direct downstream tasks that get an instance for each output of a mapped delay."""
    return [child for child in graph.children(task) if graph.has_an_instance_per_output(child, task)]


def stopped_by_cancel(task: Any) -> set[str]:
    # A task that is mapped over the delays' outputs gets no instance for a cancelled one. Skipping by
    # index would hit another delay's.
    return graph.child_ids(task) - {child.task_id for child in mapped_over_the_outputs(task)}


def instances(operator: BranchingDelay, attempt: Attempt, task_ids: Collection[str]) -> list[Instance]:
    """Return the instances of direct downstream tasks that follow the running delay."""

    def indexes_of(task_id: str) -> Collection[int]:
        if graph.share_a_mapped_group(operator, operator.dag.get_task(task_id)):
            return [attempt.map_index]
        # A task that is mapped over a literal list has its instances from the start of the run.
        return supervisor.instance_states(attempt.dag_id, attempt.run_id, task_id)

    return [(task_id, index) for task_id in sorted(task_ids) for index in indexes_of(task_id)]


def announce(operator: BranchingDelay, attempt: Attempt, skipped: Collection[str]) -> None:
    """Name the tasks that go on, so that a skipped task stays skipped under any name that it gets later."""
    supervisor.announce_followed(attempt, operator.downstream_task_ids - set(skipped))

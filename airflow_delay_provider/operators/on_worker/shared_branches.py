"""What becomes of the tasks after a delay, where other delays may lead to them too.

Each delay that has branches votes on its direct downstream tasks. A task is skipped if one vote refuses it,
or if all votes are in and none is for it. A delay counts the votes after its own row has ended. So of
delays that end at the same moment, at least one sees them all.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.airflow_internals.worker.operator import written_argument
from airflow_delay_provider.airflow_internals.worker.supervisor import FINISHED
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Attempt, Delay, Status
from airflow_delay_provider.operators.branches import BRANCHES, BranchingDelay
from airflow_delay_provider.operators.on_worker import branch_choice
from airflow_delay_provider.operators.on_worker.branch_choice import Choice, Instance

_WENT_ON_TO_NOTHING = ("skipped", "upstream_failed", "removed")


class Vote(NamedTuple):
    """One instance of a delay. It abstains if it is not pending and has no choice."""

    task: Any
    map_index: int
    is_pending: bool = False
    choice: Choice | None = None


class Count(NamedTuple):
    """The instances to skip, and the states of the delays that must end before this one may."""

    skipped: list[Instance]
    awaited: dict[str, Mapping[int, str | None]]


def _has_branches(task: Any) -> bool:
    is_delay = issubclass(task.operator_class, BranchingDelay)
    return is_delay and any(written_argument(task, name) is not None for name in BRANCHES)


def voters(operator: BranchingDelay, map_index: int, own: Choice | None) -> dict[str, list[Any]]:
    """Return the direct downstream tasks that are shared, each with the delays that also lead to it."""
    definition = operator.dag.get_task(operator.task_id)
    if own is None and not _has_branches(definition):
        return {}
    # Delays that follow each other do not share: each decides in its turn.
    in_line = {
        operator.task_id,
        *operator.get_flat_relative_ids(upstream=True),
        *operator.get_flat_relative_ids(upstream=False),
    }
    shared = {}
    for child in graph.children(operator):
        others = [task for task in child.upstream_list if task.task_id not in in_line and _has_branches(task)]
        if map_index >= 0 and not graph.share_a_mapped_group(operator, child):
            others.append(definition)
        if others:
            shared[child.task_id] = others
    return shared


def _vote(task: Any, index: int, row: Delay | None, before: str | None, after: str | None) -> Vote:
    """Judge an instance by its row, and by its states before and after the row was read."""
    if row is None or row.is_waiting:
        state, is_pending = before, before not in FINISHED
    else:
        # A task that was cleared has the row of its earlier try until it arms again.
        state, is_pending = after, after is None or (after not in FINISHED and bool(row.task_ended_at))
    if is_pending or row is None or state in _WENT_ON_TO_NOTHING:
        return Vote(task, index, is_pending)
    # A cancelled item can show as succeeded. So does a task that a person has marked, which does vote.
    is_item = branch_choice.mapped_over_the_outputs(task)
    if row.status == Status.CANCELLED and state != "failed" and (state != "success" or is_item):
        return Vote(task, index)
    return Vote(task, index, choice=branch_choice.choice(task, row))


def _is_skipped(child_id: str, votes: list[Vote]) -> bool:
    choices = [vote.choice for vote in votes if vote.choice]
    if any(child_id in choice.refused for choice in choices):
        return True
    is_complete = bool(choices) and not any(vote.is_pending for vote in votes)
    return is_complete and all(child_id in choice.skipped for choice in choices)


def _must_await(operator: BranchingDelay, child: Any, pending: Vote) -> bool:
    """Tell whether the child could start although the pending delay has not counted the votes."""
    if pending.task.task_id == operator.task_id:
        return child.trigger_rule in graph.EAGER_RULES
    # Another task may yet be skipped or fail, and then it counts nothing.
    return bool(child.trigger_rule != "all_success")


def count(
    ledger: Ledger, operator: BranchingDelay, attempt: Attempt, own: Choice | None, shared: Mapping[str, Any]
) -> Count:
    """Count the votes on the ``shared`` tasks, as ``voters`` gives them."""
    tasks = {task.task_id: task for others in shared.values() for task in others}
    before = supervisor.states_of(attempt.dag_id, attempt.run_id, tasks)
    found = queries.search(ledger, Filter(dag_id=attempt.dag_id, run_id=attempt.run_id), order_by="id")
    rows = {(row.task_id, row.map_index): row for row in found}
    after = supervisor.states_of(attempt.dag_id, attempt.run_id, tasks)

    @cache
    def votes_of(task_id: str) -> list[Vote]:
        return [
            _vote(tasks[task_id], index, rows.get((task_id, index)), state, after[task_id].get(index))
            for index, state in before[task_id].items()
            if (task_id, index) != (attempt.task_id, attempt.map_index)
        ]

    result = Count([], {})
    for child_id, index in branch_choice.instances(operator, attempt, shared):
        child = operator.dag.get_task(child_id)
        votes = [Vote(operator, attempt.map_index, choice=own)]
        for task in shared[child_id]:
            is_per_item = graph.share_a_mapped_group(task, child)
            votes += [v for v in votes_of(task.task_id) if not is_per_item or v.map_index in (index, -1)]
        if _is_skipped(child_id, votes):
            result.skipped.append((child_id, index))
        # What the deadline chose runs whatever the other delays do.
        elif own and not (own.refused and child_id not in own.skipped):
            for vote in votes:
                if vote.is_pending and _must_await(operator, child, vote):
                    result.awaited[vote.task.task_id] = before[vote.task.task_id]
    return result

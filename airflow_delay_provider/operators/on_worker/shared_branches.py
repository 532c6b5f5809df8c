"""Deciding about a task that several delays lead to, as in ``[legal, finance] >> proceed``, for ``ending``.

Each delay that has branches votes on its direct downstream tasks, with its ``Choice``. A task is skipped if
one vote refuses it, or if all votes are in and none is for it. So ``proceed``, the ``on_signal`` task of both
delays, runs only if both were signalled, and their ``escalate`` runs if either reached its deadline.

There is no one counter. Each delay counts the votes after its own row has ended. So of delays that end at the
same moment, at least one sees them all.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.airflow_internals.worker.operator import written_argument
from airflow_delay_provider.airflow_internals.worker.supervisor import FINISHED, States
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Attempt, Delay, Status
from airflow_delay_provider.operators.branches import BRANCHES, BranchingDelay
from airflow_delay_provider.operators.on_worker import branch_choice
from airflow_delay_provider.operators.on_worker.branch_choice import Choice, Instance

# For the id of each shared task, the tasks of the other delays that lead to it.
Voters = Mapping[str, list[Any]]

# A delay whose task is in one of these states leads to nothing, and has no vote.
_ABSTAINING_STATES = ("skipped", "upstream_failed", "removed")


class Vote(NamedTuple):
    """One instance of a delay. It abstains if it is not pending and has no choice."""

    task: Any
    map_index: int
    is_pending: bool = False
    choice: Choice | None = None


class Tally(NamedTuple):
    """What the running delay has to do.

    :param skipped: The instances of shared tasks to skip.
    :param awaited: The delays that must end before its own task may, with their states.
    """

    skipped: list[Instance]
    awaited: dict[str, States]


def voters(operator: BranchingDelay, map_index: int, own_choice: Choice | None) -> Voters:
    """Return the running delay's direct downstream tasks that are shared, with those who share them."""
    if own_choice is None and not _has_branches(operator.definition):
        return {}
    # Delays that follow each other share nothing: each decides in its turn.
    in_line = {
        operator.task_id,
        *operator.get_flat_relative_ids(upstream=True),
        *operator.get_flat_relative_ids(upstream=False),
    }
    shared = {}
    for child in graph.children(operator):
        others = [task for task in child.upstream_list if task.task_id not in in_line and _has_branches(task)]
        # The items of a mapped delay share a task, unless a mapped group gives each an instance of its own.
        if map_index >= 0 and not graph.share_a_mapped_group(operator, child):
            others.append(operator.definition)
        if others:
            shared[child.task_id] = others
    return shared


def _has_branches(task: Any) -> bool:
    is_delay = issubclass(task.operator_class, BranchingDelay)
    return is_delay and any(written_argument(task, name) is not None for name in BRANCHES)


def count(
    ledger: Ledger, operator: BranchingDelay, attempt: Attempt, own_choice: Choice | None, shared: Voters
) -> Tally:
    """Count the votes on each instance of the ``shared`` tasks."""
    ballots = _Ballots(ledger, attempt, shared)
    tally = Tally(skipped=[], awaited={})
    for child_id, index in branch_choice.instances(operator, attempt, shared):
        child = operator.dag.get_task(child_id)
        votes = [Vote(operator, attempt.map_index, choice=own_choice)]
        for task in shared[child_id]:
            votes += ballots.votes_on(child, index, task)
        if _is_voted_out(child_id, votes):
            tally.skipped.append((child_id, index))
        elif own_choice and _may_yet_be_voted_out(child_id, own_choice):
            for vote in votes:
                if vote.is_pending and _could_start_before(child, vote, operator):
                    tally.awaited[vote.task.task_id] = ballots.states_before[vote.task.task_id]
    return tally


def _is_voted_out(child_id: str, votes: list[Vote]) -> bool:
    choices = [vote.choice for vote in votes if vote.choice]
    if any(child_id in choice.refused for choice in choices):
        return True
    are_all_in = bool(choices) and not any(vote.is_pending for vote in votes)
    return are_all_in and all(child_id in choice.skipped for choice in choices)


def _may_yet_be_voted_out(child_id: str, own_choice: Choice) -> bool:
    """A task that the running delay has chosen at its deadline runs, whatever the other delays do."""
    got_no_signal = bool(own_choice.refused)
    return not (got_no_signal and child_id not in own_choice.skipped)


def _could_start_before(child: Any, pending: Vote, operator: BranchingDelay) -> bool:
    """Tell whether Airflow could start the child before the pending delay has counted the votes.

    If so, the running delay keeps its own task from ending until the pending one has.
    """
    is_another_item = pending.task.task_id == operator.task_id
    if is_another_item:
        return child.trigger_rule in graph.EAGER_RULES
    # Another task may yet be skipped, or fail, without ever counting. Only "all_success" then stops the
    # child.
    return bool(child.trigger_rule != "all_success")


class _Ballots:
    """The votes of the other delays, from their rows and from the states of their tasks.

    The two cannot be read at one moment, so the states are read before the rows and again after them.
    """

    def __init__(self, ledger: Ledger, attempt: Attempt, shared: Voters) -> None:
        task_ids = {task.task_id for others in shared.values() for task in others}
        self.states_before = supervisor.states_of(attempt.dag_id, attempt.run_id, task_ids)
        rows = queries.search(ledger, Filter(dag_id=attempt.dag_id, run_id=attempt.run_id), order_by="id")
        self._states_after = supervisor.states_of(attempt.dag_id, attempt.run_id, task_ids)
        self._rows = {(row.task_id, row.map_index): row for row in rows}
        self._own_instance = attempt.task_id, attempt.map_index
        self._votes: dict[str, list[Vote]] = {}

    def votes_on(self, child: Any, child_index: int, task: Any) -> list[Vote]:
        """Return the votes of one delay's instances on one instance of a shared task."""
        if task.task_id not in self._votes:
            indexes = [i for i in self.states_before[task.task_id] if (task.task_id, i) != self._own_instance]
            self._votes[task.task_id] = [self._vote(task, index) for index in indexes]
        votes = self._votes[task.task_id]
        if not graph.share_a_mapped_group(task, child):
            return votes
        # Until a task is expanded, its instance -1 stands for all items.
        return [vote for vote in votes if vote.map_index in (child_index, -1)]

    def _vote(self, task: Any, index: int) -> Vote:
        row = self._rows.get((task.task_id, index))
        if row is None or row.is_waiting:
            # The delay may have fired, and its task ended, just after the rows were read. Then the later
            # state would pair a finished task with a row that has no outcome, so the earlier one counts.
            state = self.states_before[task.task_id][index]
            is_pending = state not in FINISHED
        else:
            # A task that was cleared keeps the ended row of its earlier try until it arms again.
            state = self._states_after[task.task_id].get(index)
            is_pending = state is None or (state not in FINISHED and bool(row.task_ended_at))
        if is_pending or row is None or state in _ABSTAINING_STATES or _was_called_off(task, row, state):
            return Vote(task, index, is_pending)
        return Vote(task, index, choice=branch_choice.choice(task, row))


def _was_called_off(task: Any, row: Delay, state: str | None) -> bool:
    """Tell a real cancel from a task that a person has marked, whose row is closed as cancelled too.

    A marked task votes as at its deadline.
    """
    if row.status != Status.CANCELLED or state == "failed":
        return False
    # Where a task is mapped over the delay's outputs, a cancelled item also shows as succeeded.
    return state != "success" or bool(branch_choice.mapped_over_the_outputs(task))

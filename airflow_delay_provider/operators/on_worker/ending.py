"""Ending the task of a pause, for ``pause``: its output, its skips, and its state.

A task skips other tasks in two ways. It *announces* in an XCom which direct downstream tasks go on, and the
scheduler skips the rest once the task has ended. That can be written ahead of the deadline, and outlasts a
clear of those tasks. But the scheduler misses the announcement of a mapped task, or of one in a mapped group.
So a task that ends on a worker also skips the instances itself.
"""

from datetime import datetime, timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals import graph
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.airflow_internals.worker.context import attempt_of
from airflow_delay_provider.airflow_internals.worker.operator import (
    is_item_for_item,
    needs_worker,
    succeed_as_if_skipped,
)
from airflow_delay_provider.errors import MissingNextModule
from airflow_delay_provider.ledger.lifecycle import starts
from airflow_delay_provider.ledger.store.model import Delay, iso
from airflow_delay_provider.operators.branches import BranchingDelay, is_made_late
from airflow_delay_provider.operators.on_worker import branch_choice, launch, shared_branches
from airflow_delay_provider.operators.on_worker.branch_choice import Choice, Instance
from airflow_delay_provider.operators.on_worker.deferring import Deferring

# A worker reads an edit at once, and the scheduler when it is parsed, by default within a minute.
_LONGEST_PARSE = timedelta(minutes=5)


class Ending:
    """Ends the task of one launch, or prepares its end."""

    def __init__(self, operator: BranchingDelay, context: Context, deferring: Deferring) -> None:
        self.operator = operator
        self.context = context
        self.deferring = deferring
        self.attempt = attempt_of(context)
        self.log = operator.log

    def prepare(self, delay: Delay, data: str) -> bool:
        """Write ahead what the deadline will give. Tell whether only the task's state is then missing."""
        try:
            choice = branch_choice.choice(self.operator, delay)
        except MissingNextModule:
            # A branch that is gone from the file may be back by the deadline. If not, a worker fails then.
            return False
        shared = shared_branches.voters(self.operator, delay.map_index, choice)
        # The scheduler would miss an item's announcement, or apply it before that item has ended.
        is_item = delay.map_index >= 0
        if choice and not is_item:
            # With this, the branch of the deadline also follows if a person marks the task as succeeded.
            branch_choice.announce(self.operator, self.attempt, choice.skipped_without_a_vote(shared))
        has_skips_left = shared or (choice and choice.skipped and is_item)
        if has_skips_left or delay.has_items or needs_worker(self.operator) or supervisor.is_inline():
            return False
        if self.operator.do_xcom_push:
            output = delay.output(data)
            self.context["ti"].xcom_push("return_value", output)
            launch.push_fields(self.operator, self.context, output)
        return True

    def take_back_preparation(self) -> None:
        supervisor.take_back_output(self.attempt, launch.pushed_fields(self.operator))
        supervisor.take_back_announcement(self.attempt)

    def succeed(self, delay: Delay, data: str, output: dict[str, Any], now: datetime) -> bool:
        """Do all that comes before the success of a delay that has fired, and return ``True``.

        If a cancel has come since the firing, the next tasks normally obey it at their start check. Where
        they cannot ask, this returns ``False``, and the task has to skip.
        """
        if choice := branch_choice.choice(self.operator, delay):
            self._wait_for_new_branches(delay, now)
        if not self._will_next_tasks_ask(choice):
            if not starts.count_as_started(open_ledger(), [delay], now):
                return False
        elif delay.is_cancelled_late:
            self.log.info("Delay %d was cancelled after it fired, so the next tasks will skip.", delay.id)
            succeed_as_if_skipped(self.operator)
        if delay.signalled_at:
            self.log.info("Delay %d got a signal.", delay.id)
        else:
            self.log.info("Delay %d reached its deadline, %s.", delay.id, iso(delay.scheduled_at))
        self._skip_branches(delay, choice, stopped=set())
        self.context["ti"].xcom_push("delay", delay.waiting_output(data))
        launch.push_fields(self.operator, self.context, output)
        return True

    def skip(self, delay: Delay) -> None:
        """Skip the task of a cancelled delay, and what follows it. Return only if it has to succeed."""
        definition = self.operator.definition
        supervisor.take_back_output(self.attempt, launch.pushed_fields(self.operator))
        self._skip_branches(delay, None, stopped=branch_choice.stopped_by_cancel(definition))
        reason = f": {delay.error_message!r}" if delay.error_message else ""
        per_output = branch_choice.mapped_over_the_outputs(definition)
        if not any(task.trigger_rule == "all_success" for task in per_output):
            raise AirflowSkipException(f"Delay {delay.id} was cancelled{reason}.")
        # In `send.expand(mail=wait.output)`, one skipped item of `wait` would make Airflow skip every `send`.
        self.log.info("Delay %d was cancelled%s. Its task succeeds with no output.", delay.id, reason)
        succeed_as_if_skipped(self.operator)

    def _wait_for_new_branches(self, delay: Delay, now: datetime) -> None:
        """Defer while this worker's file has direct downstream tasks that the scheduler does not know yet.

        Until the edit is parsed, the scheduler would run or skip the branches that the DAG had before.
        """
        if delay.executed_at and now - delay.executed_at >= _LONGEST_PARSE:
            return
        states = supervisor.states_of(
            self.attempt.dag_id, self.attempt.run_id, graph.child_ids(self.operator)
        )
        # Such a task has no instance. One that an earlier edit took out of the DAG has only removed ones.
        unknown = {task_id: each for task_id, each in states.items() if set(each.values()) <= {"removed"}}
        self.deferring.until_tasks_change(delay, "for the scheduler to learn of new tasks", unknown)

    def _will_next_tasks_ask(self, choice: Choice | None) -> bool:
        """Tell whether every task that can start next will ask the ledger about this very delay."""
        pause = self.operator.definition
        tasks = graph.first_tasks(pause, choice.skipped if choice else ())
        per_output = [task for task in tasks if graph.has_an_instance_per_output(task, pause)]
        each_knows_its_item = all(is_item_for_item(graph.mapping_over(task, pause)) for task in per_output)
        return each_knows_its_item and graph.all_can_ask(tasks, settings.unchecked_queues())

    def _skip_branches(self, delay: Delay, choice: Choice | None, stopped: set[str]) -> None:
        """Skip the direct downstream tasks that this delay, and the delays that share them, did not choose.

        :param stopped: The tasks that a cancel skips, whatever the other delays do.
        """
        operator, attempt = self.operator, self.attempt
        voters = shared_branches.voters(operator, delay.map_index, choice)
        shared = {task_id: others for task_id, others in voters.items() if task_id not in stopped}
        skipped_alone = stopped | (choice.skipped_without_a_vote(shared) if choice else set())
        voted_out = self._count_votes(delay, choice, shared) if shared else []

        # What the vote has skipped stays out of the announcement, because after a clear of another delay
        # the vote may go the other way. The exception is a task whose instance does not exist yet.
        made_late = {name for name, _ in voted_out if is_made_late(operator, operator.dag.get_task(name))}
        # A branch that the row names may be gone from the file, and still be known to the scheduler.
        had_branches = delay.next_module or delay.on_signal
        if choice or skipped_alone or made_late or had_branches:
            branch_choice.announce(operator, attempt, skipped_alone | made_late)
        supervisor.skip_tasks(branch_choice.instances(operator, attempt, skipped_alone) + voted_out)

    def _count_votes(
        self, delay: Delay, choice: Choice | None, shared: shared_branches.Voters
    ) -> list[Instance]:
        """Return the instances of shared tasks to skip. Defer first, if other delays have to end before."""
        tally = shared_branches.count(open_ledger(), self.operator, self.attempt, choice, shared)
        self.deferring.until_tasks_change(delay, "for the delays that share its branches", tally.awaited)
        return tally.skipped

"""What follows a delay in a DAG's graph.

A worker asks this of the tasks in the DAG's file, and the keeper of their serialized forms. Both have the
attributes that are read here. Any task may load this, so it imports nothing of Airflow.
"""

from collections.abc import Collection, Iterable
from typing import Any

RUN_ID_PREFIX = "delay__"
_TOKEN_LENGTH = 32

# A task with one of these trigger rules can start before all its upstream tasks have ended.
EAGER_RULES = ("one_success", "one_done", "always")
_RULES_THAT_NEED_ONE_SUCCESS = ("one_success", "none_failed_min_one_success", "all_done_min_one_success")


def token_of(run_id: str) -> str | None:
    """Return the token of the delay that started a run, if the run's id is that of a delayed run."""
    token = run_id.removeprefix(RUN_ID_PREFIX)
    return token if token != run_id and len(token) == _TOKEN_LENGTH else None


def children(task: Any) -> list[Any]:
    """Return the direct downstream tasks that a delay decides about. Teardowns run whatever it decides."""
    return [child for child in task.downstream_list if not child.is_teardown]


def child_ids(task: Any) -> set[str]:
    return {child.task_id for child in children(task)}


def share_a_mapped_group(task: Any, other: Any) -> bool:
    group = task.get_closest_mapped_task_group()
    return group is not None and other.get_closest_mapped_task_group() is group


def mapping_over(task: Any, source: Any) -> Any:
    """Return the task, or its group, if that is mapped over the output of ``source``. Else ``None``."""
    candidates = [*([task] if task.is_mapped else []), *task.iter_mapped_task_groups()]
    for candidate in candidates:
        if any(each.task_id == source.task_id for each in candidate.iter_mapped_dependencies()):
            return candidate
    return None


def has_an_instance_per_output(task: Any, pause: Any) -> bool:
    """Tell whether a task is mapped over a mapped delay's outputs, as in ``expand(x=wait.output)``."""
    if not pause.get_needs_expansion() or share_a_mapped_group(task, pause):
        return False
    return mapping_over(task, pause) is not None


def is_empty(task: Any) -> bool:
    """Tell whether a task does no work, so that the tasks after it take the start check in its place.

    An ``EmptyOperator`` with outlets is not empty, because it updates an asset.
    """
    return bool(task.inherits_from_empty_operator and not task.outlets)


def first_tasks(pause: Any, skipped: Collection[str] = ()) -> list[Any]:
    """Return the tasks that begin the work after a pause: its children, and those behind empty ones."""
    found, ahead = {}, [child for child in children(pause) if child.task_id not in skipped]
    while ahead:
        task = ahead.pop()
        if task.task_id not in found:
            found[task.task_id] = task
            ahead += children(task) if is_empty(task) else []
    return [task for task in found.values() if not is_empty(task)]


def pauses_before(task: Any) -> list[Any]:
    """Return the pauses that have this task among their ``first_tasks``."""
    if is_empty(task) or task.is_teardown:
        return []
    found, behind = {}, list(task.upstream_list)
    while behind:
        upstream = behind.pop()
        if upstream.task_id not in found:
            found[upstream.task_id] = upstream
            behind += upstream.upstream_list if is_empty(upstream) and not upstream.is_teardown else []
    return [each for each in found.values() if getattr(each.operator_class, "pauses_its_run", False)]


def may_begin_a_run(task: Any) -> bool:
    """Tell whether a task can be the first of its run to do work.

    A root can. So can a task with a rule such as ``all_done``, which runs even if those before it skipped.
    """
    return not is_empty(task) and not _follows_work(task, {})


def _follows_work(task: Any, known: dict[str, bool]) -> bool:
    """Tell whether a task can run only after some task that is not empty has succeeded.

    :param known: The answers so far, by task id, so that no task is visited twice.
    """
    if task.task_id not in known:
        upstream = task.upstream_list
        proves_work = (not is_empty(each) or _follows_work(each, known) for each in upstream)
        if task.trigger_rule == "all_success":
            known[task.task_id] = any(proves_work)
        else:
            # Any one upstream task may be the one that succeeded, so each of them must prove work.
            needs_a_success = bool(upstream) and task.trigger_rule in _RULES_THAT_NEED_ONE_SUCCESS
            known[task.task_id] = needs_a_success and all(proves_work)
    return known[task.task_id]


def first_tasks_of_a_run(dag: Any) -> list[Any]:
    return [task for task in dag.tasks if may_begin_a_run(task)]


def can_ask(task: Any, unchecked_queues: Collection[str]) -> bool:
    """Tell whether a task runs on a Python worker that reaches the ledger."""
    # A stub stands for a task in another language.
    is_stub = getattr(task, "is_stub", False) or task.task_type == "_StubOperator"
    return not (is_stub or task.start_from_trigger or task.queue in unchecked_queues)


def all_can_ask(tasks: Iterable[Any], unchecked_queues: Collection[str]) -> bool:
    """Tell whether the start check governs this work. If it does not, the work counts as started at once."""
    answers = [can_ask(task, unchecked_queues) for task in tasks]
    return bool(answers) and all(answers)

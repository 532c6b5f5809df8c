"""Running a check of ours before a task's own code. Any task may load this, so it imports little."""

import inspect
from collections.abc import Callable, Generator
from typing import Any


def before_execute(task: Any, check: Callable[[Any], None]) -> None:
    """Put a check, which takes the task's context, ahead of the task's own ``pre_execute``."""
    own = task.partial_kwargs.get("pre_execute") if task.is_mapped else task._pre_execute_hook

    def check_then_call(context: Any) -> None:
        check(context)
        if own:
            own(context)

    def check_then_yield(context: Any) -> Generator[Any, None, None]:
        check(context)
        yield from own(context)

    # Airflow lets a `pre_execute` yield the metadata of assets, and tells by the kind of function.
    hook = check_then_yield if inspect.isgeneratorfunction(own) else check_then_call
    if task.is_mapped:
        task.partial_kwargs["pre_execute"] = hook
    else:
        task._pre_execute_hook = hook

"""The trigger of a delay that has ended, and whose task waits for other tasks before it takes its branch.

A task defers with it when several delays share a branch, or when the scheduler has yet to learn of a new one.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from hashlib import sha256
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.triggers.watcher import WaitVerdict

_LONGEST_PAUSE_SECONDS = 30.0


def fingerprint(states: Mapping[str, supervisor.States]) -> str:
    """Sum up which instances exist, and which of them have finished."""
    finished = {
        task_id: {index: state in supervisor.FINISHED for index, state in instances.items()}
        for task_id, instances in states.items()
    }
    return sha256(json.dumps(finished, sort_keys=True).encode()).hexdigest()


class TasksTrigger(BaseTrigger):
    """Send the task back to a worker when an instance of other tasks of its run appears or finishes.

    :param seen: The ``fingerprint`` of those tasks as the worker saw them.
    """

    def __init__(self, dag_id: str, run_id: str, task_ids: list[str], seen: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watched = dag_id, run_id, task_ids
        self.seen = seen

    def serialize(self) -> tuple[str, dict[str, Any]]:
        kwargs = dict(zip(("dag_id", "run_id", "task_ids"), self.watched, strict=True))
        return "airflow_delay_provider.triggers.task_states.TasksTrigger", {**kwargs, "seen": self.seen}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        pause = 2.0
        while fingerprint(await sync_to_async(supervisor.states_of)(*self.watched)) == self.seen:
            await asyncio.sleep(pause)
            pause = min(1.1 * pause, _LONGEST_PAUSE_SECONDS)
        yield TriggerEvent(WaitVerdict.CHANGED.value)

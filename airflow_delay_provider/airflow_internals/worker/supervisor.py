"""What tasks and triggers ask of Airflow through their supervisor, the process that has started them.

These messages are not a documented API, so they all stand here, and are tested on every supported version.
A DAG file that uses ``DelayHook`` loads this, so each function imports the messages that it sends.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from airflow.sdk.exceptions import AirflowRuntimeError

from airflow_delay_provider.ledger.store.database import batched
from airflow_delay_provider.ledger.store.model import Attempt, Delay

# Stands for the state of a task instance that no longer exists.
GONE = "gone"
FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
# The states of a task's instances, by map index.
States = Mapping[int, str | None]
# Run ids travel in a URL, and can have 250 characters each.
_RUNS_PER_REQUEST = 40


def _channel() -> Any:
    """Return the line to the supervisor, if any. A process that has not loaded the task runner has none."""
    task_runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
    return getattr(task_runner, "SUPERVISOR_COMMS", None)


def _send(message: Any) -> Any:
    return _channel().send(message)


def is_present() -> bool:
    """Tell whether this is a task or a trigger, which may not read Airflow's database."""
    return bool(_channel())


def is_inline() -> bool:
    """Tell whether this task runs under ``dag.test()``, where nothing else runs while it is deferred."""
    from airflow.sdk.execution_time.supervisor import InProcessSupervisorComms

    return isinstance(_channel(), InProcessSupervisorComms)


def _states_by_run(dag_id: str, task_id: str, run_ids: list[str]) -> dict[str, dict[int, str | None]]:
    """Return, for each run that has the task, the states of its instances by map index."""
    from airflow.sdk.execution_time.comms import GetTaskStates

    def map_index(name: str) -> int:
        # Airflow names the instances of the task `wait` as `wait_0` and `wait_1`, or just as `wait`.
        return -1 if name == task_id else int(name.rpartition("_")[2])

    answer = _send(GetTaskStates(dag_id=dag_id, task_ids=[task_id], run_ids=run_ids))
    return {
        run_id: {map_index(name): state for name, state in states.items()}
        for run_id, states in answer.task_states.items()
    }


def task_states(delays: Collection[Delay]) -> dict[int, str | None]:
    """Return the state of each delay's task instance, or ``GONE``."""
    by_task = defaultdict(list)
    for delay in delays:
        by_task[delay.dag_id, delay.task_id].append(delay)
    found = {}
    for (dag_id, task_id), of_the_task in by_task.items():
        by_run = {}
        for run_ids in batched({delay.run_id for delay in of_the_task}, _RUNS_PER_REQUEST):
            by_run.update(_states_by_run(dag_id, task_id, run_ids))
        for delay in of_the_task:
            found[delay.id] = by_run.get(delay.run_id, {}).get(delay.map_index, GONE)
    return found


def instance_states(dag_id: str, run_id: str, task_id: str) -> dict[int, str | None]:
    """Return the states of a task's instances by map index. One that is not mapped, or not yet, has -1."""
    return _states_by_run(dag_id, task_id, [run_id]).get(run_id, {})


def states_of(dag_id: str, run_id: str, task_ids: Collection[str]) -> dict[str, dict[int, str | None]]:
    # One request each, because an answer does not tell the task `wait_3` from an instance of `wait`.
    return {task_id: instance_states(dag_id, run_id, task_id) for task_id in task_ids}


def is_resuming(ti: Any) -> bool:
    """Tell whether this launch goes on with a task that has deferred."""
    return bool(ti._ti_context_from_server.next_method)


def skip_tasks(tasks: list[tuple[str, int]]) -> None:
    """Skip task instances of this run, each named by its task id and its map index."""
    from airflow.sdk.execution_time.comms import SkipDownstreamTasks

    if tasks:
        _send(SkipDownstreamTasks(tasks=list(tasks)))


def _xcom_owner(attempt: Attempt) -> dict[str, Any]:
    return {name: getattr(attempt, name) for name in ("dag_id", "task_id", "run_id", "map_index")}


def announce_followed(attempt: Attempt, task_ids: Collection[str]) -> None:
    """Have the scheduler skip all other direct downstream tasks once this one has ended."""
    from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_FOLLOWED, XCOM_SKIPMIXIN_KEY
    from airflow.sdk.execution_time.xcom import XCom

    announcement = {XCOM_SKIPMIXIN_FOLLOWED: sorted(task_ids)}
    # Past any XCom backend, because the scheduler reads its own table.
    XCom._set_xcom_in_db(XCOM_SKIPMIXIN_KEY, announcement, **_xcom_owner(attempt))


def is_announced_skipped(ti: Any, upstream_id: str) -> bool:
    """Tell whether an upstream task in the same mapped group has announced that this instance is skipped."""
    from airflow.sdk.bases.skipmixin import (
        XCOM_SKIPMIXIN_FOLLOWED,
        XCOM_SKIPMIXIN_KEY,
        XCOM_SKIPMIXIN_SKIPPED,
    )

    announced = ti.xcom_pull(task_ids=upstream_id, key=XCOM_SKIPMIXIN_KEY, map_indexes=ti.map_index) or {}
    # A task that deferred under a release before 0.3.0 has listed the skipped tasks, not the followed ones.
    is_named = ti.task_id in announced.get(XCOM_SKIPMIXIN_SKIPPED, ())
    return is_named or ti.task_id not in announced.get(XCOM_SKIPMIXIN_FOLLOWED, [ti.task_id])


def take_back_announcement(attempt: Attempt) -> None:
    """Undo ``announce_followed``."""
    from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_KEY
    from airflow.sdk.execution_time.comms import DeleteXCom

    _send(DeleteXCom(key=XCOM_SKIPMIXIN_KEY, **_xcom_owner(attempt)))


def take_back_output(attempt: Attempt, fields: Collection[str] = ()) -> None:
    """Delete the output that was pushed ahead of the deadline."""
    from airflow.sdk.execution_time.xcom import XCom

    for key in ("return_value", *fields):
        XCom.delete(key=key, **_xcom_owner(attempt))


def is_any_run_live(dag_id: str, run_ids: Collection[str]) -> bool:
    from airflow.sdk.execution_time.comms import GetDRCount

    return bool(_send(GetDRCount(dag_id=dag_id, run_ids=list(run_ids), states=["queued", "running"])).count)


def dag_exists(dag_id: str) -> bool:
    from airflow.sdk.execution_time.comms import GetDag

    try:
        _send(GetDag(dag_id=dag_id))
    except AirflowRuntimeError as error:
        if (error.error.detail or {}).get("status_code") != 404:
            raise
        return False
    return True

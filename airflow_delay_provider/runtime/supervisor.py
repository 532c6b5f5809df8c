"""What tasks and triggers ask of Airflow through their supervisor.

These messages are not a documented API, so they all stand here, and are tested on every supported version.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_FOLLOWED, XCOM_SKIPMIXIN_KEY, XCOM_SKIPMIXIN_SKIPPED
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.xcom import XCom

from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import Attempt, Delay

GONE = "gone"
FINISHED = ("success", "failed", "skipped", "upstream_failed", "removed")
# Run ids travel in a URL, and can have 250 characters each.
_RUNS_PER_REQUEST = 40


def is_present() -> bool:
    """Tell whether this is a task or a trigger, which may not read Airflow's database."""
    return bool(getattr(task_runner, "SUPERVISOR_COMMS", None))


def is_inline() -> bool:
    """Tell whether this task runs under ``dag.test()``, where nothing else runs while it is deferred."""
    from airflow.sdk.execution_time.supervisor import InProcessSupervisorComms

    return isinstance(task_runner.SUPERVISOR_COMMS, InProcessSupervisorComms)


def _send(message: Any) -> Any:
    return task_runner.SUPERVISOR_COMMS.send(message)


def task_states(delays: Collection[Delay]) -> dict[int, str | None]:
    """Return the state of each delay's task instance, or ``GONE``."""
    runs_of = defaultdict(set)
    for delay in delays:
        runs_of[delay.dag_id, delay.task_id].add(delay.run_id)
    found: dict[tuple[str, str, str], dict[str, str | None]] = {}
    for (dag_id, task_id), runs in runs_of.items():
        for run_ids in batched(runs, _RUNS_PER_REQUEST):
            answer = _send(comms.GetTaskStates(dag_id=dag_id, task_ids=[task_id], run_ids=run_ids))
            found |= {(dag_id, task_id, run_id): states for run_id, states in answer.task_states.items()}
    return {
        delay.id: found.get((delay.dag_id, delay.task_id, delay.run_id), {}).get(
            delay.task_id if delay.map_index < 0 else f"{delay.task_id}_{delay.map_index}", GONE
        )
        for delay in delays
    }


def instance_states(dag_id: str, run_id: str, task_id: str) -> dict[int, str | None]:
    """Return the states of a task's instances by map index. One that is not mapped, or not yet, has -1."""
    request = comms.GetTaskStates(dag_id=dag_id, task_ids=[task_id], run_ids=[run_id])
    states = _send(request).task_states.get(run_id, {})
    return {-1 if name == task_id else int(name.rpartition("_")[2]): state for name, state in states.items()}


def states_of(dag_id: str, run_id: str, task_ids: Collection[str]) -> dict[str, dict[int, str | None]]:
    # One request each, because an answer does not tell the task `wait_3` from an instance of `wait`.
    return {task_id: instance_states(dag_id, run_id, task_id) for task_id in task_ids}


def skip_tasks(tasks: list[tuple[str, int]]) -> None:
    if tasks:
        _send(comms.SkipDownstreamTasks(tasks=list(tasks)))


def _own(attempt: Attempt) -> dict[str, Any]:
    return {name: getattr(attempt, name) for name in ("dag_id", "task_id", "run_id", "map_index")}


def announce_followed(attempt: Attempt, task_ids: Collection[str]) -> None:
    """Have the scheduler skip all other direct downstream tasks once this one has ended."""
    # Past any XCom backend, because the scheduler reads its own table.
    XCom._set_xcom_in_db(XCOM_SKIPMIXIN_KEY, {XCOM_SKIPMIXIN_FOLLOWED: sorted(task_ids)}, **_own(attempt))


def is_announced_skipped(ti: Any, upstream_id: str) -> bool:
    """Tell whether an upstream task in the same mapped group has announced that this instance is skipped."""
    announced = ti.xcom_pull(task_ids=upstream_id, key=XCOM_SKIPMIXIN_KEY, map_indexes=ti.map_index) or {}
    # Releases before 0.3.0 named the skipped tasks.
    is_named = ti.task_id in announced.get(XCOM_SKIPMIXIN_SKIPPED, ())
    return is_named or ti.task_id not in announced.get(XCOM_SKIPMIXIN_FOLLOWED, [ti.task_id])


def take_back_announcement(attempt: Attempt) -> None:
    _send(comms.DeleteXCom(key=XCOM_SKIPMIXIN_KEY, **_own(attempt)))


def take_back_output(attempt: Attempt, fields: Collection[str] = ()) -> None:
    """Delete the output that was pushed ahead of the deadline."""
    for key in ("return_value", *fields):
        XCom.delete(key=key, **_own(attempt))


def is_any_run_live(dag_id: str, run_ids: Collection[str]) -> bool:
    return bool(
        _send(comms.GetDRCount(dag_id=dag_id, run_ids=list(run_ids), states=["queued", "running"])).count
    )


def dag_exists(dag_id: str) -> bool:
    try:
        _send(comms.GetDag(dag_id=dag_id))
    except AirflowRuntimeError as error:
        if (error.error.detail or {}).get("status_code") != 404:
            raise
        return False
    return True

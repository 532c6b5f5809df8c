"""What tasks and triggers ask of Airflow through their supervisor.

These messages are not a documented API, so they all stand here, and are tested on every supported version.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_KEY, XCOM_SKIPMIXIN_SKIPPED
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.xcom import XCom

from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import Attempt, Delay

GONE = "gone"
# Run ids travel in a URL, and can have 250 characters each.
_RUNS_PER_REQUEST = 40


def is_present() -> bool:
    """Tell whether this is a task or a trigger, which may not read Airflow's database."""
    return bool(getattr(task_runner, "SUPERVISOR_COMMS", None))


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


def map_indexes(dag_id: str, run_id: str, task_id: str) -> list[int]:
    """Return the index of each instance of a task. One that is not mapped, or not yet, has -1."""
    request = comms.GetTaskStates(dag_id=dag_id, task_ids=[task_id], run_ids=[run_id])
    names = _send(request).task_states.get(run_id, {})
    return [-1 if name == task_id else int(name.rpartition("_")[2]) for name in names]


def skip_tasks(tasks: list[tuple[str, int]]) -> None:
    _send(comms.SkipDownstreamTasks(tasks=list(tasks)))


def _own(attempt: Attempt) -> dict[str, Any]:
    return {name: getattr(attempt, name) for name in ("dag_id", "task_id", "run_id", "map_index")}


def announce_skips(attempt: Attempt, task_ids: Collection[str]) -> None:
    """Have the scheduler skip tasks once this one has ended, as after a branch."""
    # Past any XCom backend, because the scheduler reads its own table.
    XCom._set_xcom_in_db(XCOM_SKIPMIXIN_KEY, {XCOM_SKIPMIXIN_SKIPPED: sorted(task_ids)}, **_own(attempt))


def announced_skips(ti: Any, task_id: str) -> list[str]:
    """Return what an upstream task in the same mapped group has announced for this item."""
    announced = ti.xcom_pull(task_ids=task_id, key=XCOM_SKIPMIXIN_KEY, map_indexes=ti.map_index)
    return list((announced or {}).get(XCOM_SKIPMIXIN_SKIPPED, ()))


def take_back_result(attempt: Attempt, fields: Collection[str] = ()) -> None:
    """Delete the output and the skips that were pushed ahead of the deadline."""
    for key in ("return_value", *fields):
        XCom.delete(key=key, **_own(attempt))
    _send(comms.DeleteXCom(key=XCOM_SKIPMIXIN_KEY, **_own(attempt)))


def dag_exists(dag_id: str) -> bool:
    try:
        _send(comms.GetDag(dag_id=dag_id))
    except AirflowRuntimeError as error:
        if (error.error.detail or {}).get("status_code") != 404:
            raise
        return False
    return True

"""What tasks and triggers ask of Airflow through their supervisor.

These messages are not a documented API, so they all stand here, and are tested on every supported version.
"""

from collections.abc import Collection
from typing import Any

from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.xcom import XCom

from airflow_delay_provider.errors import MissingDispatcher, MissingTargetDag, RunRefused
from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import Attempt, Delay
from airflow_delay_provider.settings import DISPATCHER_DAG_ID

GONE = "gone"
# Run ids travel in a URL, and can have 250 characters each.
_RUNS_PER_REQUEST = 40


def _send(message: Any) -> Any:
    return task_runner.SUPERVISOR_COMMS.send(message)


def _http_status(error: AirflowRuntimeError) -> int | None:
    return (error.error.detail or {}).get("status_code")


def task_states(delays: Collection[Delay]) -> dict[int, str | None]:
    """Return the state of each delay's task instance, or ``GONE``. The delays are of one task of one DAG."""
    first = next(iter(delays))
    runs: dict[str, dict[str, str | None]] = {}
    for run_ids in batched({delay.run_id for delay in delays}, _RUNS_PER_REQUEST):
        request = comms.GetTaskStates(dag_id=first.dag_id, task_ids=[first.task_id], run_ids=run_ids)
        runs.update(_send(request).task_states)
    return {
        delay.id: runs.get(delay.run_id, {}).get(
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


def delete_xcom(attempt: Attempt, key: str) -> None:
    XCom.delete(
        key=key,
        dag_id=attempt.dag_id,
        task_id=attempt.task_id,
        run_id=attempt.run_id,
        map_index=attempt.map_index,
    )


def _dag_exists(dag_id: str) -> bool:
    try:
        _send(comms.GetDag(dag_id=dag_id))
    except AirflowRuntimeError as error:
        if _http_status(error) != 404:
            raise
        return False
    return True


def _missing_target(dag_id: str) -> MissingTargetDag:
    return MissingTargetDag(
        f"the DAG {dag_id!r} does not exist, or its file fails to import. Check the id and the file."
    )


def require_dispatch(target: str) -> None:
    """Refuse a delayed run that nothing could start."""
    if not _dag_exists(target):
        raise _missing_target(target)
    if not _dag_exists(DISPATCHER_DAG_ID):
        raise MissingDispatcher(
            f"the DAG {DISPATCHER_DAG_ID!r}, which starts delayed runs, does not exist. "
            "Add a DAG file that calls airflow_delay_provider.dispatcher_dag()."
        )


def count_runs(dag_id: str, **where: Any) -> int:
    return int(_send(comms.GetDRCount(dag_id=dag_id, **where)).count)


def start_run(dag_id: str, run_id: str, conf: dict[str, Any], note: str) -> None:
    """Start a run, unless it exists. After any error but our own it is unknown whether it was started."""
    try:
        _send(comms.TriggerDagRun(dag_id=dag_id, run_id=run_id, conf=conf, note=note))
    except AirflowRuntimeError as error:
        if error.error.error == ErrorType.DAGRUN_ALREADY_EXISTS:
            return
        status, answer = _http_status(error), str(error.error.detail)
        if status == 404 or (status == 400 and "'import_errors'" in answer):
            raise _missing_target(dag_id) from None
        if status in (400, 422):
            # Airflow's own words are left out: they quote the data.
            raise RunRefused(
                f"Airflow refused a run of {dag_id!r} (HTTP {status}). Check that the data fits the DAG's "
                "params and that the DAG allows operator-triggered runs, then resume the delay."
            ) from None
        raise

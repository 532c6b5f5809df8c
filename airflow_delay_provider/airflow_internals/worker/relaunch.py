"""How soon Airflow can safely launch a task again that has been put off. For the start check and the keeper.

A worker can linger for ``[workers] min_heartbeat_interval`` before it tells the scheduler that a launch has
ended. If the task is ``scheduled`` again by then, the scheduler takes the late report for that of the new
launch, and fails the task as "killed externally". Airflow spares only a task that has deferred.
"""

from datetime import timedelta

from airflow.sdk.configuration import conf

# For the scheduler's next loop, in which it reads the worker's report.
_TIME_TO_READ_THE_REPORT = timedelta(seconds=3)


def shortest_gap() -> timedelta:
    """Return the least time between the end of a launch and the date of its reschedule: 8 s by default."""
    return timedelta(seconds=conf.getint("workers", "min_heartbeat_interval")) + _TIME_TO_READ_THE_REPORT

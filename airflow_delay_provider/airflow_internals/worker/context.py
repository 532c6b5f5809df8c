"""The running task, in the ledger's terms. The operators and ``DelayHook`` ask here who is calling."""

from datetime import UTC, datetime, tzinfo
from typing import Any

import pendulum
from airflow.sdk import Context, get_current_context
from airflow.sdk.configuration import conf

from airflow_delay_provider.airflow_internals import compat
from airflow_delay_provider.ledger.store.model import Attempt


def current() -> Context | None:
    """Return the context of the running task, or ``None`` outside a task."""
    try:
        return get_current_context()
    except RuntimeError:
        return None


def is_retry(context: Context) -> bool:
    """Tell whether a try has come before this one since the task was made or last cleared."""
    ti: Any = context["ti"]
    # A clear sets max_tries to the tries so far plus the task's retries, which gives away the first try.
    return bool(ti.try_number > max(1, ti.max_tries - (ti.task.retries or 0) + 1))


def _triggered_at(context: Context) -> datetime:
    """Estimate when the run was triggered, or the task last cleared. Airflow tells a task neither.

    An estimate that is too early lets a cancel reach too far, which is safer than missing one.
    """
    ti: Any = context["ti"]
    run: Any = context["dag_run"]
    # A task instance's id is a UUIDv7, which begins with the time at which it was made, in milliseconds.
    # Airflow makes it with the run, and again at each clear and each retry.
    made_at = datetime.fromtimestamp((ti.id.int >> 80) / 1000, UTC)
    # But the passes of a loop and the further items of a mapped task are made while the run is under way.
    is_made_on_the_way = "loop" in context or (ti.try_number == 1 and (ti.map_index or 0) > 0)
    if run.clear_number and not is_retry(context) and not is_made_on_the_way:
        return made_at
    started_at: datetime = run.start_date or made_at
    # The run_after of a backfill or a catch-up lies far back, in the interval that they make up for.
    if run.run_type == "backfill" or (run.run_type == "scheduled" and context["dag"].catchup):
        return min(made_at, started_at)
    return min(made_at, started_at, run.run_after)


def _team_name(run: Any) -> str | None:
    return run.team_name if compat.TASKS_KNOW_THEIR_TEAM else None


def attempt_of(context: Context) -> Attempt:
    ti: Any = context["ti"]
    run: Any = context["dag_run"]
    return Attempt(
        dag_id=ti.dag_id,
        run_id=ti.run_id,
        task_id=ti.task_id,
        map_index=-1 if ti.map_index is None else ti.map_index,
        ti_id=str(ti.id),
        try_number=ti.try_number,
        max_tries=ti.max_tries,
        run_after=run.run_after.astimezone(UTC),
        run_started_at=run.start_date,
        clear_number=run.clear_number or 0,
        triggered_at=_triggered_at(context),
        team=_team_name(run),
        loop_pass=f"{ti.region_index}.{ti.region_id.hex[-8:]}" if "loop" in context else "",
    )


def team_of(context: Context) -> str | None:
    """Return the task's team, which is empty if its DAG has none, or ``None`` where there are no teams."""
    team = _team_name(context["dag_run"])
    return team or ("" if conf.getboolean("core", "multi_team", fallback=False) else None)


def zone_of(dag: Any) -> tzinfo:
    """Return the DAG's time zone. A timetable's own zone never shows in ``dag.timezone``."""
    # AssetOrTimeSchedule wraps one timetable, and MultipleCronTriggerTimetable several with the same zone.
    timetable = getattr(dag.timetable, "timetable", dag.timetable)
    timetable = getattr(timetable, "timetables", [timetable])[0]
    # The SDK's timetables have `timezone`, and those of `airflow.timetables` have `_timezone`.
    zone = getattr(timetable, "timezone", None) or getattr(timetable, "_timezone", "UTC")
    if str(zone).upper() == "UTC":
        zone = dag.timezone
    return zone if isinstance(zone, tzinfo) else pendulum.timezone(zone)

"""Giving waiting delays to Airflow, so that the provider can be removed. ``cli.hand_over`` calls this.

The task of a pause gets Airflow's stock trigger, and a delayed run becomes a run that is queued for later.
Each goes at its forecast, ``fires_at``, since nothing will apply holds, windows and throttles afterwards.
"""

import math
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from itertools import count
from typing import NamedTuple

from sqlalchemy.exc import IntegrityError
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from airflow_delay_provider.airflow_internals.metadata import airflow_db, dag_runs, pause_tasks, stock_sensors
from airflow_delay_provider.errors import InvalidData, MissingTargetDag, RunRefused
from airflow_delay_provider.ledger.lifecycle import handing_over
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay, Status, iso
from airflow_delay_provider.service import targets, views
from airflow_delay_provider.values import check_stored

_UNDER_WAY = "It is under way, or has just changed. Run the command again in a minute."


class _MustStay(Exception):
    """Airflow cannot do what this delay would. The message says what the person can do."""


class _Forecast(NamedTuple):
    scheduled_at: datetime
    fires_at: datetime | None


def hand_over(
    ledger: Ledger, delays: queries.Selection, actor: str, *, dry_run: bool
) -> Iterator[tuple[Delay, str | None]]:
    """Hand each waiting delay over, and yield it with the reason why it had to stay, if it did."""
    # All are read first, because a delay that leaves a throttle's queue moves up those behind it.
    forecasts = {
        view["id"]: _Forecast(view["scheduled_at"], view["fires_at"])
        for view in views.of_delays(ledger, delays)
        if view["status"] == Status.WAITING
    }
    # The earliest deadline comes first, and a triggerer that is full takes the oldest triggers first.
    for delay_id, forecast in forecasts.items():
        row = queries.get(ledger, delay_id)
        try:
            _hand_over_one(ledger, row, forecast, actor, dry_run)
        except (_MustStay, InvalidData, MissingTargetDag, RunRefused) as error:
            yield row, str(error)
        else:
            yield row, None


def _hand_over_one(ledger: Ledger, row: Delay, forecast: _Forecast, actor: str, dry_run: bool) -> None:
    is_as_forecast = row.is_waiting and row.scheduled_at == forecast.scheduled_at
    if not is_as_forecast or row.lease_until or (row.is_pause and row.unseen_since):
        raise _MustStay(_UNDER_WAY)
    if (fires_at := forecast.fires_at) is None:
        raise _MustStay("It will expire before it can go. Cancel it, or resume it.")
    give = _plan_for_pause(row, fires_at) if row.is_pause else _plan_for_run(ledger, row, fires_at)
    what = "ends its task" if row.is_pause else f"starts the run {row.target_run_id}"
    reason = f"It was handed over to Airflow, which {what} at {iso(fires_at)}."
    if not dry_run and not handing_over.hand_over(ledger, row, give, ledger.now(), actor, reason):
        raise _MustStay(_UNDER_WAY)


def _plan_for_pause(row: Delay, fires_at: datetime) -> Callable[[], bool]:
    """Check that a stock trigger can end the pause, and return the write that hands it over."""
    if (deferral := pause_tasks.deferrals([row]).get(row.ti_id)) is None:
        raise _MustStay(_UNDER_WAY)
    if deferral.pinned_version_id:
        if stock_sensors.is_a_delay(deferral.pinned_version_id, row.task_id):
            raise _MustStay("Its run keeps to a version of the DAG that imports the provider. Let it end.")
    elif _needs_the_operator(row, deferral) and _dag_still_has_the_delay(row):
        raise _MustStay(
            "It needs its operator to end. Replace it by a sensor in its DAG, and run the command again."
        )
    return partial(stock_sensors.give_stock_trigger, deferral.trigger_id, fires_at)


def _needs_the_operator(row: Delay, deferral: pause_tasks.Deferral) -> bool:
    """A task that has written its output and its skips ahead has named the DAG's version in its trigger."""
    return bool(row.on_signal or not deferral.kwargs.get("dag_version_id"))


def _dag_still_has_the_delay(row: Delay) -> bool:
    dag = airflow_db.dags([row.dag_id]).get(row.dag_id)
    return dag is not None and stock_sensors.is_a_delay(dag.version_id, row.task_id)


def _plan_for_run(ledger: Ledger, row: Delay, fires_at: datetime) -> Callable[[], bool]:
    """Check that the target takes the run, and return the write that queues it."""
    assert row.target_dag_id
    if (target := dag_runs.find_target(row.target_dag_id)) is None:
        raise targets.missing(row.target_dag_id)
    data = queries.data_of(ledger, [row.id])[row.id]
    check_stored(data)
    conf = queries.output_of(ledger, row, data)
    dag_runs.check(target, conf, is_manual=not row.owner)
    # A DAG's logical dates are unique, and a thousand reminders can be due at 09:00. Each is put off by as
    # many microseconds as its id says, and by one more for each time that this date is taken too.
    microseconds = count(row.id)

    @retry(retry=retry_if_exception_type(IntegrityError), stop=stop_after_attempt(10), reraise=True)
    def queue_run() -> bool:
        # The run has the id that the keeper would give it, so a command that was cut short makes no second.
        if not dag_runs.started([row]):
            run_after = fires_at + timedelta(microseconds=next(microseconds))
            dag_runs.start(target, row, conf, keep_lease=lambda: math.inf, run_after=run_after)
        return True

    return queue_run

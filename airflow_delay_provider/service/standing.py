"""How delays stand: all that ``views`` and ``what_next`` need to know beyond a delay's own row.

It is read for a batch of delays at a time, from the ledger and from Airflow's database.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.conditions.blocked_targets import Obstacle
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.lifecycle import starts
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Delay, Status
from airflow_delay_provider.service import endings
from airflow_delay_provider.service.forecast.reading import Forecast, Prospect
from airflow_delay_provider.service.statuses import Situation


class Standing(NamedTuple):
    """How one delay stands.

    :param derived: Which of ``statuses.DERIVED`` it is, in that order.
    :param cover: Of the holds that match it, the one that ends last. It may end before the deadline.
    :param hold: That hold, if the delay is held.
    :param remaining: How much of its own time it has left, while it waits.
    :param is_due: Whether it waits past its deadline, and is not held.
    :param paused_dag_id: The DAG of its work, if that is paused and the work may still come.
    :param cause_of_expiry: What it was waiting for, if it has expired.
    """

    derived: Sequence[str]
    prospect: Prospect
    cover: Hold | None
    hold: Hold | None
    remaining: timedelta | None
    is_due: bool
    obstacle: Obstacle | None
    paused_dag_id: str | None
    cause_of_expiry: str | None
    merged_into_id: int | None
    work_state: str | None


class Standings:
    """Reads standings for one request. What all delays share, such as the holds, is read once.

    :param with_work: Whether to ask Airflow for the state of the work after fired delays.
    """

    def __init__(self, ledger: Ledger, *, with_work: bool) -> None:
        self._ledger, self._with_work = ledger, with_work
        self._situation = Situation(ledger)
        self._forecast = Forecast(self._situation)
        self._holds = CoverageIndex(self._situation.holds)

    def of(self, rows: Sequence[Delay]) -> list[Standing]:
        derived, prospects = self._situation.derived_of(rows), self._forecast.of(rows)
        expired, merged = endings.expired(self._ledger, rows), endings.merged_into(self._ledger, rows)
        work_states = self._work_states(rows) if self._with_work else {}
        standings = []
        for row in rows:
            cover = holds.holding(row, self._holds)
            hold = cover if "held" in derived[row.id] else None
            is_due = row.is_waiting and not hold and row.scheduled_at <= self._situation.now
            dag_of_work = row.target_dag_id or row.dag_id
            standing = Standing(
                derived=derived[row.id],
                prospect=prospects[row.id],
                cover=cover,
                hold=hold,
                remaining=self._situation.stops.remaining(row, self._situation.now),
                is_due=is_due,
                obstacle=self._situation.obstacles.get(row.target_dag_id or "") if is_due else None,
                paused_dag_id=dag_of_work if row.actions and dag_of_work in self._paused_dags else None,
                cause_of_expiry=expired.get(row.id),
                merged_into_id=merged.get(row.id),
                work_state=work_states.get(row.id),
            )
            standings.append(standing)
        return standings

    @cached_property
    def _paused_dags(self) -> set[str]:
        # A task loads this module too, and has no use for Airflow's tables.
        from airflow_delay_provider.airflow_internals.metadata import airflow_db

        # The delays are still shown while Airflow's database is down, which the health checks report.
        with suppress(sa.exc.SQLAlchemyError):
            return airflow_db.paused()
        return set()

    def _work_states(self, rows: Sequence[Delay]) -> dict[int, str]:
        from airflow_delay_provider.airflow_internals.metadata import work_states

        fired = [row for row in rows if row.status == Status.EXECUTED]
        with suppress(sa.exc.SQLAlchemyError):
            return work_states.of(fired, starts.output_finder(self._ledger)) if fired else {}
        return {}

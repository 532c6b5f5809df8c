"""Why the due runs of a target DAG cannot start.

The keeper records this once for the target, however many delayed runs wait for it. The lists, the checks and
the monitor read it, to say why those are late.
"""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.store.database import Source, Transaction, transactional
from airflow_delay_provider.ledger.store.schema import obstacles


class Cause(StrEnum):
    # The target is paused or draining.
    PAUSED = "paused"
    # It has [delay] max_queued_runs runs queued.
    FULL = "full"
    # The target is missing or cannot take the run. Its runs fail after a day of this.
    BROKEN = "broken"
    # Airflow fails to create the run, in its database or in its code. No run ever fails of this.
    OUTAGE = "outage"


class Obstacle(NamedTuple):
    cause: str
    reason: str
    since: datetime


def current(source: Source) -> dict[str, Obstacle]:
    """Return the obstacles by the ids of their targets."""
    columns = obstacles.c.target_dag_id, obstacles.c.cause, obstacles.c.reason, obstacles.c.since
    found = source.read(sa.select(*columns).where(obstacles.c.cause.is_not(None)))
    return {target: Obstacle(*rest) for target, *rest in found}


@transactional
def note(tx: Transaction, target: str, cause: Cause | None, reason: str | None, now: datetime) -> None:
    """Record a target's obstacle, or with no ``cause`` that it has none.

    ``since`` stays as it is while only the wording of the reason changes.
    """
    is_own = obstacles.c.target_dag_id == target
    values = {"cause": cause and cause.value, "reason": reason, "since": now}
    found = tx.read(sa.select(obstacles.c.cause, obstacles.c.since).where(is_own).with_for_update())
    if not found:
        tx.insert(obstacles, {"target_dag_id": target, **values})
        return
    if found[0].cause == cause:
        values["since"] = found[0].since
    tx.execute(obstacles.update().where(is_own).values(values))

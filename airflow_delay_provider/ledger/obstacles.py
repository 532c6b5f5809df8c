"""Why the due runs of a target cannot start, said once for the target."""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.database import Source, Transaction, transactional
from airflow_delay_provider.ledger.schema import obstacles


class Cause(StrEnum):
    PAUSED = "paused"
    FULL = "full"
    # The target is missing or cannot take the run. Its runs fail after a day of this.
    BROKEN = "broken"
    # Airflow's own database fails, which is never final.
    OUTAGE = "outage"


class Obstacle(NamedTuple):
    cause: str
    reason: str
    since: datetime


def current(source: Source) -> dict[str, Obstacle]:
    columns = obstacles.c.target_dag_id, obstacles.c.cause, obstacles.c.reason, obstacles.c.since
    found = source.read(sa.select(*columns).where(obstacles.c.cause.is_not(None)))
    return {target: Obstacle(*rest) for target, *rest in found}


@transactional
def note(tx: Transaction, target: str, cause: Cause | None, reason: str | None, now: datetime) -> None:
    """Record a target's obstacle, or with no ``cause`` that it has none. ``since`` follows the cause."""
    own = obstacles.c.target_dag_id == target
    values = {"cause": cause and cause.value, "reason": reason, "since": now}
    for known, since in tx.read(sa.select(obstacles.c.cause, obstacles.c.since).where(own).with_for_update()):
        tx.execute(
            obstacles.update().where(own).values(values | ({"since": since} if known == cause else {}))
        )
        return
    tx.insert(obstacles, {"target_dag_id": target, **values})

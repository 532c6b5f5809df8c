"""Which of the keeper's jobs are failing, and why. The active keeper writes this, and the checks read it.

Each fault is a named row of the table of locks: the job is in its name, and the cause is its ``holder``.
"""

from collections.abc import Mapping

import sqlalchemy as sa

from airflow_delay_provider.ledger.store.database import Ledger, Transaction, transactional
from airflow_delay_provider.ledger.store.schema import locks

_PREFIX = "keeper fault/"
_IS_FAULT = locks.c.name.startswith(_PREFIX)
# The length of the column `holder`.
_LONGEST_CAUSE = 300


@transactional
def replace(tx: Transaction, causes: Mapping[str, str]) -> None:
    """Replace all recorded faults with these. ``causes`` maps the name of each failing job to its cause."""
    # By id, because a delete by name would wait for the rows that requests have locked.
    if old_ids := [row.id for row in tx.read(sa.select(locks.c.id).where(_IS_FAULT))]:
        tx.execute(locks.delete().where(locks.c.id.in_(old_ids)))
    for job, cause in causes.items():
        tx.insert(locks, {"name": _PREFIX + job, "holder": cause[:_LONGEST_CAUSE]})


def current(ledger: Ledger) -> dict[str, str]:
    rows = ledger.read(sa.select(locks.c.name, locks.c.holder).where(_IS_FAULT).order_by(locks.c.name))
    return {name.removeprefix(_PREFIX): cause for name, cause in rows}

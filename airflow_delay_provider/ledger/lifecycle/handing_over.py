"""Closing the row of a delay that Airflow takes over, for ``airflow delays hand-over``."""

from collections.abc import Callable
from datetime import datetime

from airflow_delay_provider.ledger.store.database import Transaction, transactional
from airflow_delay_provider.ledger.store.model import Delay, Status


@transactional
def hand_over(
    tx: Transaction, row: Delay, give_to_airflow: Callable[[], bool], now: datetime, actor: str, reason: str
) -> bool:
    """Close a waiting row if Airflow takes its wait, and tell whether it did.

    The row stays locked meanwhile, so that it cannot fire or be steered between the two writes. It ends as
    that of a task which a person marks as succeeded: cancelled, never fired, and so no bar to the next tasks.

    :param row: The row as the caller has judged it. If it has changed since, it stays.
    :param give_to_airflow: Writes to Airflow's database. It must do no harm when it is called again.
    """
    if tx.lock([row.id]) != [row] or not give_to_airflow():
        return False
    values = {"error_message": reason, "unseen_since": None, "set_aside_by": 0}
    closed = tx.close([row], Status.CANCELLED, now, **values)
    tx.record("cancelled", closed, actor, now, reason, before=[row])
    return True

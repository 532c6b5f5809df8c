"""Is this try a retry, which goes on with what the last one did, or a clear, which starts again?

``arming`` and ``receipts`` ask, because Airflow does not say. A clear raises the run's ``clear_number`` and
usually the task's ``max_tries``. But ``clear_number`` and the run's start also change when another task of
the run is cleared, so some tries could be either.
"""

from enum import Enum, auto

from airflow_delay_provider.ledger.store.model import Attempt
from airflow_delay_provider.ledger.store.options import Owner


class Try(Enum):
    # The very try that is on record, as when it comes back from a deferral.
    OWNER = auto()
    RETRY = auto()
    # The task was cleared, or its run was deleted and made again under the same id.
    CLEAR = auto()
    # It looks like a retry, but something in the run was cleared since the try on record.
    UNSURE = auto()
    # A try that a later one has replaced, and that is still running somewhere.
    SUPERSEDED = auto()


def classify(attempt: Attempt, owner: Owner, has_ended: bool = False) -> Try:
    """Say how ``attempt`` relates to ``owner``, the try on record.

    :param has_ended: Whether the owner's task is known to have ended, after which no retry can come.
    """
    if attempt.ti_id == owner.ti_id:
        return Try.OWNER
    if attempt.run_started_at and owner.run_started_at and attempt.run_started_at < owner.run_started_at:
        return Try.SUPERSEDED
    if attempt.run_after != owner.run_after:
        return Try.CLEAR
    is_same_start = attempt.run_started_at == owner.run_started_at
    if is_same_start and attempt.try_number < owner.try_number:
        return Try.SUPERSEDED
    # A retry has a higher number, keeps max_tries, and never follows the task's end.
    if attempt.try_number <= owner.try_number or attempt.max_tries != owner.max_tries or has_ended:
        return Try.CLEAR
    return Try.RETRY if is_same_start and attempt.clear_number == owner.clear_number else Try.UNSURE

"""What the jobs "park runs" and "shelve triggers" share: their switch, and their pace.

Those two write *hints* to Airflow's tables. A hint saves the scheduler or the triggerer work, and no promise
depends on it.
"""

import logging
from typing import Protocol

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.hints import scheduler

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 5.0
# Airflow has no index by which to find a changed task, so each round has the database read all that wait.
_WAITING_READ_A_SECOND = 2000


class HintJob(Protocol):
    def work(self) -> float:
        """Do one round, and return the seconds until the next."""

    def undo(self) -> None:
        """Take back the hints that any keeper has written."""


def pause_after(spent: float, waiting: int, *, is_hurried: bool) -> float:
    """Return the seconds until a job's next round.

    A job keeps to a hundredth of a core, and the more there are waiting, the less often it reads them. While
    it is hurried, as when a run is queued for a slot, it may take a fifth of a core.

    :param spent: How many seconds this round has taken.
    :param waiting: How many runs or triggers the job looks after.
    """
    pause = 5 * spent if is_hurried else max(150 * spent, waiting / _WAITING_READ_A_SECOND)
    return min(max(pause, _SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)


class HintSwitch:
    """Runs a job while the hints are on. With them off, it takes back what an earlier keeper has written."""

    def __init__(self, job: HintJob) -> None:
        self._job = job
        self._fits_airflow = False

    def work(self) -> float:
        if not self._fits_airflow:
            if unexpected := scheduler.what_is_unexpected():
                log.warning(
                    "The keeper gives no hints, because Airflow's tables are not as expected: %s", unexpected
                )
                return 3600
            self._fits_airflow = True
        if settings.scheduler_hints():
            return self._job.work()
        self._job.undo()
        return 60

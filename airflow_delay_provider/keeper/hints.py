"""What the jobs "park runs" and "shelve triggers" share: their switch, and their pace.

Those two write *hints* to Airflow's tables. A hint saves the scheduler or the triggerer work, and no promise
depends on it.
"""

import logging
import time
from typing import Protocol

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.hints import scheduler

log = logging.getLogger(__name__)

_SHORTEST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 5.0


class HintJob(Protocol):
    def work(self) -> float:
        """Do one round, and return the seconds until the next."""

    def undo(self) -> None:
        """Take back the hints that any keeper has written."""


def pause_after(began: float, is_hurried: bool) -> float:
    """Return a pause that keeps a job under a hundredth of a core, or under a fifth while it is hurried."""
    pause = (time.monotonic() - began) * (5 if is_hurried else 150)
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

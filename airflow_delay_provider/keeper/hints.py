"""What the jobs that write hints share: the switch, and their pace."""

import logging
import time
from typing import Protocol

from airflow_delay_provider import settings
from airflow_delay_provider.runtime import scheduler

log = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 5.0


class Hint(Protocol):
    def work(self) -> float: ...

    def undo(self) -> None: ...


def pause_after(began: float, is_hurried: bool) -> float:
    """Return a pause that keeps a job under a hundredth of a core, or under a fifth while it is hurried."""
    return min(max((time.monotonic() - began) * (5 if is_hurried else 150), 0.5), LONGEST_PAUSE_SECONDS)


class HintSwitch:
    """Runs a job while the hints are on. With them off, it takes back what an earlier keeper has written."""

    def __init__(self, hint: Hint) -> None:
        self._hint = hint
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
            return self._hint.work()
        self._hint.undo()
        return 60

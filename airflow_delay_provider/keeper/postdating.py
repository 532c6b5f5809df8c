"""Keeping the triggers of delays from ``airflow db clean``, which would delete their tasks with them."""

import time

from airflow_delay_provider.runtime import cleanup


def postdate_triggers() -> float:
    began = time.monotonic()
    ageing = cleanup.ageing_triggers()
    # The search reads every trigger, so the more there are, the less often it runs.
    pause = min(max(2.0, 500 * (time.monotonic() - began)), 30.0)
    cleanup.postdate(ageing)
    return pause

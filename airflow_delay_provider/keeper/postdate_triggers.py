"""The keeper's job "postdate triggers": keeping the triggers of delays from ``airflow db clean``.

That command deletes a trigger by its age alone, and the trigger's task instance with it. So a delay of 120
days would be lost to a clean-up that keeps 90. The keeper gives each such trigger a date after any cut-off.
"""

import time

from airflow_delay_provider.airflow_internals.metadata import clean_up


def postdate_triggers() -> float:
    began = time.monotonic()
    ageing = clean_up.ageing_triggers()
    # The search reads every trigger, so the more there are, the less often it runs.
    pause = min(max(2.0, 500 * (time.monotonic() - began)), 30.0)
    clean_up.postdate(ageing)
    return pause

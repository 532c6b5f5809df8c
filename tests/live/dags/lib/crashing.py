"""Faults at the exact steps that a kill from outside would seldom hit."""

import os
import signal
import time
from pathlib import Path

from airflow.sdk.exceptions import AirflowFailException

from airflow_delay_provider import DelayOperator
from airflow_delay_provider.triggers.delay import DelayTrigger


def die_once(name):
    marker = Path(os.environ["RECORDS"]).with_name(f"died-{name}")
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


class DiesBeforeEvent(DelayTrigger):
    def serialize(self):
        return f"crashing.{type(self).__name__}", super().serialize()[1]

    async def run(self):
        async for event in super().run():
            die_once(self.ti_id)
            yield event


class CannotBeLoaded(DelayTrigger):
    def serialize(self):
        return "crashing.Missing", super().serialize()[1]


class FaultyDelay(DelayOperator):
    """Suffers the fault that the run's conf names."""

    def execute(self, context):
        self.fault = context["dag_run"].conf.get("fault")
        self.run_id = context["run_id"]
        return super().execute(context)

    def resume_execution(self, next_method, next_kwargs, context):
        fault = context["dag_run"].conf.get("fault")
        if fault == "hangs on resuming" and context["ti"].try_number == 1:
            time.sleep(600)
        if fault == "fails on resuming":
            raise AirflowFailException("A fault.")
        self.fault = fault if fault == "unloadable trigger" else None
        return super().resume_execution(next_method, next_kwargs, context)

    def defer(self, *, trigger, timeout, **kwargs):
        if self.fault == "dies before deferring":
            die_once(self.run_id)
        elif self.fault == "dies before event":
            trigger = DiesBeforeEvent(**trigger.serialize()[1])
        elif self.fault == "unloadable trigger" and isinstance(trigger, DelayTrigger):
            trigger = CannotBeLoaded(**trigger.serialize()[1])
        elif self.fault == "early watchdog":
            timeout = 1
        elif self.fault == "late watchdog":
            timeout = 15
        elif self.fault == "no watchdog":
            timeout = None
        super().defer(trigger=trigger, timeout=timeout, **kwargs)

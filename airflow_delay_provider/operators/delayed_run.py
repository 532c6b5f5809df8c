"""``DelayedRunOperator``."""

from collections.abc import Sequence
from typing import Any

from airflow.sdk import Context, XComArg

from airflow_delay_provider.operators.base import BaseDelayOperator, is_literal
from airflow_delay_provider.values import parse_dag_id


class DelayedRunOperator(BaseDelayOperator):
    """Succeed at once, and have a run of another DAG start at the deadline.

    Its ``conf``, and this task's return value, is ``data`` plus ``delayInfo``.
    The other arguments are those of ``BaseDelayOperator``.

    :param trigger_dag_id: The DAG to run.
    """

    template_fields: Sequence[str] = (*BaseDelayOperator.template_fields, "trigger_dag_id")

    def __init__(self, *, trigger_dag_id: str | XComArg, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.trigger_dag_id = trigger_dag_id
        if self.is_being_parsed and is_literal(trigger_dag_id):
            parse_dag_id(trigger_dag_id)

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_delay_provider.service.arming import arm, describe_deadline, retrying_only_outages

        with retrying_only_outages():
            delay, data = arm(self, context, target_dag_id=parse_dag_id(self.trigger_dag_id))
        if delay.is_waiting:
            self.log.info(
                "Delay %d starts a run of %s %s.", delay.id, delay.target_dag_id, describe_deadline(delay)
            )
        else:
            self.log.info("Delay %d has already ended as %s.", delay.id, delay.status)
        context["ti"].xcom_push("delay", delay.waiting_output(data))
        return delay.output(data)

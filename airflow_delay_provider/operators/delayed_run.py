"""``DelayedRunOperator``, which arms a run of another DAG and succeeds. The keeper starts that run later."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from airflow.sdk import Context, XComArg

from airflow_delay_provider.operators.base import BaseDelayOperator, is_literal
from airflow_delay_provider.values import parse_dag_id

if TYPE_CHECKING:
    from airflow_delay_provider.operators.base import DelayArguments


class DelayedRunOperator(BaseDelayOperator):
    """Succeed at once, and have a run of another DAG start at the deadline.

    Its ``conf``, and this task's return value, is ``data`` plus ``delayInfo``.
    The other arguments are those of ``BaseDelayOperator``.

    :param trigger_dag_id: The DAG to run.
    """

    template_fields: Sequence[str] = (*BaseDelayOperator.template_fields, "trigger_dag_id")

    def __init__(self, *, trigger_dag_id: str | XComArg, **kwargs: "Unpack[DelayArguments]") -> None:
        super().__init__(**kwargs)
        self.trigger_dag_id = trigger_dag_id
        if not self.is_mapped_instance and is_literal(trigger_dag_id):
            parse_dag_id(trigger_dag_id)

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_delay_provider.operators.on_worker import launch

        with launch.retrying_only_outages():
            delay, data, now = launch.arm(
                self, context, lambda: {"target_dag_id": parse_dag_id(self.trigger_dag_id)}
            )
        if delay.is_waiting:
            when = launch.describe_deadline(delay, now)
            self.log.info("Delay %d starts a run of %s %s.", delay.id, delay.target_dag_id, when)
        else:
            self.log.info("Delay %d has already ended as %s.", delay.id, delay.status)
        context["ti"].xcom_push("delay", delay.waiting_output(data))
        launch.push_fields(self, context, output := delay.output(data))
        return output

"""From an operator's rendered arguments to its row."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from airflow_delay_provider import settings
from airflow_delay_provider.errors import DelayError, LedgerUnavailable
from airflow_delay_provider.ledger import arming, queries, steering
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, iso, utcnow
from airflow_delay_provider.operators.base import BaseDelayOperator, read_key, time_rules
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.context import attempt_of
from airflow_delay_provider.timing.amounts import describe
from airflow_delay_provider.timing.deadline import Deadline, plan
from airflow_delay_provider.values import encode_data, parse_client_id


class FinalDelayError(DelayError, AirflowFailException):
    """A coded error in the form that Airflow does not retry."""

    def __init__(self, error: DelayError) -> None:
        super().__init__(error.detail)
        self.code = error.code


@contextmanager
def retrying_only_outages() -> Iterator[None]:
    try:
        yield
    except LedgerUnavailable:
        raise
    except DelayError as error:
        raise FinalDelayError(error) from None


def describe_deadline(delay: Delay) -> str:
    left = (delay.scheduled_at - utcnow()).total_seconds()
    span = f"in {describe(timedelta(seconds=round(left)))}" if left >= 1 else "right away"
    return f"at {iso(delay.scheduled_at)}, {span}"


def _plan(operator: BaseDelayOperator, attempt: Attempt, now: datetime) -> Deadline:
    rules = time_rules(vars(operator))
    is_retry = attempt.try_number > max(1, attempt.max_tries - (operator.retries or 0) + 1)
    if is_retry and rules.until is not None:
        # The first try found it ahead, or there would be no retry.
        rules = replace(rules, if_past="continue")
    seed = f"{attempt.workflow_id}/{attempt.node_id}"
    return plan(rules, now=now, zone=operator.dag.timezone, seed=seed)


def arm(
    operator: BaseDelayOperator, context: Context, *, next_module: str = "", target_dag_id: str | None = None
) -> tuple[Delay, str]:
    """Return the task's delay and its stored data: what an earlier try armed, or else a new one."""
    attempt, now = attempt_of(context), utcnow()
    delay = arming.adopt(open_ledger(), attempt, now) if attempt.try_number > 1 else None
    data = None
    if delay is None:
        deadline = _plan(operator, attempt, now)
        request = Request(
            delay_node_id=attempt.node_id,
            created_at=now,
            scheduled_at=deadline.at,
            delay_amount=deadline.amount,
            delay_unit=deadline.unit,
            continuation_data=encode_data(operator.data),
            client_id=parse_client_id(
                settings.client_id() if operator.client_id is None else operator.client_id
            ),
            key=read_key(operator.key, operator.debounce),
            next_module=next_module,
            time_window=deadline.window,
            target_dag_id=target_dag_id,
        )
        if target_dag_id:
            supervisor.require_dispatch(target_dag_id)
        why = "; ".join(deadline.notes) or None
        delay = arming.arm(open_ledger(), attempt, request, why)
        if delay.created_at == now:
            data = request.continuation_data
            if why:
                operator.log.info("The deadline moved: %s.", why)
    if operator.debounce and delay.key and delay.is_waiting:
        cancelled = {row.id: row for row in steering.debounce(open_ledger(), delay, utcnow())}
        delay = cancelled.get(delay.id, delay)
    return delay, data or queries.data_of(open_ledger(), [delay.id])[delay.id]

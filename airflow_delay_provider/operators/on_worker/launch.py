"""What both operators do on a worker: arm the row, and let Airflow retry only what a retry can mend.

They import this module only as they run, so that DAG files do not load the ledger.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException
from jinja2 import TemplateError

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.worker.context import attempt_of, is_retry, zone_of
from airflow_delay_provider.airflow_internals.worker.operator import keys_read_downstream
from airflow_delay_provider.errors import (
    DelayError,
    InvalidArgument,
    LedgerUnavailable,
    MissingTable,
    StatementRefused,
)
from airflow_delay_provider.ledger.store.model import Delay, iso
from airflow_delay_provider.operators.base import BaseDelayOperator, read_key, read_wait
from airflow_delay_provider.service import operator_arming
from airflow_delay_provider.timing.amounts import describe


class FinalDelayError(DelayError, AirflowFailException):
    """A coded error in the form that Airflow does not retry."""

    def __init__(self, error: DelayError) -> None:
        super().__init__(error.detail)
        self.code = error.code


@contextmanager
def retrying_only_outages() -> Iterator[None]:
    """Make every coded error final, except those of a ledger that may be back by the next try."""
    try:
        yield
    # A missing table or a refused statement may pass too, because an upgrade may be migrating the ledger.
    except (LedgerUnavailable, MissingTable, StatementRefused):
        raise
    except DelayError as error:
        raise FinalDelayError(error) from None


def describe_deadline(delay: Delay, now: datetime) -> str:
    """Return words for the task's log, such as "at 2031-03-04T09:00:00.000Z, in 2 days"."""
    left = (delay.scheduled_at - now).total_seconds()
    span = f"in {describe(timedelta(seconds=round(left)))}" if left >= 1 else "right away"
    return f"at {iso(delay.scheduled_at)}, {span}"


def arm(
    operator: BaseDelayOperator, context: Context, own_terms: Callable[[], dict[str, Any]]
) -> operator_arming.Armed:
    """Return the task's delay. Its arguments are read only if no earlier try has armed it.

    :param own_terms: Returns the fields of ``Terms`` that only this kind of operator has.
    """

    def terms() -> operator_arming.Terms:
        # `LenientRendering` has kept this error back, because only a task that arms needs its arguments.
        if isinstance(error := operator.rendering_error, TemplateError):
            raise InvalidArgument(f"a template cannot be rendered: {error}. Mend it.")
        if error:
            raise error
        rules, wanted = read_wait(vars(operator))
        zone, key = zone_of(operator.dag), read_key(vars(operator), wanted)
        return operator_arming.Terms(
            rules, zone, operator.data, operator.client_id, key, wanted, **own_terms()
        )

    return operator_arming.arm(open_ledger(), attempt_of(context), terms, is_retry=is_retry(context))


def pushed_fields(operator: BaseDelayOperator) -> set[str]:
    """Return the fields of the output that have to be XComs of their own.

    Our ``wait.output["email"]`` reads the field out of the whole output. But the ``output`` of a mapped task
    is Airflow's own object, which looks for an XCom named ``email``.
    """
    return keys_read_downstream(operator) - {"delay"} if operator.is_mapped_instance else set()


def push_fields(operator: BaseDelayOperator, context: Context, output: dict[str, Any]) -> None:
    for key in pushed_fields(operator) & output.keys():
        context["ti"].xcom_push(key, output[key])

"""What the REST API takes. The hook checks the values, so they may be written as anywhere else."""

from dataclasses import replace
from datetime import datetime, tzinfo
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictFloat, StrictInt

from airflow_delay_provider.errors import InvalidArgument, InvalidWindow
from airflow_delay_provider.hooks.delay import read_filter, read_moment
from airflow_delay_provider.ledger.model import Status
from airflow_delay_provider.ledger.queries import SORT_COLUMNS, Filter
from airflow_delay_provider.service.lateness import overdue_before
from airflow_delay_provider.timing.moments import parse_moment
from airflow_delay_provider.timing.zones import parse_zone
from airflow_delay_provider.values import MAX_KEY_LENGTH, MAX_REASON_LENGTH
from airflow_delay_provider.web.chart import Span

MAX_PAGE_SIZE = 500
MAX_OFFSET = 1_000_000

_ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower())
_AirflowId = Annotated[str, Field(max_length=250, pattern=r"^[^\x00]+$")]
_Moment = Annotated[str, Field(max_length=100)]


class _Input(BaseModel):
    # A misspelt filter must not widen a search, nor an action by key.
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class _Zoned(_Input):
    timezone: str | None = Field(
        None, max_length=100, description="Of times without an offset. Default: `[core] default_timezone`."
    )

    def zone(self) -> tzinfo:
        try:
            return parse_zone(self.timezone)
        except InvalidWindow:
            raise InvalidArgument(
                f"timezone {self.timezone!r} is unknown. Give one such as Europe/Madrid, or +05:30."
            ) from None

    def moment(self, text: str | None) -> datetime | None:
        if text is None:
            return None
        return parse_moment(text, self.zone()) if self.timezone else read_moment(text)


class Search(_Zoned):
    dag_id: _AirflowId | None = None
    run_id: _AirflowId | None = None
    task_id: _AirflowId | None = None
    map_index: int | None = Field(None, ge=-1, lt=2**31)
    key: str | None = Field(None, max_length=MAX_KEY_LENGTH, description="The whole key.")
    client_id: str | None = Field(None, description="An integer.")
    due_from: _Moment | None = Field(None, description="Due at or after this moment.")
    due_before: _Moment | None = None

    def filter(self, visible_dags: set[str] | None, **narrower: Any) -> Filter:
        given = self.model_dump(include={"dag_id", "key", "client_id"})
        given.update(due_from=self.moment(self.due_from), due_before=self.moment(self.due_before))
        where = read_filter(**given | narrower)
        task = self.model_dump(include={"run_id", "task_id", "map_index"})
        return replace(where, visible_dags=visible_dags, **task)


class PageSearch(Search):
    status: Annotated[str, _ANY_CASE] | None = Field(
        None, description="`waiting`, `overdue` (a part of waiting), `executed`, `cancelled` or `error`."
    )
    order_by: Annotated[str, Field(pattern=f"^-?({'|'.join(SORT_COLUMNS)})$"), _ANY_CASE] = "scheduled_at"
    limit: int = Field(50, ge=1, le=MAX_PAGE_SIZE)
    offset: int = Field(0, ge=0, le=MAX_OFFSET)

    def filter_with_status(self, visible_dags: set[str] | None) -> Filter:
        if self.status != "overdue":
            return self.filter(visible_dags, status=self.status)
        before = min(filter(None, [overdue_before(), self.moment(self.due_before)]))
        return self.filter(visible_dags, status=Status.WAITING, due_before=before)


class ChartSearch(Search):
    span: Annotated[Span, _ANY_CASE] = Span.DAY
    timezone: str = Field("UTC", max_length=100, description="Of the buckets, and times without an offset.")


class Action(_Input):
    reason: str | None = Field(None, max_length=MAX_REASON_LENGTH, description="Kept in the history.")


class ActionByKey(Action):
    key: Annotated[str, Field(max_length=MAX_KEY_LENGTH)] | StrictInt
    dag_id: _AirflowId | None = None
    client_id: StrictInt | str | None = None


class Reschedule(Action, _Zoned):
    """Give either `until`, or `delay_amount` and `delay_unit`."""

    until: _Moment | None = None
    delay_amount: StrictInt | StrictFloat | str | None = None
    delay_unit: str | None = Field(None, description="`seconds`, `minutes`, `hours` or `days`.")
    extend: bool = Field(False, description="Count the amount from the deadline, and not from now.")

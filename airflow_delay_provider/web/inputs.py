"""What the REST API takes. The service checks the values, so they may be written as anywhere else."""

from datetime import datetime, timedelta, tzinfo
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictFloat, StrictInt

from airflow_delay_provider.errors import InvalidArgument, InvalidWindow
from airflow_delay_provider.ledger.filters import Filter, Scope
from airflow_delay_provider.ledger.queries import SORT_COLUMNS
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service.inputs import STATUSES, Where, default_zone, read_deadline, read_filter
from airflow_delay_provider.timing.zones import parse_zone
from airflow_delay_provider.values import MAX_KEY_LENGTH, MAX_REASON_LENGTH
from airflow_delay_provider.web.chart import Span

MAX_PAGE_SIZE = 500
MAX_OFFSET = 1_000_000
# What the history's column holds.
RequestId = Annotated[str, Field(max_length=64, pattern=r"^[ -~]+$")]

_ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower())
_AirflowId = Annotated[str, Field(max_length=250)]
_Short = Annotated[str, Field(max_length=100)]
_Key = Annotated[str, Field(max_length=MAX_KEY_LENGTH)] | StrictInt
_Integer = _Short | StrictInt
_Moment = _Short | StrictInt | StrictFloat


class _Input(BaseModel):
    # A misspelt filter must not widen a search, nor an action.
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    def facts(self) -> dict[str, Any]:
        """Return what was given, for the audit log, which takes no data."""
        return self.model_dump(exclude_defaults=True, exclude={"data"})


class _Zoned(_Input):
    timezone: _Short | None = Field(
        None, description="Of times without an offset. Default: `[core] default_timezone`."
    )

    def zone(self) -> tzinfo:
        try:
            return parse_zone(self.timezone) if self.timezone else default_zone()
        except InvalidWindow:
            raise InvalidArgument(
                f"timezone {self.timezone!r} is unknown. Give one such as Europe/Madrid, or +05:30."
            ) from None

    def filter(self, scope: Scope) -> Filter:
        given = self.model_dump(include=set(Where.__annotations__))
        return read_filter(open_ledger(), open_ledger().now(), scope, self.zone(), **given)


class Search(_Zoned):
    status: _Short | None = Field(None, description=f"One of {', '.join(STATUSES)}.")
    ids: list[_Integer] | None = None
    dag_id: _AirflowId | None = Field(None, description="The DAG that armed the delay, or that it starts.")
    target_dag_id: _AirflowId | None = None
    run_id: _AirflowId | None = None
    task_id: _AirflowId | None = None
    map_index: int | None = Field(None, ge=-1, lt=2**31)
    key: _Key | None = Field(None, description="The whole key.")
    key_prefix: _Key | None = None
    client_id: _Integer | None = None
    due_from: _Moment | None = Field(None, description="Due at or after this moment.")
    due_before: _Moment | None = None


class PageSearch(Search):
    order_by: Annotated[str, Field(pattern=f"^-?({'|'.join(SORT_COLUMNS)})$"), _ANY_CASE] = "scheduled_at"
    limit: int = Field(50, ge=1, le=MAX_PAGE_SIZE)
    offset: int = Field(0, ge=0, le=MAX_OFFSET)


class ChartSearch(Search):
    span: Annotated[Span, _ANY_CASE] = Span.DAY
    start: _Short | None = Field(None, description="Where the span begins. Default: now.")
    timezone: _Short = Field("UTC", description="Of the buckets, and of times without an offset.")


class _Reasoned(_Zoned):
    reason: str | None = Field(None, max_length=MAX_REASON_LENGTH, description="Kept in the history.")


class Action(_Reasoned):
    dry_run: StrictBool = Field(False, description="Count, and change nothing.")


class ActionOnMany(Action, Search):
    """Give `ids`, or a `key`, or any filter with `all`."""

    all: StrictBool = False


class _Timed(_Zoned):
    duration: _Short | None = Field(None, description="Such as `90s`, `2h` or `3 days`.")
    delay_amount: StrictInt | StrictFloat | _Short | None = None
    delay_unit: _Short | None = Field(None, description="`seconds`, `minutes`, `hours` or `days`.")

    def deadline(self, moment: str | float | None, extend: bool = False) -> datetime | timedelta:
        length = self.model_dump(include={"duration", "delay_amount", "delay_unit"})
        return read_deadline(open_ledger().now(), until=moment, extend=extend, zone=self.zone(), **length)


class Reschedule(Action, _Timed):
    """Give `until`, or `duration`, or `delay_amount` and `delay_unit`."""

    until: _Moment | None = None
    extend: bool = Field(False, description="Count the length from the deadline, and not from now.")
    request_id: RequestId | None = Field(None, description="A repeat moves no delay twice.")


class RescheduleMany(Reschedule, ActionOnMany):
    """Give the new deadline, and `ids`, or a `key`, or any filter with `all`."""


class Signal(_Reasoned):
    key: _Key
    data: Any = None
    dag_id: _AirflowId | None = None
    client_id: _Integer | None = None


class Schedule(_Timed):
    """Give `at` or `duration`."""

    target_dag_id: _AirflowId
    key: _Key
    at: _Moment | None = None
    data: Any = None
    client_id: _Integer | None = None
    if_waiting: _Short = Field("replace", description="`replace`, `keep` or `add`.")


class NewHold(_Reasoned, _Timed):
    """Give `duration` or `until`, and at least one of `client_id`, `dag_id` and `key_prefix`."""

    client_id: _Integer | None = None
    dag_id: _AirflowId | None = None
    key_prefix: _Key | None = None
    until: _Moment | None = None

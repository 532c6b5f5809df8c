"""What the REST API takes: a model of JSON for each of the ``commands``, for the routes to declare.

The models check only the JSON types. ``commands`` reads the values, as it does for every other interface.
"""

from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from fastapi import Header
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    create_model,
)

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import InvalidArgument
from airflow_delay_provider.flow import Debounce, Throttle
from airflow_delay_provider.ledger.reading.filters import Filter, Scope
from airflow_delay_provider.ledger.reading.queries import SORT_COLUMNS
from airflow_delay_provider.service import filtering
from airflow_delay_provider.timing.window import Window
from airflow_delay_provider.web.chart import Span

MAX_PAGE_SIZE = 500
MAX_OFFSET = 1_000_000
RequestId = Annotated[str | None, Header(alias="Idempotency-Key", description="The same as `request_id`.")]
_ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower())


class _Strict(BaseModel):
    # A misspelt filter must not widen a search, nor an action.
    model_config = ConfigDict(extra="forbid")


class ThrottleBody(_Strict):
    name: str | StrictInt
    limit: StrictInt | str
    per: str


class DebounceBody(_Strict):
    max_wait: str | None = None
    collect: StrictBool = False
    max_items: StrictInt | str | None = None


class WindowBody(_Strict):
    days: str | list[str] | None = None
    hours: str | list[str] | dict[str, str | list[str]] | None = None
    timezone: str | None = None
    holidays: str | list[str] | None = None


# What a body takes for each type of a command's field.
_AS_JSON: dict[Any, Any] = {
    str: str,
    int: StrictInt,
    float: StrictInt | StrictFloat,
    bool: StrictBool,
    NoneType: None,
    Any: Any,
    Throttle: ThrottleBody,
    Debounce: DebounceBody,
    Window: WindowBody,
}
# JSON has no dates or times, and each field that takes one also takes text. `WindowBody` is the mapping.
_ONLY_IN_PYTHON = (date, time, timedelta, Mapping)


def _as_json(annotation: Any) -> Any:
    origin = get_origin(annotation)
    if origin is Iterable:
        return list[_as_json(get_args(annotation)[0])]  # type: ignore[misc]
    if origin is Literal:
        # The command's reader takes any letter case, and names the choices if the text is none of them.
        return str
    if origin in (Union, UnionType):
        choices = [each for each in get_args(annotation) if (get_origin(each) or each) not in _ONLY_IN_PYTHON]
        return reduce(or_, map(_as_json, choices))
    return _AS_JSON[annotation]


class Body(_Strict):
    command: ClassVar[Any]

    def read(self, request_id: str | None = None) -> Given:
        """Read the command. ``request_id`` is the header ``Idempotency-Key``."""
        command = self.command
        # `data` is added as it is below, since a dump would copy up to a mebibyte of it.
        given = self.model_dump(include=set(commands.fields_of(command)) - {"data"}, exclude_none=True)
        if (
            request_id is not None
            and given.setdefault("request_id", request_id).strip() != request_id.strip()
        ):
            raise InvalidArgument("request_id and the header Idempotency-Key differ. Give one of them.")
        return filtering.read(command, given | {name: value for name, value in self if name == "data"})

    def filter(self, scope: Scope) -> Filter:
        return filtering.resolve(open_ledger(), self.read(), scope)

    def facts(self) -> dict[str, Any]:
        """Return what was given, for the audit log, which takes no data."""
        return self.model_dump(exclude_defaults=True, exclude={"data"})


def _body(command: Any) -> Any:
    """Make the model of a command's JSON."""
    fields: dict[str, Any] = {}
    for name, (annotation, takes, is_required) in commands.fields_of(command).items():
        default = False if annotation is bool else None
        fields[name] = (
            _as_json(annotation),
            Field(... if is_required else default, description=f"{takes.help}."),
        )
    model = create_model(f"{command.__name__}Body", __base__=Body, __doc__=command.__doc__, **fields)
    model.command = command
    return model


class PlaceHold(commands.PlaceHold, commands.Previewed, total=False):
    """Give ``duration`` or ``until``, and a ``key``, a ``key_prefix``, a ``client_id`` or a ``dag_id``."""


class ReleaseHold(commands.Repeatable, commands.Previewed, total=False):
    """End a hold."""


# A type checker cannot follow models that are made at run time.
if TYPE_CHECKING:
    Search = Body
    OnOne = Body
    Action = Body
    RescheduleOne = Body
    Reschedule = Body
    SignalOne = Body
    Signal = Body
    Schedule = Body
    Reach = Body
    NewHold = Body
    Release = Body
else:
    Search, OnOne, Action = _body(commands.Where), _body(commands.OnOne), _body(commands.Action)
    RescheduleOne, Reschedule = _body(commands.RescheduleOne), _body(commands.Reschedule)
    SignalOne, Signal, Schedule = (
        _body(commands.SignalOne),
        _body(commands.Signal),
        _body(commands.ScheduleRun),
    )
    Reach, NewHold, Release = _body(commands.WhoseAndKeys), _body(PlaceHold), _body(ReleaseHold)


class PageSearch(Search):
    order_by: Annotated[str, Field(pattern=f"^-?({'|'.join(SORT_COLUMNS)})$"), _ANY_CASE] = "scheduled_at"
    limit: int = Field(50, ge=1, le=MAX_PAGE_SIZE)
    offset: int = Field(0, ge=0, le=MAX_OFFSET)


class HoldSearch(Search):
    ended: bool = False
    hold_key: str | None = Field(None, description="Only the holds that were placed with this key.")

    def which_holds(self) -> Given:
        return filtering.read(commands.WhichHolds, {"key": self.hold_key})


class ChartSearch(Search):
    span: Annotated[Span, _ANY_CASE] = Span.DAY
    start: str | None = Field(None, description="Where the span begins. Default: now.")
    timezone: str = Field("UTC", description="Of the buckets, and of times without an offset.")

"""The arguments that both operators share, and their checks at parse time."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import date, datetime, timedelta
from typing import Any

from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk.bases.operator import partial
from airflow.sdk.definitions._internal.mixins import ResolveMixin

from airflow_delay_provider.errors import InvalidArgument
from airflow_delay_provider.timing.amounts import UNITS
from airflow_delay_provider.timing.deadline import TimeRules, check
from airflow_delay_provider.timing.window import Window
from airflow_delay_provider.values import encode_data, parse_client_id, parse_key


def is_literal(value: object) -> bool:
    """Tell whether a value is already what the task will see: no Jinja, and no XComArg."""
    if isinstance(value, str):
        return not any(opening in value for opening in ("{{", "{%", "{#"))
    if isinstance(value, Mapping):
        return all(map(is_literal, value.values()))
    if isinstance(value, list | tuple | set):
        return all(map(is_literal, value))
    return not isinstance(value, ResolveMixin)


def time_rules(arguments: Mapping[str, Any]) -> TimeRules:
    return TimeRules(**{field.name: arguments.get(field.name, field.default) for field in fields(TimeRules)})


def read_key(key: object, debounce: object) -> str | None:
    if not isinstance(debounce, bool):
        raise InvalidArgument(f"debounce is {debounce!r:.60}. Pass True or False.")
    if debounce and parse_key(key) is None:
        raise InvalidArgument("debounce is on, but key is empty. Give the key that the delays share.")
    return parse_key(key)


def _check_literals(arguments: Mapping[str, Any]) -> None:
    check(time_rules(arguments), is_literal)
    if is_literal(data := arguments.get("data")):
        encode_data(data)
    if is_literal(key := arguments.get("key")):
        read_key(key, arguments.get("debounce", False))
    if (client_id := arguments.get("client_id")) is not None and is_literal(client_id):
        parse_client_id(client_id)


def _with_stand_ins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Add a template for each needed argument that ``expand()`` may still bring."""
    needed = ["key"]
    if arguments.get("duration") is None and arguments.get("until") is None:
        needed += ["delay_amount", "delay_unit"]
    if arguments.get("business_time"):
        needed.append("window")
    return {**dict.fromkeys(needed, "{{ later }}"), **arguments}


class BaseDelayOperator(BaseOperator):
    """A task that arms one delay. Give exactly one of ``delay_amount``, ``duration`` and ``until``.

    :param delay_amount: A positive number, counted from the moment that the task first runs.
    :param delay_unit: ``seconds``, ``minutes``, ``hours`` or ``days``.
    :param duration: A ``timedelta``, or ISO 8601 text such as ``PT90M``.
    :param until: A datetime, a date, ISO 8601 text or an HTTP date.
    :param if_past: ``fail`` or ``continue``, when ``until`` has passed.
    :param window: The deadline moves on to this window's first open moment.
    :param business_time: Count only the time during which the window is open.
    :param jitter: Add a random time of up to this much.
    :param data: A JSON mapping of up to 1 MiB to pass on. Any other JSON value travels as ``{"value": ...}``.
    :param client_id: The tenant. Default: ``[delay] client_id``.
    :param key: A business key by which others find this delay.
    :param debounce: Of this task's waiting delays with one key and client, only the newest run's goes on.
    """

    template_fields: Sequence[str] = (
        "delay_amount",
        "delay_unit",
        "duration",
        "until",
        "if_past",
        "window",
        "jitter",
        "data",
        "client_id",
        "key",
    )
    template_fields_renderers = {"data": "json"}  # noqa: RUF012
    ui_color = "#fdebc8"

    def __init__(
        self,
        *,
        delay_amount: float | str | XComArg | None = None,
        delay_unit: str | XComArg | None = None,
        duration: timedelta | str | XComArg | None = None,
        until: datetime | date | str | XComArg | None = None,
        if_past: str | XComArg = "fail",
        window: Window | Mapping[str, Any] | XComArg | None = None,
        business_time: bool = False,
        jitter: timedelta | str | XComArg | None = None,
        data: Any = None,
        client_id: int | str | XComArg | None = None,
        key: str | XComArg | None = None,
        debounce: bool = False,
        retries: int | None = 3,
        retry_delay: timedelta | float = timedelta(seconds=10),
        **kwargs: Any,
    ) -> None:
        super().__init__(retries=retries, retry_delay=retry_delay, **kwargs)
        self.delay_amount = delay_amount
        self.delay_unit = delay_unit
        self.duration = duration
        self.until = until
        self.if_past = if_past
        self.window = window
        self.business_time = business_time
        self.jitter = jitter
        self.data = data
        self.client_id = client_id
        self.key = key
        self.debounce = debounce
        if self.is_being_parsed:
            _check_literals(vars(self))
            if isinstance(window, Window):
                XComArg.apply_upstream_relationship(self, vars(window))

    @property
    def is_being_parsed(self) -> bool:
        # A mapped task is built on the worker, where an error from the constructor would be retried.
        return not getattr(self, "_BaseOperator__from_mapped", False)

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        _check_literals(_with_stand_ins(kwargs))
        return partial(cls, **kwargs)

    def _do_render_template_fields(self, *args: Any, **kwargs: Any) -> None:
        super()._do_render_template_fields(*args, **kwargs)
        # Airflow builds a validator for each rendered field that it stores, and most of ours are unused.
        self.template_fields = [name for name in self.template_fields if getattr(self, name) is not None]

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        # Compiling these would start Jinja in launches that have no template.
        if isinstance(content, str) and content in (*UNITS, "fail", "continue"):
            return content
        # Airflow would render a nested object in place, and tasks can share one Window.
        if isinstance(content, Window):
            return Window(**super().render_template(dict(vars(content)), context, *args, **kwargs))
        return super().render_template(content, context, *args, **kwargs)

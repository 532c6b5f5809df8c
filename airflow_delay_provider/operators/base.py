"""``BaseDelayOperator``: the arguments that both operators share, their checks, and their rendering.

The checks run while the DAG is parsed, on the values that are no templates. On the worker, ``launch`` reads
the rendered values through the same functions. DAG files load this module, so it imports nothing of the
ledger.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import time, timedelta
from types import FunctionType
from typing import Any, Unpack

from airflow.sdk import Context, XComArg

from airflow_delay_provider import flow, wait
from airflow_delay_provider.airflow_internals.worker.operator import (
    AbstractOperator,
    LenientRendering,
    Output,
    ResolveMixin,
    partial,
)
from airflow_delay_provider.errors import InvalidArgument
from airflow_delay_provider.flow import Debounce, Throttle
from airflow_delay_provider.operators.arguments import TaskArguments
from airflow_delay_provider.timing.days_off import without_calendars
from airflow_delay_provider.timing.deadline import TimeRules, check
from airflow_delay_provider.timing.window import Window
from airflow_delay_provider.values import Moment, encode_data, parse_client_id, parse_key, parse_shared_key

# The arguments that have fields of their own, each of which may be a template.
_COMPOUNDS = (Window, Debounce, Throttle)


def is_literal(value: object) -> bool:
    """Tell whether a value is already what the task will see: no Jinja, and no XComArg."""
    if isinstance(value, str):
        return not any(opening in value for opening in ("{{", "{%", "{#"))
    if isinstance(value, Mapping):
        return all(map(is_literal, value.values()))
    if isinstance(value, list | tuple | set):
        return all(map(is_literal, value))
    # Airflow calls a function that is given for a templated argument.
    return not isinstance(value, ResolveMixin | FunctionType)


def read_wait(
    arguments: Mapping[str, Any], is_known: Callable[[object], bool] = lambda _: True
) -> tuple[TimeRules, flow.Flow]:
    """Read an operator's time rules and flow control, as ``wait.read`` does for every interface."""
    rules, wanted = wait.read(arguments, "add", is_known)
    if wanted.signals > 1 and arguments.get("on_signal") is None:
        raise InvalidArgument("signals needs on_signal. Name the task that runs once they have come.")
    return rules, wanted


def read_key(arguments: Mapping[str, Any], wanted: flow.Flow) -> str | None:
    """Read the key, which is needed if other delays or signals find this delay by it."""
    is_shared = wanted.if_waiting != "add" or arguments.get("on_signal") is not None
    return (parse_shared_key if is_shared else parse_key)(arguments.get("key"))


def _with_own_limits(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Add a delay's own defaults, which override the DAG's ``default_args``.

    Those are meant for work. With ``retries=0`` a short outage would lose the delay, and with
    ``max_active_tis_per_dag=1`` one waiting run would keep all the others from arming.
    """
    # Twenty tries, up to five minutes apart, outlast an hour's outage of the API server or the ledger.
    backoff = {"retry_exponential_backoff": 2.0, "max_retry_delay": timedelta(minutes=5)}
    steady = {"retry_exponential_backoff": 0, "max_retry_delay": None}
    limits = {"retries": 20, "max_active_tis_per_dag": None, "max_active_tis_per_dagrun": None}
    # A `retry_delay` that is given to the delay itself is meant as it stands.
    pace = steady if "retry_delay" in arguments else {**backoff, "retry_delay": timedelta(seconds=5)}
    return {**limits, **pace, **arguments}


def check_literals(arguments: Mapping[str, Any]) -> None:
    """Raise for each mistake in the arguments that are no templates, so that the DAG fails to import."""
    rules, wanted = read_wait(arguments, is_literal)
    check(rules, is_literal)
    if is_literal(data := arguments.get("data")):
        flow.check_data(encode_data(data), wanted, arguments.get("on_signal") is not None)
    if is_literal(arguments.get("key")):
        read_key(arguments, wanted)
    if (client_id := arguments.get("client_id")) is not None and is_literal(client_id):
        parse_client_id(client_id)


def _with_stand_ins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Let the checks pass over what ``partial()`` lacks, by giving each such argument a template.

    In ``partial(task_id="wait").expand(duration=...)``, the time is not missing: ``expand()`` brings it.
    """
    needed = ["key"]
    if all(arguments.get(name) is None for name in ("duration", "until")):
        needed += ["delay_amount", "delay_unit"]
    if arguments.get("business_time"):
        needed.append("window")
    return {**dict.fromkeys(needed, "{{ later }}"), **arguments}


class DelayArguments(TaskArguments, total=False):
    """The arguments of ``BaseDelayOperator``, as type checkers see them in its subclasses."""

    delay_amount: float | str | XComArg | None
    delay_unit: str | XComArg | None
    duration: timedelta | str | XComArg | None
    until: Moment | XComArg | None
    time_of_day: time | str | XComArg | None
    if_past: str | XComArg
    window: Window | Mapping[str, Any] | XComArg | None
    business_time: bool
    jitter: timedelta | str | XComArg | None
    data: Any
    client_id: int | str | XComArg | None
    key: str | int | XComArg | None
    debounce: Debounce | bool | XComArg | None
    if_waiting: str | XComArg | None
    throttle: Throttle | XComArg | None
    expires_after: timedelta | str | XComArg | None
    lookback: timedelta | str | XComArg | None


class PartialArguments(DelayArguments, total=False):
    """``partial()`` takes the arguments of either operator."""

    next_module: str | AbstractOperator | XComArg | None
    on_signal: str | AbstractOperator | XComArg | None
    signals: int | str | XComArg | None
    trigger_dag_id: str | XComArg


class BaseDelayOperator(LenientRendering):
    """A task that arms one delay. Give one of ``delay_amount``, ``duration`` and ``until``.

    With a ``time_of_day``, a ``window`` or a ``throttle``, all three may be left out.

    :param delay_amount: A positive number, counted from the moment that the task first runs.
    :param delay_unit: ``seconds``, ``minutes``, ``hours`` or ``days``.
    :param duration: A ``timedelta``, or text such as ``90m``, ``3 days`` or ``PT90M``.
    :param until: A datetime, a date, a Unix time, or text such as ``2031-03-04 09:00 Europe/Madrid``.
    :param time_of_day: A wall time such as ``09:00`` or ``9am Europe/Madrid``, at which the wait ends.
    :param if_past: ``fail`` or ``continue``, when ``until`` has passed.
    :param window: The deadline moves on to this window's first open moment.
    :param business_time: Count only the time during which the window is open.
    :param jitter: Add a random time of up to this much.
    :param data: A JSON mapping of up to 1 MiB to pass on. Any other JSON value travels as ``{"value": ...}``.
    :param client_id: The tenant. Default: ``[delay] client_id``.
    :param key: A business key by which others find this delay.
    :param debounce: Of this task's waiting delays with one key and client, only the newest run's goes on.
        ``True``, or a ``Debounce`` with a cap or a digest.
    :param if_waiting: ``add`` by default. ``replace`` is ``debounce=True``. With ``keep`` the delay is
        cancelled while an earlier run of this DAG, which has armed the same key, is still running.
    :param throttle: A ``Throttle``, in which the delay takes its turn once it is due.
    :param expires_after: Cancel the delay if the work after it has not started this long after the deadline.
    :param lookback: Cancels and signals of up to this long before the run was triggered also reach the delay.
    """

    template_fields: Sequence[str] = (
        # `business_time` decides which other arguments are valid, so it has to be known as the DAG is parsed.
        *(name for name in wait.ARGUMENTS if name != "business_time"),
        *("data", "client_id", "key"),
    )
    # Airflow renders these again when the task resumes. By then the delay is armed and needs none of them,
    # so a template that no longer renders must not fail it.
    lenient_fields = (*template_fields, "next_module", "on_signal", "signals", "trigger_dag_id")
    template_fields_renderers = {"data": "json"}  # noqa: RUF012
    ui_color = "#fdebc8"

    def __init__(
        self,
        *,
        delay_amount: float | str | XComArg | None = None,
        delay_unit: str | XComArg | None = None,
        duration: timedelta | str | XComArg | None = None,
        until: Moment | XComArg | None = None,
        time_of_day: time | str | XComArg | None = None,
        if_past: str | XComArg = "fail",
        window: Window | Mapping[str, Any] | XComArg | None = None,
        business_time: bool = False,
        jitter: timedelta | str | XComArg | None = None,
        data: Any = None,
        client_id: int | str | XComArg | None = None,
        key: str | int | XComArg | None = None,
        debounce: Debounce | bool | XComArg | None = None,
        if_waiting: str | XComArg | None = None,
        throttle: Throttle | XComArg | None = None,
        expires_after: timedelta | str | XComArg | None = None,
        lookback: timedelta | str | XComArg | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_with_own_limits(kwargs))
        self.delay_amount = delay_amount
        self.delay_unit = delay_unit
        self.duration = duration
        self.until = until
        self.time_of_day = time_of_day
        self.if_past = if_past
        self.window = window
        self.business_time = business_time
        self.jitter = jitter
        self.data = data
        self.client_id = client_id
        self.key = key
        self.debounce = debounce
        self.if_waiting = if_waiting
        self.throttle = throttle
        self.expires_after = expires_after
        self.lookback = lookback
        # A mapped task is built on the worker, where an error from the constructor would be retried.
        if not self.is_mapped_instance:
            check_literals(vars(self))
            for value in (window, debounce, throttle):
                # Airflow would not see that `Window(hours=task.output)` makes that task an upstream one.
                if isinstance(value, _COMPOUNDS):
                    XComArg.apply_upstream_relationship(self, vars(value))

    @classmethod
    def partial(cls, **kwargs: "Unpack[PartialArguments]") -> Any:
        check_literals(_with_stand_ins(kwargs))
        arguments: dict[str, Any] = dict(kwargs)
        for name, value in kwargs.items():
            # Airflow finds an XComArg inside a mapping, but not inside an object.
            if isinstance(value, _COMPOUNDS) and any(XComArg.iter_xcom_references(vars(value))):
                arguments[name] = dict(vars(value))
        return partial(cls, **_with_own_limits(arguments))

    @property
    def output(self) -> Output:
        """The data plus ``delayInfo``. ``output["email"]`` is one field of it."""
        return Output(self)

    def check_rendered(self) -> None:
        """Data that is no JSON must fail with our message, before Airflow tries to store it as rendered."""
        encode_data(self.data)

    def _is_native_template(self, value: object) -> bool:
        return isinstance(value, str) and self.dag.render_template_as_native_obj and not is_literal(value)

    def _as_text(self, template: str, context: Context) -> str | None:
        """Render a name. As a native object, "+34600000000" would be a number."""
        text = self.dag.get_template_env(force_sandboxed=True).from_string(template).render(context)
        return None if text == "None" else text

    def render_field(self, name: str, value: Any, context: Context, jinja_env: Any, seen: set[int]) -> Any:
        """Render one argument. A key and a throttle's name stay text, also in a DAG of native objects."""
        if name == "key" and self._is_native_template(value):
            return self._as_text(value, context)
        parts = vars(value) if isinstance(value, Throttle) else value
        if name == "throttle" and isinstance(parts, dict) and self._is_native_template(parts.get("name")):
            rest = self.render_template(parts | {"name": None}, context, jinja_env, seen)
            return type(value)(**rest | {"name": self._as_text(parts["name"], context)})
        if name == "window" and isinstance(value, dict) and "holidays" in value:
            # A calendar is a dict that fills itself on demand, and Airflow would render it to an empty one.
            value = value | {"holidays": without_calendars(value["holidays"])}
        return super().render_field(name, value, context, jinja_env, seen)

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        # Text without Jinja stays as it is. As a native object, "1.10" would be 1.1.
        if (
            isinstance(content, str)
            and is_literal(content)
            and not content.endswith(tuple(self.template_ext))
        ):
            return content
        # Airflow would render a `Window` in place, and several tasks can share one. So a copy is rendered.
        if isinstance(content, _COMPOUNDS):
            return type(content)(**super().render_template(dict(vars(content)), context, *args, **kwargs))
        return super().render_template(content, context, *args, **kwargs)

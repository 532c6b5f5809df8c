"""The parts of an operator that Airflow does not publish, for the classes in ``operators``.

DAG files load this. So it imports little, and no private name: a DAG with a delay must still import when
Airflow has moved one. The private classes that it needs are reached through public ones, or known by shape.
"""

from abc import ABC
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk import SkipMixin as SkipMixin

from airflow_delay_provider.airflow_internals.worker.before_execute import before_execute

if TYPE_CHECKING:
    from airflow.sdk.definitions._internal.abstractoperator import AbstractOperator as AbstractOperator
    from airflow.sdk.definitions._internal.mixins import ResolveMixin as ResolveMixin
    from airflow.sdk.definitions.mappedoperator import OperatorPartial
    from airflow.sdk.definitions.xcom_arg import PlainXComArg
else:
    PlainXComArg = type(XComArg(None))

    class AbstractOperator(ABC):  # noqa: B024
        """For ``isinstance``: a task, whether it is mapped or not."""

        @classmethod
        def __subclasshook__(cls, other: type) -> bool:
            return hasattr(other, "task_type")

    class ResolveMixin(ABC):  # noqa: B024
        """For ``isinstance``: what gets its value when the task runs, such as an XComArg or a DAG's param."""

        @classmethod
        def __subclasshook__(cls, other: type) -> bool:
            return hasattr(other, "resolve") and hasattr(other, "iter_references")


_RETURN_VALUE = "return_value"
# Stands for an argument that each instance of a mapped task has a value of its own for.
EXPANDED = object()


class Output(PlainXComArg):
    """A delay's output. ``output["email"]`` is a field of it, for which no XCom has to be written."""

    def __getitem__(self, item: str) -> "Output":
        super().__getitem__(item)
        return _Field(self, item)


class _Field(Output):
    """``output["email"]``, or ``output["user"]["email"]``. It is read out of the whole output."""

    def __init__(self, parent: Output, name: str) -> None:
        super().__init__(parent.operator, name)
        self._parent = parent
        # `output["delay"]` is no field of the output, but an XCom of its own.
        self._is_xcom = name == "delay" and type(parent) is Output

    def __reduce__(self) -> tuple[Any, ...]:
        # Airflow copies arguments, and the base class's way of copying would lose `_parent`.
        return _Field, (self._parent, self.key)

    def __str__(self) -> str:
        """Return a template, as in ``{{ task_instance.xcom_pull(...)['email'] }}``, for use in f-strings."""
        if self._is_xcom:
            return super().__str__()
        return str(self._parent).removesuffix(" }}") + f"[{self.key!r}]" + " }}"

    def resolve(self, context: Mapping[str, Any]) -> Any:
        whole = self._parent.resolve(context)
        try:
            return self._pick(whole)
        except KeyError:
            if isinstance(self._parent, _Field):
                raise
            # The output has no such field, so the key may name another XCom of the task.
            return super().resolve(context)

    def _pick(self, whole: Any) -> Any:
        # A cancelled delay has no output, and one that reached its deadline has no signal.
        if whole is None or isinstance(whole, Mapping):
            return None if whole is None else whole[self.key]
        # From outside a mapped group, there is an output for each item.
        return [self._pick(item) for item in whole]


def keys_read_downstream(operator: Any) -> set[str]:
    """Return the keys in ``operator.output[key]`` that other tasks take as arguments."""
    arguments = [getattr(task, "partial_kwargs", task) for task in operator.downstream_list]
    references = XComArg.iter_xcom_references(arguments)
    return {key for source, key in references if source.task_id == operator.task_id} - {_RETURN_VALUE}


class LenientRendering(BaseOperator):
    """An operator that keeps a failure to render its ``lenient_fields`` in ``rendering_error``.

    Airflow renders templates at every launch. A delay that resumes after a month needs none of them, and must
    not fail because a Variable has been deleted meanwhile. Only arming raises the error.
    """

    lenient_fields: Iterable[str] = ()
    rendering_error: Exception | None = None

    @property
    def is_mapped_instance(self) -> bool:
        return bool(getattr(self, "_BaseOperator__from_mapped", False))

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: Any,
        seen_oids: set[int],
    ) -> None:
        lenient = [name for name in template_fields if parent is self and name in self.lenient_fields]
        strict = [name for name in template_fields if name not in lenient]
        super()._do_render_template_fields(parent, strict, context, jinja_env, seen_oids)
        try:
            for name in lenient:
                # Airflow lists the values that came from expand() as seen. They are data, and no templates.
                if id(value := getattr(self, name)) not in seen_oids:
                    setattr(self, name, self.render_field(name, value, context, jinja_env, seen_oids))
            self.check_rendered()
        except Exception as error:
            # With no fields to store, Airflow keeps those of the launch that armed the delay.
            self.rendering_error, self.template_fields = error, ()
        # Airflow builds a validator for each rendered field that it stores, and most of ours are unused.
        self.template_fields = [name for name in self.template_fields if getattr(self, name) is not None]

    def check_rendered(self) -> None:
        """Raise for values that Airflow would fail on as it stores the rendered fields."""

    def render_field(self, name: str, value: Any, context: Context, jinja_env: Any, seen: set[int]) -> Any:
        if callable(value):
            return value(context=context, jinja_env=jinja_env)
        return self.render_template(value, context, jinja_env, seen)


def partial(operator_class: type[BaseOperator], **kwargs: Any) -> "OperatorPartial":
    """Call Airflow's own ``partial`` for a class that overrides it."""
    unexpanded: OperatorPartial = vars(BaseOperator)["partial"].__get__(None, operator_class)(**kwargs)
    return unexpanded


def written_argument(task: Any, name: str) -> Any:
    """Return an argument of a task, mapped or not, as the DAG file has it. ``None`` if it is not given."""
    if not task.is_mapped:
        return getattr(task, name)
    expanded = task.expand_input.value
    # What expand_kwargs() takes from an XCom is not known.
    items = expanded if isinstance(expanded, list) else [expanded]
    if any(isinstance(item, Mapping) and name in item for item in items):
        return EXPANDED
    return task.partial_kwargs.get(name)


def needs_worker(operator: BaseOperator) -> bool:
    """Tell whether success means more than a state, which is all that the keeper can set."""
    from airflow.sdk.listener import get_listener_manager

    return bool(
        operator.on_success_callback
        or operator.outlets
        or operator.multiple_outputs
        or operator._post_execute_hook
        or type(operator).post_execute is not BaseOperator.post_execute
        or next(operator.iter_mapped_dependants(), None)
        or get_listener_manager().hook.on_task_instance_success.get_hookimpls()
    )


def succeed_as_if_skipped(operator: BaseOperator) -> None:
    """Let the running task end as a success that has the effects of a skip."""
    operator.on_success_callback, operator.outlets = operator.on_skipped_callback, []
    operator._post_execute_hook = None


def succeed_without_running(operator: BaseOperator) -> NoReturn:
    """From a hook before its code, end the running task as a success that has the effects of a skip."""
    from airflow.sdk.exceptions import DownstreamTasksSkipped

    succeed_as_if_skipped(operator)
    # It is the one exception that Airflow turns into a success.
    raise DownstreamTasksSkipped(tasks=[])


def is_item_for_item(mapped: Any) -> bool:
    """Tell whether the n-th instance of a mapped task or group gets the n-th value of what it is mapped over.

    That is so for ``expand(x=wait.output)``, also with ``map`` or ``zip``. It is not so for the product of
    two arguments, or for ``concat``.
    """
    value = (
        mapped._expand_input if hasattr(mapped, "children") else mapped._get_specified_expand_input()
    ).value
    arguments = list(value.values()) if isinstance(value, Mapping) else [value]
    return len(arguments) == 1 and _keeps_positions(arguments[0])


def _keeps_positions(argument: Any) -> bool:
    kind = type(argument).__name__
    if kind == "MapXComArg":
        return _keeps_positions(argument.arg)
    if kind == "ZipXComArg":
        return all(map(_keeps_positions, argument.args))
    return isinstance(argument, PlainXComArg)


def skip_when_announced(task: Any, upstream_id: str) -> None:
    """Make a task ask, as it starts, whether an upstream task in its mapped group has skipped it."""

    def ask(context: Context) -> None:
        from airflow.sdk.exceptions import AirflowSkipException

        from airflow_delay_provider.airflow_internals.worker.supervisor import is_announced_skipped

        if is_announced_skipped(context["ti"], upstream_id):
            raise AirflowSkipException(f"The delay {upstream_id} did not go on to this task.")

    before_execute(task, ask)

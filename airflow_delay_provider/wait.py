"""The arguments that describe a wait, declared once, and the function that reads them.

Both operators, ``DelayedRun``, REST and the command line take these arguments, and read them here.
DAG files load this module, so it imports little.

To add an argument:

1. Declare it in ``Wait``. ``DelayedRun``, REST and the command line then take it.
2. Add it to the constructor, the docstring and the types in ``operators/base.py``, since Airflow goes by that
   signature.
3. For a time rule, add a field of the same name to ``TimeRules``. For anything else, add one to ``Flow`` and
   to the ledger's ``Options``, and its reader to ``flow._PLAIN``. It is then stored, and shown among the
   delay's ``options`` over REST and on the command line. The hook, the page and the export do not show it.
4. Add it to a run's record in ``service/run_records.py``, so that a list tells two runs apart by it. Records
   are stored, so add it only when it is given, as ``_flow_text`` does with ``max_items``.
5. Give it two example values in ``PAIRS``, in ``tests/service/test_wait.py``. That file's tests fail until
   the argument makes the same difference through every interface.
6. Name it in ``operators.md``, ``delayed-runs.md`` and ``cli.md`` in ``docs/reference``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import time, timedelta
from typing import Annotated, Any, Literal

from airflow_delay_provider import flow
from airflow_delay_provider.flow import Debounce, Flow, Throttle
from airflow_delay_provider.timing.deadline import TimeRules
from airflow_delay_provider.timing.window import Window
from airflow_delay_provider.values import Moment

Length = timedelta | str


# Not frozen, because a frozen dataclass takes several times as long to build, and a list has a million runs.
@dataclass(kw_only=True, unsafe_hash=True)
class Wait:
    """The time rules and the flow control of a delay. REST and the command line show each text as help."""

    duration: Annotated[Length | None, "Wait this long, such as 90s or '3 days'"] = None
    delay_amount: Annotated[float | str | None, "Wait this many of delay_unit"] = None
    delay_unit: Annotated[str | None, "seconds, minutes, hours or days"] = None
    until: Annotated[Moment | None, "Wait until this time, such as '2031-03-04 09:00'"] = None
    if_past: Annotated[Literal["fail", "continue"] | None, "fail or continue, if that time has passed"] = None
    time_of_day: Annotated[time | str | None, "End at a wall time, such as '9am Europe/Madrid'"] = None
    window: Annotated[Window | Mapping[str, Any] | None, "End only while this window is open"] = None
    business_time: Annotated[bool, "Count only the time during which the window is open"] = False
    jitter: Annotated[Length | None, "Add a random time of up to this much"] = None

    if_waiting: Annotated[
        Literal["replace", "keep", "add"] | None, "replace, keep or add, if a delay with the key waits"
    ] = None
    debounce: Annotated[Debounce | bool | None, "Replace, with a cap or a digest"] = None
    throttle: Annotated[Throttle | None, "The throttle in which it takes its turn"] = None
    expires_after: Annotated[Length | None, "Cancel it once it is this late"] = None
    lookback: Annotated[Length | None, "Cancels of up to this long ago reach it"] = None


ARGUMENTS = tuple(field.name for field in fields(Wait))
_TIME_RULES = tuple(field.name for field in fields(TimeRules))


def time_rules(arguments: Mapping[str, Any]) -> TimeRules:
    return TimeRules(**{name: arguments[name] for name in _TIME_RULES if name in arguments})


def read(
    arguments: Mapping[str, Any], if_waiting: str, is_known: Callable[[object], bool] = lambda _: True
) -> tuple[TimeRules, Flow]:
    """Sort the wait's arguments into its time rules and its flow control. Other entries are ignored.

    Flow control is checked here. The time rules need a clock and a zone, so ``timing.deadline`` checks them.

    :param if_waiting: The default of that argument.
    :param is_known: Tells the values that can be checked. While a DAG is parsed, templates cannot.
    """
    return time_rules(arguments), flow.read(arguments, if_waiting, is_known)

"""The flags of ``schedule`` for the arguments that have several fields: a window, a debounce and a throttle.

``definition`` declares a flag for each field, and ``handlers`` puts the fields together again.
"""

from argparse import Namespace
from typing import Any, NamedTuple


class Part(NamedTuple):
    flag: str
    help: str
    is_switch: bool = False

    def value_in(self, args: Namespace) -> Any:
        return getattr(args, self.flag.removeprefix("--").replace("-", "_"))


# By the argument, and then by its field.
PARTS = {
    "window": {
        "days": Part("--window-days", "End only on these days, such as mon-fri"),
        "hours": Part("--window-hours", "End only within these hours, such as 09:00-17:00"),
        "timezone": Part("--window-timezone", "The zone of those days and hours. Default: --timezone"),
        "holidays": Part("--window-holidays", "End on none of these holidays, such as 'ES, 2031-12-24'"),
    },
    "debounce": {
        "max_wait": Part("--max-wait", "Debounce, and cap the wait from the first request of the burst"),
        "collect": Part("--collect", "Debounce, and list the data of the whole burst", is_switch=True),
        "max_items": Part("--max-items", "Debounce, and end the wait at this many requests"),
    },
    "throttle": {
        "name": Part("--throttle", "The throttle in which it takes its turn"),
        "limit": Part("--limit", "How many delays of the --throttle may start within --per"),
        "per": Part("--per", "The span of the --throttle, such as 1m"),
    },
}


def assembled(args: Namespace) -> dict[str, Any]:
    """Return each of these arguments as the mapping of its given fields, or as None if it has none."""
    arguments: dict[str, Any] = {}
    for argument, parts in PARTS.items():
        values = {name: part.value_in(args) for name, part in parts.items()}
        arguments[argument] = {name: value for name, value in values.items() if value is not None} or None
    # `--debounce` alone asks for one with no cap and no digest.
    arguments["debounce"] = arguments["debounce"] or args.debounce
    return arguments

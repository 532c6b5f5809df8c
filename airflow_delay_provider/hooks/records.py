"""What ``DelayHook`` returns: real lists of real dicts, so that a task can return them as its XCom."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, cast

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.ledger.conditions.stopped_clocks import Stops
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.service.action_reports import Report

# The keys of a delay as a mapping. Its other columns are only attributes.
_COLUMNS = (
    *("id", "kind", "status", "key", "client_id"),
    *("workflow_id", "delay_node_id", "dag_id", "run_id", "task_id", "map_index"),
    *("created_at", "scheduled_at", "executed_at", "started_at", "closed_at"),
    *("next_module", "error_message", "target_dag_id", "throttle"),
)


class Record(dict[str, Any]):
    """A delay or a hold: it has the row's attributes, and is the mapping of some of them.

    The mapping is what arrives through an XCom. To a type checker, the hook returns the row itself.

    :param more: Further values, which are both keys and attributes.
    """

    __slots__ = ("_row",)

    def __init__(self, row: Any, fields: Iterable[str] = _COLUMNS, **more: Any) -> None:
        super().__init__({name: getattr(row, name) for name in fields}, **more)
        self._row = row

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` ask a new object for attributes before they have given it its row.
        if name == "_row":
            raise AttributeError(name)
        if name in self and not hasattr(self._row, name):
            return self[name]
        return getattr(self._row, name)

    def __eq__(self, other: object) -> bool:
        """A record equals its row, another record of that row, and its own mapping."""
        return bool(self._row == getattr(other, "_row", other)) or super().__eq__(other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._row)


class DelayRecord(Delay):
    """A delay, as a type checker is to see what the hook returns.

    :ivar remaining: How long it has left while it waits. Under business time, that is open time.
    """

    remaining: timedelta | None


def records(rows: Iterable[Delay]) -> list[DelayRecord]:
    """Return delays as the hook does, each with the time that it has ``remaining``."""
    if not (listed := list(rows)):
        return []
    stops, now = Stops.read(open_ledger()), open_ledger().now()
    return cast(list[DelayRecord], [Record(row, remaining=stops.remaining(row, now)) for row in listed])


class Changed(list[DelayRecord]):
    """The delays that an action changed.

    :ivar remembered: Whether the action also reaches the delays that earlier runs arm later.
    :ivar repeat: Whether the request had come before, so that this is its first answer again.
    :ivar missed: How many matches did not change, by cause.
    :ivar preview: After a dry run, the id to pass as ``preview``, so that the action changes no more.
    """

    def __init__(self, report: Report) -> None:
        # Every row is read now. Python and many libraries read a list's items directly, so a list that
        # fetched them on demand would look empty to `+`, to `copy()` and to encoders of JSON.
        super().__init__(records(report.changed))
        self.remembered = report.remembered
        self.repeat = report.repeat
        self.missed = dict(report.missed)
        self.preview = report.preview

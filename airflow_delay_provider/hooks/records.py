"""What the hook returns. Each is a list or a mapping to Airflow, so a task can return it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from airflow_delay_provider.ledger.model import Delay
from airflow_delay_provider.service.actions import Report

_COLUMNS = (
    *(
        "id",
        "kind",
        "status",
        "key",
        "client_id",
        "workflow_id",
        "delay_node_id",
        "dag_id",
        "run_id",
        "task_id",
    ),
    *("map_index", "created_at", "scheduled_at", "executed_at", "closed_at", "next_module", "error_message"),
    *("target_dag_id", "throttle"),
)


class Record(dict[str, Any]):
    """A row, which is also the mapping of some of its fields. The mapping is what arrives through an XCom."""

    def __init__(self, row: Any, fields: Iterable[str] = _COLUMNS, **more: Any) -> None:
        super().__init__({name: getattr(row, name) for name in fields}, **more)
        vars(self).update(more, _row=row)

    def __getattr__(self, name: str) -> Any:
        # A copy is asked for attributes before it has its row.
        return getattr(vars(self).get("_row"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._row == getattr(other, "_row", other)) or super().__eq__(other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._row)


def records(rows: Iterable[Delay]) -> list[Delay]:
    return cast(list[Delay], [Record(row) for row in rows])


class Changed(list[Delay]):
    """The delays that an action changed.

    :ivar remembered: Whether the action also reaches the delays that earlier runs arm later.
    :ivar repeat: Whether the request had come before, so that this is its first answer again.
    :ivar missed: How many matches did not change, by cause.
    """

    def __init__(self, report: Report, rows: Iterable[Delay] = ()) -> None:
        super().__init__(records(rows))
        self.remembered, self.repeat, self.missed = report.remembered, report.repeat, dict(report.missed)


class ChangedMany(Changed):
    """Any number of them, whose rows are read on use."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._rows = report.changed

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Delay]:
        return (row for batch in self._rows.batches() for row in records(batch))

    def __getitem__(self, index: Any) -> Any:
        return records(self._rows[index]) if isinstance(index, slice) else Record(self._rows[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list) and len(self) == len(other) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"<{len(self):,} delays>"

    __contains__, __reversed__ = Sequence.__contains__, Sequence.__reversed__
    index, count = Sequence.index, Sequence.count  # type: ignore[assignment]

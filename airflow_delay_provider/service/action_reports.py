"""What came of an action, and the errors that say so. ``actions`` fills a report for the three interfaces."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from airflow_delay_provider.errors import (
    DelayConflict,
    Forbidden,
    InvalidArgument,
    InvalidExecutionTime,
    LedgerError,
    LedgerUnavailable,
    StatementRefused,
)
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.ledger.store.database import BATCH_SIZE
from airflow_delay_provider.ledger.store.model import Delay

_CONFLICTS = {
    "starting": "is being started",
    "signalled": "has got its signal",
    "timed_out": "has passed its deadline",
    "moved": "has another deadline by now",
    "changed": "is not as the preview showed it",
    "held": "is under a hold that was placed after the preview",
}


@dataclass
class Report:
    """What came of an action.

    :param changed: The delays that changed, or on a dry run would.
    :param missed: How many matches did not change, by cause: a status that the delay has ended in,
        ``starting``, ``signalled``, ``signal_used``, ``timed_out``, ``resumed``, ``moved``, ``changed``,
        ``held``, ``left_filter``, ``out_of_range``, ``takes_no_signal``, ``forbidden`` or ``not_found``.
    :param missed_ids: The cause for each of the first 500 of those.
    :param remembered: Whether it also reaches delays that earlier runs arm later.
    :param can_be_remembered: Whether it does so when it is no dry run, and is held to no preview.
    :param repeat: Whether the request had come before.
    :param has_worked: Whether this call has taken a step, as a repeat does only if the first was cut short.
    :param to: For a reschedule, the new deadline or the length of the extension.
    :param preview: For a dry run, the id that holds the action itself to it.
    :param signalled: For a dry run of a signal, the first 500 delays as they would be, by id.
    """

    changed: Selection
    missed: Counter[str] = field(default_factory=Counter)
    missed_ids: dict[int, str] = field(default_factory=dict)
    remembered: bool = False
    can_be_remembered: bool = False
    repeat: bool = False
    has_worked: bool = False
    to: datetime | timedelta | None = None
    preview: str | None = None
    signalled: dict[int, Delay] = field(default_factory=dict)

    def miss(self, cause: str, ids: Sequence[int]) -> None:
        self.missed.update([cause] * len(ids))
        room = BATCH_SIZE - len(self.missed_ids)
        self.missed_ids |= dict.fromkeys(ids[:room], cause)

    def missed_as(self, cause: str) -> list[int]:
        """Return those of the first 500 missed ids that have this cause."""
        return [delay_id for delay_id, its_cause in self.missed_ids.items() if its_cause == cause]


class CutShort(LedgerUnavailable):
    """The ledger failed in the middle of an action. ``report`` has what was done until then."""

    def __init__(self, cause: LedgerError | StatementRefused, report: Report, unreached: int) -> None:
        super().__init__(
            f"{cause.detail} The action was cut short: {len(report.changed):,} changed, "
            f"{report.missed.total():,} missed and {unreached:,} not reached. "
            "Send it again with the same request_id to go on."
        )
        self.code, self.report = cause.code, report


def raise_if_missed(report: Report, delay_id: int | None = None) -> None:
    """Raise if an action on one id did nothing, or if one on a key has to be sent again."""
    if delay_id is None:
        # The action is lost if the keeper gives the row's lease back, so its sender is told.
        if starting := report.missed_as("starting"):
            raise DelayConflict(
                f"delay {starting[0]} is being started, so it was not changed. Try again. "
                f"Delays with this key that did change: {report.changed.ids[:20].tolist() or 'none'}."
            )
        return
    match report.missed_ids.get(delay_id):
        case "not_found":
            raise queries.not_found(delay_id)
        case "forbidden":
            raise Forbidden(f"you may not steer delay {delay_id}.")
        case "out_of_range":
            raise InvalidExecutionTime(
                "the new deadline has passed, or is over 100 years away. Choose another."
            )
        case "takes_no_signal":
            raise InvalidArgument(f"delay {delay_id} has no on_signal. Resume or cancel it instead.")
        case str(cause):
            state = _CONFLICTS.get(cause, f"has already ended as {cause}")
            raise DelayConflict(f"delay {delay_id} {state}, so nothing was changed.")

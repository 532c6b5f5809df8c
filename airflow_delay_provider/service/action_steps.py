"""What an action does to one batch of delays, and why it leaves some alone. ``actions`` hands the batches in.

A dry run decides here too, by the same code, so it cannot promise what the action would not do.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from airflow_delay_provider.commands import Given
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.conditions import holds, notices, stopped_clocks
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.conditions.signals import SentSignal
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import Ledger, Source, Transaction
from airflow_delay_provider.ledger.store.model import Delay, iso, utcnow
from airflow_delay_provider.service import previews
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.previews import Preview

# What a batch came to, as its receipt keeps it: the ids that "changed", those that were "missed" by cause,
# and those that are "pending" because the keeper is creating their runs.
Step = dict[str, Any]


@dataclass
class Action:
    """One request to resume, reschedule, cancel or signal.

    :param to: For a reschedule, the new deadline or the length of the extension.
    :param notice_id: The remembered cancel or signal, if it has one.
    :param shown: The preview that it is held to.
    """

    name: str
    given: Given
    where: Filter
    caller: Caller
    to: datetime | timedelta | None = None
    notice_id: int | None = None
    shown: Preview | None = None
    _runs_signalled_in_rehearsal: set[str] = field(default_factory=set)
    _stopped_ids: set[int] = field(default_factory=set)
    _newly_held_ids: set[int] = field(default_factory=set)

    def remember(self, source: Source) -> int:
        """Store the cancel or the signal for the delays that earlier runs arm later. Return its id."""
        where, caller = self.where, self.caller
        notice = notices.Notice(
            action=self.name,
            key=where.key or "",
            actor=caller.actor,
            # Not the ledger's clock: this is compared with the times that Airflow gives its runs.
            created_at=utcnow(),
            reason=self.given.get("reason"),
            key_prefix=where.key_prefix,
            dag_id=where.dag_id,
            client_id=where.client_id,
            scope=caller.scope.dump(),
            sender=self.given.get("by"),
            workflow_id=caller.attempt.workflow_id if caller.attempt else None,
        )
        data = self.given.get("data", "{}") if self.name == "signal" else None
        return notices.remember(source, notice, data).id

    def carry_out(
        self, tx: Transaction, ids: Sequence[int], left_filter: Collection[int], now: datetime
    ) -> Step:
        """Act on a batch. ``left_filter`` has those ids of a preview that no longer match."""
        rows = self._concerned(tx.lock(ids))
        self._note_stopped_clocks(tx, rows, now)
        self._note_new_holds(tx, rows, now)
        meant = [row for row in rows if self._is_meant(row) and row.id not in left_filter]
        changed = {row.id for row in self._change(tx, meant, now)}
        if len(changed) < len(rows) and self.name == "cancel" and self.notice_id:
            # A delay that was armed a moment ago has met the remembered cancel by itself.
            changed |= receipts.parts_among(tx, notices.uses_of(self.notice_id), ids)
        if len(changed) < len(rows) and self.name == "signal":
            # An older signal or cancel can have reached a delay first, which is then the cause.
            rows = self._concerned(queries.get_many(tx, ids))
        return self._account(rows, changed, left_filter, now)

    def dry_run(
        self, ledger: Ledger, ids: Sequence[int], now: datetime
    ) -> tuple[Step, list[Delay], list[Delay]]:
        """Return what ``carry_out`` would, the rows that it would change, and those rows after a signal."""
        rows = self._concerned(queries.get_many(ledger, ids))
        self._note_stopped_clocks(ledger, rows, now)
        self._note_new_holds(ledger, rows, now)
        able = [row for row in rows if self._cause(row, now) is None]
        signalled: list[Delay] = []
        if self.name == "signal" and able:
            signalled = previews.rehearse(ledger, lambda tx: self._rehearse_signal(tx, able, now))
            self._runs_signalled_in_rehearsal.update(row.workflow_id for row in signalled)
        changed = {row.id for row in (signalled if self.name == "signal" else able)}
        return self._account(rows, changed, (), now), [row for row in rows if row.id in changed], signalled

    def _rehearse_signal(self, tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
        """Which waits take a signal depends on what their runs have used, so only sending it can tell."""
        if "ids" in self.given:
            return self._change(tx, tx.lock(row.id for row in rows), now)
        # The batches before this one have been rolled back, so the ledger no longer knows of their runs.
        unserved = [row.id for row in rows if row.workflow_id not in self._runs_signalled_in_rehearsal]
        return notices.deliver_signal(tx, tx.lock(unserved), self.remember(tx), now)

    def _note_stopped_clocks(self, source: Source, rows: Sequence[Delay], now: datetime) -> None:
        """An extension must know them: their deadlines can have passed although they have time left."""
        if isinstance(self.to, timedelta):
            self._stopped_ids = stopped_clocks.stopped_among(source, rows, now)

    def _note_new_holds(self, source: Source, rows: Sequence[Delay], now: datetime) -> None:
        """A resume overrides holds, but must not override one that its preview could not show."""
        if self.name == "resume" and self.shown:
            in_force = holds.active(source, now, rows)
            new = CoverageIndex(hold for hold in in_force if hold.id not in self.shown.hold_ids)
            self._newly_held_ids = {row.id for row in rows if any(new.covering(row))}

    def _concerned(self, rows: Sequence[Delay]) -> list[Delay]:
        """A signal by key passes by the delays that wait for none, and does not count them as missed."""
        is_signal_by_key = self.name == "signal" and "ids" not in self.given
        return [row for row in rows if row.on_signal or not is_signal_by_key]

    def _change(self, tx: Transaction, rows: Sequence[Delay], now: datetime) -> list[Delay]:
        actor, reason = self.caller.actor, self.given.get("reason")
        if self.to is not None:
            is_stated = "until" in self.given
            return steering.reschedule(tx, rows, self.to, now, actor, reason, is_stated, self._stopped_ids)
        if self.name == "cancel":
            return steering.cancel(tx, rows, now, actor, reason)
        if self.name == "resume":
            return steering.resume(tx, rows, now, actor, reason)
        if self.notice_id:
            return notices.deliver_signal(tx, rows, self.notice_id, now)
        sent = SentSignal(actor, reason, now, self.given.get("data", "{}"), self.given.get("by"))
        return notices.signal_only(tx, rows, sent, now)

    @cached_property
    def _expected_deadlines(self) -> dict[int, datetime]:
        return dict(zip(self.given.get("ids", ()), self.given.get("if_due_at", ()), strict=False))

    def _has_moved(self, row: Delay) -> bool:
        expected = self._expected_deadlines.get(row.id)
        # The command line prints milliseconds, so no finer difference counts.
        return expected is not None and iso(expected) != iso(row.scheduled_at)

    def _is_meant(self, row: Delay) -> bool:
        """Tell whether the caller may steer the row, and the row is still what the caller saw."""
        is_as_shown = self.shown is None or (self.shown.shows(row) and row.id not in self._newly_held_ids)
        return self.caller.scope.covers(row) and is_as_shown and not self._has_moved(row)

    def _cause(self, row: Delay, now: datetime) -> str | None:
        """Name what keeps the action from changing a row, as far as the row itself tells."""
        if not self.caller.scope.covers(row):
            return "forbidden"
        if self.name not in row.actions:
            return self._why_it_is_too_late(row)
        if row.id in self._newly_held_ids:
            return "held"
        if not self._is_meant(row):
            return "moved" if self._has_moved(row) else "changed"
        if self.to is not None and not steering.new_deadline(row, self.to, now, row.id in self._stopped_ids):
            return "out_of_range"
        return None

    def _why_it_is_too_late(self, row: Delay) -> str:
        if row.lease_until:
            return "starting"
        if self.name == "signal" and not row.on_signal:
            return "takes_no_signal"
        if row.signalled_at and (self.name == "signal" or row.is_waiting):
            return "signalled"
        if not row.is_waiting:
            return row.status
        return "timed_out" if row.only_awaits_its_turn else "resumed"

    def _account(
        self, rows: Sequence[Delay], changed: set[int], left_filter: Collection[int], now: datetime
    ) -> Step:
        missed = defaultdict(list)
        for row in rows:
            if row.id not in changed:
                # A run uses a signal once. So of its two waits on one key, the second goes on waiting.
                other_cause = "left_filter" if row.id in left_filter else "signal_used"
                missed[self._cause(row, now) or other_cause].append(row.id)
        pending = missed.pop("starting", [])
        return {"changed": sorted(changed), "missed": missed, "pending": pending}

"""Random lists in any order, with repeats, retries, cancels, purges and every ``if_waiting``.

The model knows runs only by key and time. It has no notion of a purge or of a place in a list, so the ledger
passes only if neither changes anything.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from airflow_delay_provider import DelayedRun, DelayError, DelayHook
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import utcnow
from tests.support import MODEL_EXAMPLES, attempt, on_each_kind, retry_of, start

NOW = datetime(2031, 3, 4, tzinfo=UTC)
# All have passed, so that any waiting run can be started.
TIMES = st.sampled_from([NOW - timedelta(days=days) for days in (1, 2, 3)])
ENTRIES = st.tuples(st.sampled_from("ab"), TIMES, st.sampled_from(["ann", "bob"]))
IF_WAITING = st.sampled_from(["add", "replace", "keep"])
hook = DelayHook("admin")


@dataclass(eq=False)
class Run:
    at: datetime
    data: str
    status: str = "waiting"


@dataclass
class Key:
    """``answering`` has the run that answers for each time, and ``waiting`` is oldest first."""

    answering: dict = field(default_factory=dict)
    waiting: list = field(default_factory=list)

    def withdraw(self, runs):
        self.answering = {at: run for at, run in self.answering.items() if run not in runs}
        self.waiting = [run for run in self.waiting if run not in runs]

    def ask(self, at, data, if_waiting):
        """Return the run that answers for the request."""
        known = self.answering.get(at)
        if known and known.at == at and known.status == "waiting":
            known.data = known.data if if_waiting == "keep" else data
            if if_waiting == "replace":
                self.withdraw([run for run in self.waiting if run is not known])
            return known
        if known and self.stands(known, if_waiting):
            return known
        if if_waiting == "keep" and self.waiting:
            self.answering[at] = self.waiting[-1]
            return self.waiting[-1]
        if if_waiting == "replace":
            self.withdraw(self.waiting)
        self.waiting.append(new := Run(at, data))
        self.answering[at] = new
        return new

    def stands(self, known, if_waiting):
        if known.status == "cancelled":
            return if_waiting == "add" or not self.waiting
        return known.status == "started" or if_waiting != "replace"


def contradicts_itself(entries, if_waiting):
    names = [(key, at if if_waiting == "add" else None) for key, at, _ in set(entries)]
    return len(set(names)) < len(names)


class Lists(RuleBasedStateMachine):
    def __init__(self, ledger, clock, schedule):
        super().__init__()
        with ledger.connect() as live:
            for table in schema.metadata.sorted_tables:
                live.execute(table.delete())
        self.ledger, self.clock, self.schedule = ledger, clock, schedule
        self.keys, self.started = defaultdict(Key), []

    def tick(self):
        self.clock.shift(timedelta(seconds=1))
        return utcnow()

    def send(self, by, entries, **options):
        runs = [DelayedRun(dag_id="target", key=key, at=at, data=data) for key, at, data in entries]
        self.schedule(runs, by, **options)

    @rule(
        entries=st.lists(ENTRIES, max_size=4),
        if_waiting=IF_WAITING,
        cancel_missing=st.booleans(),
        is_retried=st.booleans(),
    )
    def send_a_list(self, entries, if_waiting, cancel_missing, is_retried):
        by = attempt(run_id=f"night {self.tick()}", run_after=utcnow())
        options = {"if_waiting": if_waiting, "cancel_missing": cancel_missing}
        if contradicts_itself(entries, if_waiting):
            with pytest.raises(DelayError, match="is named twice"):
                self.send(by, entries, **options)
            return
        self.send(by, entries, **options)
        named = [self.keys[key].ask(at, data, if_waiting) for key, at, data in dict.fromkeys(entries)]
        for key in self.keys.values() if cancel_missing else ():
            key.withdraw([run for run in key.waiting if run not in named])
        if is_retried:
            self.send(retry_of(by), entries[::-1], **options)

    def end_one(self, choice, status):
        rows = hook.list(status="waiting")
        row = rows[choice % len(rows)]
        key = self.keys[row.key]
        (run,) = [run for run in key.waiting if run.at == row.scheduled_at]
        run.status = status
        key.waiting.remove(run)
        return row

    @precondition(lambda self: any(key.waiting for key in self.keys.values()))
    @rule(choice=st.integers(0, 5))
    def cancel(self, choice):
        hook.cancel(self.end_one(choice, "cancelled").id)

    @precondition(lambda self: any(key.waiting for key in self.keys.values()))
    @rule(choice=st.integers(0, 5))
    def start_a_run(self, choice):
        (row,) = start(self.ledger, self.end_one(choice, "started"))
        assert (row.key, row.scheduled_at) not in self.started
        self.started.append((row.key, row.scheduled_at))

    @rule()
    def purge(self):
        purging.purge(self.ledger, Filter(), self.tick(), utcnow())

    @invariant()
    def just_what_was_asked_for_waits_with_its_latest_data(self):
        rows = [
            (row.key, row.scheduled_at, hook.data(row.id)["value"]) for row in hook.list(status="waiting")
        ]
        runs = [(name, run.at, run.data) for name, key in self.keys.items() for run in key.waiting]
        assert sorted(rows) == sorted(runs)


@on_each_kind
def test_a_key_and_a_time_are_one_run(ledger, schedule, monkeypatch):
    monkeypatch.setattr(ledger, "now", utcnow)
    limits = {"max_examples": MODEL_EXAMPLES, "stateful_step_count": 20, "deadline": None}
    seeded = settings(**limits, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    with time_machine.travel(NOW, tick=False) as clock:
        run_state_machine_as_test(lambda: Lists(ledger, clock, schedule), settings=seeded)

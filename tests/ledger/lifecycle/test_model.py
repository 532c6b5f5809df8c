"""Random arms, retries, clears, actions, crashes and ticks, against a small model of the promises."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from airflow_delay_provider.ledger.conditions import holds, notices
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.lifecycle import arming, delayed_runs, firing, pauses, starts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import Attempt, Delay, Status
from tests.support import (
    GRACE,
    MODEL_EXAMPLES,
    RUN_AFTER,
    attempt,
    clear_of,
    on_each_kind,
    request_for,
    retry_of,
    steer,
)

TASKS = st.integers(0, 3)
CLIENTS = st.integers(0, 1)
SPANS = st.sampled_from([timedelta(seconds=seconds) for seconds in (1, 10, 60)])


@dataclass
class Task:
    """The promise to one task. ``state`` is waiting, starting, executed, started or cancelled."""

    by: Attempt
    row: Delay
    deadline: datetime
    state: str = "waiting"
    resumed_at: datetime | None = None
    # An action that no try has seen yet outlives a clear.
    has_unseen_action: bool = False
    has_ended: bool = False
    was_cancelled_late: bool = False
    # The start check has told its next task to wait, and the keeper has not called that back.
    is_put_off: bool = False


def state_of(row):
    return "starting" if row.lease_until else "started" if row.started_at else row.status


class Promises(RuleBasedStateMachine):
    """Tasks 0 and 1 pause, and 2 and 3 arm delayed runs. Even and odd ones share a client and a key."""

    def __init__(self, ledger):
        super().__init__()
        with ledger.connect() as live:
            for table in schema.metadata.sorted_tables:
                live.execute(table.delete())
        self.ledger, self.now = ledger, RUN_AFTER
        ledger.now = lambda: self.now
        self.tasks, self.holds, self.cancels = {}, [], {}
        self.stale_claims, self.runs = [], Counter()

    def tick(self):
        self.now += timedelta(milliseconds=1)
        return self.now

    def arm(self, number, by, span):
        client, target = number % 2, "target" if number > 1 else None
        request = request_for(client_id=client, key=f"k{client}", target_dag_id=target)
        row = arming.arm(
            self.ledger, by, request._replace(created_at=self.tick(), scheduled_at=self.now + span)
        )
        return notices.collect(self.ledger, [row], self.now)[0]

    def is_held(self, task):
        held_since = [
            hold.created_at for hold in self.lasting_holds() if hold.client_id == task.row.client_id
        ]
        return any(task.resumed_at is None or task.resumed_at < since for since in held_since)

    def lasting_holds(self):
        return [hold for hold in self.holds if hold.ends_at > self.now]

    def steered(self, task, changed):
        """An action is acknowledged if and only if the delay waits."""
        assert bool(changed) == (task.state == "waiting")
        task.has_unseen_action |= bool(changed)
        return bool(changed)

    @initialize(spans=st.tuples(SPANS, SPANS, SPANS, SPANS))
    def arm_all(self, spans):
        for number, span in enumerate(spans):
            by = attempt(run_id=f"run{number}", triggered_at=self.now)
            self.tasks[number] = Task(by, self.arm(number, by, span), self.now + span)

    @rule(number=TASKS, span=SPANS, fails_early=st.booleans())
    def retry(self, number, span, fails_early):
        if (task := self.tasks[number]).has_ended:
            return
        self.stale_claims.append(firing.Claim.of(task.row))
        task.by = retry_of(retry_of(task.by) if fails_early else task.by)
        task.row, task.has_unseen_action = self.arm(number, task.by, span), False
        if task.state == "waiting" and self.cancels.get(number % 2, RUN_AFTER) > task.by.triggered_at:
            task.state, task.has_unseen_action = "cancelled", True

    @rule(number=TASKS, span=SPANS, cancel_comes_first=st.booleans())
    def clear(self, number, span, cancel_comes_first):
        task = self.tasks[number]
        self.stale_claims.append(firing.Claim.of(task.row))
        by = clear_of(task.by)._replace(triggered_at=self.tick())
        if cancel_comes_first:
            self.cancel_by_key(number % 2)
        new = self.tasks[number] = Task(by, self.arm(number, by, span), self.now + span)
        if task.has_unseen_action and task.state in ("waiting", "starting", "cancelled"):
            new.deadline, new.resumed_at = task.deadline, task.resumed_at
        if task.has_unseen_action and task.state == "cancelled":
            new.state, new.was_cancelled_late = "cancelled", task.was_cancelled_late
        elif cancel_comes_first:
            new.state, new.has_unseen_action = "cancelled", True

    @rule(number=TASKS)
    def task_follows(self, number):
        task = self.tasks[number]
        if task.row.target_dag_id:
            pauses.settle(
                self.ledger, {task.row.id: task.by.ti_id}, self.tick(), "keeper", (Status.ERROR, ""), False
            )
            task.has_ended = True
        else:
            pauses.catch_up(self.ledger, task.by)
        task.has_unseen_action = False

    @rule(number=TASKS)
    def cancel(self, number):
        task = self.tasks[number]
        is_cancelled = bool(steer(self.ledger, "cancel", task.row, now=self.tick()))
        assert is_cancelled == (task.state in ("waiting", "starting", "executed"))
        if is_cancelled:
            task.was_cancelled_late = task.state != "waiting"
            task.state, task.has_unseen_action = "cancelled", True

    @rule(number=TASKS)
    def next_task_asks(self, number):
        task = self.tasks[number]
        if not (
            task.row.token in self.runs or task.state in ("executed", "started") or task.was_cancelled_late
        ):
            return
        verdict = starts.ask(self.ledger, [task.row.id], self.tick, GRACE)
        must_wait = task.state in ("starting", "executed") and self.is_held(task)
        assert (bool(verdict.cancelled), bool(verdict.waiting)) == (task.state == "cancelled", must_wait)
        if task.state != "cancelled":
            task.state, task.is_put_off = ("executed", True) if must_wait else ("started", False)

    @rule(client=CLIENTS)
    def cancel_by_key(self, client):
        notices.remember(self.ledger, notices.Notice("cancel", f"k{client}", "admin", self.tick()))
        self.cancels[client] = self.now
        for number in (client, client + 2):
            self.cancel(number)

    @rule(number=TASKS)
    def resume(self, number):
        task = self.tasks[number]
        resumed = steer(self.ledger, "resume", task.row, now=self.tick())
        if task.state == "executed":
            assert bool(resumed) == task.is_put_off
            task.resumed_at, task.is_put_off = self.now if resumed else task.resumed_at, False
        elif self.steered(task, resumed):
            task.deadline, task.resumed_at = min(task.deadline, self.now), self.now

    @rule(number=TASKS, span=SPANS)
    def reschedule(self, number, span):
        task, to = self.tasks[number], self.tick() + span
        if self.steered(task, steer(self.ledger, "reschedule", task.row, to=to, now=self.now)):
            task.deadline, task.resumed_at = to, None

    @rule(client=CLIENTS, span=SPANS)
    def hold(self, client, span):
        wanted = Hold(0, client, None, None, None, "admin", None, self.tick(), self.now + 5 * span)
        self.holds.append(holds.insert(self.ledger, wanted))
        holds.catch_due(self.ledger, self.holds[-1])

    @rule()
    def release(self):
        for hold in self.lasting_holds()[:1]:
            assert holds.release(self.ledger, hold.id, self.now, "admin")
            self.holds.remove(hold)

    def expect_firing(self, task, state):
        if task.state == "waiting" and task.deadline <= self.now:
            if self.cancels.get(task.row.client_id, RUN_AFTER) > task.by.triggered_at:
                task.state, task.has_unseen_action = "cancelled", True
            elif not self.is_held(task):
                task.state = state

    @rule()
    def triggers_of_old_tries_fire(self):
        firing.fire(self.ledger, self.stale_claims, self.tick(), GRACE)

    @rule(after=SPANS, crash=st.sampled_from([None, "before the run exists", "after the run exists"]))
    def keeper_works(self, after, crash):
        self.now += after
        ledger, now = self.ledger, self.tick()
        abandoned = delayed_runs.abandoned(ledger, now)
        delayed_runs.complete(ledger, [row for row in abandoned if row.token in self.runs], now)
        delayed_runs.release(ledger, abandoned, now)
        holds.put_back(ledger, now)
        marked = [row for row in queries.get_many(ledger, pauses.changed(ledger)) if not row.target_dag_id]
        firing.fire(ledger, [*map(firing.Claim.of, pauses.due(ledger, now) + marked)], now, GRACE)
        existing = set(self.runs)
        leased, _ = delayed_runs.lease(ledger, delayed_runs.due(ledger, "target", now, 9), now, GRACE, 9)
        if crash != "before the run exists":
            self.runs.update(row.token for row in leased)
        if not crash:
            delayed_runs.complete(ledger, leased, now)
        for task in self.tasks.values():
            if task.is_put_off:
                holds_it = queries.get(ledger, task.row.id).set_aside_by
                assert holds_it == 0 or holds_it in [hold.id for hold in self.lasting_holds()]
                task.is_put_off = bool(holds_it)
            if task.row.id in [row.id for row in abandoned]:
                task.state = "executed" if task.row.token in existing else "waiting"
            self.expect_firing(task, "starting" if crash and task.row.target_dag_id else "executed")

    @invariant()
    def the_ledger_keeps_the_promises(self):
        rows = queries.search(self.ledger, Filter(), order_by="id")
        found = [(state_of(row), row.scheduled_at) for row in rows]
        assert found == [(task.state, task.deadline) for task in self.tasks.values()]
        assert set(self.runs.values()) <= {1}
        for row in rows:
            assert row.executed_at is None or row.executed_at >= row.scheduled_at
            if row.token and not row.lease_until and not row.is_cancelled_late:
                assert (row.token in self.runs) == (row.status == "executed")

    def teardown(self):
        """Nothing is lost: given time and a keeper, all that waits fires."""
        for after in (timedelta(seconds=10), timedelta(seconds=60), timedelta(days=1)):
            self.keeper_works(after, crash=None)
            self.the_ledger_keeps_the_promises()
        assert {task.state for task in self.tasks.values()} <= {"executed", "started", "cancelled"}


@on_each_kind
def test_no_delay_is_early_lost_doubled_or_fired_after_a_cancel(ledger):
    limits = {"max_examples": MODEL_EXAMPLES, "stateful_step_count": 15, "deadline": None}
    seeded = settings(**limits, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(lambda: Promises(ledger), settings=seeded)

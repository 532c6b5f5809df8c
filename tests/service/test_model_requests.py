"""Random requests, each of which may be killed halfway and may be repeated at any later point.

Client 1 has bookings and gates, which cancels reach. Client 2 has a throttle and digests.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
import sqlalchemy as sa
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

from airflow_delay_provider import Debounce, DelayedRun, DelayHook, Throttle
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.conditions import holds, throttles
from airflow_delay_provider.ledger.keys import series
from airflow_delay_provider.ledger.lifecycle import delayed_runs, firing, following, pauses, purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import Attempt, Delay, utcnow
from airflow_delay_provider.service import actions, scheduling
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.timing.deadline import TimeRules
from tests.support import (
    GRACE,
    MODEL_EXAMPLES,
    arm_as_task,
    attempt,
    book,
    clear_of,
    end_task,
    on_each_kind,
    retry_of,
)

START = datetime(2031, 3, 4, tzinfo=UTC)
SECOND = timedelta(seconds=1)
TIMES = st.sampled_from([START + n * 100 * SECOND for n in range(-1, 3)])
# The statement at which a request's process dies, if it gets that far.
KILLS = st.none() | st.integers(1, 25)
LIMIT, PER = 2, 60 * SECOND
hook = DelayHook("admin")


class Killed(Exception):
    pass


@dataclass
class Series:
    """What has been promised for one key. ``waiting`` maps each time to those that ``keep`` declined."""

    waiting: dict = field(default_factory=dict)
    fired: set = field(default_factory=set)
    cancelled: set = field(default_factory=set)

    def ask(self, at, if_waiting, syncs=False):
        if at in self.fired or (syncs and at in self.cancelled and not self.waiting):
            return
        if at in self.waiting:
            self.waiting = {at: self.waiting[at]} if if_waiting == "replace" else self.waiting
        elif if_waiting == "keep" and self.waiting:
            if not any(at in declined for declined in self.waiting.values()):
                list(self.waiting.values())[-1].add(at)
        else:
            self.waiting = (self.waiting if if_waiting == "add" else {}) | {at: set()}
            self.cancelled.discard(at)


@dataclass
class Run:
    """A run with gates on one key. ``got`` holds the signals of its present gate."""

    by: Attempt
    row: Delay | None = None
    needs: int = 0
    got: list = field(default_factory=list)
    used: set = field(default_factory=set)
    state: str = "between gates"


class Requests(RuleBasedStateMachine):
    def __init__(self, ledger, clock):
        super().__init__()
        with ledger.connect() as live:
            for table in schema.metadata.sorted_tables:
                live.execute(table.delete())
        clock.move_to(START)
        self.ledger, self.clock, self.numbers = ledger, clock, count()
        self.sent, self.series, self.runs = [], defaultdict(Series), []
        self.signals, self.cancels, self.held_until = [], [], defaultdict(lambda: START)
        self.throttled, self.endings, self.items, self.digests = [], [], [], []
        self.started, self.last_night = set(), None

    def tick(self, span=timedelta(milliseconds=1)):
        self.clock.shift(span)
        return utcnow()

    def everything(self):
        tables = (schema.delays, schema.history, schema.notices, schema.holds, schema.items)
        return [self.ledger.read(sa.select(table).order_by(table.c.id)) for table in tables]

    def surviving(self, kill, first, again):
        """Make a call that dies at a statement, and then another as its sender would."""
        statements = count(1)

        def die(_connection, _cursor, statement, *_):
            if next(statements) == kill:
                raise Killed

        self.tick()
        sa.event.listen(self.ledger.engine, "before_cursor_execute", die)
        try:
            with suppress(Killed):
                return first()
        finally:
            sa.event.remove(self.ledger.engine, "before_cursor_execute", die)
        return again()

    def send(self, kill, request):
        """``request`` takes an id, and returns its answer."""
        request_id = f"request {next(self.numbers)}"
        answer = self.surviving(kill, *[lambda: request(request_id)] * 2)
        self.sent.append((lambda: request(request_id), answer))

    def steer(self, kill, action, **given):
        def request(request_id):
            report = actions.steer(self.ledger, action, given | {"request_id": request_id}, Caller("admin"))
            return report.changed.ids.tolist(), report.missed, report.remembered

        self.send(kill, request)

    def arm(self, kill, by, **terms):
        """Return the try that armed the delay in the end, and its row."""
        calls = [lambda by=each: (by, arm_as_task(self.ledger, by, **terms)) for each in (by, retry_of(by))]
        return self.surviving(kill, *calls)

    def new_attempt(self, **names):
        return attempt(run_id=f"run {next(self.numbers)}", run_after=self.tick(), **names)

    @precondition(lambda self: self.sent)
    @rule(choice=st.integers(0, 99))
    def repeat(self, choice):
        request, answer = self.sent[choice % len(self.sent)]
        # A repeated hold finishes this step, in case its first call was cut short.
        for hold in holds.active(self.ledger, self.ledger.now()):
            holds.catch_due(self.ledger, hold)
        before = self.everything()
        assert (request(), self.everything()) == (answer, before)

    @rule(at=TIMES, if_waiting=st.sampled_from(["replace", "keep", "add"]), kill=KILLS)
    def book_over_rest(self, at, if_waiting, kill):
        fields = {"key": if_waiting, "client_id": 1, "at": at, "if_waiting": if_waiting}
        self.send(kill, lambda request_id: book(self.ledger, **fields, request_id=request_id)[:2])
        self.series[if_waiting].ask(at, if_waiting)

    def schedule(self, by, key, at):
        run = DelayedRun(dag_id="target", key=key, at=at, client_id=1)
        return scheduling.schedule_runs(self.ledger, Caller("task", attempt=by), [run], UTC)

    @rule(at=TIMES, kill=KILLS)
    def sync_a_list(self, at, kill):
        by = self.new_attempt(task_id="sync")
        self.surviving(
            kill, lambda: self.schedule(by, "sync", at), lambda: self.schedule(retry_of(by), "sync", at)
        )
        self.series["sync"].ask(at, "replace", syncs=True)

    @rule(is_cleared=st.booleans())
    def schedule_for_now(self, is_cleared):
        """Each retry names another time, and is a repeat all the same. A clear is new."""
        if is_cleared and self.last_night:
            tries = self.last_night
            self.sent = [each for each in self.sent if getattr(each[0], "tries", None) is not tries]
            tries.append(clear_of(tries[-1])._replace(triggered_at=self.tick()))
        else:
            tries = self.last_night = [self.new_attempt(task_id="now")]

        def retry():
            tries.append(retry_of(tries[-1]))
            return self.schedule(tries[-1], "now", self.tick())

        retry.tries = tries
        self.sent.append((retry, self.schedule(tries[-1], "now", self.tick())))
        self.series["now"].ask(utcnow(), "replace", syncs=True)

    def meet_notices(self, run):
        since = run.by.triggered_at or run.by.run_after
        if any(at >= since for at in self.cancels):
            run.state = "cancelled"
        for at, number in self.signals:
            if run.state == "waiting" and at >= since and number not in run.used and len(run.got) < run.needs:
                run.got.append(number)
                run.used.add(number)

    def arm_gate(self, run, by, needs, kill):
        terms = {"key": "gate", "client_id": 1, "on_signal": "go", "flow": Flow("add", signals=needs)}
        run.by, run.row = self.arm(kill, by, **terms)
        # Only a wait that its signals have ended has used them up.
        unused = run.got if len(run.got) < run.needs else []
        run.needs, run.got, run.state = needs, unused, "waiting"
        self.meet_notices(run)
        pauses.catch_up(self.ledger, run.by)

    @rule()
    def trigger_a_run(self):
        self.runs = (
            [*self.runs[-1:], Run(self.new_attempt())]
            if all(r.state != "waiting" for r in self.runs)
            else self.runs
        )

    @precondition(lambda self: self.runs)
    @rule(choice=st.integers(0, 1), needs=st.integers(1, 2), kill=KILLS, is_cleared=st.booleans())
    def go_on_with_a_run(self, choice, needs, kill, is_cleared):
        run = self.runs[choice % len(self.runs)]
        if is_cleared and run.row:
            self.arm_gate(run, clear_of(run.by)._replace(triggered_at=self.tick()), needs, kill)
        elif run.state == "waiting":
            run.by, run.row = self.arm(kill, retry_of(run.by))
        else:
            names = {"run_id": run.by.run_id, "run_after": run.by.run_after}
            self.arm_gate(run, attempt(task_id=f"gate {next(self.numbers)}", **names), needs, kill)

    def let_tasks_follow(self):
        for run in self.runs:
            if run.state == "waiting":
                self.meet_notices(run)
                pauses.catch_up(self.ledger, run.by)

    @rule(kill=KILLS)
    def signal(self, kill):
        number = next(self.numbers)
        self.steer(kill, "signal", key="gate", data=f'{{"n":{number}}}')
        self.signals.append((utcnow(), number))
        self.let_tasks_follow()

    @rule(key=st.sampled_from([None, "gate", "replace", "add", "sync"]), kill=KILLS)
    def cancel(self, key, kill):
        self.steer(kill, "cancel", client_id=1, **{"key": key} if key else {"all": True})
        for each in (each for name, each in self.series.items() if key in (None, name) and each.waiting):
            each.cancelled, each.waiting = each.cancelled | set(each.waiting), {}
        self.cancels += [utcnow()] if key in (None, "gate") else []
        self.let_tasks_follow()

    @rule(client=st.integers(1, 2), kill=KILLS)
    def hold(self, client, kill):
        self.send(
            kill, lambda request_id: hook.hold(client_id=client, duration="90s", request_id=request_id).id
        )
        self.held_until[client] = utcnow() + 90 * SECOND

    @rule()
    def purge(self):
        oldest = min((run.by.run_after for run in self.runs), default=None)
        purging.purge(self.ledger, Filter(), self.tick(), utcnow(), oldest_live_run=oldest)

    @rule(is_pause=st.booleans(), many=st.integers(1, 3), kill=KILLS)
    def throttle(self, is_pause, many, kill):
        for key in (f"mail {next(self.numbers)}" for _ in range(many)):
            self.throttled.append(key)
            if is_pause:
                flow = Flow("add", throttle="mail", limit=LIMIT, per=PER)
                self.arm(
                    kill, self.new_attempt(), key=key, client_id=2, flow=flow, rules=TimeRules(throttle=True)
                )
            else:
                fields = {"key": key, "client_id": 2, "throttle": Throttle("mail", LIMIT, PER)}
                self.send(
                    kill,
                    lambda request_id, fields=fields: book(self.ledger, **fields, request_id=request_id)[:2],
                )

    @rule(is_pause=st.booleans(), is_old_run=st.booleans(), kill=KILLS)
    def comment(self, is_pause, is_old_run, kill):
        self.items.append(data := {"n": next(self.numbers)})
        if is_pause:
            by = self.new_attempt()
            by = by._replace(run_after=by.run_after - is_old_run * 50 * SECOND)
            flow = Flow("replace", max_wait=100 * SECOND, collect=True)
            self.arm(kill, by, key="doc", client_id=2, data=data, flow=flow, rules=TimeRules(duration="40s"))
        else:
            fields = {"key": "doc", "client_id": 2, "duration": "40s", "data": data}
            digest = Debounce(max_wait="100s", collect=True)
            self.send(
                kill,
                lambda request_id: book(self.ledger, **fields, debounce=digest, request_id=request_id)[:2],
            )

    def has_fired(self, row):
        output = queries.output_of(self.ledger, row)
        assert (
            max(row.scheduled_at, row.stated_at or START - 100 * SECOND) <= row.executed_at
            or row.key == "doc"
        )
        assert self.held_until[row.client_id] <= row.executed_at
        if row.key == "doc":
            self.digests += output["collected"]
        elif row.throttle:
            self.endings.append((row.executed_at, row.key))
        elif row.key == "gate":
            (run,) = [run for run in self.runs if run.row and run.row.id == row.id and run.state == "waiting"]
            assert [each["n"] for each in output["signals"]] == run.got
            assert (output["signal"] is not None) == (len(run.got) == run.needs)
            run.state = "between gates"
        else:
            each = self.series[row.key]
            assert row.stated_at not in each.fired
            each.fired |= {row.stated_at, *each.waiting.pop(row.stated_at)}

    @rule(seconds=st.sampled_from([1, 30, 70]), dies=st.sampled_from([None, "before a run exists", "after"]))
    def keeper_works(self, seconds, dies):
        ledger, now = self.ledger, self.tick(seconds * SECOND)
        holds.put_back(ledger, now)
        throttles.put_back(ledger, now)
        marked = [
            row for row in queries.get_many(ledger, pauses.changed(ledger)) if row.is_pause and row.is_waiting
        ]
        found = firing.fire(ledger, [*map(firing.Claim.of, pauses.due(ledger, now) + marked)], now, GRACE)
        fired = [row for row in found.values() if row.status == "executed"]
        leased, _ = delayed_runs.lease(ledger, delayed_runs.due(ledger, "target", now, 99), now, GRACE, 99)
        if dies:
            now = self.tick(delayed_runs.LEASE)
        if dies == "before a run exists":
            delayed_runs.release(ledger, delayed_runs.abandoned(ledger, now), now)
        else:
            assert self.started.isdisjoint(row.token for row in leased)
            self.started.update(row.token for row in leased)
            fired += delayed_runs.complete(ledger, leased, now)
        for row in fired:
            self.has_fired(row)
        following.finish(ledger, fired)
        for row in queries.get_many(ledger, pauses.changed(ledger)):
            if not row.is_waiting:
                end_task(ledger, row)

    @invariant()
    def just_what_was_promised_waits(self):
        rows = queries.search(self.ledger, Filter(status="waiting", client_id=1))
        booked = sorted((key, at) for key, each in self.series.items() for at in each.waiting)
        assert sorted((row.key, row.scheduled_at) for row in rows if not row.is_pause) == booked
        gates = {run.row.id: len(run.got) for run in self.runs if run.state == "waiting"}
        assert {row.id: row.signals_received for row in rows if row.is_pause} == gates
        times = sorted(at for at, _ in self.endings)
        assert all(later - earlier >= PER for earlier, later in zip(times, times[LIMIT:], strict=False))

    def teardown(self):
        """Nothing is lost: given time and a keeper, all that waits fires."""
        for _ in range(3 + 2 * len(self.throttled)):
            if queries.count(self.ledger, Filter(status="waiting")):
                self.keeper_works(3600, dies=None)
                self.just_what_was_promised_waits()
        assert queries.count(self.ledger, Filter(status="waiting")) == 0
        assert sorted(self.digests, key=lambda item: item["n"]) == self.items
        assert sorted(key for _, key in self.endings) == sorted(self.throttled)


@on_each_kind
@pytest.mark.usefixtures("any_target")
def test_each_request_counts_once_and_nothing_fires_early_twice_or_never(ledger, monkeypatch):
    # Room for three items, so that digests fill up.
    monkeypatch.setattr(series, "MAX_DATA_BYTES", 30)
    monkeypatch.setattr(ledger, "now", utcnow)
    limits = {"max_examples": MODEL_EXAMPLES, "stateful_step_count": 30, "deadline": None}
    seeded = settings(**limits, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    with time_machine.travel(START, tick=False) as clock:
        run_state_machine_as_test(lambda: Requests(ledger, clock), settings=seeded)

"""Random votes and random stopped clocks, each against a model that counts in the plainest way."""

from datetime import timedelta

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_delay_provider import DelayHook
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.conditions import holds, stopped_clocks
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import utcnow
from tests.ledger.conditions.test_stopped_clocks import OFFICE, at, wait
from tests.support import (
    HOUR,
    MODEL_EXAMPLES,
    arm_as_task,
    attempt,
    clear_of,
    end,
    fire,
    on_each_kind,
    retry_of,
)

hook = DelayHook("admin")
seeded = settings(
    max_examples=MODEL_EXAMPLES,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
NEEDED = 3


def empty(ledger):
    with ledger.connect() as live:
        for table in schema.metadata.sorted_tables:
            live.execute(table.delete())


class Ballot:
    """One run's waits on one key, in sequence. ``cast`` holds the votes that no wait has used yet."""

    def __init__(self, ledger):
        self.ledger, self.cast, self.waits = ledger, [], 0
        self.next_wait()

    def arm(self, by):
        self.by = by
        self.row = arm_as_task(self.ledger, by, on_signal="approve", flow=Flow("add", signals=NEEDED))

    def next_wait(self):
        self.waits += 1
        self.arm(attempt(task_id=f"wait{self.waits}"))

    def vote(self, number, name, by_id):
        hook.signal(self.row.id if by_id else None, by=name, data={"n": number}, key=None if by_id else "k")
        self.cast = [each for each in self.cast if name is None or each[0] != name] + [(name, number)]

    def check(self):
        row = hook.get(self.row.id)
        assert [each["n"] for each in queries.output_of(self.ledger, row)["signals"]] == [
            n for _, n in self.cast
        ]
        assert bool(row.signalled_at) == (len(self.cast) == NEEDED)
        if row.signalled_at:
            end(self.ledger, row)
            self.cast = []
            self.next_wait()
            self.check()


VOTES = st.tuples(st.sampled_from(["ana", "bob", "eve", None]), st.booleans())


@on_each_kind
@seeded
@given(steps=st.lists(VOTES | st.sampled_from(["time out", "retry", "clear"]), min_size=6, max_size=14))
def test_no_vote_is_lost_or_counted_twice(ledger, steps):
    empty(ledger)
    ballot = Ballot(ledger)
    for number, step in enumerate(steps):
        if step == "time out":
            end(ledger, hook.get(ballot.row.id), ballot.row.scheduled_at)
            ballot.next_wait()
        elif step == "retry":
            ballot.arm(retry_of(ballot.by))
        elif step == "clear":
            ballot.arm(clear_of(ballot.by)._replace(triggered_at=utcnow()))
        else:
            ballot.vote(number, *step)
        ballot.check()


STOPS = st.tuples(st.just("stop"), st.integers(1, 30))
PASSING = st.tuples(st.just("pass"), st.integers(1, 12))
OTHERS = st.tuples(st.sampled_from(["release", "keeper", "purge"]), st.integers(0, 3))


@on_each_kind
@seeded
@given(is_business=st.booleans(), steps=st.lists(STOPS | PASSING | OTHERS, min_size=6, max_size=14))
def test_a_delay_has_as_long_left_as_its_clock_has_not_run(ledger, is_business, steps):
    empty(ledger)
    now, left, ends = at(0, 9), 20 * HOUR, {}
    ledger.now = lambda: now
    row = wait(ledger, duration="20h", **{"window": OFFICE, "business_time": True} if is_business else {})
    for action, number in steps:
        lasting = [hold_id for hold_id, ends_at in ends.items() if ends_at > now]
        if action == "stop":
            hold = hook.hold(key="ticket/7", duration=number * HOUR, stop_clock=True)
            ends[hold.id] = hold.ends_at
        elif action == "release" and lasting:
            ends[hook.release(lasting[number % len(lasting)]).id] = now
        elif action == "keeper":
            stopped_clocks.restart_ended(ledger, now)
            holds.put_back(ledger, now)
        elif action == "purge":
            purging.purge(ledger, Filter(), now, now)
        for _ in range(number if action == "pass" else 0):
            is_open = not is_business or (now.weekday() < 5 and 9 <= now.hour < 17)
            left -= HOUR * (is_open and all(ends_at <= now for ends_at in ends.values()))
            now += HOUR
        if left <= timedelta():
            break
        assert fire(ledger, hook.get(row.id), now).is_waiting
        assert hook.get(row.id).remaining == left

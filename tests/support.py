"""Builders that the tiers share."""

import gc
import json
import os
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from uuid6 import uuid7

from airflow_delay_provider import commands
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.keys import runs_by_key
from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.lifecycle import arming, delayed_runs, firing, pauses, starts
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.ledger.store.database import Transaction, atomic, transactional
from airflow_delay_provider.ledger.store.model import Attempt, DelayRequest, Status, utcnow
from airflow_delay_provider.ledger.store.options import Options
from airflow_delay_provider.service import filtering, operator_arming, scheduling
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.timing.deadline import TimeRules

ROOT = Path(__file__).parents[1]
RUN_AFTER = datetime(2026, 1, 1, tzinfo=UTC)
GRACE = timedelta(seconds=30)
HOUR = timedelta(hours=1)
DAY = timedelta(days=1)
ADD, REPLACE = Rule("add"), Rule("replace")
OFFICE_HOURS = json.dumps(
    {"days": "mon-fri", "hours": "09:00-17:00", "timezone": "UTC", "holidays": [], "jitter": 0.0, "draw": 0}
)

# For a test whose subject is the same on every database.
on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
on_each_kind = pytest.mark.parametrize("database", ["sqlite", "mariadb", "postgres"], indirect=True)
# How many random histories a model-based test tries. Raise it for a long run.
MODEL_EXAMPLES = int(os.environ.get("MODEL_EXAMPLES", 25))


def require(is_installed, what):
    """Skip where something is not installed, except in CI."""
    if not is_installed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Install {what}.")


def attempt(**changes):
    first = Attempt("dag", "run", "wait", -1, str(uuid7()), try_number=1, max_tries=3, run_after=RUN_AFTER)
    return first._replace(**changes)


def retry_of(earlier):
    return earlier._replace(ti_id=str(uuid7()), try_number=earlier.try_number + 1)


def clear_of(earlier):
    return retry_of(earlier)._replace(max_tries=earlier.try_number + 3, clear_number=earlier.clear_number + 1)


def request_for(seconds=3600, **changes):
    """``changes`` are fields of the request or of its options."""
    now, options = (
        utcnow(),
        {name: changes.pop(name) for name in Options.model_fields.keys() & changes.keys()},
    )
    usual = DelayRequest(
        now, now + timedelta(seconds=seconds), "{}", 0, Options(**{"delay_amount": seconds} | options)
    )
    return usual._replace(**changes)


def arm(ledger, by=None, seconds=3600, rule=ADD, **changes):
    """Write a row as a task would. Without ``by``, in a run of its own."""
    by = by or attempt(run_id=f"run_{uuid7()}")
    return arming.arm(ledger, by, request_for(seconds, **changes), rule=rule)


def arm_as_task(ledger, by, **terms):
    """Arm an hour's delay with the key ``k`` as an operator does, which looks for cancels and signals."""
    usual = operator_arming.Terms(TimeRules(duration="1h"), UTC, None, 0, "k")
    return operator_arming.arm(ledger, by, lambda: usual._replace(**terms), is_retry=False).delay


def arm_many(ledger, count, prefix="k", **changes):
    """Write delayed runs of ``target`` in bulk."""
    for first in range(0, count, 500):
        keys = (f"{prefix}{number}" for number in range(first, min(first + 500, count)))
        requests = [request_for(key=key, **{"target_dag_id": "target", **changes}) for key in keys]
        entries = [(request._replace(stated_at=request.scheduled_at), REPLACE) for request in requests]
        runs_by_key.book(ledger, runs_by_key.Booker.task(attempt()), entries)


def book(ledger, **fields):
    """Schedule a run of ``target`` with the key ``k``, as REST and the CLI do."""
    given = filtering.read(commands.ScheduleRun, {"target_dag_id": "target", "key": "k"} | fields)
    return scheduling.schedule_one(ledger, given, Caller("api"))


def actions_of(ledger, row):
    return [event.action for event in queries.history_of(ledger, row.id)]


def ids(rows):
    return [row.id for row in rows]


def fire(ledger, row, now=None):
    """Fire a pause as its trigger would, and return the row as it then is."""
    return firing.fire(ledger, [firing.Claim.of(row)], now or utcnow(), GRACE)[row.id]


def end_task(ledger, row, *, has_failed=False):
    """Note that the row's task has ended, as the keeper would."""
    return pauses.settle(ledger, {row.id: row.ti_id}, utcnow(), "keeper", (Status.ERROR, "Gone."), has_failed)


def lease(ledger, *rows, now=None):
    return delayed_runs.lease(ledger, rows, now or utcnow(), GRACE, len(rows))[0]


def start(ledger, *rows):
    """Record delayed runs as started, as the keeper would."""
    return begin_work(ledger, *delayed_runs.complete(ledger, lease(ledger, *rows), utcnow()))


def steer(ledger, action, *rows, to=(), now=None):
    """Resume, cancel or reschedule rows in the ledger alone, and return those that changed."""
    change = getattr(steering, action)
    arguments = (*([to] if to else []), now or utcnow(), "admin", None)
    return transactional(lambda tx: change(tx, tx.lock(ids(rows)), *arguments))(ledger)


def begin_work(ledger, *rows):
    """Record that the work after fired rows has started, and return the rows."""
    starts.count_as_started(ledger, rows, utcnow())
    return queries.get_many(ledger, ids(rows))


def end(ledger, row, now=None):
    """Take a pause through its firing, its task's end and the start of its next task."""
    end_task(ledger, row := fire(ledger, row, now))
    return begin_work(ledger, row)[0]


@contextmanager
def locked(ledger, *rows):
    with ledger.connect() as rival, atomic(rival):
        Transaction(rival).lock(ids(rows))
        yield


def keep_keepers_off(ledger):
    """Take the keeper's lease before an API server starts."""
    assert locks.lease(ledger, locks.KEEPER, "a test", ledger.now(), DAY)


def peak_memory(work):
    """Garbage is collected at once, or the figure would depend on how much the tests before have loaded."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.collect()
    gc.set_threshold(700, 0, 0)
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.set_threshold(*thresholds)
        gc.unfreeze()


class Race:
    """Starts two calls so that they collide: whichever wins gets less of a head start the next time."""

    def __init__(self):
        self._dice, self._lead, self._step = random.Random(1), 0.0, 0.0
        self.winners = set()

    def run(self, first, second):
        def after(pause, call):
            time.sleep(max(pause, 0))
            return call()

        lead = self._lead + self._dice.uniform(-0.002, 0.002)
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(after, lead, second)
            return after(-lead, first), other.result()

    def note(self, *, first_won):
        self.winners.add("first" if first_won else "second")
        # The step grows while one side keeps winning, so a few rounds find the lead at which they collide.
        step = -0.001 if first_won else 0.001
        self._step = self._step + step if self._step * step > 0 else step
        self._lead += self._step

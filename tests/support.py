"""Builders that the tiers share."""

import os
from datetime import UTC, datetime, timedelta

import pytest
from uuid6 import uuid7

from airflow_delay_provider.ledger import arming, delayed_runs, firing, locks, pauses
from airflow_delay_provider.ledger.model import Attempt, Request, Status, utcnow

RUN_AFTER = datetime(2026, 1, 1, tzinfo=UTC)
GRACE = timedelta(seconds=30)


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
    now = utcnow()
    usual = Request(now, now + timedelta(seconds=seconds), seconds, "seconds", "{}", client_id=0)
    return usual._replace(**changes)


def arm(ledger, by=None, seconds=3600, **changes):
    """Write a row as a task would. Without ``by``, in a run of its own."""
    by = by or attempt(run_id=f"run_{uuid7()}")
    return arming.arm(ledger, by, request_for(seconds, **changes))


def fire(ledger, row, now=None):
    """Fire a pause as its trigger would, and return the row as it then is."""
    return firing.fire(ledger, [firing.Claim.of(row)], now or utcnow(), GRACE)[row.id]


def end_task(ledger, row, *, has_failed=False):
    """Note that the row's task has ended, as the keeper would."""
    return pauses.settle(ledger, {row.id: row.ti_id}, utcnow(), "keeper", (Status.ERROR, "Gone."), has_failed)


def lease(ledger, *rows, now=None):
    return firing.lease(ledger, rows, now or utcnow(), GRACE, len(rows))[0]


def start(ledger, *rows):
    """Record delayed runs as started, as the keeper would."""
    return delayed_runs.complete(ledger, lease(ledger, *rows), utcnow())


def keep_keepers_off(ledger, length=timedelta(days=1)):
    """Take the keeper's lease before an API server starts. A length of zero gives it back."""
    assert locks.lease(ledger, locks.KEEPER, "a test", ledger.now(), length)

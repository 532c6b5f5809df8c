"""Builders that the tiers share."""

import os
from datetime import UTC, datetime, timedelta

import pytest
from uuid6 import uuid7

from airflow_delay_provider.ledger import arming
from airflow_delay_provider.ledger.model import Attempt, Request, utcnow

RUN_AFTER = datetime(2026, 1, 1, tzinfo=UTC)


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
    return retry_of(earlier)._replace(max_tries=earlier.try_number + 3)


def request_for(by, seconds=3600, **changes):
    now = utcnow()
    usual = Request(by.node_id, now, now + timedelta(seconds=seconds), seconds, "seconds", "{}", client_id=0)
    return usual._replace(**changes)


def arm(ledger, by=None, seconds=3600, **changes):
    """Write a row as a task would. Without ``by``, in a run of its own."""
    by = by or attempt(run_id=f"run_{uuid7()}")
    return arming.arm(ledger, by, request_for(by, seconds, **changes))

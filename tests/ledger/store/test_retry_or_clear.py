"""Telling a retry from a clear by what Airflow changes in each case."""

import pytest

from airflow_delay_provider.ledger.store.retry_or_clear import Try, classify
from tests.support import HOUR, RUN_AFTER, attempt

OWNER = attempt(try_number=2, max_tries=3, clear_number=1, run_started_at=RUN_AFTER)
LATER, EARLIER = RUN_AFTER + HOUR, RUN_AFTER - HOUR
NEXT = {"ti_id": "new", "try_number": 3}
REMADE = {"ti_id": "new", "try_number": 1, "clear_number": 0, "run_started_at": LATER}
EVENTS = {
    "the triggerer restarts": ({}, Try.OWNER),
    "another task is cleared": ({"clear_number": 2}, Try.OWNER),
    "the live run is set to queued": ({"run_started_at": LATER}, Try.OWNER),
    "a retry": (NEXT, Try.RETRY),
    "a retry after tries that never reached the ledger": (NEXT | {"try_number": 4}, Try.RETRY),
    "a clear": (NEXT | {"max_tries": 5, "clear_number": 2}, Try.CLEAR),
    "a clear of an ended run": (
        NEXT | {"max_tries": 5, "clear_number": 2, "run_started_at": LATER},
        Try.CLEAR,
    ),
    "a clear that does not reset the run": (NEXT | {"max_tries": 5}, Try.CLEAR),
    "a clear with no retries": (NEXT | {"max_tries": 2, "clear_number": 2}, Try.CLEAR),
    "a clear that keeps max_tries, or a retry after a sibling's": (NEXT | {"clear_number": 2}, Try.UNSURE),
    "a retry after the run was set to queued": (NEXT | {"run_started_at": LATER}, Try.UNSURE),
    "a manual run is made again": (REMADE | {"run_after": LATER}, Try.CLEAR),
    "a late try of a manual run that was made again": (REMADE | NEXT | {"run_after": LATER}, Try.CLEAR),
    "a scheduled run is made again": (REMADE, Try.CLEAR),
    "a late try of a scheduled run that was made again": (REMADE | NEXT, Try.UNSURE),
    "an earlier try still runs": ({"ti_id": "old", "try_number": 1}, Try.SUPERSEDED),
    "a try of the deleted run still runs": (NEXT | {"run_started_at": EARLIER}, Try.SUPERSEDED),
}


@pytest.mark.parametrize(("changes", "kind"), EVENTS.values(), ids=EVENTS)
def test_each_event_is_told_apart(changes, kind):
    assert classify(OWNER._replace(**changes), OWNER.owner) is kind


@pytest.mark.parametrize("changes", [NEXT, NEXT | {"clear_number": 2}, NEXT | {"run_started_at": LATER}])
def test_no_retry_follows_the_end_of_the_task(changes):
    assert classify(OWNER._replace(**changes), OWNER.owner, has_ended=True) is Try.CLEAR

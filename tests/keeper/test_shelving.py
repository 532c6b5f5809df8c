"""Which triggers get a triggerer's slot."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider.airflow_internals.hints.shelf import DeferredDelay
from airflow_delay_provider.keeper.shelve_triggers import deserving

NOW = datetime(2031, 3, 4, tzinfo=UTC)


def wait(trigger_id, seconds, watchdog_at=NOW):
    return DeferredDelay(
        trigger_id, trigger_id, None if seconds is None else NOW + timedelta(seconds=seconds), watchdog_at
    )


@pytest.mark.parametrize(
    ("seconds", "stays_in_play", "is_handed_back"),
    [(31, False, False), (30, True, True), (1, True, True), (-1, True, False), (-11, False, False)],
)
def test_a_trigger_is_in_play_only_around_its_deadline(seconds, stays_in_play, is_handed_back):
    assert bool(deserving([wait(1, seconds)], {1}, 5, NOW)) == stays_in_play
    assert bool(deserving([wait(1, seconds)], set(), 5, NOW)) == is_handed_back


def test_of_many_that_are_due_together_those_in_play_keep_their_slots_until_an_earlier_one_comes():
    waits, in_play = [wait(number, 20) for number in range(10_000)], set(range(7000, 7500))
    assert deserving(waits, in_play, 500, NOW) == in_play
    assert deserving([*waits, wait(-1, 5)], in_play, 500, NOW) == in_play - {7499} | {-1}


def test_triggers_that_wait_for_the_ledger_get_the_room_that_is_left():
    assert deserving([wait(1, None), wait(2, None), wait(3, 20)], {1, 2}, 2, NOW) == {1, 3}


def test_a_delay_with_no_watchdog_is_never_shelved():
    assert deserving([wait(1, 86_400, None), wait(2, 86_400, None), wait(3, 5)], {1, 2, 3}, 1, NOW) == {1, 2}

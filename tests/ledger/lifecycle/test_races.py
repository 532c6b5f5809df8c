"""Nothing that races an arming or a deadline is acknowledged and then ignored."""

import time
from contextlib import suppress
from functools import partial

import pytest

from airflow_delay_provider import DelayHook
from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.lifecycle import starts
from airflow_delay_provider.ledger.store.model import utcnow
from tests.support import GRACE, MODEL_EXAMPLES, Race, arm, arm_as_task, attempt, fire

# Too slow for `make quick`, on SQLite too.
pytestmark = pytest.mark.server

ROUNDS = 2 * MODEL_EXAMPLES
hook = DelayHook("admin")


@pytest.fixture
def race():
    race = Race()
    yield race
    assert race.winners == {"first", "second"}


def has_effect(action, row):
    return row.status == "cancelled" if action == "cancel" else row.signalled_at is not None


@pytest.mark.parametrize("action", ["cancel", "signal"])
def test_a_cancel_or_signal_that_races_the_arming_is_never_lost(ledger, race, action):
    for key in map(str, range(ROUNDS)):
        arming = partial(arm_as_task, ledger, attempt(run_id=key), key=key, on_signal="go")
        row, answer = race.run(arming, partial(getattr(hook, action), key=key))
        race.note(first_won=not has_effect(action, row))
        assert answer.remembered
        assert has_effect(action, hook.get(row.id))
        assert len(hook.history(row.id)) == 2


def test_a_signal_that_races_the_deadline_has_one_winner(ledger, race):
    for key in map(str, range(ROUNDS)):
        row = arm(ledger, seconds=-1, key=key, on_signal="go")
        seen, answer = race.run(partial(fire, ledger, row), partial(hook.signal, key=key))
        race.note(first_won=not answer)
        stored = fire(ledger, row)
        assert not stored.is_waiting
        assert has_effect("signal", stored) == bool(answer)
        assert seen.is_waiting or has_effect("signal", seen) == bool(answer)


def test_an_extension_that_races_the_deadline_has_one_winner(ledger, race):
    def extend(row):
        with suppress(DelayConflict):
            return hook.reschedule(row.id, duration="1h", extend=True)

    for _ in range(ROUNDS):
        row = arm(ledger, seconds=-1)
        seen, answer = race.run(partial(fire, ledger, row), partial(extend, row))
        race.note(first_won=not answer)
        assert (seen.status == "executed") != bool(answer)
        assert hook.get(row.id).status == ("waiting" if answer else "executed")


@pytest.mark.parametrize("is_by_key", [True, False])
def test_a_cancel_that_races_the_firing_and_the_start_stops_the_work_only_if_it_says_so(
    ledger, race, is_by_key
):
    def fire_and_start(row):
        """Tell whether the work starts. A row that the cancel has locked is passed over, and tried again."""
        while (row := fire(ledger, row)).is_waiting:
            time.sleep(0.001)
        return row.status == "executed" and not starts.ask(ledger, [row.id], utcnow, GRACE).cancelled

    def cancel(row):
        with suppress(DelayConflict):
            return hook.cancel(key=row.key) if is_by_key else hook.cancel(row.id)

    for key in map(str, range(ROUNDS)):
        row = arm(ledger, seconds=-1, key=key)
        has_started, answer = race.run(partial(fire_and_start, row), partial(cancel, row))
        race.note(first_won=not answer)
        assert has_started != bool(answer)
        assert hook.get(row.id).status == ("cancelled" if answer else "executed")


def test_nothing_fires_once_a_hold_has_been_acknowledged(ledger, race):
    def hold(row):
        return hook.hold(client_id=row.client_id, duration="1h"), hook.get(row.id)

    for client_id in range(ROUNDS):
        row = arm(ledger, seconds=-1, client_id=client_id)
        seen, (placed, when_placed) = race.run(partial(fire, ledger, row), partial(hold, row))
        race.note(first_won=not when_placed.is_waiting)
        assert seen.status == fire(ledger, row).status == when_placed.status
        hook.release(placed.id)

"""A delay is either still the ledger's or Airflow's, never both and never neither."""

import pytest

from airflow_delay_provider.ledger.lifecycle import handing_over
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import utcnow
from tests.support import DAY, arm, steer


def hand_over(ledger, row, give_to_airflow):
    return handing_over.hand_over(ledger, row, give_to_airflow, utcnow(), "ana", "It was handed over.")


def test_a_delay_that_was_steered_meanwhile_is_not_given_to_airflow(ledger):
    moved, cancelled = (queries.get(ledger, arm(ledger).id) for _ in range(2))
    steer(ledger, "reschedule", moved, to=utcnow() + DAY)
    steer(ledger, "cancel", cancelled)
    for row in (moved, cancelled):
        assert not hand_over(ledger, row, lambda: pytest.fail("Airflow got an outdated delay."))


def test_a_delay_that_airflow_does_not_take_goes_on_waiting(ledger):
    row = queries.get(ledger, arm(ledger).id)
    assert not hand_over(ledger, row, lambda: False)
    with pytest.raises(ZeroDivisionError):
        hand_over(ledger, row, lambda: 1 / 0)
    assert queries.get(ledger, row.id) == row


def test_a_delay_that_airflow_has_taken_neither_fires_nor_stops_its_work(ledger):
    row = queries.get(ledger, arm(ledger).id)
    assert hand_over(ledger, row, lambda: True)
    closed = queries.get(ledger, row.id)
    assert (closed.actions, closed.is_cancelled_late, closed.unseen_since) == ((), False, None)

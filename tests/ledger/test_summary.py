"""Counts, the chart's buckets and pages of delays, on each database."""

from dataclasses import fields
from datetime import UTC, datetime

import pytest

from airflow_delay_provider.commands import Where, fields_of
from airflow_delay_provider.ledger import queries
from airflow_delay_provider.ledger.filters import Filter, Scope
from airflow_delay_provider.service import filtering
from tests.support import GRACE, HOUR, arm, attempt, end_task, fire, steer

NOON = datetime(2026, 6, 1, 12, tzinfo=UTC)


def counts(ledger, where):
    ledger.now = lambda: NOON + HOUR + GRACE
    found = filtering.counts(ledger, where)
    return tuple(found[name] for name in ("waiting", "overdue", "held", "executed", "cancelled", "error"))


def seeing(*dags, **fields):
    return Filter(scope=Scope(dags=frozenset(dags)), **fields)


@pytest.fixture
def rows(ledger):
    """Twelve delays: half wait, and deadlines tie within and across statuses."""
    armed = [
        arm(
            ledger,
            attempt(dag_id="ab"[n % 2], run_id=f"run{n}"),
            scheduled_at=NOON + (n * 5 % 4) * HOUR,
            key=f"key{n % 3}",
            client_id=n % 3,
        )
        for n in range(12)
    ]
    for row in armed[:3]:
        fire(ledger, row, NOON + 9 * HOUR)
    steer(ledger, "cancel", *armed[3:5])
    end_task(ledger, armed[5])
    return queries.search(ledger, Filter(), order_by="id")


def test_counts_cover_what_the_filter_covers(ledger, rows):
    table = [
        (Filter(), (6, 1, 0, 3, 2, 1)),
        (Filter(dag_id="a"), (3, 1, 0, 2, 1, 0)),
        (seeing("b"), (3, 0, 0, 1, 1, 1)),
        (seeing(), (0, 0, 0, 0, 0, 0)),
        (seeing("b", dag_id="a"), (0, 0, 0, 0, 0, 0)),
        (Filter(key="key2", client_id=2), (2, 1, 0, 1, 0, 1)),
    ]
    assert [(where, counts(ledger, where)) for where, _ in table] == table


def test_a_bucket_holds_the_waiting_delays_from_its_start_to_just_before_its_end(ledger, rows):
    hours = [NOON + n * HOUR for n in range(-1, 4)]
    assert queries.falling_due(ledger, Filter(), hours) == [0, 1, 1, 2]
    assert queries.falling_due(ledger, seeing("a"), hours) == [0, 1, 0, 2]


def test_pages_in_any_order_add_up_to_the_whole_list(ledger, rows):
    for where in (Filter(), Filter(status="waiting"), seeing("b"), Filter(key="key0")):
        for column in queries.SORT_COLUMNS:
            whole = queries.search(ledger, where, order_by=column)
            values = [getattr(row, column) for row in whole]
            assert values == sorted(values)
            assert len(whole) == queries.count(ledger, where)
            for order, expected in ((column, whole), (f"-{column}", whole[::-1])):
                pages = [
                    queries.search(ledger, where, order_by=order, limit=2, offset=n) for n in range(0, 14, 2)
                ]
                assert [row for page in pages for row in page] == expected


def test_empty_keys_sort_first_on_every_database(ledger):
    keyed, empty = arm(ledger, key="a"), arm(ledger)
    for limit in (None, 5):
        assert queries.search(ledger, Filter(), order_by="key", limit=limit) == [empty, keyed]
        assert queries.search(ledger, Filter(), order_by="-key", limit=limit) == [keyed, empty]


def test_the_ledgers_filter_has_each_field_of_the_commands():
    assert {field.name for field in fields(Filter)} - {"state", "scope"} == fields_of(Where).keys() - {
        "timezone"
    }


def test_a_user_with_thousands_of_dags_gets_every_read(ledger, rows):
    many = frozenset({"a", *(f"dag_{number}" for number in range(3000))})
    where, hours = Filter(scope=Scope(many, many)), [NOON + n * HOUR for n in range(-1, 60)]
    assert counts(ledger, where) == (3, 1, 0, 2, 1, 0)
    assert queries.falling_due(ledger, where, hours) == [0, 1, 0, 2] + [0] * 56
    assert queries.search(ledger, where, limit=50) == queries.search(ledger, Filter(dag_id="a"))

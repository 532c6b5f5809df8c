"""Counts, the chart's buckets and pages of delays, on each database."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from airflow_delay_provider.ledger import firing, queries, steering, summary
from airflow_delay_provider.ledger.model import Status, utcnow
from airflow_delay_provider.ledger.queries import Filter
from airflow_delay_provider.web.chart import Span, edges
from tests.support import arm, attempt

NOON = datetime(2026, 6, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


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
    firing.fire(ledger, [firing.Claim.of(row) for row in armed[:3]], NOON + 9 * HOUR)
    steering.cancel(ledger, [row.id for row in armed[3:5]], utcnow(), "test", None)
    firing.settle(ledger, {armed[5].id: armed[5].ti_id}, Status.ERROR, utcnow(), "test", "Gone.")
    return queries.search(ledger, Filter(), order_by="id")


def test_counts_cover_what_the_filter_covers(ledger, rows):
    table = [
        (Filter(), (6, 1, 3, 2, 1)),
        (Filter(dag_id="a"), (3, 1, 2, 1, 0)),
        (Filter(visible_dags={"b"}), (3, 0, 1, 1, 1)),
        (Filter(visible_dags=set()), (0, 0, 0, 0, 0)),
        (Filter(dag_id="a", visible_dags={"b"}), (0, 0, 0, 0, 0)),
        (Filter(key="key2", client_id=2), (2, 1, 1, 0, 1)),
    ]
    assert [(where, summary.counts(ledger, where, NOON + HOUR)) for where, _ in table] == table


def test_a_bucket_holds_the_waiting_delays_from_its_start_to_just_before_its_end(ledger, rows):
    hours = [NOON + n * HOUR for n in range(-1, 4)]
    assert summary.falling_due(ledger, Filter(), hours) == [0, 1, 1, 2]
    assert summary.falling_due(ledger, Filter(visible_dags={"a"}), hours) == [0, 1, 0, 2]


def test_pages_in_any_order_add_up_to_the_whole_list(ledger, rows):
    for where in (Filter(), Filter(status="waiting"), Filter(visible_dags={"b"}), Filter(key="key0")):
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


@pytest.mark.parametrize(
    ("span", "zone", "first", "least"),
    [
        (Span.HOUR, "UTC", "14:06", HOUR),
        (Span.DAY, "Asia/Kolkata", "19:00", 24 * HOUR),
        (Span.WEEK, "America/New_York", "06:00", 7 * 24 * HOUR),
        (Span.MONTH, "America/New_York", "00:00", 30 * 24 * HOUR),
    ],
)
def test_buckets_begin_on_a_round_local_time_and_cover_the_span(span, zone, first, least):
    now = datetime(2027, 3, 13, 14, 7, 30, tzinfo=UTC)
    found = edges(span, now, ZoneInfo(zone))
    assert f"{found[0].astimezone(ZoneInfo(zone)):%H:%M}" == first
    assert found[0] <= now < found[1]
    assert found[-1] >= now + least


def test_the_day_on_which_the_clocks_go_forward_is_a_bucket_of_23_hours():
    found = edges(Span.MONTH, datetime(2027, 3, 13, 14, tzinfo=UTC), ZoneInfo("America/New_York"))
    assert [(end - start) / HOUR for start, end in pairwise(found[:4])] == [24, 23, 24]

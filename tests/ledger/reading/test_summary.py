"""Counts, the chart's buckets and pages of delays, on each database."""

from dataclasses import fields
from datetime import UTC, datetime
from itertools import groupby, pairwise

import pytest

from airflow_delay_provider.commands import Where, fields_of
from airflow_delay_provider.hooks.delay import DelayHook
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter, Scope
from airflow_delay_provider.ledger.store.options import Rate
from airflow_delay_provider.service import filtering, views
from tests.support import DAY, GRACE, HOUR, arm, attempt, end_task, fire, on_sqlite, steer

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


@pytest.fixture
def mixed(ledger):
    """Delays before and after the ends of three holds, of which two overlap. Return where the hours begin."""
    start = ledger.now().replace(microsecond=0) + DAY
    for hours in (-48, 0, 1, 2, 3, 4):
        for more in ({"client_id": 1}, {"client_id": 1, "key": "a/1"}, {"client_id": 2}, {}):
            arm(ledger, scheduled_at=start + hours * HOUR, **more)
    arm(ledger, seconds=-5, throttle="mail", rate=Rate(limit=1, per=HOUR))
    fire(ledger, arm(ledger, seconds=-1))
    for hours, reach in [(1, {"client_id": 1}), (2.5, {"key_prefix": "a/"}), (9, {"client_id": 2})]:
        DelayHook().hold(until=start + hours * HOUR, **reach)
    return start


def test_the_chart_the_filters_and_the_view_agree_on_when_a_held_delay_fires(ledger, mixed):
    shown = list(views.of_delays(ledger, queries.search(ledger, Filter(status="waiting"))))
    edges = [mixed + n * HOUR for n in range(5)]
    assert filtering.falling_due(ledger, Filter(), edges) == [1, 4, 6, 3]
    for since, end in pairwise(edges):
        listed = DelayHook().list(fires_from=since, fires_before=end)
        assert [row.id for row in listed] == [view["id"] for view in shown if since <= view["fires_at"] < end]
    held = [view["id"] for view in shown if view["held"]]
    assert ([row.id for row in DelayHook().list(status="held")], len(held)) == (held, 12)


def test_pages_by_status_group_the_derived_statuses(ledger, mixed):
    def shown_as(view):
        return next((name for name in ("overdue", "throttled", "held") if view[name]), view["status"])

    whole = filtering.page(ledger, Filter(), "status", 99, 0)
    groups = [(name, len(list(same))) for name, same in groupby(views.of_delays(ledger, whole), shown_as)]
    assert groups == [("executed", 1), ("overdue", 1), ("throttled", 1), ("held", 12), ("waiting", 11)]
    for order, expected in (("status", whole), ("-status", whole[::-1])):
        pages = [filtering.page(ledger, Filter(), order, 4, offset) for offset in range(0, 32, 4)]
        assert [row for page in pages for row in page] == expected
    assert (
        filtering.page(ledger, filtering.resolve(ledger, {"status": "held"}), "status", 99, 0) == whole[3:15]
    )


def test_empty_keys_sort_first_on_every_database(ledger):
    keyed, empty = arm(ledger, key="a"), arm(ledger)
    for limit in (None, 5):
        assert queries.search(ledger, Filter(), order_by="key", limit=limit) == [empty, keyed]
        assert queries.search(ledger, Filter(), order_by="-key", limit=limit) == [keyed, empty]


def test_the_ledgers_filter_has_each_field_of_the_command():
    everything = Filter(**{field.name: "given" for field in fields(Filter)})
    assert everything.named - {"state"} == fields_of(Where).keys() - {"timezone"}


MATCHING_NOTHING = {
    "status": "error",
    "ids": [10**9],
    **dict.fromkeys(
        ("dag_id", "target_dag_id", "run_id", "task_id", "key", "key_prefix", "throttle"), "other"
    ),
    **dict.fromkeys(("client_id", "map_index"), 99),
    **dict.fromkeys(("due_from", "fires_from"), "2099-01-01"),
    **dict.fromkeys(("due_before", "fires_before", "armed_before"), "2001-01-01"),
}


@on_sqlite
@pytest.mark.parametrize("name", sorted(fields_of(Where).keys() - {"timezone"}))
def test_each_field_of_the_filter_keeps_a_cancel_from_other_rows(ledger, name):
    row = arm(ledger, key="k")
    assert DelayHook().cancel(all=True, **{name: MATCHING_NOTHING[name]}) == []
    assert queries.get(ledger, row.id).is_waiting


def test_a_user_with_thousands_of_dags_gets_every_read(ledger, rows):
    many = frozenset({"a", *(f"dag_{number}" for number in range(3000))})
    where, hours = Filter(scope=Scope(many, many)), [NOON + n * HOUR for n in range(-1, 60)]
    assert counts(ledger, where) == (3, 1, 0, 2, 1, 0)
    assert queries.falling_due(ledger, where, hours) == [0, 1, 0, 2] + [0] * 56
    assert queries.search(ledger, where, limit=50) == queries.search(ledger, Filter(dag_id="a"))

"""The runs by key, digests, votes and queues of a ledger that release 0.3.0 wrote."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from airflow_delay_provider import Debounce, DelayedRun, DelayError, DelayHook, Throttle
from airflow_delay_provider.ledger.conditions import notices, throttles
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.migrations import migrate
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import views
from tests.support import DAY, OFFICE_HOURS, arm, arm_as_task, attempt, book, fire, ids, on_each_kind, start

pytestmark = [on_each_kind, pytest.mark.usefixtures("any_target")]
hook = DelayHook("admin")
PAST, DUE = datetime(2026, 6, 1, 11, tzinfo=UTC), datetime(2081, 3, 4, 9, tzinfo=UTC)
MAIL = Throttle("mail", 1, "1h")
DIGEST = Debounce(collect=True, max_wait="30000d")


@pytest.fixture
def old(database, use_connection):
    database.restore("0003")
    return use_connection(database.connection)


@pytest.fixture
def ledger(old):
    assert migrate(old)
    return old


@pytest.fixture
def send(schedule):
    def call(task_id, runs, **options):
        by = attempt(dag_id="nightly", task_id=task_id, run_id=f"after {utcnow()}", run_after=utcnow())
        return schedule(runs, by, **options)

    return call


def test_waiting_delays_get_their_clocks_and_keep_their_business_time(old, database):
    armed_at, note = "2026-03-02 16:00:00.250000", "Only the window''s open time counts"
    options = json.dumps({"time_window": OFFICE_HOURS}).replace(
        '\\"', '\\\\"' if database.kind == "mariadb" else '\\"'
    )
    zone = "+00:00" if database.kind == "postgres" else ""
    found = old.read(
        sa.text("SELECT id FROM workflow_delays WHERE status = 'waiting' AND late_cancel IS NULL")
    )
    counted, stated, business = chosen = sorted(row.id for row in found)[:3]
    for delay_id, fraction in zip(chosen, ("250000", "000000", "000000"), strict=True):
        database.run_script(
            f"UPDATE workflow_delays SET created_at = '{armed_at}{zone}', "
            f"scheduled_at = '2081-03-04 09:00:00.{fraction}{zone}' WHERE id = {delay_id}"
        )
    database.run_script(
        f"UPDATE workflow_delays SET options = '{options}' WHERE id = {business};"
        f"UPDATE workflow_delays_history SET happened_at = '{armed_at}{zone}', reason = '{note}' "
        f"WHERE delay_id = {business}"
    )
    migrate(old)
    assert [bool(hook.get(each).clock_since) for each in (counted, stated, business)] == [True, False, True]
    assert hook.reschedule(business, duration="9h", extend=True)[0].scheduled_at == DUE + timedelta(
        days=1, hours=1
    )


def run(key, at, **more):
    return DelayedRun(dag_id="remind", key=key, at=at, client_id=7, **more)


def row_of(key):
    return hook.list(key=key)[-1]


def state(ledger):
    columns = ("id", "key", "status", "scheduled_at", "stated_at", "continuation_data", "throttle", "token")
    return ledger.read(sa.select(*(schema.delays.c[name] for name in columns)).order_by(schema.delays.c.id))


def collected(ledger, key):
    row = hook.list(key=key, status="waiting")[0]
    return [item["value"] for item in queries.output_of(ledger, row)["collected"]]


def test_every_row_opens_whole(old):
    def without_late_cancels():
        return [row for row in state(old) if row.id not in range(30, 34)]

    before = without_late_cancels()
    migrate(old)
    assert without_late_cancels() == before
    rows = queries.search(old, Filter(), order_by="id")
    assert [view["id"] for view in views.of_delays(old, rows)] == list(range(5, 38))
    assert hook.data(5) == {"value": "año \N{ROCKET} 'q'"}
    assert [row_of(f"followed/{kind}").is_followed for kind in ("pause", "run")] == [True, True]
    assert (notices.longest_lookback(old), arm(old).id) == (30 * DAY, 38)


def test_its_lists_start_nothing_twice_and_lose_nothing_when_they_are_sent_again(ledger, send):
    before = state(ledger)
    past = [run(key, PAST) for key in ("purged/fired", "fired", "failed")]
    ahead = [run(key, DUE) for key in ("purged/cancelled", "cancelled", "moved")]
    others = [run("waiting", DUE, data="año \N{ROCKET} 'q'"), run("looks-back", DUE, lookback="30d")]
    assert send("sync", past + ahead + others, cancel_missing=True) == 0
    for days in (2, 0, 1):
        kept = [run("kept/waiting", DUE + days * DAY), run("kept/fired", PAST + days * DAY)]
        assert send("keep", kept, if_waiting="keep", cancel_missing=True) == 0
    assert send("late", [run("late-cancel/leased", PAST), run("leased", PAST), run("superseded", DUE)]) == 0
    items = [run("digest/list", DUE, data=n, debounce=DIGEST) for n in (1, 2, 3)]
    send("flow", items + [run(f"queue/run{n}", PAST, throttle=MAIL) for n in (1, 2, 3)], request_id="list 1")
    booking = {"target_dag_id": "remind", "key": "booked", "at": DUE, "client_id": 7}
    assert book(ledger, **booking, request_id="booking 1").repeat
    assert book(ledger, **booking)[:2] == ("same", 26)
    assert (state(ledger), collected(ledger, "digest/list")) == (before, [1, 2, 3])


def test_added_runs_of_one_key_and_time_each_keep_their_data_whichever_a_list_names(ledger, send):
    before = state(ledger)
    apart = [run("added/apart", DUE + n * DAY, data=n) for n in (0, 1)]
    shared = [("added/waiting", DUE), ("added/half", PAST), ("purged/added", PAST)]
    with pytest.raises(DelayError, match="give each its own key"):
        send("add", [run("added/waiting", DUE, data=name) for name in ("ann", "bob")], if_waiting="add")
    for name in ("bob", "ann"):
        named = [run(key, at, data=name) for key, at in shared]
        assert send("add", named + apart, if_waiting="add", cancel_missing=True) == 0
    assert state(ledger) == before


def test_its_digests_votes_and_queue_go_on(ledger, send):
    send("flow", [run("digest/list", DUE, data=4, debounce=Debounce(collect=True, max_items=4))])
    assert (collected(ledger, "digest/list"), row_of("digest/list").scheduled_at < DUE) == (
        [1, 2, 3, 4],
        True,
    )
    assert collected(ledger, "digest/pause") == [1, 2]

    (votes,) = hook.signal(key="votes", data={"by": "Cy"})
    assert [each["by"] for each in queries.output_of(ledger, fire(ledger, votes))["signals"]] == [
        "Ana",
        "Bo",
        "Cy",
    ]
    assert arm_as_task(ledger, attempt(), key="converted").status == "cancelled"

    assert ids(hook.list(status="throttled")) == [20, 21, 23]
    throttles.put_back(ledger, utcnow())
    assert ids(start(ledger, hook.get(20), hook.get(21))) == [20]


def test_its_undecided_late_cancels_are_final_and_a_superseded_time_is_free_again(ledger, send):
    rows = [hook.get(delay_id) for delay_id in range(30, 34)]
    assert [(row.status, hook.history(row.id)[-1].action) for row in rows] == [("cancelled", "cancelled")] * 4
    assert send("late", [run("late-cancel/leased", PAST), run("superseded", PAST)]) == 1
    assert [(row.id, row.stated_at) for row in hook.list(key="superseded", status="waiting")] == [(35, PAST)]

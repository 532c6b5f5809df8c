"""A key and a stated time are one run, under every ``if_waiting``."""

import pytest
import sqlalchemy as sa

from airflow_delay_provider import Debounce, DelayedRun, DelayError, DelayHook, Throttle
from airflow_delay_provider.ledger.keys import runs_by_key
from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.database import Transaction, atomic
from airflow_delay_provider.ledger.store.model import utcnow
from tests.support import (
    DAY,
    HOUR,
    OFFICE_HOURS,
    actions_of,
    attempt,
    begin_work,
    book,
    locked,
    request_for,
    start,
)

pytestmark = pytest.mark.usefixtures("any_target")
hook = DelayHook("admin")
PAST, AHEAD = utcnow() - DAY, utcnow() + DAY
on_servers = pytest.mark.parametrize("database", ["mariadb", "postgres"], indirect=True)


def run(data=None, key="k", at=AHEAD, **more):
    return DelayedRun(dag_id="target", key=key, at=at, data=data, **more)


def waiting_data():
    return [hook.data(row.id)["value"] for row in hook.list(status="waiting")]


def purge(ledger):
    return purging.purge(ledger, Filter(), utcnow(), utcnow())


@pytest.mark.parametrize("if_waiting", ["add", "replace", "keep"])
def test_a_list_that_names_one_key_and_time_with_different_data_is_refused(schedule, if_waiting):
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: run number 2: the key 'k' .* its own key"):
        schedule([run("ann"), run("bob")], if_waiting=if_waiting)
    assert hook.list() == []


def test_added_runs_with_their_own_keys_do_not_depend_on_their_place_in_the_list(schedule):
    ann, bob = run("ann", key="k/ann"), run("bob", key="k/bob")
    for names in ([ann, bob], [bob]):
        schedule(names, if_waiting="add")
    assert waiting_data() == ["ann", "bob"]
    hook.cancel(key="k/ann")
    schedule([bob, ann], if_waiting="add")
    assert waiting_data() == ["bob"]


@pytest.mark.parametrize("if_waiting", ["add", "replace"])
def test_new_data_for_a_known_time_is_an_update_that_the_history_tells_of(ledger, if_waiting):
    answers = [book(ledger, at=AHEAD, data=data, if_waiting=if_waiting) for data in ("old", "new", "new")]
    assert [each.outcome for each in answers] == ["armed", "updated", "same"]
    assert (waiting_data(), actions_of(ledger, answers[0].delay)) == (["new"], ["armed", "updated"])


def test_keep_changes_nothing_of_the_run_that_waits(ledger):
    row = book(ledger, at=AHEAD, data="old").delay
    again = book(ledger, at=AHEAD, data="new", expires_after="1h", if_waiting="keep")
    assert (again.outcome, again.delay, waiting_data()) == ("same", row, ["old"])


def test_an_update_brings_new_options_and_leaves_a_persons_move(ledger):
    (moved,) = hook.reschedule(book(ledger, at=AHEAD).id, duration="3d")
    options = {"expires_after": "1h", "lookback": "2d", "throttle": Throttle("mail", 5, "1m")}
    assert [book(ledger, at=AHEAD, **options).outcome for _ in range(2)] == ["updated", "same"]
    row = hook.get(moved.id)
    assert (row.scheduled_at, row.review_at) == (moved.scheduled_at, moved.scheduled_at + HOUR)
    assert (row.throttle, row.options.lookback) == ("mail", 2 * DAY)


def test_a_new_window_gives_the_stated_time_a_new_deadline_unless_a_person_has_moved_it(ledger):
    def send(key, deadline, **options):
        request = request_for(
            key=key, target_dag_id="target", stated_at=AHEAD, scheduled_at=deadline, **options
        )
        (result,) = runs_by_key.book(
            ledger, runs_by_key.Booker.task(attempt()), [(request, Rule(is_stated=True))]
        )
        return result.outcome, result.delay.scheduled_at

    for key in ("left", "moved"):
        send(key, AHEAD)
    hook.reschedule(key="moved", until=AHEAD + DAY)
    assert [send(key, AHEAD + HOUR, time_window=OFFICE_HOURS) for key in ("left", "moved")] == [
        ("updated", AHEAD + HOUR),
        ("same", AHEAD + DAY),
    ]


def test_a_run_that_a_remembered_cancel_reaches_updates_nothing(schedule):
    slow = attempt(run_id="slow", run_after=utcnow())
    hook.cancel(key="k")
    schedule([run("new")])
    schedule([run("old")], slow)
    assert waiting_data() == ["new"]


@pytest.mark.parametrize("is_purged", [False, True])
def test_keep_remembers_every_time_that_it_declined(ledger, is_purged):
    times = [PAST + n * HOUR for n in range(20)]
    assert [book(ledger, at=at, if_waiting="keep").outcome for at in times] == ["armed"] + ["kept"] * 19
    start(ledger, *hook.list())
    if is_purged:
        assert purge(ledger).delays == 1
    assert {book(ledger, at=at, if_waiting="keep").outcome for at in times} == {"same"}


def test_a_run_that_was_moved_answers_for_the_time_at_which_it_fired(ledger):
    (row,) = start(ledger, *hook.resume(book(ledger, at=AHEAD).id))
    assert book(ledger, at=row.scheduled_at)[:2] == ("same", row.id)


def test_a_purge_leaves_nothing_of_runs_that_stated_no_time(ledger):
    book(ledger, key="length", duration="1h")
    book(ledger, key="digest", at=AHEAD, debounce=Debounce(collect=True))
    book(ledger, key="cancelled", duration="1h")
    hook.cancel(hook.list(key="cancelled")[0].id)
    begin_work(ledger, *start(ledger, *hook.resume(target_dag_id="target", all=True)))
    assert purge(ledger).delays == 3
    assert [ledger.read(sa.select(table)) for table in (schema.identities, schema.receipts)] == [[], []]


@on_servers
def test_a_request_locks_no_past_row_of_its_key(ledger):
    (fired,) = start(ledger, book(ledger, at=PAST).delay)
    with locked(ledger, fired):
        assert [book(ledger, at=at).outcome for at in (PAST, AHEAD)] == ["same", "armed"]


@on_servers
def test_a_request_does_not_wait_for_one_with_another_key(ledger):
    book(ledger, key="first", at=AHEAD)
    by = runs_by_key.Booker.outsider("api", "target", None)
    slow = request_for(key="slow", target_dag_id="target", stated_at=AHEAD)
    with ledger.connect() as connection, atomic(connection):
        runs_by_key.book(Transaction(connection), by, [(slow, Rule("replace"))])
        assert book(ledger, key="other", at=AHEAD).outcome == "armed"

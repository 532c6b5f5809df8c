"""``schedule_runs``: one delayed run for each key, across runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_delay_provider import DelayedRun, DelayError, DelayHook
from airflow_delay_provider.ledger.lifecycle import delayed_runs, purging
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import scheduling
from airflow_delay_provider.testing import skip_delays
from tests.support import HOUR, attempt, book, clear_of, ids, lease, on_sqlite, peak_memory, retry_of, start

NOW = utcnow()
hook = DelayHook("admin")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(scheduling, "BULK_SIZE", 100)


def run(key, hours=9, dag_id="target", **more):
    return DelayedRun(dag_id=dag_id, key=key, at=NOW + hours * HOUR, **more)


def hours_of(status="waiting", **where):
    return [(row.key, (row.scheduled_at - NOW) / HOUR) for row in hook.list(status=status, **where)]


def test_a_key_that_one_call_names_twice_is_an_error_unless_it_says_the_same_or_adds(schedule):
    filler = [run(f"k{number}") for number in range(150)]
    for again in (run("a", 2, data=1), run("a", 1, data=2)):
        with pytest.raises(
            DelayError, match=r"^INVALID_ARGUMENT: run number 152: the key 'a' is named twice"
        ):
            schedule([run("a", 1, data=1), *filler, again])
    assert hours_of(key="a") == [("a", 1)]
    assert schedule([run("b", 1), run("b", 1), run("b", 2, dag_id="other")]) == 2
    assert schedule([run("c", 1), run("c", 2), run("c", 1)], if_waiting="add") == 2


def test_the_caller_the_target_the_client_and_the_key_each_tell_runs_apart(schedule):
    assert schedule([run("k"), run("K"), run("k", client_id=5), run("k", dag_id="other")]) == 4
    callers = [attempt(task_id="other"), attempt(dag_id="other"), attempt(run_id="other")]
    assert [schedule([run("k")], by) for by in callers] == [1, 1, 0]


def test_long_keys_that_differ_only_at_the_end_are_different(schedule):
    assert schedule([run("k" * 254 + end, dag_id="d" * 250) for end in "ab"], attempt(task_id="t" * 250)) == 2


def test_the_same_time_arms_nothing_again_and_a_waiting_row_takes_the_new_data(ledger, schedule):
    def night(data):
        return [
            run("sent", -1, data=data),
            *(run(key, data=data) for key in ("cancelled", "moved", "waiting")),
        ]

    def state():
        return {row.key: (row.status, row.scheduled_at, row.token) for row in hook.list()}

    by = attempt()
    schedule(night(1), by)
    start(ledger, *hook.list(key="sent"))
    hook.cancel(key="cancelled")
    hook.reschedule(key="moved", duration="3d")
    before = state()
    assert [schedule(night(2), again) for again in (clear_of(by), None)] == [0, 0]
    assert (len(hook.list()), state()) == (4, before)
    data = {row.key: hook.data(row.id)["value"] for row in hook.list()}
    assert data == {"sent": 1, "cancelled": 1, "moved": 2, "waiting": 2}


@pytest.mark.parametrize(("rule", "hours"), [("replace", [2]), ("keep", [1]), ("add", [1, 2])])
def test_another_time_follows_if_waiting_and_a_repeat_of_it_changes_nothing(schedule, rule, hours):
    schedule([run("k", 1)])
    assert [schedule([run("k", 2)], if_waiting=rule) for _ in range(2)] == [rule != "keep", 0]
    assert hours_of("all") == [("k", hour) for hour in hours]


def test_a_replaced_row_keeps_its_id_and_tells_of_both_deadlines(schedule):
    schedule([run("k", 1, data=1)])
    (old,) = hook.list()
    schedule([run("k", 2, data=2)], attempt(run_id="next"))
    new, line = hook.get(old.id), hook.history(old.id)[-1]
    assert (new.run_id, new.scheduled_at, hook.data(old.id)) == ("next", NOW + 2 * HOUR, {"value": 2})
    assert (line.action, line.old_scheduled_at, line.new_scheduled_at) == (
        "replaced",
        NOW + HOUR,
        new.scheduled_at,
    )


def test_another_time_after_the_end_is_a_new_run_but_a_time_that_fired_never_is(ledger, schedule):
    schedule([run("sent", -1), run("cancelled", 1)])
    start(ledger, *hook.list(key="sent"))
    hook.cancel(key="cancelled")
    assert schedule([run("sent", 5), run("cancelled", 6)]) == 2
    assert schedule([run("sent", -1)]) == 0
    assert hours_of() == [("sent", 5), ("cancelled", 6)]


def test_a_retry_adds_what_is_missing_and_fires_nothing_again(ledger, schedule):
    by = attempt()
    schedule([run("fired", -1), run("cancelled", 1), run("waiting", 2)], by)
    start(ledger, *hook.list(key="fired"))
    hook.cancel(key="cancelled")
    before = {row.key: (row.status, row.scheduled_at, row.token) for row in hook.list()}
    assert schedule([run(key, 5) for key in ["new", *before]], retry_of(by)) == 4
    assert {row.key: (row.status, row.scheduled_at, row.token) for row in hook.list()[:3]} == before


def test_a_time_that_changed_between_two_tries_is_taken_up_the_next_night(schedule):
    by = attempt()
    schedule([run("k", 1)], by)
    schedule([run("k", 2)], retry_of(by))
    schedule([run("k", 2)])
    assert hours_of("all") == [("k", 2)]


def test_a_run_that_is_being_started_gives_way_to_its_replacement_if_it_does_not_start(ledger, schedule):
    schedule([run("k", -1)])
    leased = lease(ledger, *hook.list())
    assert schedule([run("k", 2)]) == 1
    delayed_runs.release(ledger, leased, utcnow())
    assert hours_of() == [("k", 2)]


def test_cancel_missing_cancels_this_tasks_other_rows_and_a_key_that_comes_back_is_armed(schedule):
    schedule([run("a", 1), run("b", 2)])
    schedule([run("theirs", 3)], attempt(task_id="other"))
    schedule([run("a", 1)], cancel_missing=True)
    assert (hours_of(), hours_of("cancelled")) == ([("a", 1), ("theirs", 3)], [("b", 2)])
    assert schedule([run("b", 2)], cancel_missing=True) == 1
    assert hours_of() == [("b", 2), ("theirs", 3)]


def test_a_key_that_went_missing_while_it_was_being_started_can_come_back(ledger, schedule):
    schedule([run("k", -1)])
    leased = lease(ledger, *hook.list())
    schedule([], cancel_missing=True)
    delayed_runs.release(ledger, leased, utcnow())
    assert (hours_of(), schedule([run("k", -1)])) == ([], 1)


def test_cancel_missing_cancels_nothing_unless_the_iterable_is_read_to_its_end(schedule):
    def broken():
        yield from (run(f"k{number}") for number in range(101))
        raise ConnectionError

    schedule([run("old")])
    with pytest.raises(ConnectionError):
        schedule(broken(), cancel_missing=True)
    assert (len(hours_of()), hours_of("cancelled")) == (101, [])


def test_each_instance_of_a_mapped_caller_cancels_only_what_is_missing_from_its_share(schedule):
    for night, shares in enumerate([("ab", "cd"), ("a", "bd")]):
        for index, keys in enumerate(shares):
            schedule(map(run, keys), attempt(run_id=str(night), map_index=index), cancel_missing=True)
    assert sorted(key for key, _ in hours_of()) == ["a", "b", "d"]


def test_calls_at_once_leave_one_row_for_each_key(schedule):
    keys = [f"k{number:03}" for number in range(250)]

    def call(hours):
        schedule((run(key, hours) for key in keys[:: 1 if hours % 2 else -1]), cancel_missing=True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, [1, 2, 3]))
    assert sorted(row.key for row in hook.list()) == sorted(key for key, _ in hours_of()) == keys


def test_a_purge_makes_no_past_time_fire_again_and_keeps_a_cancel_of_a_coming_one(ledger, schedule):
    night = [run("sent", -2), run("cancelled", 5)]
    schedule(night)
    start(ledger, *hook.list(key="sent"))
    hook.cancel(key="cancelled")
    assert purging.purge(ledger, Filter(), utcnow(), before=utcnow()).delays == 2
    assert schedule([*night, run("new", -3)]) == 1
    assert hours_of() == [("new", -3)]


def test_erasing_a_key_keeps_only_that_key_from_firing_again(ledger, schedule):
    schedule([erased := run("erased", -1)])
    start(ledger, *hook.list())
    assert purging.purge(ledger, Filter(key="erased"), utcnow()).delays == 1
    assert schedule([erased, run("new", -2)]) == 1
    assert hours_of() == [("new", -2)]


@pytest.mark.parametrize("is_purged", [False, True])
@pytest.mark.parametrize("if_waiting", ["replace", "add"])
def test_a_time_that_has_fired_keeps_no_other_from_being_missing(ledger, schedule, if_waiting, is_purged):
    schedule([run("k", -1)])
    start(ledger, *hook.list())
    schedule([run("k", 5)])
    if is_purged:
        purging.purge(ledger, Filter(), utcnow(), before=utcnow())
    assert schedule([run("k", -1)], if_waiting=if_waiting, cancel_missing=True) == 0
    assert hours_of() == []


@on_sqlite
def test_skip_delays_records_a_replaced_run_once(database, in_task):
    with skip_delays() as delays, in_task():
        hook.schedule_runs([run("k", 1)])
        hook.schedule_runs([later := run("k", 2)])
    assert [(delay.key, delay.scheduled_at) for delay in delays] == [("k", later.at)]


def test_a_dag_id_matches_the_caller_and_the_target(schedule):
    schedule([run("a", 1), run("b", 2), run("a", 3, dag_id="other")])
    first, second, third = ids(hook.list())
    assert ids(hook.list(dag_id="dag")) == [first, second, third]
    assert (
        ids(hook.list(dag_id="target", limit=9)) == ids(hook.list(target_dag_id="target")) == [first, second]
    )
    assert ids(hook.cancel(key="a", dag_id="target")) == [first]


def test_a_repeated_webhook_doubles_nothing(ledger, any_target):
    answers = [book(ledger, at=NOW + hours * HOUR) for hours in (1, 1, 2)]
    assert [answer.outcome for answer in answers] == ["armed", "same", "replaced"]
    assert hook.list() == [answers[-1].delay]
    assert (answers[-1].delay.owner, answers[-1].delay.options.asked_by) == (None, "api")


@on_sqlite
def test_the_hook_schedules_in_a_task_and_for_its_team(ledger, any_target, in_task):
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: .*only in a task"):
        hook.schedule_runs([run("k")])
    with in_task(team="a"):
        assert hook.schedule_runs([run("k")]) == 1
    assert [(row.task_id, row.team) for row in hook.list()] == [("steer", "a")]


def test_large_data_is_split_into_batches_that_the_server_takes(schedule):
    assert schedule(run(f"k{number}", data="'" * 1_000_000) for number in range(10)) == 10


@on_sqlite
def test_memory_does_not_grow_with_the_number_of_runs(schedule):
    def peak(count):
        runs = (run(f"k{number}") for number in range(count))
        return peak_memory(lambda: schedule(runs, attempt(task_id=str(count)), cancel_missing=True))

    assert peak(600) * 1.5 > peak(2400)


@on_sqlite
def test_a_mistake_is_named_by_its_position(schedule):
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: run number 2: key is empty"):
        schedule([run("a"), run(" ")])
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: if_waiting is 'skip'"):
        schedule([run("a")], if_waiting="skip")


@on_sqlite
@pytest.mark.parametrize("length", [{"duration": "3d"}, {"delay_amount": 3, "delay_unit": "days"}])
def test_a_whole_list_may_not_put_its_run_off_every_night(schedule, length):
    entry = DelayedRun(dag_id="target", key="k", **length)
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: run number 1: .* State its time with at"):
        schedule([entry], cancel_missing=True)
    assert hook.list() == []

    assert [schedule([entry], cancel_missing=True, if_waiting="keep") for _ in range(2)] == [1, 0]
    # A call for one event restarts the wait, and so does a list that asks for that.
    assert schedule([entry]) == 1
    assert schedule([DelayedRun(dag_id="target", key="k", debounce=True, **length)], cancel_missing=True) == 1


@on_sqlite
def test_an_expiry_keeps_a_first_list_from_starting_runs_for_times_long_past(ledger, schedule):
    entries = [run("long past", -48, expires_after="1d"), run("just past", -1, expires_after="1d")]
    assert schedule(entries) == 2
    assert [row.key for row in start(ledger, *hook.list())] == ["just past"]
    assert (schedule(entries), hours_of("cancelled"), hours_of()) == (0, [("long past", -48)], [])

"""Each sender counts once, and a signal is used by the wait that it ends."""

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.flow import Flow
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from tests.support import DAY, RUN_AFTER, arm_as_task, attempt, clear_of, end, on_sqlite, retry_of

hook = DelayHook("webhook")


def wait(ledger, by=None, signals=2, **changes):
    by = by or attempt(**changes)
    return arm_as_task(ledger, by, on_signal="approve", flow=Flow("add", signals=signals))


def vote(name, delay_id=None, **data):
    return hook.signal(delay_id, by=name, data={"from": name, **data}, **({} if delay_id else {"key": "k"}))


def votes(ledger, row):
    """Return the senders in the delay's output, and whether they have ended it."""
    row = hook.get(row.id)
    return [each["from"] for each in queries.output_of(ledger, row)["signals"]], bool(row.signalled_at)


def time_out(ledger, row):
    return end(ledger, hook.get(row.id), row.scheduled_at)


def test_a_sender_counts_once_and_the_later_signal_replaces_the_data(ledger):
    row = wait(ledger)
    vote("ana@example.com", approved=False)
    assert len(vote(" Ana@Example.com ", row.id, approved=True)) == 1
    assert (hook.get(row.id).signals_received, hook.get(row.id).signalled_at) == (1, None)
    vote("bob")
    signals = queries.output_of(ledger, hook.get(row.id))["signals"]
    assert (signals, votes(ledger, row)[1]) == (
        [{"from": " Ana@Example.com ", "approved": True}, {"from": "bob"}],
        True,
    )
    assert hook.history(row.id)[1].actor == "ana@example.com, through webhook"


@on_sqlite
def test_early_signals_count_each_sender_once_and_those_without_one_all_count(ledger):
    for name in ("ana", "ana", "bob"):
        vote(name)
    assert votes(ledger, wait(ledger)) == (["ana", "bob"], True)
    anonymous = wait(ledger, task_id="second")
    for _ in range(2):
        hook.signal(key="k", data={"from": None})
    assert votes(ledger, anonymous) == ([None, None], True)


@on_sqlite
@pytest.mark.parametrize("name", ["", "  ", "None", "x" * 256])
def test_a_sender_from_a_variable_that_was_left_empty_is_refused(ledger, name):
    with pytest.raises(DelayError, match=r"^INVALID_ARGUMENT: by "):
        vote(name)


def test_a_clear_from_the_top_brings_the_votes_back_from_the_wait_after_the_reminder(ledger):
    task = attempt()
    first = wait(ledger, task, signals=3)
    vote("ana")
    end(ledger, hook.resume(first.id)[0])
    second = wait(ledger, task_id="second", signals=3)
    vote("bob")
    first = wait(ledger, clear_of(task)._replace(triggered_at=utcnow()), signals=3)
    assert (votes(ledger, first), votes(ledger, second)) == ((["ana", "bob"], False), ([], False))
    vote("cy")
    assert votes(ledger, first) == (["ana", "bob", "cy"], True)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_vote_outlasts_two_reminders_and_is_then_used_up(ledger, by_id):
    first = wait(ledger)
    vote("ana", first.id if by_id else None)
    time_out(ledger, first)
    time_out(ledger, wait(ledger, task_id="second"))
    third = wait(ledger, task_id="third")
    vote("ana")
    assert votes(ledger, first) == votes(ledger, third) == (["ana"], False)
    vote("bob")
    assert votes(ledger, third) == (["ana", "bob"], True)
    assert votes(ledger, wait(ledger, task_id="next_stage")) == ([], False)


def test_a_clear_keeps_votes_that_were_too_few_and_not_those_that_ended_the_wait(ledger):
    row = wait(ledger, by := attempt())
    vote("ana")
    for again in (retry_of, clear_of):
        by = again(by)._replace(triggered_at=utcnow())
        assert votes(ledger, wait(ledger, by)) == (["ana"], False)
    vote("bob")
    end(ledger, hook.get(row.id))
    assert votes(ledger, wait(ledger, clear_of(by)._replace(triggered_at=utcnow()))) == ([], False)


@on_sqlite
def test_votes_stay_in_their_run_and_each_wait_takes_only_those_that_it_needs(ledger):
    first = wait(ledger, signals=3)
    for name in ("ana", "bob"):
        vote(name, first.id)
    time_out(ledger, first)
    others = [wait(ledger, run_id="other"), wait(ledger, task_id="remade", run_after=RUN_AFTER + DAY)]
    assert [votes(ledger, row) for row in others] == [([], False)] * 2
    later = [wait(ledger, signals=1, task_id=name) for name in "bcd"]
    assert [votes(ledger, row) for row in later] == [(["ana"], True), (["bob"], True), ([], False)]


def test_a_purge_by_age_spares_the_votes_of_a_live_run(ledger):
    first = wait(ledger)
    vote("ana")
    time_out(ledger, first)
    later = utcnow() + DAY
    assert purging.purge(ledger, Filter(), later, later, oldest_live_run=RUN_AFTER).delays == 0
    assert votes(ledger, wait(ledger, task_id="second")) == (["ana"], False)
    assert purging.purge(ledger, Filter(), later, later).delays == 1


@on_sqlite
def test_the_output_names_the_sender_of_each_signal_also_after_a_reminder(ledger):
    def senders(row):
        return queries.output_of(ledger, hook.get(row.id))["signal_senders"]

    first = wait(ledger, signals=3)
    assert senders(first) == []
    vote("ana")
    hook.signal(key="k", data={"from": "nobody"})
    time_out(ledger, first)
    second = wait(ledger, task_id="second", signals=3)
    vote("ana")
    vote("bob")
    assert (senders(first), senders(second)) == (["ana", None], [None, "ana", "bob"])
    assert votes(ledger, second) == (["nobody", "ana", "bob"], True)

"""Cancels and signals by key, which reach the delays that earlier runs arm later."""

import pytest

from airflow_delay_provider import DelayedRun, DelayError, DelayHook
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Scope
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import actions
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.values import MAX_DATA_BYTES
from tests.support import DAY, arm, arm_as_task, attempt, clear_of, fire, ids, lease, retry_of

hook = DelayHook("admin")


def wait_for_signal(ledger, task_id="wait", **run):
    return arm_as_task(ledger, attempt(task_id=task_id, **run), on_signal="go")


def output(ledger, row):
    """Let the deadline come, and return what the next task gets."""
    row = fire(ledger, row, row.scheduled_at)
    assert row.status == "executed"
    found = queries.output_of(ledger, row)
    return found["delayInfo"]["endedBy"], found["signal"]


def test_data_that_the_signal_would_overwrite_is_refused(ledger):
    with pytest.raises(DelayError, match=r"^INVALID_DATA: .*'signal'"):
        arm_as_task(ledger, attempt(), on_signal="go", data={"signal": "weak"})
    assert hook.list() == []
    assert arm_as_task(ledger, attempt(), data={"signal": "weak"}).is_waiting


@pytest.mark.parametrize("target", [None, "target"])
def test_a_cancel_reaches_every_delay_that_an_earlier_run_arms_later(ledger, any_target, target):
    answer = hook.cancel(key="k", reason="Converted")
    assert (answer, answer.remembered) == ([], True)
    for task_id in ("wait1", "wait2"):
        row = arm_as_task(ledger, attempt(task_id=task_id), target_dag_id=target)
        last = hook.history(row.id)[-1]
        assert (row.status, last.action, last.actor, last.reason) == (
            "cancelled",
            "cancelled",
            "admin",
            "Converted",
        )


def test_a_cancel_reaches_schedule_runs(schedule):
    hook.cancel(key="gone")
    schedule(
        [DelayedRun(dag_id="target", key=key, at=utcnow() + DAY) for key in ("gone", "stays")], attempt()
    )
    assert {row.key: row.status for row in hook.list()} == {"gone": "cancelled", "stays": "waiting"}


def test_a_cancel_spares_later_runs_its_own_run_and_a_task_that_is_cleared_afterwards(ledger, in_task):
    with in_task(run_id="sender"):
        hook.cancel(key="k")
    spared = [attempt(run_id="sender"), attempt(run_id="later", run_after=utcnow())]
    spared.append(attempt(run_id="backfill", triggered_at=utcnow()))
    earlier = attempt()
    for by in (earlier, retry_of(earlier)):
        assert arm_as_task(ledger, by).status == "cancelled"
    spared.append(clear_of(by)._replace(triggered_at=utcnow()))
    rows = [arm_as_task(ledger, by) for by in spared]
    assert [fire(ledger, row, row.scheduled_at).status for row in rows] == ["executed"] * 4


def test_a_cancel_stays_within_its_dag_its_client_and_its_senders_rights(ledger, any_target):
    hook.cancel(key="by dag", dag_id="a")
    hook.cancel(key="by client", client_id=5)
    limited = Caller("limited", Scope(dags=frozenset({"a"}), targets=frozenset({"x"})))
    actions.steer(ledger, "cancel", {"key": "by rights"}, limited)
    table = [
        ("a", {"key": "by dag"}, "cancelled"),
        ("b", {"key": "by dag", "target_dag_id": "a"}, "cancelled"),
        ("b", {"key": "by dag"}, "waiting"),
        ("a", {"key": "BY DAG"}, "waiting"),
        ("a", {"key": "by client", "client_id": 5}, "cancelled"),
        ("a", {"key": "by client", "client_id": 6}, "waiting"),
        ("a", {"key": "by rights", "target_dag_id": "x"}, "cancelled"),
        ("a", {"key": "by rights", "target_dag_id": "y"}, "waiting"),
        ("b", {"key": "by rights"}, "waiting"),
    ]
    assert table == [
        (dag_id, terms, arm_as_task(ledger, attempt(dag_id=dag_id, map_index=n), **terms).status)
        for n, (dag_id, terms, _) in enumerate(table)
    ]


@pytest.mark.parametrize("where", [{"client_id": 6}, {"dag_id": "mail"}, {"key_prefix": "acme "}])
def test_a_cancel_by_client_dag_or_prefix_reaches_a_run_between_two_waits(ledger, where):
    assert hook.cancel(**where, all=True).remembered
    theirs, later = attempt(dag_id="mail"), attempt(dag_id="mail", run_id="later", run_after=utcnow())
    assert arm_as_task(ledger, theirs, client_id=6, key="acme 1").status == "cancelled"
    assert arm_as_task(ledger, later, client_id=6, key="acme 1").is_waiting
    assert arm_as_task(ledger, attempt(), client_id=7, key="acme2/1").is_waiting
    keyless = arm_as_task(ledger, theirs._replace(task_id="keyless"), client_id=6, key=None)
    assert keyless.is_waiting == ("key_prefix" in where)


def test_a_key_is_found_however_its_accent_was_typed(ledger):
    hook.cancel(key="cafe\u0301")
    assert arm_as_task(ledger, attempt(), key="caf\u00e9").status == "cancelled"
    assert len(hook.list(key="cafe\u0301")) == len(hook.list(key_prefix="cafe\u0301")) == 1


def test_a_dry_run_and_a_cancel_with_a_narrower_filter_are_not_remembered(ledger):
    assert not hook.cancel(key="k", dry_run=True).remembered
    assert not hook.cancel(key="k", task_id="wait").remembered
    assert arm_as_task(ledger, attempt()).is_waiting


def test_firing_finds_the_cancel_that_a_task_died_before_seeing(ledger):
    hook.cancel(key="k")
    pause, run = (arm(ledger, seconds=-1, key="k", target_dag_id=target) for target in (None, "target"))
    assert (fire(ledger, pause).status, lease(ledger, run)) == ("cancelled", [])
    assert hook.get(run.id).status == "cancelled"


def test_a_signal_ends_the_wait_with_its_data_and_passes_other_delays_by(ledger):
    row, plain = wait_for_signal(ledger), arm(ledger, key="k")
    (signalled,) = hook.signal(key="k", data={"approved": True}, reason="By mail")
    assert signalled.scheduled_at <= utcnow()
    assert output(ledger, signalled) == ("signal", {"approved": True})
    assert [(event.action, event.actor, event.reason) for event in hook.history(row.id)[1:]] == [
        ("signalled", "admin", "By mail"),
        ("executed", "signal", None),
    ]
    assert hook.get(plain.id) == plain
    assert set(plain.output("{}")) == {"delayInfo"}


def test_each_earlier_run_uses_each_signal_once_oldest_first(ledger):
    for number in (1, 2):
        assert hook.signal(key="k", data={"n": number}).remembered
    for run_id in ("a", "b"):
        assert [output(ledger, wait_for_signal(ledger, task, run_id=run_id)) for task in "xyz"] == [
            ("signal", {"n": 1}),
            ("signal", {"n": 2}),
            ("deadline", None),
        ]
    assert output(ledger, wait_for_signal(ledger, run_id="later", run_after=utcnow())) == ("deadline", None)


def test_two_waits_at_once_in_one_run_need_two_signals(ledger):
    rows = [wait_for_signal(ledger, task) for task in "xy"]
    assert [ids(hook.signal(key="k")) for _ in range(3)] == [[rows[0].id], [rows[1].id], []]


def test_a_retry_keeps_its_signal_and_takes_no_second(ledger):
    by = attempt()
    for number in (1, 2):
        hook.signal(key="k", data={"n": number})
    arm_as_task(ledger, by, on_signal="go")
    assert output(ledger, arm_as_task(ledger, retry_of(by), on_signal="go")) == ("signal", {"n": 1})


def test_resume_now_is_the_deadline_and_never_a_signal(ledger):
    (resumed,) = hook.resume(wait_for_signal(ledger).id)
    assert hook.signal(key="k") == []
    assert output(ledger, resumed) == ("deadline", None)


def test_a_cancel_wins_over_a_signal_and_a_signalled_delay_is_not_moved(ledger):
    hook.signal(key="k")
    row = wait_for_signal(ledger)
    with pytest.raises(DelayError, match=r"^DELAY_CONFLICT: .*has got its signal"):
        hook.reschedule(row.id, duration="1h")
    assert ids(hook.cancel(key="k")) == [row.id]
    assert wait_for_signal(ledger, run_id="other").status == "cancelled"


def test_a_signal_carries_as_much_as_data_does(ledger):
    data = {"text": "'" * (MAX_DATA_BYTES - len('{"text":""}'))}
    hook.signal(key="k", data=data)
    assert output(ledger, wait_for_signal(ledger)) == ("signal", data)

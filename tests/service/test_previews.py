"""A request that is given the preview of its dry run changes no more than that dry run would have."""

import json

import pytest
import sqlalchemy as sa

from airflow_delay_provider import DelayHook, commands
from airflow_delay_provider.errors import DelayConflict
from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import filtering, previews, scheduling
from airflow_delay_provider.service.callers import Caller
from tests.live.web import failed_run
from tests.support import HOUR, arm, arm_many, attempt, book, end, fire, ids, on_sqlite, steer

hook = DelayHook("admin")
MAY_1, MAY_9 = "2090-05-01 09:00", "2090-05-09 09:00"


def stored(ledger):
    """Return all that the ledger holds, but for the previews and the rows that only serve as locks."""
    tables = [table for table in schema.metadata.sorted_tables if table is not schema.locks]
    rows = [str(row) for table in tables for row in ledger.read(sa.select(table))]
    return sorted(row for row in rows if not row.startswith("('preview"))


def gate(ledger, task_id, run_id="run", **changes):
    return arm(ledger, attempt(run_id=run_id, task_id=task_id), key="k", on_signal="go", **changes)


def preview_booking(ledger, **fields):
    given = filtering.read(commands.ScheduleRun, {"target_dag_id": "target", "key": "k"} | fields)
    return scheduling.preview_one(ledger, given, Caller("api"))


def test_a_dry_run_leaves_nothing_but_its_preview(ledger, any_target):
    gate(ledger, "first")
    book(ledger, at=MAY_1)
    before = stored(ledger)
    counts = [len(action(key="k", dry_run=True)) for action in (hook.signal, hook.cancel, hook.resume)]
    booking, _ = preview_booking(ledger, at=MAY_9, throttle={"name": "mail", "limit": 1, "per": "1m"})
    assert (counts, booking.outcome) == ([1, 2, 2], "replaced")
    assert stored(ledger) == before


@pytest.mark.parametrize(
    ("action", "more"), [("cancel", {}), ("resume", {}), ("reschedule", {"duration": "1d"})]
)
def test_an_action_on_a_status_accounts_for_what_was_shown_and_touches_nothing_else(ledger, action, more):
    same, moved, held, ended = (arm(ledger, seconds=-600, client_id=n) for n in range(4))
    request = {"status": "overdue", "all": True, **more}
    preview = getattr(hook, action)(**request, dry_run=True).preview
    # It has been armed for long, and has only now come to have the status.
    newcomer = arm(ledger, seconds=-600, created_at=same.created_at)
    steer(ledger, "reschedule", moved, to=HOUR)
    hook.hold(client_id=held.client_id, duration="1h")
    end(ledger, ended)
    others = queries.get_many(ledger, ids([moved, held, ended, newcomer]))

    changed = getattr(hook, action)(**request, preview=preview)
    cause_of_held = "held" if action == "resume" else "left_filter"
    assert (ids(changed), changed.missed) == ([same.id], {"changed": 1, cause_of_held: 1, "executed": 1})
    assert queries.get_many(ledger, ids(others)) == others


@on_sqlite
def test_a_resume_overrides_only_the_holds_that_were_there_at_its_preview(ledger):
    known, newly_held, free = (arm(ledger, key="k", client_id=n) for n in range(3))
    failed = failed_run(ledger, "k")
    hook.hold(key="k", duration="1d")
    preview = hook.resume(ids=ids([known, newly_held, free, failed]), dry_run=True).preview
    hook.hold(client_id=1, duration="1h")
    hook.hold(dag_id="remind", duration="1h")

    with pytest.raises(DelayConflict, match="a hold that was placed after the preview"):
        hook.resume(newly_held.id, preview=preview)
    changed = hook.resume(ids=ids([known, newly_held, free, failed]), preview=preview)
    assert (ids(changed), changed.missed) == (ids([known, free]), {"held": 2})
    assert (hook.get(newly_held.id), hook.get(failed.id).status) == (newly_held, "error")


@on_sqlite
def test_a_cancel_still_takes_a_delay_that_has_fired_since_and_is_not_remembered(ledger):
    shown = arm(ledger, seconds=-1, key="k")
    preview = hook.cancel(key="k", dry_run=True).preview
    fire(ledger, shown)
    changed = hook.cancel(key="k", preview=preview)
    assert (ids(changed), changed.remembered) == ([shown.id], False)
    assert fire(ledger, arm(ledger, seconds=-1, key="k")).status == "executed"


@on_sqlite
def test_a_delay_that_has_changed_since_its_preview_is_a_conflict_by_id(ledger):
    vote = gate(ledger, "vote", signals=2)
    preview = hook.signal(vote.id, dry_run=True).preview
    hook.signal(vote.id)
    with pytest.raises(DelayConflict, match="is not as the preview showed it"):
        hook.signal(vote.id, preview=preview)
    assert hook.get(vote.id).signals_received == 1


def test_a_signal_does_not_pass_the_gate_after_the_one_that_was_shown(ledger):
    first = gate(ledger, "first")
    preview = hook.signal(key="k", dry_run=True).preview
    hook.signal(key="k")
    second = gate(ledger, "second")
    changed = hook.signal(key="k", preview=preview)
    assert (ids(changed), changed.missed) == ([], {"signalled": 1})
    assert hook.get(first.id).signals_received == 1
    assert notices.collect(ledger, [second], utcnow()) == [second]


@pytest.mark.parametrize("is_held_to_it", [False, True])
def test_of_two_parallel_gates_the_dry_run_names_the_one_that_passes(ledger, is_held_to_it):
    first, second = gate(ledger, "first"), gate(ledger, "second")
    dry_run = hook.signal(key="k", dry_run=True)
    assert (ids(dry_run), dry_run.missed) == ([first.id], {"signal_used": 1})
    changed = hook.signal(key="k", preview=dry_run.preview if is_held_to_it else None)
    assert (ids(changed), changed.missed) == ([first.id], {} if is_held_to_it else {"signal_used": 1})
    assert hook.get(second.id) == second


@on_sqlite
def test_a_dry_run_passes_one_gate_of_a_run_although_they_lie_in_different_batches(ledger, monkeypatch):
    monkeypatch.setattr(queries, "BATCH_SIZE", 1)
    first, _, other = gate(ledger, "first"), gate(ledger, "second"), gate(ledger, "first", "other")
    assert ids(hook.signal(key="k", dry_run=True)) == ids(hook.signal(key="k")) == [first.id, other.id]


@on_sqlite
def test_a_preview_of_many_batches_counts_once_also_after_it_has_expired(ledger, monkeypatch):
    monkeypatch.setattr(previews, "_DELAYS_PER_RECEIPT", 400)
    arm_many(ledger, 1001)
    request = {"key_prefix": "k", "all": True, "duration": "1h", "extend": True}
    preview = hook.reschedule(**request, dry_run=True).preview
    late = arm(ledger, key="k/late")
    assert len(hook.reschedule(**request, preview=preview, request_id="r")) == 1001

    monkeypatch.setattr(ledger, "now", lambda: utcnow() + 2 * HOUR)
    hook.cancel(key="other", dry_run=True)
    again = hook.reschedule(**request, preview=preview, request_id="r")
    assert (len(again), again.repeat, hook.get(late.id)) == (1001, True, late)
    for unknown in (preview, "anything"):
        with pytest.raises(DelayConflict, match="over an hour old"):
            hook.reschedule(**request, preview=unknown)


@on_sqlite
def test_a_dry_run_of_scheduling_tells_its_own_run_from_a_tasks_and_another_clients(ledger, any_target):
    own, of_client = book(ledger, at=MAY_1).delay, book(ledger, at=MAY_1, client_id=7).delay
    of_task = arm(ledger, key="k", target_dag_id="target")
    for fields, outcome, changed in [
        ({"at": MAY_9}, "replaced", [own]),
        ({"at": MAY_9, "if_waiting": "add"}, "armed", []),
        ({"at": MAY_1, "if_waiting": "add", "data": {"seats": 2}}, "updated", [own]),
        ({"at": MAY_9, "if_waiting": "keep"}, "kept", []),
    ]:
        booking, _ = preview_booking(ledger, **fields)
        assert (booking.outcome, booking.changed) == (outcome, changed)
        assert booking.changed + booking.untouched == [own, of_client, of_task]


def test_scheduling_replaces_only_the_run_that_its_preview_showed(ledger, any_target):
    _, of_an_empty_key = preview_booking(ledger, at=MAY_9)
    colleagues = book(ledger, at=MAY_1).delay
    _, before_the_move = preview_booking(ledger, at=MAY_9)
    steer(ledger, "reschedule", colleagues, to=HOUR)
    before = stored(ledger)
    for outdated in (of_an_empty_key, before_the_move):
        with pytest.raises(DelayConflict, match="have changed since the preview"):
            book(ledger, at=MAY_9, preview=outdated, request_id="r")
    assert stored(ledger) == before
    _, current = preview_booking(ledger, at=MAY_9)
    assert book(ledger, at=MAY_9, preview=current, request_id="r")[:2] == ("replaced", colleagues.id)


@on_sqlite
def test_the_command_line_changes_what_its_question_counted(cli, ledger, monkeypatch):
    counted = arm(ledger, seconds=-600)
    monkeypatch.setattr("builtins.input", lambda: arm(ledger, seconds=-600) and "y")
    assert "(1 now)" in cli("cancel --all --status overdue").err
    assert ids(hook.list(status="cancelled")) == [counted.id]


@on_sqlite
def test_the_command_line_has_a_dry_run_of_scheduling(cli, ledger, any_target):
    waiting = book(ledger, at=MAY_1).delay
    line = f"schedule --target-dag-id target --key k --at '{MAY_9}' -o json"
    dry_run = json.loads(cli(f"{line} --dry-run").out)
    assert (dry_run["outcome"], dry_run["would_change"], hook.list()) == ("replaced", [waiting.id], [waiting])
    assert json.loads(cli(f"{line} --preview {dry_run['preview']}").out)["outcome"] == "replaced"

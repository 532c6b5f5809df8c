"""Acting on a filter, and purging."""

import sqlalchemy as sa

from airflow_delay_provider import DelayHook
from airflow_delay_provider.ledger.lifecycle import purging
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter, Scope
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.migrations import migrate
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import actions
from airflow_delay_provider.service.callers import Caller
from tests.support import (
    DAY,
    HOUR,
    arm,
    arm_many,
    attempt,
    begin_work,
    end,
    end_task,
    fire,
    ids,
    on_sqlite,
    peak_memory,
)

NO_ID = 10**9
hook = DelayHook("admin")


def test_every_filter_selects_the_same_for_a_list_and_for_a_dry_run(ledger):
    rows = [
        arm(ledger, attempt(dag_id="a"), seconds=-99, key="x/1", client_id=5),
        arm(ledger, attempt(dag_id="a", run_id="other", map_index=2), key="x/2", target_dag_id="b"),
        arm(ledger, attempt(dag_id="b", task_id="other"), seconds=9 * 3600, key="X/3", client_id=5),
    ]
    for where, positions in [
        ({"client_id": "5"}, [0, 2]),
        ({"dag_id": "b"}, [1, 2]),
        ({"target_dag_id": "b"}, [1]),
        ({"dag_id": "a", "run_id": "run"}, [0]),
        ({"run_id": "run"}, [0, 2]),
        ({"dag_id": "b", "run_id": "other"}, [1]),
        ({"armed_before": rows[1].created_at}, [0]),
        ({"task_id": "other"}, [2]),
        ({"map_index": "2"}, [1]),
        ({"key_prefix": "x/"}, [0, 1]),
        ({"status": "Overdue"}, [0]),
        ({"due_from": utcnow(), "due_before": utcnow() + 2 * HOUR}, [1]),
        ({"ids": [rows[2].id, NO_ID]}, [2]),
        ({"ids": []}, []),
    ]:
        expected = [rows[n] for n in positions]
        assert hook.list(**where) == hook.list(**where, limit=9) == expected
        for action in (hook.cancel, hook.resume):
            assert list(action(**where, all=True, dry_run=True)) == expected
    assert hook.list() == rows


def test_lists_and_actions_have_no_cap_and_change_each_row_once(ledger):
    arm_many(ledger, 1001, client_id=5)
    other, before = arm(ledger), hook.list(client_id=5)
    assert hook.list(client_id=5, limit=2, offset=999) == before[999:]
    assert len(hook.reschedule(client_id=5, all=True, duration=DAY, extend=True)) == len(before) == 1001
    assert [row.scheduled_at - DAY for row in hook.list(client_id=5)] == [row.scheduled_at for row in before]
    assert len(hook.resume(client_id=5, all=True)) == len(hook.list(due_before=utcnow())) == 1001
    cancelled = hook.cancel(client_id=5, all=True, reason="They left")
    assert (len(cancelled), cancelled[-1].status) == (1001, "cancelled")
    lines = hook.history(cancelled[-1].id)
    assert [line.action for line in lines] == ["armed", "moved", "resumed", "cancelled"]
    assert (lines[-1].reason, hook.list(status="waiting")) == ("They left", [other])


def test_an_outcome_accounts_for_every_id(ledger):
    free, fired = arm(ledger), end(ledger, arm(ledger, seconds=-1))
    forbidden, hidden = (arm(ledger, attempt(dag_id=name)) for name in ("readable", "secret"))
    given = {"ids": (*ids([free, fired, forbidden, hidden]), NO_ID)}
    caller, sees, progress = (
        Caller("limited", Scope(frozenset({"dag"}))),
        Scope(frozenset({"dag", "readable"})),
        [],
    )
    outcome = actions.steer(ledger, "cancel", given, caller, sees, lambda *n: progress.append(n))
    assert (ids(outcome.changed), progress) == ([free.id], [(3, 3)])
    causes = {fired.id: "executed", forbidden.id: "forbidden", hidden.id: "not_found", NO_ID: "not_found"}
    assert outcome.missed_ids == causes


@on_sqlite
def test_an_actions_memory_does_not_grow_with_the_matches(ledger):
    def peak(count):
        arm_many(ledger, count, client_id=count)
        return peak_memory(
            lambda: actions.steer(ledger, "cancel", {"client_id": count, "all": True}, Caller("admin"))
        )

    assert peak(1000) * 1.5 > peak(4000)


def test_purge_deletes_only_old_closed_rows_that_no_task_needs(ledger):
    *old, unfollowed = [fire(ledger, arm(ledger, seconds=-1)) for _ in range(4)]
    waiting, unseen = arm(ledger, seconds=-1), arm(ledger, key="k")
    hook.cancel(key="k")
    hook.release(hook.hold(client_id=5, duration="1h").id)
    lasting, cutoff = hook.hold(client_id=5, duration="1h"), utcnow()
    recent = fire(ledger, arm(ledger, seconds=-1))
    hook.cancel(key="recent")
    for row in begin_work(ledger, *old, recent):
        end_task(ledger, row)
    for dry_run in (True, False):
        assert purging.purge(ledger, Filter(), utcnow(), cutoff, dry_run=dry_run) == (3, 1, 1, 0, None)
    assert sorted(ids(hook.list())) == ids([unfollowed, waiting, unseen, recent])
    assert (queries.history_of(ledger, old[0].id), hook.holds(ended=True)) == ([], [lasting])
    later = [fire(ledger, arm(ledger, seconds=-1, key=key)).status for key in ("k", "recent")]
    assert later == ["executed", "cancelled"]


def test_erasing_a_tenant_leaves_nothing_of_it_and_all_of_the_others(ledger):
    def everything():
        return str([ledger.read(sa.select(table)) for table in schema.metadata.sorted_tables])

    for client_id, name in [(5, "erased"), (6, "stays")]:
        own = {"client_id": client_id, "continuation_data": f'{{"name":"{name}"}}'}
        pause = arm(ledger, key=f"{name}/1", on_signal="go", **own)
        arm_many(ledger, 2, prefix=f"{name}/run", **own)
        hook.signal(key=f"{name}/1", data={"name": name})
        hook.cancel(key=f"{name}/never armed", client_id=client_id)
        hook.release(hook.hold(client_id=client_id, duration="1h", reason=name).id)
        hook.cancel(client_id=client_id, all=True, reason=name)
        end_task(ledger, pause)
    others = everything().count("stays")
    assert purging.purge(ledger, Filter(client_id=5), utcnow()) == (3, 3, 1, 0, None)
    assert (everything().count("erased"), everything().count("stays")) == (0, others)


def test_a_key_prefix_is_exact_where_postgres_sorts_by_a_languages_rules(postgres, use_connection):
    options = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"
    ledger = use_connection(postgres.airflow_connection(postgres.create_database(options)))
    migrate(ledger)
    for key in ("a/1", "A/1", "á/1"):
        arm(ledger, key=key, target_dag_id="target")
        hook.signal(key=key)
        hook.release(hook.hold(key_prefix=key, duration="1h").id)
    assert [row.key for row in hook.list(key_prefix="a/")] == ["a/1"]
    assert purging.purge(ledger, Filter(key_prefix="a/"), utcnow()) == (0, 1, 1, 0, None)

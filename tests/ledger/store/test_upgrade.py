"""Ledgers that releases 0.1.0 and 0.2.0 wrote, and the constraints that the upgrade adds."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from airflow_delay_provider import DelayedRun, DelayError, DelayHook
from airflow_delay_provider.ledger.conditions import blocked_targets, holds
from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.migrations import migrate
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.schema import VERSION_TABLE, Instant, delays, metadata
from airflow_delay_provider.service import views
from tests.support import DAY, HOUR, arm, arm_as_task, attempt, book, clear_of, fire, ids, retry_of

ARMED = datetime(2026, 6, 1, 12, 0, 0, 123456, tzinfo=UTC)
DUE = datetime(2081, 3, 4, 9, 0, 0, 999999, tzinfo=UTC)
# By id: the key, the status, and the history after the arming.
ROWS = {
    1: ("waiting", "waiting", []),
    2: ("moved", "waiting", ["moved"]),
    3: ("executed", "executed", ["executed"]),
    4: ("cancelled-unseen", "cancelled", ["cancelled"]),
    5: ("failed", "error", ["failed"]),
    6: ("stamped", "waiting", []),
    7: ("run-pending", "waiting", []),
    8: ("run-leased", "waiting", []),
    9: ("run-started", "executed", ["executed"]),
    10: ("run-refused", "error", ["failed"]),
    11: ("run-cancelled", "cancelled", ["cancelled"]),
    12: ("run-failing", "waiting", []),
    13: ("renewal/1", "waiting", []),
    14: ("renewal/2", "waiting", []),
    15: ("renewal/1", "waiting", []),
    16: ("renewal/2", "waiting", ["moved"]),
}

hook = DelayHook("admin")
from_0002 = pytest.mark.parametrize("old", ["0002"], indirect=True)


@pytest.fixture
def old(database, use_connection, request):
    database.restore(getattr(request, "param", "0001"))
    return use_connection(database.connection)


@pytest.fixture
def ledger(old):
    assert migrate(old)
    return old


def owner_of(row):
    return attempt(
        **{name: getattr(row, name) for name in ("dag_id", "run_id", "task_id", "map_index")},
        **dict(row.owner),
    )


def nightly(run_id="night3"):
    return attempt(dag_id="nightly", task_id="schedule", run_id=run_id, run_after=utcnow())


def renewals(at):
    return [DelayedRun(dag_id="remind", key=f"renewal/{n}", at=at, client_id=7) for n in (1, 2)]


def waiting_renewals():
    return [(row.id, row.scheduled_at) for row in hook.list(status="waiting", key_prefix="renewal/")]


def test_a_ledger_that_is_not_migrated_says_so(old):
    for use in (lambda: arm(old), hook.list, lambda: hook.cancel(key="waiting")):
        with pytest.raises(DelayError, match=r"^MISSING_TABLE: .*`airflow delays migrate`"):
            use()


@pytest.mark.parametrize("old", ["0001", "0002"], indirect=True)
def test_the_migration_keeps_every_value_in_its_column_or_in_json(old):
    with old.connect() as live:
        table = sa.Table(delays.name, sa.MetaData(), autoload_with=live)
    for column in table.columns:
        column.type = Instant() if isinstance(column.type, sa.DateTime) else sa.types.NullType()
    before = [row._asdict() for row in old.read(table.select().order_by(table.c.id))]
    migrate(old)
    renamed = {
        "delay_key": "key",
        "changed_at": "unseen_since",
        "hold_id": "set_aside_by",
        "requested_at": "stated_at",
    }
    for stored, row in zip(before, queries.search(old, Filter(), order_by="id"), strict=True):
        now = row._asdict() | dict(row.options) | dict(row.owner or {})
        stored = {renamed.get(name, name): value for name, value in stored.items()}
        changed = {name for name in stored.keys() & now.keys() if stored[name] != now[name]}
        assert changed <= {
            "lease_until",
            *(["error_message"] if row.is_waiting else []),
            # A cancel that waited for the keeper's verdict is now final.
            *(
                ["status", "executed_at", "closed_at", "error_message", "stated_at"]
                if stored.get("superseded")
                else []
            ),
            *(["key"] if row.run_id == "accent" else []),
        }
        assert (row.owner is None) == (stored["ti_id"] == "")
        assert queries.data_of(old, [row.id])[row.id] == stored["continuation_data"]


def test_the_lease_of_a_dispatcher_has_ended(ledger):
    assert ids(delayed_runs.abandoned(ledger, utcnow())) == [8]


@from_0002
def test_used_and_unused_signals_cancels_and_holds_go_on(ledger):
    def next_gate(key):
        by = attempt(dag_id="orders", run_id=key, task_id="second")
        return arm_as_task(ledger, by, key=key, on_signal="go")

    assert queries.output_of(ledger, hook.get(3))["signal"] == {"by": "Ana"}
    assert next_gate("gates").signalled_at is None
    assert queries.output_of(ledger, fire(ledger, hook.get(4)))["signals"] == [{"by": "Bo"}]
    assert queries.output_of(ledger, next_gate("unused"))["signal"] == {"by": "Cy"}
    assert [next_gate(key).status for key in ("converted", "th\u00e9")] == ["cancelled"] * 2
    assert (ids(hook.list(status="held")), ids(hook.list(key="caf\u00e9"))) == ([5], [6])
    hook.release(hook.holds()[0].id)
    assert holds.put_back(ledger, utcnow())
    assert fire(ledger, hook.get(5)).status == "executed"
    assert arm(ledger).id > 15


@from_0002
def test_an_old_request_id_moves_nothing_again(ledger):
    again = hook.reschedule(2, duration="1h", extend=True, request_id="c81f0a")
    assert (again.repeat, [row.scheduled_at for row in again]) == (True, [DUE + HOUR])


@from_0002
def test_no_time_that_fired_or_was_purged_fires_again(ledger, schedule):
    past = datetime(2026, 6, 1, 12, tzinfo=UTC)
    night = [
        ("sent", past, 7),
        ("declined", DUE, 7),
        ("purged", past, 8),
        ("erased", past, 9),
        ("new", past, 9),
    ]
    assert (
        schedule([DelayedRun(dag_id="remind", key=k, at=at, client_id=c) for k, at, c in night], nightly())
        == 1
    )
    assert book(ledger, target_dag_id="remind", key="booked", at=DUE)[:2] == ("same", 9)
    assert (hook.get(9).options.asked_by, blocked_targets.current(ledger)["gone"].reason) == (
        "bo",
        "It is missing.",
    )
    delayed_runs.release(ledger, [hook.get(12)], utcnow())
    assert ids(hook.list(key="starting", status="waiting")) == [13]


@from_0002
@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_a_migration_that_was_cut_short_at_any_statement_goes_on(old):
    """Each attempt gets one change further than the last, since MySQL keeps what was done."""
    seen = set()

    def fail_at_a_new_change(_connection, _cursor, statement, *_):
        if statement.split()[0] in ("ALTER", "UPDATE", "INSERT", "DROP", "CREATE") and statement not in seen:
            seen.add(statement)
            raise ConnectionError

    sa.event.listen(old.engine, "before_cursor_execute", fail_at_a_new_change)
    for _ in range(300):
        with suppress(ConnectionError):
            migrate(old)
            break
    sa.event.remove(old.engine, "before_cursor_execute", fail_at_a_new_change)
    assert len(seen) > 20
    assert not migrate(old)
    with old.connect() as live:
        assert (
            compare_metadata(
                MigrationContext.configure(live, opts={"version_table": VERSION_TABLE}), metadata
            )
            == []
        )
    test_used_and_unused_signals_cancels_and_holds_go_on(old)
    test_an_old_request_id_moves_nothing_again(old)


def test_every_row_opens_whole_and_ids_go_on(ledger):
    rows = queries.search(ledger, Filter(), order_by="id")
    histories = {row.id: [event.action for event in hook.history(row.id)] for row in rows}
    assert {row.id: (row.key, row.status, histories[row.id][1:]) for row in rows} == ROWS
    assert [hook.data(row.id) for row in rows] == [
        *({"key": row.key, "text": "año \N{ROCKET} 'q'"} for row in rows[:12]),
        *({"night": row.run_id} for row in rows[12:]),
    ]
    assert (rows[0].created_at, rows[0].scheduled_at) == (ARMED, DUE)
    assert [view["id"] for view in views.of_delays(ledger, rows)] == list(ROWS)
    assert [row.stated_at for row in rows] == [None] * 12 + [DUE] * 4
    new = arm(ledger)
    assert (new.id, len(queries.history_of(ledger, new.id))) == (17, 1)


def test_old_rows_go_on_under_their_tasks(ledger):
    waiting, cancelled, stamped = map(hook.get, (1, 4, 6))
    assert arm(ledger, retry_of(owner_of(waiting))).scheduled_at == DUE
    assert fire(ledger, hook.get(1), DUE + DAY).status == "executed"
    assert arm(ledger, retry_of(owner_of(cancelled))).status == "cancelled"
    # The monitor of 0.1.0 stamped a row and then cleared its task, which must not wait again.
    assert fire(ledger, arm(ledger, clear_of(owner_of(stamped)))).status == "executed"


@pytest.mark.parametrize("if_waiting", ["replace", "keep", "add"])
def test_duplicates_shrink_to_one_and_a_persons_move_stays(ledger, schedule, if_waiting):
    assert schedule(renewals(DUE), nightly(), if_waiting=if_waiting) == 0
    assert waiting_renewals() == [(15, DUE), (16, DUE + 2 * DAY)]


def test_clearing_an_old_night_replaces_a_later_nights_row(ledger, schedule):
    assert schedule(renewals(DUE + DAY), nightly("night1")) == 2
    assert waiting_renewals() == [(15, DUE + DAY), (16, DUE + DAY)]


def test_adding_a_time_cancels_no_old_row_of_another_time(ledger, schedule):
    assert schedule(renewals(DUE + DAY), nightly(), if_waiting="add") == 2
    assert len(waiting_renewals()) == 6


def test_the_constraints_refuse_rows_that_no_phase_has(ledger):
    now = utcnow()
    for name, row_id, values in [
        ("status", 3, {"status": "paused"}),
        ("closed", 1, {"closed_at": now}),
        ("closed", 1, {"status": "cancelled"}),
        ("executed", 3, {"executed_at": None}),
        ("token", 7, {"token": None}),
        ("token", 1, {"token": "t"}),
        ("lease", 1, {"lease_until": now}),
        ("lease", 9, {"lease_until": now}),
        ("kind", 1, {"kind": "run"}),
    ]:
        with pytest.raises(DelayError, match=f"ck_workflow_delays_{name}"), ledger.connect() as live:
            live.execute(delays.update().where(delays.c.id == row_id).values(values))


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_a_migration_may_take_longer_than_any_other_statement(database, use_connection, monkeypatch):
    monkeypatch.setattr("airflow_delay_provider.ledger.store.database.SILENCE_SECONDS", 1)
    ledger = use_connection(database.connection)
    with pytest.raises(DelayError, match=r"^SCHEDULE_ERROR: "):
        ledger.read(sa.text("SELECT SLEEP(5)"))
    with ledger.connect(migrating=True) as live:
        assert live.scalar(sa.text("SELECT SLEEP(1.2)")) == 0

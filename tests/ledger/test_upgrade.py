"""Ledgers that release 0.1.0 wrote, and the constraints that the upgrade adds."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa

from airflow_delay_provider import DelayedRun, DelayError, DelayHook
from airflow_delay_provider.ledger import delayed_runs, queries
from airflow_delay_provider.ledger.migrations import migrate
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.ledger.schema import delays
from airflow_delay_provider.service import views
from tests.support import DAY, arm, attempt, clear_of, fire, ids, retry_of

DUMPS = Path(__file__).parents[1] / "fixtures" / "0001"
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


@pytest.fixture
def old(database, use_connection):
    database.run_script((DUMPS / f"{database.kind.replace('pgbouncer', 'postgres')}.sql").read_text())
    return use_connection(database.connection)


@pytest.fixture
def ledger(old):
    assert migrate(old)
    return old


def owner_of(row):
    names = ("dag_id", "run_id", "task_id", "map_index", "ti_id", "run_after", "run_started_at")
    return attempt(**{name: getattr(row, name) for name in names})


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


def test_the_migration_changes_no_stored_value_but_a_lease(old):
    with old.connect() as live:
        names = [column["name"] for column in sa.inspect(live).get_columns(delays.name)]
    names.remove("lease_until")
    stored = sa.text(f"SELECT {', '.join(names)} FROM {delays.name} ORDER BY id")
    before = old.read(stored)
    migrate(old)
    assert old.read(stored) == before
    assert ids(delayed_runs.abandoned(old, utcnow())) == [8]


def test_every_row_opens_whole_and_ids_go_on(ledger):
    rows = sorted(hook.list())
    histories = {row.id: [event.action for event in hook.history(row.id)] for row in rows}
    assert {row.id: (row.key, row.status, histories[row.id][1:]) for row in rows} == ROWS
    assert [hook.data(row.id) for row in rows] == [
        *({"key": row.key, "text": "año \N{ROCKET} 'q'"} for row in rows[:12]),
        *({"night": row.run_id} for row in rows[12:]),
    ]
    assert (rows[0].created_at, rows[0].scheduled_at) == (ARMED, DUE)
    assert [views.of_delay(row, (), utcnow())["id"] for row in rows] == list(ROWS)
    assert [row.requested_at for row in rows] == [None] * 12 + [DUE] * 4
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
        ("signal", 1, {"signalled_at": now}),
    ]:
        with pytest.raises(DelayError, match=f"ck_workflow_delays_{name}"), ledger.connect() as live:
            live.execute(delays.update().where(delays.c.id == row_id).values(values))


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_a_migration_may_take_longer_than_any_other_statement(database, use_connection, monkeypatch):
    monkeypatch.setattr("airflow_delay_provider.ledger.database.SILENCE_SECONDS", 1)
    ledger = use_connection(database.connection)
    with pytest.raises(DelayError, match=r"^SCHEDULE_ERROR: "):
        ledger.read(sa.text("SELECT SLEEP(5)"))
    with ledger.connect(migrating=True) as live:
        assert live.scalar(sa.text("SELECT SLEEP(1.2)")) == 0

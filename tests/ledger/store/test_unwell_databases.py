"""A database that is locked, frozen, replaced or read-only."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.lifecycle import firing, purging
from airflow_delay_provider.ledger.lifecycle.firing import Claim
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store import database as ledger_database
from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import health
from devtools.processes import wait_until
from tests.support import GRACE, HOUR, arm, arm_many, fire, ids, lease, locked, on_sqlite

hook = DelayHook("admin")
on_servers = pytest.mark.parametrize("database", ["mariadb", "postgres", "pgbouncer"], indirect=True)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(ledger_database, "SILENCE_SECONDS", 2)


@on_servers
def test_a_locked_row_holds_up_no_other_and_waiting_for_it_has_a_limit(ledger):
    pauses = [arm(ledger, seconds=-1) for _ in range(3)]
    runs = [arm(ledger, seconds=-1, target_dag_id="target") for _ in range(3)]
    with locked(ledger, pauses[0], runs[0]):
        found = firing.fire(ledger, [*map(Claim.of, pauses)], utcnow(), GRACE)
        assert [found[row.id].status for row in pauses] == ["waiting", "executed", "executed"]
        assert ids(lease(ledger, *runs)) == ids(runs[1:])
        assert hook.cancel(arm(ledger).id)[0].status == "cancelled"
        with pytest.raises(DelayError, match=r"(?i)^SCHEDULE_ERROR: .*lock.*timeout"):
            hook.cancel(pauses[0].id)
    assert fire(ledger, pauses[0]).status == "executed"


@on_servers
def test_a_frozen_server_is_given_up_on_and_used_again_once_it_thaws(impatient, database, ledger):
    row = arm(ledger)
    database.server.child.signal(signal.SIGSTOP)
    try:
        with pytest.raises(DelayError, match=r"^SCHEDULE_ERROR: "):
            hook.cancel(row.id)
    finally:
        database.server.child.signal(signal.SIGCONT)
    assert ids(hook.cancel(row.id)) == [row.id]


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_a_client_that_freezes_loses_its_locks(ledger, monkeypatch):
    monkeypatch.setattr(ledger_database, "IDLE_SECONDS", 1)
    ledger.engine.dispose()
    row = arm(ledger, seconds=-1)
    with pytest.raises(DelayError, match=r"^SCHEDULE_ERROR: "), locked(ledger, row):
        wait_until(lambda: not fire(ledger, row).is_waiting, "the row to fire", timeout=20)
    assert hook.get(row.id).status == "executed"


@on_sqlite
def test_a_file_that_is_replaced_by_a_copy_goes_on_working(database, ledger):
    path, before = database.connection["host"], arm(ledger)
    os.replace(shutil.copy(path, f"{path}.copy"), path)
    after = arm(ledger)
    # New connections, as those of another process are.
    ledger.engine.dispose()
    assert hook.list() == [before, after]


@on_sqlite
def test_a_read_only_file_is_a_fault(database, ledger):
    row = arm(ledger)
    assert health.findings()["ledger"].status == "ok"
    # File modes do not stop root. SQLite only reads a file whose header asks for a newer writer.
    with Path(database.connection["host"]).open("r+b") as file:
        file.seek(18)
        file.write(b"\x03")
    assert hook.list() == [row]
    status, detail = health.findings()["ledger"]
    assert (status, "readonly" in detail) == ("fault", True)


@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_a_read_only_server_is_a_fault(database, ledger):
    database.run_script(
        f"ALTER DATABASE {database.connection['schema']} SET default_transaction_read_only = on"
    )
    ledger.engine.dispose()
    with pytest.raises(DelayError, match=r"^SCHEDULE_ERROR: .*read-only"):
        locks.try_writing(ledger)


def test_others_can_write_between_the_batches_of_a_purge(ledger):
    arm_many(ledger, 1001)
    hook.cancel(key_prefix="k", all=True)
    armed = []
    with ThreadPoolExecutor(1) as other:

        def arm_meanwhile(*_):
            armed.append(other.submit(arm, ledger).result())

        assert purging.purge(ledger, Filter(), utcnow() + HOUR, progress=arm_meanwhile).delays == 1001
    assert (len(armed), hook.list()) == (3, armed)

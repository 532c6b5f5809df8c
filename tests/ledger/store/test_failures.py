"""Telling our own mistakes from outages, and what the checks say of a keeper's job that fails."""

import re

import pytest
import sqlalchemy as sa

from airflow_delay_provider import DelayHook
from airflow_delay_provider.airflow_internals.connections import ledger_connection
from airflow_delay_provider.airflow_internals.stats import delay_metrics
from airflow_delay_provider.errors import LedgerError, LedgerNotShared, LedgerUnavailable, StatementRefused
from airflow_delay_provider.keeper import loop
from airflow_delay_provider.ledger.store import database as ledger_database
from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.service import health
from devtools.processes import wait_until
from tests.support import arm, on_sqlite


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("SELEKT :data", "(?i)syntax"),
        ("SELECT no_such_column, :data FROM workflow_delays", "no_such_column"),
        ("SELECT no_such_function(:data)", "no_such_function"),
        ("SELECT :data FROM no_such_table", "no_such_table"),
        ("INSERT INTO workflow_delays_locks (name, holder) VALUES (NULL, :data)", "(?i)null"),
    ],
)
def test_our_own_bad_sql_is_reported_with_its_cause_and_not_waited_out(ledger, statement, cause):
    with pytest.raises(StatementRefused) as caught, ledger.connect() as live:
        live.execute(sa.text(statement), {"data": "payload"})
    said, _, quoted = str(caught.value).partition("The statement: ")
    assert not isinstance(caught.value, LedgerError)
    assert re.search(cause, said)
    assert quoted.startswith(statement.partition(":data")[0])
    assert "payload" not in quoted


def test_a_duplicate_key_is_a_rivals_doing_and_so_worth_another_try(ledger):
    insert = sa.text("INSERT INTO workflow_delays_locks (name) VALUES ('twice')")
    with ledger.connect() as live:
        live.execute(insert)
    with pytest.raises(LedgerUnavailable), ledger.connect() as live:
        live.execute(insert)


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_the_limit_on_a_silent_transaction_does_not_end_a_connection_at_rest(ledger):
    timeouts = sa.text("SELECT @@session.wait_timeout, @@global.wait_timeout")
    with ledger.connect() as live:
        limit = "idle_transaction_timeout" if live.dialect.is_mariadb else "wait_timeout"
        with ledger_database.atomic(live):
            assert live.scalar(sa.text(f"SELECT @@session.{limit}")) == ledger_database.IDLE_SECONDS
        with pytest.raises(ZeroDivisionError), ledger_database.atomic(live):
            raise ZeroDivisionError
        own, default = live.execute(timeouts).one()
    assert own == default


@on_sqlite
def test_a_change_is_answered_although_its_metrics_fail(ledger, monkeypatch):
    monkeypatch.delattr(delay_metrics, "Stats")
    assert DelayHook().cancel(arm(ledger).id)[0].status == "cancelled"


@pytest.mark.parametrize(
    ("executors", "remote"),
    [
        ("CeleryExecutor;team_a=LocalExecutor", "CeleryExecutor"),
        ("LocalExecutor;team_a=CeleryExecutor;team_b=LocalExecutor", "CeleryExecutor"),
        ("=LocalExecutor; team_a = KubernetesExecutor, LocalExecutor", "KubernetesExecutor"),
        ("LocalExecutor;team_a=LocalExecutor", None),
        ("here:airflow.executors.local_executor.LocalExecutor", None),
    ],
)
def test_the_default_file_needs_every_teams_executors_to_be_local(monkeypatch, tmp_path, executors, remote):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executors)
    open_anew = ledger_connection._open.__wrapped__
    if remote:
        with pytest.raises(LedgerNotShared, match=f": {remote} runs tasks on other machines"):
            open_anew("", 0)
    else:
        assert open_anew("", 0).kind == "sqlite"
    assert (tmp_path / "delays.db").exists() == (remote is None)


def test_a_job_that_cannot_load_or_keeps_failing_stops_alone_and_shows_until_it_is_mended(
    ledger, monkeypatch
):
    rounds, is_mended = [], False

    def load_sound_job():
        return lambda: rounds.append(None) or 0.01

    def load_with_a_missing_name():
        if not is_mended:
            raise ImportError("cannot import name 'DBLocks'")
        return lambda: 0.01

    def failing_round():
        if not is_mended:
            raise ValueError("payload")
        return 0.01

    jobs = {"count": load_sound_job, "follow": load_with_a_missing_name, "park": lambda: failing_round}
    monkeypatch.setattr(loop, "JOBS", jobs)
    monkeypatch.setattr(loop, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(loop, "_STANDBY_SECONDS", 0.01)
    monkeypatch.setattr(loop, "LEASE", loop.LEASE / 4)

    def finding():
        return health.findings()["keeper"]

    keeper = loop.Keeper()
    keeper.start()
    try:
        wait_until(lambda: finding().detail.count("It cannot") == 2, "both faults")
        status, detail = finding()
        assert status == "fault"
        assert "It cannot follow (ImportError: cannot import name 'DBLocks')." in detail
        assert "It cannot park (ValueError)." in detail
        assert rounds
        is_mended = True
        wait_until(lambda: finding().status == "ok", "the faults to go")
    finally:
        keeper.stop()
        wait_until(lambda: not locks.is_kept(ledger), "the lease to be given up")

"""How much work the databases do, which unlike a time is the same on every machine."""

import pytest
import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import holds
from airflow_delay_provider.ledger.reading.filters import IS_WAITING
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.ledger.store.schema import delays
from benchmarks.ledger import DAY, keepers_queries
from benchmarks.seed import USUAL, refresh_statistics, seed
from tests.support import arm_as_task, arm_many, attempt, book


def statements_of(ledger, work):
    statements = []

    def note(_connection, _cursor, statement, parameters, *_):
        statements.append((statement, parameters))

    sa.event.listen(ledger.engine, "before_cursor_execute", note)
    work()
    sa.event.remove(ledger.engine, "before_cursor_execute", note)
    return statements


def effort(ledger, statement, parameters):
    """Return about how many entries of tables and indexes a query goes through."""
    with ledger.connect() as live:
        if ledger.kind == "sqlite":
            steps = []
            live.connection.set_progress_handler(lambda: steps.append(1), 10)
            live.exec_driver_sql(statement, parameters).all()
            return len(steps)
        if ledger.kind == "mysql":
            live.exec_driver_sql("FLUSH STATUS")
            live.exec_driver_sql(statement, parameters).all()
            counters = dict(live.exec_driver_sql("SHOW SESSION STATUS LIKE 'Handler%%'").all())
            return sum(int(n) for name, n in counters.items() if "_read_" in name or "icp_attempts" in name)
        explained = live.exec_driver_sql(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", parameters)
        plan = explained.scalar()[0]["Plan"]
        return 20 * (plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])


def test_the_keepers_queries_pass_over_no_closed_pending_or_held_back_rows(ledger):
    seed(ledger, 10_000, percent=USUAL)
    seed(ledger, 10_000, target_dag_id="pending")
    seed(ledger, 10_000, target_dag_id="paused", first_due=-2 * DAY, spread=DAY)
    seed(ledger, 20, target_dag_id="other", first_due=-DAY / 2, spread=DAY / 4)
    efforts = {
        name: max(effort(ledger, *each) for each in statements_of(ledger, query))
        for name, query in keepers_queries(ledger).items()
    }
    assert {name: entries for name, entries in efforts.items() if entries > 1000} == {}


@pytest.mark.parametrize("held", [0, 10_000])
def test_whether_a_hold_still_has_rows_is_found_without_reading_rows(ledger, held):
    seed(ledger, 30_000, percent=USUAL)
    for _ in range(3):
        hold = holds.insert(ledger, holds.Hold(0, 7, None, None, None, "ana", None, utcnow(), utcnow()))
    with ledger.connect(migrating=True) as connection:
        connection.execute(
            delays.update().where(IS_WAITING, delays.c.id <= held).values(set_aside_by=hold.id)
        )
    refresh_statistics(ledger)
    asking = statements_of(ledger, lambda: holds.put_back(ledger, utcnow()))[0]
    assert "workflow_delays_holds" in asking[0]
    assert effort(ledger, *asking) < 1000


def test_an_arming_with_a_key_takes_at_most_six_round_trips(ledger):
    statements = statements_of(ledger, lambda: arm_as_task(ledger, attempt()))
    # MySQL itself takes two more, to end the transaction of a client that freezes.
    assert len([text for text, _ in statements if not text.startswith("SET wait_timeout")]) <= 6


def test_a_batch_of_runs_reads_none_of_the_batches_before_it(ledger):
    seed(ledger, 20_000, target_dag_id="pending")
    arm_many(ledger, 5000, prefix="earlier")
    statements = statements_of(ledger, lambda: arm_many(ledger, 5, prefix="last"))
    reads = [each for each in statements if each[0].startswith("SELECT workflow_delays.")]
    assert max(effort(ledger, *each) for each in reads) < 1000


@pytest.mark.usefixtures("any_target")
@pytest.mark.parametrize("if_waiting", ["replace", "keep", "add"])
def test_a_request_reads_no_past_row_of_its_key(ledger, if_waiting):
    seed(ledger, 10_000, percent={"executed": 100}, target_dag_id="target", key="k")
    seed(ledger, 10_000, percent=USUAL, target_dag_id="other")

    def send_past_and_coming_times_twice():
        for at in [utcnow() - 9 * DAY, utcnow() + DAY] * 2:
            book(ledger, at=at, if_waiting=if_waiting)

    statements = statements_of(ledger, send_past_and_coming_times_twice)
    reads = [each for each in statements if each[0].startswith("SELECT workflow_delays")]
    assert max(effort(ledger, *each) for each in reads) < 1000

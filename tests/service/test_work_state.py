"""The state of the work after a delay, from Airflow's real tables with none of its components running."""

import pytest
from airflow.models import DagRun
from airflow.utils.session import create_session

from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.service import export, views
from tests.keeper import test_keeper_on_airflows_tables as on_tables
from tests.keeper.test_keeper_on_airflows_tables import create_run
from tests.service.test_what_became_of_it import records
from tests.support import arm, attempt, end, on_sqlite, start

pytestmark = [pytest.mark.server, on_sqlite]

DAGS = """
from airflow.sdk import DAG, task

with DAG("dag"):
    wait, mail, text = (task(lambda: None, task_id=name)() for name in ("wait", "mail", "text"))
    wait >> [mail, text]
"""


@pytest.fixture(scope="module", autouse=True)
def airflow_tables(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_tables, "DAGS", DAGS)
        yield from on_tables.airflow_tables.__wrapped__(tmp_path_factory)


def work(ledger, row):
    (view,) = views.of_delays(ledger, [row], with_work=True)
    return view["work_state"], view["what_next"]


def test_a_delayed_run_has_the_state_of_its_run(ledger):
    (row,) = start(ledger, arm(ledger, seconds=-1, target_dag_id="dag"))
    assert work(ledger, row) == ("deleted", "Fired, but Airflow no longer has its run of `dag`.")
    with create_session() as session:
        create_run(session, row.target_run_id)
    assert work(ledger, row) == ("running", "Fired, and its run of `dag` is running.")
    with create_session() as session:
        session.query(DagRun).filter_by(run_id=row.target_run_id).one().state = "failed"
    failed = "Fired, but its run of `dag` failed. Clear it in Airflow to try again."
    assert work(ledger, row) == ("failed", failed)
    arm(ledger, target_dag_id="dag")
    assert [record["work_state"] for record in records(export.as_csv(ledger, Filter()))] == ["failed", ""]


@pytest.mark.parametrize(
    ("mail", "text", "expected"),
    [
        ("success", "failed", "failed"),
        ("success", "up_for_retry", "up_for_retry"),
        ("success", None, "none"),
        ("skipped", "success", "success"),
        ("skipped", "skipped", "skipped"),
    ],
)
def test_a_pause_has_the_most_telling_state_of_the_tasks_after_it(ledger, mail, text, expected):
    run_id = f"{mail}_{text}"
    with create_session() as session:
        tasks = {ti.task_id: ti for ti in create_run(session, run_id).get_task_instances(session=session)}
        tasks["wait"].state, tasks["mail"].state, tasks["text"].state = "success", mail, text
        by = attempt(run_id=run_id, ti_id=str(tasks["wait"].id))
    assert work(ledger, end(ledger, arm(ledger, by, seconds=-1)))[0] == expected

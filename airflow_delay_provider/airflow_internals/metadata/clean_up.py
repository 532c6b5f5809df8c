"""Keeping what waits out of the reach of ``airflow db clean``, which picks rows by their age alone.

The keeper postdates the triggers of delays here. The command ``airflow delays db-clean`` runs Airflow's own
clean-up inside ``sparing_unfinished_runs``.
"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple
from unittest.mock import patch

import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from airflow.models.trigger import Trigger

from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.ledger.store.database import batched

# As late as a trigger can be dated: on MySQL, the column ends on 19 January 2038.
NEVER_OLD = datetime(2038, 1, 1, tzinfo=UTC)
_UNFINISHED = ("queued", "running")


def ageing_triggers() -> list[int]:
    """Return the triggers of delays that are not postdated yet."""
    is_ours = Trigger.classpath.startswith("airflow_delay_provider.")
    query = sa.select(Trigger.id).where(Trigger.created_date < NEVER_OLD, is_ours)
    return [trigger_id for (trigger_id,) in airflow_db.read(query)]


def postdate(trigger_ids: list[int]) -> None:
    """Date triggers after any cut-off, since ``--exclude-dag-ids`` does not cover them."""
    for batch in batched(trigger_ids):
        with airflow_db.writing() as session:
            query = sa.select(Trigger.id).where(Trigger.id.in_(batch))
            locked = airflow_db.lock_free_rows(session, query, Trigger)
            statement = sa.update(Trigger).where(Trigger.id.in_(locked)).values(created_date=NEVER_OLD)
            session.execute(statement.execution_options(synchronize_session=False))


class SparedRuns(NamedTuple):
    """A DAG's unfinished runs that are old enough to be cleaned."""

    dag_id: str
    runs: int
    oldest: datetime


def unfinished_runs(before: datetime) -> list[SparedRuns]:
    query = sa.select(DagRun.dag_id, sa.func.count(), sa.func.min(DagRun.start_date))
    query = query.where(DagRun.state.in_(_UNFINISHED), DagRun.start_date < before)
    return list(map(SparedRuns._make, airflow_db.read(query.group_by(DagRun.dag_id).order_by(DagRun.dag_id))))


def _table(name: str, *columns: str) -> Any:
    """Name a table for a subquery. The alias keeps it apart from the table that is being cleaned."""
    return sa.table(name, *map(sa.column, columns)).alias(f"live_{name}")


def _links_to_a_run() -> dict[str, list[Any]]:
    """Return, for each table, the conditions under which a row of it belongs to an unfinished run.

    Airflow's query gives the table that it cleans the alias ``base``. The tables of every supported version
    are listed, and the contract tests fail when Airflow cleans one that nobody has judged.
    """
    run = _table("dag_run", "id", "dag_id", "run_id", "state", "created_dag_version_id")
    task = _table("task_instance", "id", "dag_id", "run_id", "trigger_id", "dag_version_id")
    consumed = _table("dagrun_asset_event", "dag_run_id", "event_id")

    def base(name: str) -> Any:
        return sa.literal_column(f"base.{name}")

    def of_a_run(*conditions: Any) -> Any:
        return sa.exists().where(run.c.state.in_(_UNFINISHED), *conditions)

    def of_a_task(condition: Any) -> Any:
        return of_a_run(task.c.dag_id == run.c.dag_id, task.c.run_id == run.c.run_id, condition)

    by_run_id = of_a_run(run.c.dag_id == base("dag_id"), run.c.run_id == base("run_id"))
    with_run_id = ("dag_run", "task_instance", "task_instance_history", "xcom", "xcom_v1", "log")
    return {
        **{name: [by_run_id] for name in with_run_id},
        "xcom_v2": [of_a_task(task.c.id == base("task_instance_id"))],
        "task_reschedule": [of_a_task(task.c.id == base("ti_id"))],
        "trigger": [of_a_task(task.c.trigger_id == base("id"))],
        "deadline": [of_a_run(run.c.id == base("dagrun_id"))],
        "asset_event": [of_a_run(consumed.c.dag_run_id == run.c.id, consumed.c.event_id == base("id"))],
        "dag": [of_a_run(run.c.dag_id == base("dag_id"))],
        "dag_version": [
            of_a_run(run.c.created_dag_version_id == base("id")),
            of_a_task(task.c.dag_version_id == base("id")),
        ],
    }


@contextmanager
def sparing_unfinished_runs() -> Iterator[Counter[str]]:
    """Make this process's clean-up pass over all that queued and running runs own. Count it by table.

    Airflow's clean-up has no hook, so this wraps the function that builds its query for each table.
    """
    from airflow.utils import db_cleanup

    build_query, links, spared = db_cleanup._build_query, _links_to_a_run(), Counter[str]()

    def build_sparing_query(**arguments: Any) -> Any:
        query, table = build_query(**arguments), arguments["orm_model"].name
        if table not in links:
            return query
        kept = query.where(sa.or_(*links[table])).subquery()
        spared[table] += arguments["session"].scalar(sa.select(sa.func.count()).select_from(kept))
        return query.where(*(~link for link in links[table]))

    with patch.object(db_cleanup, "_build_query", build_sparing_query):
        yield spared


def cleanup_tables(arguments: Namespace) -> None:
    """Run ``airflow db clean``."""
    from airflow.cli.commands import db_command

    db_command.cleanup_tables(arguments)

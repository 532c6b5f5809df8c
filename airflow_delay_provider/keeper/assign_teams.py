"""The keeper's job "assign teams": giving a DAG's team to the delays that were armed before it had one.

Without it, the tasks of a team would not see the delays that their DAG armed before ``[core] multi_team``.
"""

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.ledger.lifecycle import arming

# Teams come from Airflow's configuration, so they change with a restart, and the first round does the work.
_PAUSE_SECONDS = 24 * 3600.0


def assign_teams() -> float:
    for dag_id, team in airflow_db.teams_that_tasks_know().items():
        arming.assign_team(open_ledger(), dag_id, team)
    return _PAUSE_SECONDS

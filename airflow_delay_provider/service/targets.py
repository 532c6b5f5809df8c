"""Refusing a delayed run that nothing could start, when it is asked for and not weeks later.

A delayed run's *target* is the DAG that it starts. Arming and scheduling call ``require_startable``, and the
keeper repeats the checks that can have changed by the deadline.
"""

import re
from typing import Any

from airflow.sdk.configuration import conf

from airflow_delay_provider.airflow_internals.worker import supervisor
from airflow_delay_provider.errors import MissingDispatcher, MissingTargetDag, RunRefused
from airflow_delay_provider.ledger.store import locks
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import RUN_ID_PREFIX


def missing(dag_id: str) -> MissingTargetDag:
    return MissingTargetDag(
        f"the DAG {dag_id!r} does not exist, or its file fails to import. Check the id and the file."
    )


def require_allowed_run_ids() -> None:
    """Raise if this installation would refuse a run id such as ``delay__0123abcd...``."""
    pattern = str(conf.get("scheduler", "allowed_run_id_pattern", fallback=".")).strip()
    if not pattern or not re.match(pattern, RUN_ID_PREFIX + "0123456789abcdef" * 2):
        raise RunRefused(
            f"[scheduler] allowed_run_id_pattern is {pattern!r}, which refuses the ids of delayed runs. "
            f"Add |^{RUN_ID_PREFIX}[0-9a-f]+$ to it."
        )


def require_startable(ledger: Ledger, dag_id: str, run_conf: dict[str, Any] | None = None) -> None:
    """Raise unless the target exists, Airflow takes our run ids, and a keeper has run on this ledger.

    A task can only ask whether the DAG exists. Any other caller can read Airflow's database, so for it the
    target's run types and params are checked too.
    """
    if supervisor.is_present():
        if not supervisor.dag_exists(dag_id):
            raise missing(dag_id)
    else:
        from airflow_delay_provider.airflow_internals.metadata import dag_runs

        if (target := dag_runs.find_target(dag_id)) is None:
            raise missing(dag_id)
        dag_runs.check(target, run_conf or {}, is_manual=True)
    require_allowed_run_ids()
    if locks.look(ledger, locks.KEEPER) is None:
        raise MissingDispatcher(
            "no keeper has ever run on this ledger, so nothing would start the run. The keeper runs in the "
            "API server: install the provider there, give it the same [delay] conn_id, and restart it."
        )

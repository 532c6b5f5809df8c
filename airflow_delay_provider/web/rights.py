"""What the logged-in user may see and do, as Airflow's auth manager decides it. Every route asks."""

import logging
from collections.abc import Collection
from functools import cached_property
from typing import Annotated, Any, Literal

from fastapi import Depends

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.interfaces.auth import (
    DagAccessEntity,
    DagDetails,
    GetUserDep,
    get_auth_manager,
)
from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Scope
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.service.callers import Caller

log = logging.getLogger(__name__)

Right = tuple[Literal["GET", "PUT", "POST"], DagAccessEntity | None]
READ: Right = ("GET", None)
READ_DATA: Right = ("GET", DagAccessEntity.XCOM)
STEER: Right = ("PUT", DagAccessEntity.TASK_INSTANCE)
START: Right = ("POST", DagAccessEntity.RUN)

# No DAG can have this id, so only a right to all DAGs covers it. Without an id, FAB answers for "any DAG".
_NO_SUCH_DAG = "(deleted)"


class Rights:
    """One request's questions to the auth manager, each asked once."""

    def __init__(self, user: GetUserDep) -> None:
        self.user, self.name = user, user.get_name()
        self._answers: dict[tuple[Right, str | None], bool] = {}

    @cached_property
    def _teams(self) -> dict[str, str | None]:
        return airflow_db.teams()

    def may(self, right: Right, dag_id: str | None = None) -> bool:
        if (right, dag_id) not in self._answers:
            details = DagDetails(id=dag_id, team_name=self._teams.get(dag_id)) if dag_id else None
            self._answers[right, dag_id] = get_auth_manager().is_authorized_dag(
                method=right[0], access_entity=right[1], details=details, user=self.user
            )
        return self._answers[right, dag_id]

    def _or_all(self, right: Right, allowed: Collection[str]) -> frozenset[str] | None:
        """``None`` is all DAGs, deleted ones too. A general right can have exceptions, such as by team."""
        is_general = self.may(right, _NO_SUCH_DAG) and self._teams.keys() <= set(allowed)
        return None if is_general else frozenset(allowed)

    @cached_property
    def sees(self) -> Scope:
        return Scope(self._or_all(READ, get_auth_manager().get_authorized_dag_ids(user=self.user)))

    @cached_property
    def caller(self) -> Caller:
        """The user with all that they may steer. This asks about every DAG."""
        seen = self.sees.dags
        dags = self._or_all(STEER, [dag_id for dag_id in self._teams if self.may(STEER, dag_id)])
        targets = self._or_all(START, [dag_id for dag_id in self._teams if self.may(START, dag_id)])
        if seen is not None:
            dags = seen if dags is None else seen & dags
        return Caller(self.name, Scope(dags, targets))

    def get(self, delay_id: int) -> Delay:
        """A delay that the user may not see is not found."""
        if not self.sees.covers(delay := queries.get(open_ledger(), delay_id)):
            raise queries.not_found(delay_id)
        return delay

    def missing_to_steer(self, delay: Delay) -> str | None:
        """Name the right that the user lacks to steer a delay, if any."""
        if not self.may(STEER, delay.dag_id):
            return f"edit the task instances of {delay.dag_id}"
        if delay.target_dag_id and not self.may(START, delay.target_dag_id):
            return f"create runs of {delay.target_dag_id}"
        return None

    def audit(
        self, action: str, asked: dict[str, Any], done: dict[str, Any], delay: Delay | None = None
    ) -> None:
        """Note in Airflow's audit log what the user has done.

        :param asked: The request, with its keys and reasons.
        :param done: What came of it: counts, ids and flags.
        :param delay: The one delay that changed, if it was just one.
        """
        task: dict[str, Any] = {}
        if delay:
            task = {name: getattr(delay, name) or None for name in ("dag_id", "run_id", "task_id", "ti_id")}
            facts = asked | done
        else:
            # Airflow shows a line that names no DAG to every reader of the log, whichever DAGs they may see.
            facts = {"fields": sorted(asked)} | done
        try:
            airflow_db.audit(f"delays.{action}", self.name, masked(facts), **task)
        except Exception as error:
            # The action is done, and the ledger's own history has it.
            log.warning("The audit log lacks the line of a %s (%s).", action, type(error).__name__)


RightsDep = Annotated[Rights, Depends(Rights)]

"""What the logged-in user may see and do, as Airflow's auth manager decides it."""

from functools import cached_property
from typing import Annotated, Literal

import sqlalchemy as sa
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models.dag import DagModel
from airflow.utils.session import create_session
from fastapi import Depends

from airflow_delay_provider.ledger.model import Delay

# No DAG can have this id, so only a right to all DAGs covers it. Without an id, FAB answers for "any DAG".
_NO_SUCH_DAG = "(deleted)"


class Rights:
    """One request's questions to the auth manager, each asked once."""

    def __init__(self, user: GetUserDep) -> None:
        self.user = user
        self._answers: dict[tuple[object, ...], bool] = {}

    def _may(self, method: Literal["GET", "PUT", "POST"], what: DagAccessEntity | None, dag_id: str) -> bool:
        question = (method, what, dag_id)
        if question not in self._answers:
            details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
            self._answers[question] = get_auth_manager().is_authorized_dag(
                method=method, access_entity=what, details=details, user=self.user
            )
        return self._answers[question]

    @cached_property
    def visible_dags(self) -> set[str] | None:
        """The DAGs that the user may read, or ``None`` for all, deleted ones too."""
        readable: set[str] = get_auth_manager().get_authorized_dag_ids(user=self.user)
        if not self._may("GET", None, _NO_SUCH_DAG):
            return readable
        # A general right can have exceptions, such as another team's DAGs.
        with create_session() as session:
            return None if readable.issuperset(session.scalars(sa.select(DagModel.dag_id))) else readable

    def may_see(self, delay: Delay) -> bool:
        return self.visible_dags is None or delay.dag_id in self.visible_dags

    def may_read_data(self, delay: Delay) -> bool:
        return self._may("GET", DagAccessEntity.XCOM, delay.dag_id)

    def missing_to_steer(self, delay: Delay) -> str | None:
        """Name the right that the user lacks to steer a delay, if any."""
        if not self._may("PUT", DagAccessEntity.TASK_INSTANCE, delay.dag_id):
            return f"edit the task instances of {delay.dag_id}"
        if delay.target_dag_id and not self._may("POST", DagAccessEntity.RUN, delay.target_dag_id):
            return f"create runs of {delay.target_dag_id}"
        return None


RightsDep = Annotated[Rights, Depends(Rights)]

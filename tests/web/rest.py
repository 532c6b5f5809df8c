"""The REST API on a real ledger. Only Airflow is stood in for: its login, its auth manager and its tables."""

from types import SimpleNamespace

from airflow.api_fastapi.core_api.security import get_user
from fastapi.testclient import TestClient

from airflow_delay_provider.airflow_internals.metadata import airflow_db, dag_runs, joins
from airflow_delay_provider.web import rights
from airflow_delay_provider.web.app import create_app

DAGS = ("dag", "orders", "payroll", "target")


class Rest:
    """A user who sees every DAG, and may change those in ``steers``. ``audited`` gathers the audit log."""

    def __init__(self, monkeypatch):
        self.steers, self.audited = set(DAGS), []
        monkeypatch.setattr(rights, "get_auth_manager", lambda: self)
        monkeypatch.setattr(airflow_db, "teams", lambda: dict.fromkeys(DAGS))
        monkeypatch.setattr(airflow_db, "paused", set)
        monkeypatch.setattr(airflow_db, "audit", self._audit)
        monkeypatch.setattr(dag_runs, "existing", lambda _: set())
        monkeypatch.setattr(airflow_db, "teams_that_tasks_know", dict)
        monkeypatch.setattr(joins, "after", lambda _: {})
        self.app = app = create_app(None)
        app.dependency_overrides[get_user] = lambda: SimpleNamespace(get_name=lambda: "ana")
        self._client = TestClient(
            app, base_url="http://localhost/api/v1", headers={"X-Requested-With": "a test"}
        )
        self.get = self._client.get

    def post(self, path, **body):
        return self._client.post(path, json=body)

    def is_authorized_dag(self, method, access_entity, details, user):
        return method == "GET" or details is None or details.id in self.steers

    def get_authorized_dag_ids(self, user):
        return set(DAGS)

    def _audit(self, event, user, extra, **task):
        self.audited.append({"event": event, "extra": extra, **task})

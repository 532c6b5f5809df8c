"""An API server whose ledger cannot be opened."""

import pytest

from tests.live.web import problem

API = "/delays/api/v1"


@pytest.fixture
def airflow(install):
    with install() as airflow:
        yield airflow


def test_without_its_ledger_the_api_server_starts_and_says_what_is_wrong(airflow):
    airflow.use_ledger({"conn_type": "sqlite", "host": str(airflow.home / "missing/ledger.db")})
    airflow.configure({"delay.auto_migrate": False})
    airflow.start("api-server")
    answers = [
        airflow.api.request(method, "/delays" + path.format(delay_id=1, hold_id=1))
        for path, methods in airflow.api.get(f"{API}/openapi.json").json()["paths"].items()
        for method in methods
        if (method == "get" or path.endswith(("}/cancel", "/release"))) and not path.endswith("/health")
    ]
    answers.append(airflow.api.post(f"{API}/delays/cancel", json={"key": "k"}))
    assert set(map(problem, answers)) == {(503, "SCHEDULE_ERROR")}
    assert airflow.api.get(f"{API}/health").json()["checks"][0]["detail"].startswith("SCHEDULE_ERROR")
    (airflow.home / "missing").mkdir()
    assert problem(airflow.api.get(f"{API}/delays")) == (503, "MISSING_TABLE")

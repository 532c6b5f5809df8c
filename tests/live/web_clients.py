"""Clients of the REST API for each kind of login, and a request for each of its actions."""

from uuid import uuid4

import httpx
import pytest

from tests.support import arm

__all__ = ["admin", "clients", "row"]

API = "/delays/api/v1"
HOUR = {"delay_amount": 1, "delay_unit": "hours"}
# The cookie alone lacks the header that shows a request to be no forgery.
REFUSED = ("anonymous", "viewer", "cookie")
ACTIONS = {
    "/delays/{delay_id}/resume": {},
    "/delays/{delay_id}/reschedule": HOUR,
    "/delays/{delay_id}/cancel": {},
    "/delays/{delay_id}/signal": {},
    "/delays/resume": {"key": None},
    "/delays/reschedule": {"key": None, **HOUR},
    "/delays/cancel": {"key": None},
    "/delays/signal": {"key": None},
}


@pytest.fixture(scope="module")
def clients(airflow):
    admin, viewer = airflow.token("admin"), airflow.token("viewer")
    logins = {
        "anonymous": {},
        "viewer": {"Authorization": f"Bearer {viewer}"},
        "admin": {"Authorization": f"Bearer {admin}"},
        "cookie": {"Cookie": f"_token={admin}"},
    }
    found = {
        name: httpx.Client(base_url=airflow.url + API, headers=headers, trust_env=False, timeout=60)
        for name, headers in logins.items()
    }
    yield found
    for client in found.values():
        client.close()


@pytest.fixture
def admin(clients):
    return clients["admin"]


@pytest.fixture
def row(airflow):
    return arm(airflow.ledger, key=uuid4().hex, on_signal="proceed")


def act(client, route, row, **options):
    body = ACTIONS[route] | {"key": row.key} if "key" in ACTIONS[route] else ACTIONS[route]
    return client.post(route.format(delay_id=row.id), json=body, **options)

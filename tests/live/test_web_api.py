"""The REST API under the simple auth manager. Only the API server runs, so no row changes by itself."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import httpx
import pytest

from airflow_delay_provider.ledger import leases, queries
from airflow_delay_provider.ledger.model import utcnow
from tests.support import arm, attempt

API = "/delays/api/v1"
HOUR = {"delay_amount": 1, "delay_unit": "hours"}
READS = ["/delays", "/delays/{delay_id}", "/counts", "/chart"]
ACTIONS = {
    "/delays/{delay_id}/resume": {},
    "/delays/{delay_id}/reschedule": HOUR,
    "/delays/{delay_id}/cancel": {},
    "/delays/resume": {"key": None},
    "/delays/cancel": {"key": None},
}


@pytest.fixture(scope="module")
def airflow(install):
    with install("web_links.py") as airflow:
        airflow.launch("dag-processor")
        airflow.start("api-server")
        airflow.await_dag("links")
        airflow.kill("dag-processor")
        yield airflow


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
    return arm(airflow.ledger, key=uuid4().hex)


def act(client, route, row, **options):
    body = {"key": row.key} if "key" in ACTIONS[route] else ACTIONS[route]
    return client.post(route.format(delay_id=row.id), json=body, **options)


def problem(response):
    return response.status_code, response.json()["code"]


def ids(response):
    return [delay["id"] for delay in response.raise_for_status().json()["delays"]]


def test_the_openapi_document_has_exactly_the_routes_tested_here(admin):
    document = admin.get("/openapi.json").json()
    assert sorted(document["paths"]) == sorted(f"/api/v1{route}" for route in [*READS, *ACTIONS])
    assert document["servers"] == [{"url": "/delays"}]


@pytest.mark.parametrize("route", [*READS, "/openapi.json", "/../../static/main.js"])
@pytest.mark.parametrize(("user", "status"), [("anonymous", 401), ("viewer", 200), ("admin", 200)])
def test_reading_needs_a_login(clients, row, route, user, status):
    assert clients[user].get(route.format(delay_id=row.id)).status_code == status


@pytest.mark.parametrize(("user", "status"), [("anonymous", 307), ("viewer", 200), ("admin", 200)])
def test_the_page_sends_a_stranger_to_the_login(airflow, clients, user, status):
    response = clients[user].get(f"{airflow.url}/delays/?key=a")
    assert response.status_code == status
    assert response.headers["Content-Security-Policy"].startswith("default-src 'self'")
    if response.is_redirect:
        assert response.headers["Location"] == "/api/v2/auth/login?next=%2Fdelays%2F%3Fkey%3Da"


@pytest.mark.parametrize("route", ACTIONS)
@pytest.mark.parametrize(("user", "status"), [("anonymous", 401), ("viewer", 403), ("admin", 200)])
def test_only_an_editor_steers(airflow, clients, row, route, user, status):
    response = act(clients[user], route, row)
    assert response.status_code == status
    assert (queries.get(airflow.ledger, row.id) != row) == (status == 200)
    if status == 200:
        assert ids(response) == [row.id]
        assert queries.history_of(airflow.ledger, row.id)[-1].actor == "admin"


@pytest.mark.parametrize("route", ACTIONS)
def test_a_request_that_another_site_could_send_is_refused(airflow, clients, row, route):
    assert problem(act(clients["cookie"], route, row)) == (403, "FORBIDDEN")
    assert act(clients["admin"], route, row, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert queries.get(airflow.ledger, row.id) == row
    assert ids(act(clients["cookie"], route, row, headers={"X-Requested-With": "test"})) == [row.id]


def test_a_row_says_what_its_reader_may_do(clients, row):
    found = {user: clients[user].get(f"/delays/{row.id}").json()["actions"] for user in ("viewer", "admin")}
    assert found == {"viewer": [], "admin": ["resume", "reschedule", "cancel"]}


def test_data_is_masked_at_any_depth_and_is_not_in_the_list(airflow, admin):
    def nested(password):
        data = {"password": password, "name": "Order"}
        for _ in range(300):
            data = {"in": data}
        return data

    row = arm(airflow.ledger, key="secret", continuation_data=json.dumps(nested("hunter22")))
    assert admin.get(f"/delays/{row.id}").json()["data"] == nested("***")
    assert "Order" not in admin.get("/delays", params={"key": "secret"}).raise_for_status().text


def test_a_deadline_is_extended_or_set_and_the_history_says_why(admin, row):
    def move(**body):
        (moved,) = admin.post(f"/delays/{row.id}/reschedule", json=body).raise_for_status().json()["delays"]
        return datetime.fromisoformat(moved["scheduled_at"])

    assert move(delay_amount=" 2", delay_unit="Hour", extend=True) == row.scheduled_at + timedelta(hours=2)
    assert move(until="2090-01-01 09:00") == datetime(2090, 1, 1, 9, tzinfo=UTC)
    in_delhi = move(until="2090-01-01 09:00", timezone="Asia/Kolkata", reason="<b>Asked</b>")
    assert in_delhi == datetime(2090, 1, 1, 3, 30, tzinfo=UTC)
    last = admin.get(f"/delays/{row.id}").json()["history"][-1]
    assert (last["action"], last["reason"]) == ("moved", "<b>Asked</b>")


def test_a_delay_that_has_ended_is_a_conflict_by_id_and_no_match_by_key(admin, row):
    assert ids(admin.post(f"/delays/{row.id}/cancel")) == [row.id]
    for route in ACTIONS:
        response = act(admin, route, row)
        assert (
            ids(response) == [] if "key" in ACTIONS[route] else problem(response) == (409, "DELAY_CONFLICT")
        )


def test_a_key_is_narrowed_by_dag_and_client(airflow, admin):
    rows = [
        arm(airflow.ledger, attempt(dag_id=dag_id, run_id=f"for{client}"), key="42", client_id=client)
        for dag_id, client in [("a", 1), ("a", 2), ("b", 1)]
    ]
    assert ids(admin.post("/delays/cancel", json={"key": 42, "dag_id": "a", "client_id": 1})) == [rows[0].id]
    assert ids(admin.post("/delays/cancel", json={"key": " 42 "})) == [rows[1].id, rows[2].id]


def test_a_delayed_run_is_a_conflict_while_it_starts_and_can_be_resumed_after_an_error(airflow, admin):
    row = arm(airflow.ledger, seconds=-1, target_dag_id="links")
    (leased,) = leases.take(airflow.ledger, [row], utcnow())
    shown = admin.get(f"/delays/{row.id}").json()
    assert (shown["starting"], shown["actions"], shown["target_run_id"]) == (True, [], row.target_run_id)
    assert problem(admin.post(f"/delays/{row.id}/cancel")) == (409, "DELAY_CONFLICT")
    leases.refuse(airflow.ledger, leased, utcnow(), "The conf was refused.")
    assert admin.get(f"/delays/{row.id}").json()["actions"] == ["resume"]
    assert admin.post(f"/delays/{row.id}/resume").json()["delays"][0]["status"] == "waiting"


def test_the_list_the_counts_and_the_chart_agree(airflow, admin):
    overdue, *waiting = [arm(airflow.ledger, seconds=n, client_id=77).id for n in (-7200, 600, 700, 90_000)]

    def get(route, **params):
        return admin.get(route, params={"client_id": 77, **params})

    assert ids(get("/delays", status=" Overdue")) == [overdue]
    assert ids(get("/delays", due_from=utcnow().isoformat(), order_by="-scheduled_at")) == waiting[::-1]
    assert [get("/delays", limit=2, offset=n).json()["has_more"] for n in (1, 2)] == [True, False]
    assert get("/counts").json() == {"waiting": 4, "overdue": 1, "executed": 0, "cancelled": 0, "error": 0}
    charts = [get("/chart", span=span).json()["buckets"] for span in ("hour", "day")]
    assert [sum(bucket["waiting"] for bucket in chart) for chart in charts] == [2, 2]


@pytest.mark.parametrize(
    ("route", "status", "code"),
    [
        ("/delays/999999", 404, "DELAY_NOT_FOUND"),
        (f"/delays/{10**30}", 404, "DELAY_NOT_FOUND"),
        ("/delays/first", 422, "INVALID_ARGUMENT"),
        ("/delays?limit=501", 422, "INVALID_ARGUMENT"),
        ("/delays?state=waiting", 422, "INVALID_ARGUMENT"),
        ("/delays?status=late", 422, "INVALID_ARGUMENT"),
        ("/delays?order_by=token", 422, "INVALID_ARGUMENT"),
        ("/delays?run_id=%00", 422, "INVALID_ARGUMENT"),
        (f"/counts?key={'k' * 256}", 422, "INVALID_ARGUMENT"),
        ("/counts?due_from=03/04/2031", 422, "INVALID_EXECUTION_TIME"),
        ("/chart?timezone=Mars", 422, "INVALID_ARGUMENT"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistaken_search_gets_a_code(admin, route, status, code):
    assert problem(admin.get(route)) == (status, code)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ("{}", 422, "INVALID_DELAY_AMOUNT"),
        ('{"delay_amount": 1, "delay_unit": "weeks"}', 422, "INVALID_DELAY_UNIT"),
        ('{"delay_amount": true, "delay_unit": "days"}', 422, "INVALID_ARGUMENT"),
        ('{"delay_amount": NaN, "delay_unit": "days"}', 422, "INVALID_DELAY_AMOUNT"),
        ('{"until": "2020-01-01"}', 422, "INVALID_EXECUTION_TIME"),
        ('{"until": {"card": "PRIVATE"}}', 422, "INVALID_ARGUMENT"),
        ('{"data": "PRIVATE"}', 422, "INVALID_ARGUMENT"),
        ('{"until": PRIVATE', 422, "INVALID_ARGUMENT"),
        (json.dumps({**HOUR, "reason": "PRIVATE" * 200}), 422, "INVALID_ARGUMENT"),
        (json.dumps({**HOUR, "reason": "PRIVATE" * 3000}), 413, "BODY_TOO_LARGE"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistaken_body_gets_a_code_and_is_not_echoed(airflow, admin, row, body, status, code):
    headers = {"Content-Type": "application/json"}
    response = admin.post(f"/delays/{row.id}/reschedule", content=body, headers=headers)
    assert problem(response) == (status, code)
    assert "PRIVATE" not in response.text
    assert queries.get(airflow.ledger, row.id) == row


def test_both_operators_link_to_their_delay(airflow):
    run = airflow.trigger("links", run_id="a+b")

    def links(task_id, map_index=-1):
        return airflow.call("GET", f"{run.path}/taskInstances/{task_id}/links", map_index=map_index)

    for task_id, index in [("wait", -1), ("hand_off", -1), ("each", 1)]:
        address = f"/delays/?dag_id=links&run_id=a%2Bb&task_id={task_id}&map_index={index}"
        assert links(task_id, index)["extra_links"] == {"Delay": address}
    assert links("after")["extra_links"] == {}


def test_loading_the_plugin_imports_nothing_else_of_weight():
    script = (
        "import sys, airflow.plugins_manager; before = set(sys.modules)\n"
        "from airflow_delay_provider.plugin import DelayPlugin; DelayPlugin.validate(); DelayPlugin()\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    result = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert all(name.startswith("airflow_delay_provider") for name in result.stdout.splitlines()[-1].split())
    assert ".web" not in result.stdout


def test_without_its_ledger_the_api_server_starts_and_says_what_is_wrong(airflow, clients, row):
    airflow.kill("api-server")
    airflow.use_ledger({"conn_type": "sqlite", "host": str(airflow.home / "missing/ledger.db")})
    airflow.start("api-server")
    admin = clients["admin"]
    answers = [admin.get(route.format(delay_id=1)) for route in READS]
    answers += [act(admin, route, row) for route in ACTIONS]
    assert set(map(problem, answers)) == {(503, "SCHEDULE_ERROR")}
    (airflow.home / "missing").mkdir()
    assert problem(admin.get("/delays")) == (503, "MISSING_TABLE")

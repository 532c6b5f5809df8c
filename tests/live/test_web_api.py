"""The REST API under the simple auth manager. With no keeper, no row changes by itself."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import iso, utcnow
from tests.live.web import ids, problem
from tests.live.web_clients import *  # noqa: F403
from tests.live.web_clients import ACTIONS, HOUR, act
from tests.support import arm, attempt, lease

pytestmark = pytest.mark.shared_airflow("api_only", "web_links.py")
READS = ["/delays", "/delays/{delay_id}", "/counts", "/chart", "/export", "/holds", "/health"]
READS += ["/throttles", "/holds/preview", "/export/history"]


def test_the_openapi_document_has_exactly_the_routes_tested_here(admin):
    document = admin.get("/openapi.json").json()
    assert sorted(document["paths"]) == sorted(
        f"/api/v1{route}"
        for route in [*READS, *ACTIONS, "/holds/{hold_id}/release", "/holds/{hold_id}/preview"]
    )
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


def test_an_invalid_token_is_forbidden_and_an_invalid_cookie_is_no_login(clients):
    answers = [
        clients["anonymous"].get("/delays", headers=headers)
        for headers in ({"Authorization": "Bearer invalid"}, {"Cookie": "_token=invalid"})
    ]
    assert list(map(problem, answers)) == [(403, "FORBIDDEN"), (401, "NOT_LOGGED_IN")]


def test_a_deadline_moves_only_from_where_its_sender_saw_it(admin, row):
    body = {**HOUR, "extend": True, "if_due_at": iso(row.scheduled_at)}
    assert ids(admin.post(f"/delays/{row.id}/reschedule", json=body)) == [row.id]
    assert problem(admin.post(f"/delays/{row.id}/reschedule", json=body)) == (409, "DELAY_CONFLICT")
    assert admin.post("/delays/reschedule", json=body | {"ids": [row.id]}).json()["missed"] == {"moved": 1}
    assert problem(admin.post("/delays/reschedule", json=body | {"key": row.key})) == (
        422,
        "INVALID_ARGUMENT",
    )


def test_a_signal_by_id_reaches_no_other_delay_and_is_not_remembered(airflow, admin, row):
    other, plain = arm(airflow.ledger, key=row.key, on_signal="go"), arm(airflow.ledger, key=row.key)
    answer = admin.post(f"/delays/{row.id}/signal", json={"data": {"by": "Ana"}}).json()
    assert (answer["count"], answer["remembered"]) == (1, False)
    assert admin.get(f"/delays/{row.id}").json()["signal"] == {"by": "Ana"}
    assert queries.get(airflow.ledger, other.id) == other
    assert problem(admin.post(f"/delays/{plain.id}/signal")) == (422, "INVALID_ARGUMENT")
    assert problem(admin.post("/delays/signal", json={})) == (422, "INVALID_ARGUMENT")


def test_a_row_says_what_its_reader_may_do(clients, row):
    found = {user: clients[user].get(f"/delays/{row.id}").json()["actions"] for user in ("viewer", "admin")}
    assert found == {"viewer": [], "admin": ["resume", "reschedule", "cancel", "signal"]}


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
    assert move(until=3786998400) == move(until=3786998400_000.0) == datetime(2090, 1, 2, tzinfo=UTC)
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
    (leased,) = lease(airflow.ledger, row)
    shown = admin.get(f"/delays/{row.id}").json()
    assert (shown["starting"], shown["target_run_id"]) == (True, row.target_run_id)
    assert shown["actions"] == ["cancel"]
    assert problem(admin.post(f"/delays/{row.id}/resume")) == (409, "DELAY_CONFLICT")
    delayed_runs.release(airflow.ledger, [leased], utcnow(), "The conf was refused.")
    assert admin.get(f"/delays/{row.id}").json()["actions"] == ["resume", "cancel"]
    assert admin.post(f"/delays/{row.id}/resume").json()["delays"][0]["status"] == "waiting"


def test_the_list_the_counts_and_the_chart_agree(airflow, admin):
    overdue, *waiting = [arm(airflow.ledger, seconds=n, client_id=77).id for n in (-7200, 600, 700, 90_000)]

    def get(route, **params):
        return admin.get(route, params={"client_id": 77, **params})

    assert ids(get("/delays", status=" Overdue")) == [overdue]
    assert ids(get("/delays", status="ALL", ids=[overdue, waiting[0]])) == [overdue, waiting[0]]
    assert ids(get("/delays", due_from=utcnow().isoformat(), order_by="-scheduled_at")) == waiting[::-1]
    assert [get("/delays", limit=2, offset=n).json()["has_more"] for n in (1, 2)] == [True, False]
    assert get("/counts").json() == {
        "waiting": 4,
        "overdue": 1,
        "held": 0,
        "throttled": 0,
        "stalled": 0,
        "executed": 0,
        "cancelled": 0,
        "error": 0,
    }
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
        ("/chart?start=9999-12-30", 422, "INVALID_EXECUTION_TIME"),
        ("/export?key_prefix=", 422, "INVALID_ARGUMENT"),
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
        (json.dumps({**HOUR, "reason": "PRIVATE" * 600_000}), 413, "BODY_TOO_LARGE"),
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

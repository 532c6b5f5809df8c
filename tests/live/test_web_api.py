"""The REST API under the simple auth manager. With no keeper, no row changes by itself."""

import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import httpx
import pytest
import sqlalchemy as sa

from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import iso, utcnow
from tests.live.web import ids, insert_many, problem
from tests.support import arm, arm_as_task, attempt, end, lease

API = "/delays/api/v1"
HOUR = {"delay_amount": 1, "delay_unit": "hours"}
READS = ["/delays", "/delays/{delay_id}", "/counts", "/chart", "/export", "/holds", "/health"]
READS += ["/throttles", "/holds/preview", "/export/history"]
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


pytestmark = pytest.mark.shared_airflow("api_only", "web_links.py")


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


def audit_lines(airflow, event):
    found = airflow.call("GET", "/eventLogs", event=event, order_by="-event_log_id", limit=100)["event_logs"]
    return [line | {"extra": json.loads(line["extra"])} for line in found]


@pytest.mark.parametrize("route", ACTIONS)
def test_an_action_leaves_a_line_in_the_audit_log(airflow, admin, route):
    # Airflow lists only the lines of DAGs that it has.
    row = arm(airflow.ledger, attempt(dag_id="links", run_id=uuid4().hex), key=uuid4().hex, on_signal="go")
    act(admin, route, row).raise_for_status()
    line = audit_lines(airflow, f"delays.{route.rpartition('/')[2]}")[0]
    assert (line["owner"], line["run_id"], line["extra"]["changed_ids"]) == ("admin", row.run_id, [row.id])


def test_an_audit_log_that_cannot_be_written_fails_no_action(airflow, admin, row):
    engine = sa.create_engine(
        airflow.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"], isolation_level="AUTOCOMMIT"
    )
    with engine.connect() as connection:
        connection.exec_driver_sql("ALTER TABLE log RENAME TO away")
        response = admin.post(f"/delays/{row.id}/cancel")
        connection.exec_driver_sql("ALTER TABLE away RENAME TO log")
    engine.dispose()
    assert ids(response) == [row.id]


def test_a_filter_needs_all_and_all_needs_a_filter(airflow, admin, row):
    bodies = [
        {},
        {"dag_id": "dag"},
        {"key": None, "dag_id": "dag"},
        {"key": " "},
        {"dag_id": "dag", "all": "no"},
    ]
    for body in [*bodies, {"all": True}, {"all": True, "status": "waiting"}, {"all": True, "client": 1}]:
        assert problem(admin.post("/delays/cancel", json=body)) == (422, "INVALID_ARGUMENT"), body
    assert queries.get(airflow.ledger, row.id) == row


def test_an_action_on_a_filter_counts_all_lists_500_and_tells_its_progress(airflow, admin):
    insert_many(airflow.ledger, 1200, "bulk")
    body = {"key_prefix": "bulk/", "all": True}
    dry = admin.post("/delays/cancel", json=body | {"dry_run": True}).json()
    assert (dry["count"], len(dry["delays"]), dry["delays"][0]["status"]) == (1200, 500, "waiting")
    text = admin.post("/delays/cancel", json=body, headers={"Accept": "text/event-stream"}).text
    *progress, answer = (json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: "))
    assert progress == [{"done": done, "total": 1200} for done in (500, 1000, 1200)]
    assert (answer["count"], len(answer["delays"]), answer["remembered"]) == (1200, 500, True)
    assert admin.get("/counts?key_prefix=bulk/").json()["cancelled"] == 1200
    assert len(admin.get("/export?key_prefix=bulk/").text.splitlines()) == 1201
    assert admin.get("/export/history?key_prefix=bulk/").text.count(",cancelled,admin,") == 1200


def test_an_answer_accounts_for_each_id_and_says_what_is_remembered(airflow, admin, row):
    fired = end(airflow.ledger, arm(airflow.ledger, seconds=-1))
    answer = admin.post("/delays/cancel", json={"ids": [row.id, fired.id, 999999]}).json()
    assert (answer["count"], answer["missed"]) == (1, {"executed": 1, "not_found": 1})
    assert answer["missed_ids"] == {str(fired.id): "executed", "999999": "not_found"}
    by_key = admin.post("/delays/cancel", json={"key": "not armed yet"}).json()
    assert (by_key["count"], by_key["remembered"], answer["remembered"]) == (0, True, False)


@pytest.mark.parametrize("route", ["/delays/{delay_id}/reschedule", "/delays/reschedule"])
def test_a_repeated_extension_extends_once(airflow, admin, row, route):
    body = {"duration": "1h", "extend": True} | ({} if "{" in route else {"key": row.key})
    for more, headers in [({"request_id": f"a{row.id}"}, {}), ({}, {"Idempotency-Key": f"b{row.id}"})] * 2:
        assert ids(admin.post(route.format(delay_id=row.id), json=body | more, headers=headers)) == [row.id]
    assert queries.get(airflow.ledger, row.id).scheduled_at == row.scheduled_at + timedelta(hours=2)


def test_a_dry_run_gives_the_new_deadlines_and_misses_what_the_action_would(airflow, admin, row):
    late = arm(airflow.ledger, seconds=-7200)
    body = {"ids": [row.id, late.id], "duration": "1h", "extend": True}
    dry, real = (
        admin.post("/delays/reschedule", json=body | {"dry_run": is_dry}).json() for is_dry in (True, False)
    )
    assert dry["missed"] == real["missed"] == {"out_of_range": 1}
    assert dry["new_deadlines"] == {str(row.id): real["delays"][0]["scheduled_at"]}


def test_a_signal_takes_a_mebibyte_and_is_shown_masked(airflow, admin, row):
    data = {"password": "hunter22", "text": "é" * 520_000}

    def send(data):
        body = json.dumps({"key": row.key, "data": data})
        return admin.post("/delays/signal", content=body, headers={"Content-Type": "application/json"})

    assert problem(send({"text": "é" * 530_000})) == (422, "INVALID_DATA")
    assert ids(send(data)) == [row.id]
    shown = admin.get(f"/delays/{row.id}").json()
    assert shown["signal"] == data | {"password": "***"}
    assert (shown["history"][-1]["action"], shown["history"][-1]["actor"]) == ("signalled", "admin")
    assert "data" not in audit_lines(airflow, "delays.signal")[0]["extra"]


def test_only_an_editor_holds_and_releases_and_held_is_not_overdue(airflow, clients, admin):
    row = arm(airflow.ledger, seconds=-600, client_id=88)
    body = {"client_id": 88, "duration": "2 Hours", "reason": "Mail is down"}
    assert [clients[user].post("/holds", json=body).status_code for user in REFUSED] == [401, 403, 403]
    assert problem(admin.post("/holds", json={"duration": "2h"})) == (422, "INVALID_ARGUMENT")
    hold = admin.post("/holds", json=body).raise_for_status().json()
    assert hold.pop("repeat") is False
    assert admin.get("/holds").json() == {"holds": [hold], "may_hold": True}
    assert clients["viewer"].get("/holds").json() == {"holds": [hold | {"actions": []}], "may_hold": False}
    (shown,) = admin.get("/delays?status=held").json()["delays"]
    assert (shown["id"], shown["overdue"], shown["hold_id"]) == (row.id, False, hold["id"])
    assert shown["waiting_because"] == "It is held by admin: Mail is down"
    counts = admin.get("/counts?client_id=88").json()
    assert (counts["held"], counts["overdue"]) == (1, 0)

    release = f"/holds/{hold['id']}/release"
    assert [clients[user].post(release).status_code for user in REFUSED] == [401, 403, 403]
    assert admin.post(release).json()["released_by"] == "admin"
    assert problem(admin.post(release)) == (409, "DELAY_CONFLICT")
    assert problem(admin.post("/holds/999/release")) == (404, "HOLD_NOT_FOUND")
    assert ids(admin.get("/delays?status=overdue&client_id=88")) == [row.id]
    for event in ("delays.hold", "delays.release"):
        assert audit_lines(airflow, event)[0]["extra"]["id"] == hold["id"]


def test_a_run_is_scheduled_once_and_a_bad_target_is_refused_at_once(airflow, clients, admin):
    body = {"target_dag_id": "remind", "key": "renewal/1", "at": "2090-01-01 09:00", "data": {"seats": 2}}
    assert [clients[user].post("/delays", json=body).status_code for user in REFUSED] == [401, 403, 403]
    later = {"at": None, "duration": "2d"}
    changes = [{}, {}, later | {"if_waiting": " Keep"}, later]
    answers = [admin.post("/delays", json=body | change).raise_for_status().json() for change in changes]
    assert [answer["outcome"] for answer in answers] == ["armed", "same", "kept", "replaced"]
    assert ids(admin.get("/delays?target_dag_id=remind&key=renewal/1")) == [answers[0]["id"]]
    assert audit_lines(airflow, "delays.schedule")[0]["dag_id"] == "remind"

    assert problem(admin.post("/delays", json=body | {"target_dag_id": "typo"})) == (
        422,
        "MISSING_TARGET_DAG",
    )
    refused = admin.post("/delays", json=body | {"data": {"seats": "PRIVATE"}})
    assert problem(refused) == (422, "RUN_REFUSED")
    assert "'seats'" in refused.text
    assert "PRIVATE" not in refused.text


def both_ways(admin, route, body, other):
    """Send a request with an id in its header, repeat it with the id in its body, and then change it."""
    request_id = uuid4().hex
    header = {"Idempotency-Key": request_id}
    first = admin.post(route, json=body, headers=header).raise_for_status().json()
    second = admin.post(route, json=body | {"request_id": request_id}).raise_for_status().json()
    assert (first.pop("repeat"), second.pop("repeat")) == (False, True)
    for answer in (first, second):
        # The time that a delay has left has shrunk between the two.
        for delay in answer.get("delays", [answer]):
            delay.pop("remaining", None)
    assert second == first
    assert problem(admin.post(other[0], json=body | other[1], headers=header)) == (409, "DELAY_CONFLICT")
    differing = admin.post(route, json=body | {"request_id": "another"}, headers=header)
    assert problem(differing) == (422, "INVALID_ARGUMENT")
    return first


@pytest.mark.parametrize("route", ACTIONS)
def test_each_action_counts_once_for_its_request_id(airflow, admin, row, route):
    other = arm(airflow.ledger, key=uuid4().hex, on_signal="proceed")
    own, others = ({"key": each.key} if "key" in ACTIONS[route] else {} for each in (row, other))
    path, other_path = (route.format(delay_id=each.id) for each in (row, other))
    assert both_ways(admin, path, ACTIONS[route] | own, (other_path, others))["count"] == 1
    assert len(queries.history_of(airflow.ledger, row.id)) == 2
    assert queries.get(airflow.ledger, other.id) == other


def test_a_schedule_a_hold_and_a_release_count_once_for_their_request_ids(admin):
    run = {"target_dag_id": "remind", "key": "once", "duration": "1d", "if_waiting": "add"}
    armed = both_ways(admin, "/delays", run, ("/delays", {"duration": "2d"}))
    assert ids(admin.get("/delays?key=once")) == [armed["id"]]
    hold = both_ways(admin, "/holds", {"client_id": 89, "duration": "1h"}, ("/holds", {"client_id": 90}))
    assert [each["id"] for each in admin.get("/holds").json()["holds"]] == [hold["id"]]
    released = both_ways(admin, f"/holds/{hold['id']}/release", {}, ("/holds/999/release", {}))
    assert released["released_by"] == "admin"


def test_one_signal_that_is_sent_twice_passes_one_gate(airflow, admin):
    key, header = uuid4().hex, {"Idempotency-Key": "approval/1"}

    def gate(task_id):
        return arm_as_task(airflow.ledger, attempt(run_id=key, task_id=task_id), key=key, on_signal="go")

    first = gate("first")
    assert ids(admin.post("/delays/signal", json={"key": key}, headers=header)) == [first.id]
    end(airflow.ledger, queries.get(airflow.ledger, first.id))
    second = gate("second")
    assert ids(admin.post("/delays/signal", json={"key": key}, headers=header)) == [first.id]
    assert queries.get(airflow.ledger, second.id).signals_received == 0


def test_a_scheduled_run_takes_flow_control_and_a_time_of_day(admin):
    def schedule(key, **fields):
        body = {"target_dag_id": "remind", "key": f"flow/{key}", **fields}
        return admin.post("/delays", json=body).raise_for_status().json()

    at_nine = schedule("nine", at="2090-01-01", time_of_day="09:00", timezone="Asia/Kolkata")
    assert datetime.fromisoformat(at_nine["scheduled_at"]) == datetime(2090, 1, 1, 3, 30, tzinfo=UTC)
    in_turn = schedule("turn", throttle={"name": "mail/5", "limit": 5, "per": "1m"})
    assert ids(admin.get("/delays?throttle=mail/5&status=throttled")) == [in_turn["id"]]
    for n in (1, 2):
        digest = schedule(
            "digest", duration="1h", data={"n": n}, debounce={"max_wait": "2h", "collect": True}
        )
    assert admin.get(f"/delays/{digest['id']}").json()["collected"] == [{"n": 1}, {"n": 2}]
    expiring = schedule("expiry", at="2090-01-01", expires_after="10m")
    assert datetime.fromisoformat(expiring["expires_at"]) == datetime(2090, 1, 1, 0, 10, tzinfo=UTC)
    admin.post("/delays/cancel", json={"key": "flow/paid"}).raise_for_status()
    statuses = [schedule("paid", duration="1h", **more)["status"] for more in ({}, {"lookback": "1h"})]
    assert statuses == ["waiting", "cancelled"]


def test_the_cli_schedules_the_same_run_and_shows_the_same_view(airflow, admin):
    when = ["--at", "2090-01-01", "--data", '{"seats": 3}', "-o", "json"]
    printed = json.loads(
        airflow.cli("delays", "schedule", "--target-dag-id", "remind", "--key", "7", *when).stdout
    )
    body = {"target_dag_id": "remind", "key": 7, "at": "2090-01-01", "data": {"seats": 3}}
    answer = admin.post("/delays", json=body).json()
    assert (printed["outcome"], answer["outcome"], answer["id"]) == ("armed", "same", printed["id"])
    assert printed.keys() ^ answer.keys() == {"due", "task", "work_state", "run_exists", "target_run_exists"}

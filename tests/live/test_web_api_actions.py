"""What the REST API's actions answer and record, and that each request counts once."""

import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from airflow_delay_provider.ledger.reading import queries
from tests.live.web import ids, insert_many, problem
from tests.live.web_clients import *  # noqa: F403
from tests.live.web_clients import ACTIONS, REFUSED, act
from tests.support import arm, arm_as_task, attempt, end

pytestmark = pytest.mark.shared_airflow("api_only", "web_links.py")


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

"""Users who are limited to one DAG, under the FAB auth manager."""

import csv
from importlib.util import find_spec
from itertools import product
from uuid import uuid4

import pytest

from airflow_delay_provider.ledger.conditions import notices
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import utcnow
from devtools.processes import wait_until
from tests.support import arm, attempt, keep_keepers_off, require

FAB = "airflow.providers.fab.auth_manager"
READ_ORDERS = [("can_read", "DAG:orders")]
EDIT = [("can_edit", "DAG Runs"), ("can_edit", "Task Instances")]
STEER_ORDERS = [*READ_ORDERS, ("can_edit", "DAG:orders"), *EDIT]
ROLES = {
    "nobody": [("can_read", "Website")],
    "reader": READ_ORDERS,
    "owner": [*STEER_ORDERS, ("can_read", "XComs")],
    "auditor": [*STEER_ORDERS, ("can_read", "DAGs")],
    "starter": [*STEER_ORDERS, ("can_edit", "DAG:payroll"), ("can_create", "DAG Runs")],
}
HOUR = {"delay_amount": 1, "delay_unit": "hours"}


@pytest.fixture(scope="module")
def airflow(install):
    require(find_spec("airflow.providers.fab"), "apache-airflow-providers-fab")
    settings = {"core.auth_manager": f"{FAB}.fab_auth_manager.FabAuthManager", "fab.auth_rate_limited": False}
    with install("web_shop.py", settings=settings) as airflow:
        airflow.cli("fab-db", "migrate")
        names = ["-u", "admin", "-f", "admin", "-l", "admin", "-e", "admin@example.com"]
        airflow.cli("users", "create", *names, "-r", "Admin", "-p", airflow.password)
        keep_keepers_off(airflow.ledger)
        airflow.start("api-server", "dag-processor")
        airflow.await_dag("orders")
        airflow.await_dag("payroll")
        for name, rights in ROLES.items():
            add_user(airflow, name, rights)
        airflow.kill("dag-processor")
        yield airflow


def add_user(airflow, name, rights):
    actions = [{"action": {"name": action}, "resource": {"name": resource}} for action, resource in rights]
    role = {"name": name, "actions": actions}
    # A DAG's permissions follow a moment after the DAG.
    wait_until(lambda: airflow.api.post("/auth/fab/v1/roles", json=role).is_success, f"the role {name}", 20)
    user = dict.fromkeys(["username", "first_name", "last_name"], name)
    user.update(email=f"{name}@example.com", password=airflow.password, roles=[{"name": name}])
    airflow.api.post("/auth/fab/v1/users", json=user).raise_for_status()


@pytest.fixture(scope="module")
def call(airflow):
    tokens = {name: airflow.token(name) for name in ["admin", *ROLES]}

    def request(user, path, body=None, **params):
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {tokens[user]}"}
        return airflow.api.request(method, f"/delays/api/v1{path}", json=body, params=params, headers=headers)

    return request


@pytest.fixture
def key():
    return uuid4().hex


@pytest.fixture
def rows(airflow, key):
    """A delay with one key in each DAG, and in one that Airflow no longer has."""
    return {
        dag_id: arm(
            airflow.ledger,
            attempt(dag_id=dag_id, run_id=key),
            key=key,
            continuation_data='{"a":1}',
            on_signal="go",
        )
        for dag_id in ("orders", "payroll", "deleted")
    }


@pytest.mark.parametrize(
    ("user", "dag_ids"),
    [
        ("nobody", []),
        ("reader", ["orders"]),
        ("owner", ["orders"]),
        ("auditor", ["orders", "payroll", "deleted"]),
        ("admin", ["orders", "payroll", "deleted"]),
    ],
)
def test_every_read_covers_only_the_dags_that_its_user_may_read(call, rows, key, user, dag_ids):
    assert [delay["dag_id"] for delay in call(user, "/delays", key=key).json()["delays"]] == dag_ids
    assert call(user, "/counts", key=key).json()["waiting"] == len(dag_ids)
    assert sum(bucket["waiting"] for bucket in call(user, "/chart", key=key).json()["buckets"]) == len(
        dag_ids
    )
    exported = csv.DictReader(call(user, "/export", key_prefix=key).text.splitlines())
    assert [line["dag_id"] for line in exported] == dag_ids
    for dag_id, row in rows.items():
        assert call(user, f"/delays/{row.id}").status_code == (200 if dag_id in dag_ids else 404)
        assert bool(call(user, "/delays", dag_id=dag_id).json()["delays"]) == (dag_id in dag_ids)


def test_a_hidden_delay_answers_as_a_missing_one_does(call, rows):
    hidden = rows["payroll"].id
    assert call("owner", f"/delays/{hidden}").text == call("owner", "/delays/987654").text.replace(
        "987654", str(hidden)
    )


@pytest.mark.parametrize(("user", "data"), [("reader", None), ("auditor", None), ("owner", {"a": 1})])
def test_data_needs_the_right_to_read_xcoms(call, rows, user, data):
    call("admin", "/delays/signal", {"key": rows["orders"].key, "data": {"a": 1}}).raise_for_status()
    shown = call(user, f"/delays/{rows['orders'].id}").json()
    assert (shown["data"], shown["signal"]) == (data, data)


@pytest.mark.parametrize(("action", "body"), [("resume", {}), ("reschedule", HOUR), ("cancel", {})])
@pytest.mark.parametrize(
    ("user", "dag_id", "status"),
    [
        ("reader", "orders", 403),
        ("owner", "orders", 200),
        ("owner", "payroll", 404),
        ("auditor", "payroll", 403),
        ("auditor", "deleted", 403),
        ("admin", "deleted", 200),
    ],
)
def test_steering_needs_the_right_to_edit_that_dag(airflow, call, rows, action, body, user, dag_id, status):
    row = rows[dag_id]
    assert call(user, f"/delays/{row.id}/{action}", body).status_code == status
    assert (queries.get(airflow.ledger, row.id) != row) == (status == 200)


@pytest.mark.parametrize(
    ("action", "by"),
    [("signal", "key"), *product(["resume", "reschedule", "cancel"], ["key", "ids", "all"])],
)
@pytest.mark.parametrize(("user", "forbidden"), [("owner", []), ("auditor", ["payroll", "deleted"])])
def test_a_filter_reaches_only_what_its_user_may_steer(airflow, call, rows, key, action, by, user, forbidden):
    body = {
        "key": {"key": key},
        "ids": {"ids": [row.id for row in rows.values()]},
        "all": {"key_prefix": key, "all": True},
    }[by]
    answer = call(user, f"/delays/{action}", body | (HOUR if action == "reschedule" else {})).json()
    assert [delay["dag_id"] for delay in answer["delays"]] == ["orders"]
    assert answer["forbidden_ids"] == [rows[dag_id].id for dag_id in forbidden]
    assert [name for name, row in rows.items() if queries.get(airflow.ledger, row.id) != row] == ["orders"]
    assert queries.history_of(airflow.ledger, rows["orders"].id)[-1].actor == user


@pytest.mark.parametrize(("user", "status"), [("owner", 403), ("starter", 200)])
@pytest.mark.parametrize("by_key", [False, True])
def test_a_delayed_run_also_needs_the_right_to_start_its_target(airflow, call, key, user, status, by_key):
    row = arm(airflow.ledger, attempt(dag_id="orders", run_id=key), key=key, target_dag_id="payroll")
    path, body = ("/delays/resume", {"key": key}) if by_key else (f"/delays/{row.id}/resume", {})
    response = call(user, path, body)
    assert response.status_code == status
    assert ("create runs of payroll" in response.text) == (status == 403)


def test_a_remembered_cancel_reaches_only_what_its_user_may_steer(airflow, call, key):
    assert call("auditor", "/delays/cancel", {"key": key}).json()["remembered"]
    assert not call("reader", "/delays/cancel", {"key": key}).json()["remembered"]
    later = [
        arm(airflow.ledger, attempt(dag_id=dag_id, run_id=key), key=key) for dag_id in ("orders", "payroll")
    ]
    assert [row.status for row in notices.collect(airflow.ledger, later, utcnow())] == [
        "cancelled",
        "waiting",
    ]


def test_a_hold_reaches_only_what_its_user_may_steer(airflow, call, rows, key):
    arm(
        airflow.ledger,
        attempt(dag_id="orders", task_id="start", run_id=key),
        key=key,
        target_dag_id="payroll",
    )
    body = {"key_prefix": key, "duration": "1h"}
    assert call("reader", "/holds", body).status_code == 403
    assert call("owner", "/holds", body | {"dag_id": "payroll"}).status_code == 403
    hold = call("owner", "/holds", body).json()
    held = call("admin", "/delays", status="held", key=key).json()["delays"]
    assert [delay["id"] for delay in held] == [rows["orders"].id]
    assert call("owner", f"/holds/{hold['id']}/release", {}).json()["released_by"] == "owner"


@pytest.mark.parametrize(("matching", "status"), [({}, 403), ({"dag_id": "payroll"}, 404)])
def test_a_wider_hold_is_not_released_and_that_of_a_hidden_dag_is_not_seen(call, key, matching, status):
    hold = call("admin", "/holds", {"key_prefix": key, "duration": "1h", **matching}).json()
    seen = [each["actions"] for each in call("owner", "/holds").json()["holds"] if each["id"] == hold["id"]]
    assert seen == ([[]] if status == 403 else [])
    assert call("owner", f"/holds/{hold['id']}/release", {}).status_code == status


@pytest.mark.parametrize(
    ("user", "target", "status"),
    [("owner", "orders", 403), ("owner", "typo", 403), ("starter", "payroll", 200)],
)
def test_scheduling_needs_the_right_to_create_runs_of_the_target(call, key, user, target, status):
    assert (
        call(user, "/delays", {"target_dag_id": target, "key": key, "duration": "1d"}).status_code == status
    )


def test_health_counts_only_the_delays_that_its_user_may_see(airflow, call, key):
    arm(airflow.ledger, attempt(dag_id="payroll", run_id=key), seconds=-600)

    def overdue(user):
        return next(each for each in call(user, "/health").json()["checks"] if each["check"] == "overdue")

    assert (overdue("admin")["status"], overdue("nobody")["status"]) == ("fault", "ok")

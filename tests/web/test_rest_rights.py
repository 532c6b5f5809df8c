"""What a refused request leaves behind, and what the audit log gives away."""

import json

import pytest

from airflow_delay_provider.ledger.reading import queries
from tests.support import arm, arm_many, attempt, on_sqlite
from tests.web.rest import Rest

pytestmark = on_sqlite


@pytest.fixture
def rest(ledger, monkeypatch):
    return Rest(monkeypatch)


@pytest.mark.parametrize("steers", [set(), {"orders"}])
@pytest.mark.parametrize(
    ("action", "body"),
    [
        ("cancel", {"key": "k"}),
        ("cancel", {"dag_id": "payroll", "all": True}),
        ("resume", {"key": "k"}),
        ("reschedule", {"key": "k", "duration": "2h"}),
        ("signal", {"key": "k"}),
    ],
)
def test_a_forbidden_request_works_once_the_right_is_granted(ledger, rest, steers, action, body):
    row = arm(ledger, attempt(dag_id="payroll"), key="k", on_signal="go")
    rest.steers = steers
    assert rest.post(f"/delays/{action}", request_id="r", **body).status_code == 403
    assert queries.get(ledger, row.id) == row

    rest.steers = {"payroll"}
    for is_repeat in (False, True):
        answer = rest.post(f"/delays/{action}", request_id="r", **body).json()
        assert (answer["count"], answer["repeat"]) == (1, is_repeat)


def test_a_repeat_gets_its_answer_although_only_forbidden_matches_are_left(ledger, rest):
    own, other = (arm(ledger, attempt(dag_id=dag_id), key="k") for dag_id in ("orders", "payroll"))
    rest.steers = {"orders"}
    for is_repeat in (False, True):
        answer = rest.post("/delays/cancel", key="k", request_id="r").json()
        assert (answer["delays"][0]["id"], answer["forbidden_ids"]) == (own.id, [other.id])
        assert answer["repeat"] is is_repeat
    assert rest.post("/delays/cancel", key="k", dry_run=True).status_code == 403


def test_an_audit_line_that_names_no_dag_has_no_value_of_the_request(ledger, rest):
    rows = [arm(ledger, attempt(dag_id="payroll", run_id=f"r{n}"), key=f"secret/{n}") for n in range(2)]
    said = {"reason": "A secret reason", "request_id": "secret id"}
    hold = rest.post("/holds", key_prefix="secret/", dag_id="payroll", duration="1h", **said).json()
    rest.post(f"/holds/{hold['id']}/release", request_id="secret id").raise_for_status()
    rest.post("/delays/cancel", key="secret/none", **said).raise_for_status()
    rest.post("/delays/cancel", key_prefix="secret/", all=True, reason="A secret reason").raise_for_status()

    assert [line["event"] for line in rest.audited] == [
        "delays.hold",
        "delays.release",
        *["delays.cancel"] * 2,
    ]
    assert "secret" not in json.dumps(rest.audited)
    assert "payroll" not in json.dumps(rest.audited)
    changed = {"count": 2, "changed_ids": [row.id for row in rows]}
    assert rest.audited[-1]["extra"] == {"fields": ["all", "key_prefix", "reason"], **changed}


def test_an_audit_line_about_one_delay_names_its_dag_and_has_the_request(ledger, rest):
    arm(ledger, attempt(dag_id="payroll"), key="k")
    rest.post("/delays/cancel", key="k", reason="Paid").raise_for_status()
    (line,) = rest.audited
    assert (line["dag_id"], line["extra"]["key"], line["extra"]["reason"]) == ("payroll", "k", "Paid")


def test_an_action_that_a_refused_statement_cuts_short_says_how_far_it_got_and_is_audited(ledger, rest):
    arm_many(ledger, 600)
    with ledger.connect() as live:
        live.exec_driver_sql(
            "CREATE TRIGGER fault BEFORE UPDATE ON workflow_delays WHEN old.delay_key = 'k599' "
            "BEGIN SELECT json('no JSON'); END"
        )
    detail = rest.post("/delays/cancel", key_prefix="k", all=True).json()["detail"]
    assert "has refused a statement" in detail
    assert "500 changed, 0 missed and 100 not reached" in detail
    assert [(line["extra"]["count"], line["extra"]["cut_short"]) for line in rest.audited] == [(500, True)]

"""The files in ``dags/``, and ``airflow delays``, on one running Airflow with local HTTP and mail servers."""

import json
import threading
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from email import message_from_bytes, policy
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from aiosmtpd.controller import Controller

from airflow_delay_provider.ledger.model import utcnow
from devtools.airflow import Run
from devtools.processes import free_port, wait_until
from tests.support import arm

EXAMPLES = sorted((Path(__file__).parents[2] / "dags").glob("*.py"))
SHORT = {"delay_amount": 2, "delay_unit": "seconds"}


class Endpoint(BaseHTTPRequestHandler):
    """Gives a path's first caller the answer in ``refusals``, and everyone else a 200."""

    def do_GET(self):
        name = self.path.strip("/")
        self.server.calls[name].append(utcnow())
        status, headers = self.server.refusals.pop(name, (200, {}))
        self.send_response(status)
        for header in {**headers, "Content-Length": "0"}.items():
            self.send_header(*header)
        self.end_headers()


class Inbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append((utcnow(), message_from_bytes(envelope.content, policy=policy.default)))
        return "250 OK"


@pytest.fixture(scope="module")
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.calls, server.refusals = defaultdict(list), {}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def mail():
    server = Controller(Inbox(), hostname="127.0.0.1", port=free_port())
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def airflow(install, web, mail):
    extra = {"disable_tls": True, "disable_ssl": True, "from_email": "support@example.com"}
    smtp = {"conn_type": "smtp", "host": "127.0.0.1", "port": mail.port, "extra": extra}
    settings = {
        "AIRFLOW_CONN_EXAMPLE_HTTP": f"http://127.0.0.1:{web.server_port}",
        "AIRFLOW_CONN_EXAMPLE_SMTP": json.dumps(smtp),
    }
    with install(*EXAMPLES, settings=settings) as airflow:
        airflow.start()
        airflow.await_dag("delay_dispatcher")
        yield airflow


def check(airflow):
    result = airflow.cli("delays", "check", "--output", "json", check=False)
    amiss = {
        found["check"]: found["detail"] for found in json.loads(result.stdout) if found["status"] != "ok"
    }
    assert result.returncode == bool(amiss), amiss
    return amiss


def started_by(airflow, row):
    run = Run(airflow, row.target_dag_id, row.target_run_id)
    wait_until(lambda: airflow.api.get(f"/api/v2{run.path}").is_success, "the delayed run")
    assert run.await_end() == "success"
    return run


def test_the_second_batch_gets_the_first_ones_progress_after_the_delay(airflow):
    run = airflow.trigger("example_batches", SHORT)
    assert run.await_end() == "success"
    assert run.xcom("second_batch") == {"processed": [1, 2, 3, 4, 5, 6]}
    assert datetime.fromisoformat(run.tasks()["second_batch"]["start_date"]) >= airflow.row(run).scheduled_at


def test_only_a_failed_call_is_tried_again(airflow, web):
    web.refusals["flaky"] = (500, {})
    runs = [
        airflow.trigger("example_http_retry", {**SHORT, "endpoint": name}) for name in ("flaky", "steady")
    ]
    assert [run.await_end() for run in runs] == ["success", "success"]
    first, second = web.calls["flaky"]
    assert second - first >= timedelta(seconds=2)
    assert len(web.calls["steady"]) == 1
    assert airflow.rows(runs[1]) == []


def test_retry_after_is_obeyed_as_seconds_or_as_a_date(airflow, web):
    airflow.await_dag("example_retry_after")
    date = (utcnow() + timedelta(seconds=12)).replace(microsecond=0)
    headers = {
        "seconds": "6",
        "date": format_datetime(date, usegmt=True),
        "past": format_datetime(datetime(2020, 1, 1, tzinfo=UTC), usegmt=True),
    }
    web.refusals.update({name: (429, {"Retry-After": value}) for name, value in headers.items()})
    runs = [airflow.trigger("example_retry_after", {"endpoint": name}) for name in (*headers, "welcome")]
    assert {run.await_end() for run in runs} == {"success"}
    assert [len(web.calls[name]) for name in (*headers, "welcome")] == [2, 2, 2, 1]
    assert web.calls["seconds"][1] - web.calls["seconds"][0] >= timedelta(seconds=6)
    assert web.calls["date"][1] >= date


def test_a_follow_up_is_sent_unless_another_dag_cancels_it(airflow, mail):
    silent = airflow.trigger("example_follow_up", {**SHORT, "ticket": 1, "to": "silent@example.com"})
    answered = airflow.park("example_follow_up", ticket=2)
    reply = airflow.trigger("example_reply", {"ticket": 2})
    assert {run.await_end() for run in (silent, reply, answered)} == {"success"}
    assert reply.xcom("cancel_follow_up") == [airflow.row(answered).id]
    assert answered.states() == {"wait": "skipped", "send_follow_up": "skipped"}
    ((sent_at, message),) = mail.handler
    assert (message["To"], message["Subject"]) == ("silent@example.com", "Ticket 1: did that help?")
    assert sent_at >= airflow.row(silent).scheduled_at


def test_a_soak_is_extended_and_then_promoted_from_the_command_line(airflow):
    run = airflow.park("example_deploy_soak", release="3.0")
    row = airflow.row(run)
    extension = ("--extend", "--delay-amount", "1", "--delay-unit", "hours")
    airflow.cli("delays", "reschedule", str(row.id), *extension, stdin="y\n")
    assert airflow.row(run).scheduled_at == row.scheduled_at + timedelta(hours=1)
    resumed = airflow.cli("delays", "resume", "--key", "release/3.0", "--yes", "--output", "json")
    assert [delay["id"] for delay in json.loads(resumed.stdout)] == [row.id]
    assert run.await_end() == "success"
    assert run.xcom("promote") == "3.0"


def test_a_closed_account_is_deleted_by_a_later_run_and_only_once(airflow):
    first = airflow.trigger("example_close_account", {"account": 5})
    assert first.await_end() == "success"
    assert airflow.row(first).scheduled_at - airflow.row(first).created_at == timedelta(days=30)
    second = airflow.trigger("example_close_account", {**SHORT, "account": 5})
    assert second.await_end() == "success"
    assert airflow.row(first).status == "cancelled"
    assert started_by(airflow, airflow.row(second)).xcom("delete") == "5"


def test_each_customer_is_reminded_in_a_run_of_its_own(airflow):
    run = airflow.trigger("example_schedule_reminders", {"customers": 2, "days": 0})
    assert run.await_end() == "success"
    assert sorted(started_by(airflow, row).xcom("remind") for row in airflow.rows(run)) == [1, 2]


def test_every_file_imports(airflow):
    assert airflow.call("GET", "/importErrors")["import_errors"] == []


def test_check_passes_and_then_names_each_fault_with_its_fix(airflow):
    """Last in the module, because it breaks the Airflow."""
    assert check(airflow) == {}

    airflow.park("example_follow_up", ticket=3)
    arm(airflow.ledger, target_dag_id="example_remind")
    for dag_id in ("delay_monitor", "delay_dispatcher"):
        airflow.call("PATCH", f"/dags/{dag_id}", {"is_paused": True})
    airflow.configure({"triggerer.capacity": 1})
    amiss = check(airflow)
    assert set(amiss) == {"triggerer", "monitor", "dispatcher"}
    assert "Raise [triggerer] capacity" in amiss["triggerer"]
    assert "airflow dags unpause delay_monitor" in amiss["monitor"]
    assert "airflow dags unpause delay_dispatcher" in amiss["dispatcher"]

    airflow.kill("triggerer")
    wait_until(lambda: "Start `airflow triggerer`" in check(airflow)["triggerer"], "its heartbeat to age")


def test_check_misses_the_dispatcher_only_once_a_delayed_run_needs_it(install):
    with install(settings={"delay.api_conn_id": "absent"}) as bare:
        amiss = check(bare)
        assert set(amiss) == {"triggerer", "monitor", "backfill"}
        assert "monitor_dag()" in amiss["monitor"]
        assert "'absent' does not exist" in amiss["backfill"]
        arm(bare.ledger, target_dag_id="example_remind")
        assert "dispatcher_dag()" in check(bare)["dispatcher"]

"""The files in ``dags/``, with local HTTP and mail servers. ``test_start_check`` has that of a throttle."""

import json
import subprocess
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from email import message_from_bytes, policy
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler
from zoneinfo import ZoneInfo

import pytest
from aiosmtpd.controller import Controller

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from devtools.airflow import Run
from devtools.processes import free_port, wait_until
from tests.live import example_http
from tests.live.conftest import code_blocks
from tests.support import DAY, ROOT

EXAMPLES = sorted((ROOT / "dags").glob("*.py"))
pytestmark = [pytest.mark.shared_airflow("default", *EXAMPLES), pytest.mark.together]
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
def web(airflow):
    with example_http.serving(airflow, Endpoint) as server:
        server.calls, server.refusals = defaultdict(list), {}
        yield server


@pytest.fixture
def mail(airflow):
    server = Controller(Inbox(), hostname="127.0.0.1", port=free_port())
    server.start()
    extra = json.dumps({"disable_tls": True, "disable_ssl": True, "from_email": "support@example.com"})
    address = {"conn_type": "smtp", "host": "127.0.0.1", "port": server.port}
    airflow.call("POST", "/connections", {"connection_id": "example_smtp", "extra": extra, **address})
    yield server
    server.stop()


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


@pytest.mark.together(first=True)
def test_a_burst_is_capped_and_its_comments_arrive_in_one_mail(airflow):
    capped = {"quiet": "1h", "at_most": "30s"}
    edits = [airflow.trigger("example_reindex", capped) for _ in range(2)]
    comments = [airflow.trigger("example_digest", {**capped, "comment": text}) for text in ("a", "b", "c")]
    assert [run.await_end() for run in edits + comments] == ["success"] * 5
    assert [run.states()["reindex"] for run in edits] == ["skipped", "success"]
    began = min(airflow.row(run).created_at for run in edits)
    assert airflow.row(edits[1]).scheduled_at == began + timedelta(seconds=30)
    assert [run.xcom("mail") for run in comments] == [None, None, ["a", "b", "c"]]


@pytest.mark.together(first=True)
def test_a_reminder_expires_in_a_hold_and_a_paid_invoice_is_never_charged(airflow):
    hold = airflow.steer("/holds", key_prefix="meeting/", duration="1h")
    airflow.steer("/delays/cancel", key="invoice/9", reason="Paid")
    soon = (utcnow() + timedelta(seconds=20)).isoformat()
    meeting = airflow.trigger("example_meeting", {"remind_at": soon, "useless_after": "1s"})
    paid, unpaid = (airflow.trigger("example_dunning", {"invoice": n, "pause": "0.1s"}) for n in (9, 10))
    assert [run.await_end() for run in (meeting, paid, unpaid)] == ["success"] * 3
    airflow.steer(f"/holds/{hold['id']}/release")
    assert (meeting.states()["remind"], airflow.row(meeting).error_message[:10]) == ("skipped", "It expired")
    assert [set(run.states().values()) for run in (paid, unpaid)] == [{"skipped"}, {"success"}]


def test_an_asset_ends_a_wait(airflow):
    waiting = airflow.park("example_await_asset")
    (asset,) = airflow.call("GET", "/assets", name_pattern="example_export")["assets"]
    airflow.call("POST", "/assets/events", {"asset_id": asset["id"], "extra": {"rows": 3}})
    assert waiting.await_end() == "success"
    assert (waiting.xcom("load")["rows"], waiting.states()["alert"]) == (3, "skipped")


def test_a_drip_goes_at_nine_and_once_and_another_wait_ends_at_two(airflow):
    first, night = (
        airflow.trigger("example_drip", {"zone": "Asia/Tokyo"}, "event_1"),
        airflow.trigger("example_at_night"),
    )
    first.await_task("wait1", "deferred")
    row, tokyo = airflow.row(first), ZoneInfo("Asia/Tokyo")
    day = row.created_at.astimezone(tokyo).date() + timedelta(days=2)
    assert row.scheduled_at == datetime(day.year, day.month, day.day, 9, tzinfo=tokyo)
    with pytest.raises(RuntimeError, match="409"):
        airflow.trigger("example_drip", run_id="event_1")
    airflow.act("resume", first)
    second = airflow.trigger("example_drip", run_id="event_2")
    first.await_task("wait2", "deferred")
    assert (second.await_end(), set(second.states().values())) == ("success", {"skipped"})
    first.mark("wait2", "failed")
    first.await_end()
    airflow.trigger("example_drip").await_task("wait1", "deferred")
    row = airflow.row(night)
    assert (f"{row.scheduled_at:%H:%M:%S}", row.scheduled_at - row.created_at <= DAY) == ("02:00:00", True)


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
    date = (utcnow() + timedelta(hours=1)).replace(microsecond=0)
    headers = {
        "seconds": "5.5",
        "unix": str(int(date.timestamp())),
        "date": format_datetime(date, usegmt=True),
        "past": format_datetime(datetime(2020, 1, 1, tzinfo=UTC), usegmt=True),
    }
    web.refusals.update({name: (429, {"Retry-After": value}) for name, value in headers.items()})
    runs = [airflow.trigger("example_retry_after", {"endpoint": name}) for name in (*headers, "welcome")]
    for run in runs[1:3]:
        run.await_task("wait", "deferred")
        assert airflow.row(run).scheduled_at == date
        airflow.act("resume", run)
    assert {run.await_end() for run in runs} == {"success"}
    assert [len(web.calls[name]) for name in (*headers, "welcome")] == [2, 2, 2, 2, 1]
    assert web.calls["seconds"][1] - web.calls["seconds"][0] >= timedelta(seconds=5.5)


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
    assert airflow.row(run).scheduled_at >= row.scheduled_at + timedelta(hours=1)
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


def test_three_nights_leave_one_reminder_for_each_customer(airflow):
    nights = [
        {"1": "2051-03-08", "2": "2051-03-08", "3": "2051-03-08", "4": "2020-01-08"},
        {"1": "2051-03-08", "2": "2051-04-08", "3": "2051-03-08", "4": "2020-01-08"},
        {"1": "2051-03-08", "2": "2051-04-08", "4": "2020-01-08"},
    ]
    written = []
    for renewals in nights:
        run = airflow.trigger("example_schedule_reminders", {"renewals": renewals})
        assert run.await_end() == "success"
        written.append(run.xcom("schedule"))
    rows = queries.search(airflow.ledger, Filter(dag_id="example_remind"), order_by="key")
    assert started_by(airflow, rows[-1]).xcom("remind") == "4"
    assert written == [4, 1, 0]
    assert [(row.key, row.status, str(row.scheduled_at.date())) for row in rows[:3]] == [
        ("renewal/1", "waiting", "2051-03-01"),
        ("renewal/2", "waiting", "2051-04-01"),
        ("renewal/3", "cancelled", "2051-03-01"),
    ]
    assert airflow.call("GET", "/dags/example_remind/dagRuns")["total_entries"] == len(rows) - 3 == 1


def test_customers_get_no_mail_after_a_wait_that_followed_their_conversion(airflow):
    # Each converts when its run has come so far: queued, in a mail, in a wait, or between the two.
    stages = ["", "mail1", "wait1", "mail2", "wait2"]
    pending, converted = dict(enumerate(stages * 2)), {}
    # The last two never convert.
    customers = range(len(pending) + 2)
    runs = {n: airflow.trigger("example_sequence", {"customer": n, "pause": "3s"}) for n in customers}

    def convert_those_who_are_there():
        begun = set(airflow.sql("SELECT run_id, task_id FROM task_instance WHERE state IS NOT NULL"))
        for n in [n for n, stage in pending.items() if not stage or (runs[n].run_id, stage) in begun]:
            assert airflow.steer("/delays/cancel", key=f"customer/{n}", reason="Converted")["remembered"]
            converted[n] = utcnow()
            del pending[n]
        return not pending

    wait_until(convert_those_who_are_there, "the conversions", timeout=300, every=0.2)
    cancelled_on_arming = 0
    for n, run in runs.items():
        assert run.await_end(300) == "success"
        rows, states = {row.task_id: row for row in airflow.rows(run)}, run.states()
        for wait, mail in [("wait1", "mail2"), ("wait2", "mail3")]:
            fired_at = rows[wait].executed_at if wait in rows else None
            # A cancel that comes after the firing, and before the mail, stops it too.
            is_sent = wait in rows and rows[wait].status == "executed"
            assert states[mail] == ("success" if is_sent else "skipped")
            assert is_sent if n not in converted else not fired_at or fired_at < converted[n]
        for row in rows.values():
            if row.status == "cancelled":
                event = queries.history_of(airflow.ledger, row.id)[-1]
                assert (event.actor, event.reason) == ("admin", "Converted")
                cancelled_on_arming += row.created_at > converted[n]
    assert cancelled_on_arming >= 2


def test_a_cancel_spares_a_customer_who_returns_and_a_task_that_is_cleared(airflow):
    first = airflow.trigger("example_sequence", {"customer": 100, "pause": "1s"})
    airflow.steer("/delays/cancel", key="customer/100")
    first.await_end()
    assert first.states()["mail2"] == "skipped"
    again = airflow.trigger("example_sequence", {"customer": 100, "pause": "1s"})
    wait_until(lambda: not airflow.row(first).unseen_since, "the task to have followed")
    first.clear("wait1", downstream=True)
    for run in (first, again):
        run.await_task("mail3", "success")

    third = airflow.trigger("example_sequence", {"customer": 100})
    assert (
        airflow.trigger("example_converted", {"customer": 100}).await_end() == third.await_end() == "success"
    )
    assert third.states()["mail2"] == "skipped"


def test_an_approval_takes_the_right_branch_when_answered_early_in_time_never_or_resumed(airflow):
    airflow.call("PATCH", "/dags/example_approval", {"is_paused": True})
    early, in_time, resumed = (airflow.trigger("example_approval", {"request": n}) for n in (1, 2, 3))
    never = airflow.trigger("example_approval", {"request": 4, "patience": "2s"})
    assert airflow.trigger("example_answer", {"request": 1, "approved": False}).await_end() == "success"
    airflow.call("PATCH", "/dags/example_approval", {"is_paused": False})
    for run in (in_time, resumed):
        run.await_task("wait", "deferred")
    assert airflow.steer("/delays/signal", key="request/2", data={"approved": True})["count"] == 1
    airflow.act("resume", resumed)

    for run, answer in [
        (early, {"approved": False}),
        (in_time, {"approved": True}),
        (never, None),
        (resumed, None),
    ]:
        assert run.await_end() == "success"
        states, output = run.states(), run.xcom("wait")
        assert (states["proceed"], states["escalate"]) == (
            ("success", "skipped") if answer else ("skipped", "success")
        )
        assert run.xcom("proceed") == output["signal"] == answer
        assert output["delayInfo"]["endedBy"] == ("signal" if answer else "deadline")


@pytest.mark.together(first=True)
def test_the_tutorials_dag_and_commands_do_what_it_says(airflow):
    (airflow.dags / "welcome.py").write_text(code_blocks("docs/guide/tutorial.md")[0])
    airflow.await_dag("welcome")
    unanswered, answered = (Run(airflow, "welcome", run_id) for run_id in ("ana", "bo"))
    for commands in code_blocks("docs/guide/tutorial.md", "sh"):
        if "delays resume" in commands:
            unanswered.await_task("wait", "deferred")
        if commands.startswith("airflow "):
            subprocess.run(["sh", "-ec", commands], env=airflow.env, cwd=airflow.home, check=True)
    assert [run.await_end() for run in (unanswered, answered)] == ["success"] * 2
    assert [(run.states()["thank"], run.states()["remind"]) for run in (unanswered, answered)] == [
        ("skipped", "success"),
        ("success", "skipped"),
    ]
    assert "Thanks for choosing pro" in answered.log("thank")


def test_every_file_imports(airflow):
    failed = {error["filename"] for error in airflow.call("GET", "/importErrors")["import_errors"]}
    assert failed & {file.name for file in EXAMPLES} == set()

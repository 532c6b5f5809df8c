"""The recipes in ``dags/`` that do a whole job, each judged by what its last tasks did."""

import json
from collections import defaultdict
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler
from zoneinfo import ZoneInfo

import httpx
import pytest

from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from devtools.airflow import Run
from devtools.processes import wait_until
from tests.live import example_http
from tests.support import DAY, ROOT

NAMES = ("vote", "on_call", "sla", "poll_job", "rollout", "trial")
RECIPES = [ROOT / f"dags/example_{name}.py" for name in NAMES]
pytestmark = [pytest.mark.shared_airflow("default", *RECIPES), pytest.mark.together]
SECOND = timedelta(seconds=1)
ALWAYS_OPEN = {"days": "mon-sun", "hours": "00:00-24:00"}


def row_of(airflow, run, task_id):
    """Wait until a task waits, and return its row."""
    run.await_task(task_id, "deferred")
    return next(row for row in airflow.rows(run) if row.task_id == task_id)


def resume(airflow, run, task_id):
    airflow.steer("/delays/resume", ids=[row_of(airflow, run, task_id).id])


def succeeded(run):
    """Wait for the run's end, and return the tasks that have run."""
    assert run.await_end() == "success"
    return {name for name, state in run.states().items() if state == "success"}


def rows_with_key(airflow, key):
    return queries.search(airflow.ledger, Filter(key=key), order_by="id")


def run_started_by(airflow, row):
    wait_until(lambda: queries.get(airflow.ledger, row.id).executed_at, f"delay {row.id} to start its run")
    return Run(airflow, row.target_dag_id, row.target_run_id)


class Services(BaseHTTPRequestHandler):
    """Slow jobs, each of which is done when it is asked for the third time, and a pager."""

    def do_GET(self):
        polls = self.server.polls[self.path.removeprefix("/jobs/")]
        polls.append(utcnow())
        self.answer({"state": "done" if len(polls) >= 3 else "running"})

    def do_POST(self):
        page = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.links[page["to"]] = page["link"]
        self.answer({})

    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def web(airflow):
    """Its ``polls`` are the times at which each job was asked, and its ``links`` what each person got."""
    with example_http.serving(airflow, Services) as server:
        server.polls, server.links = defaultdict(list), {}
        yield server


def vote(airflow, request, name):
    """Deliver an approver's webhook twice."""
    for _ in range(2):
        airflow.steer("/delays/signal", key=f"vote/{request}", by=name, data={"name": name})


def test_a_vote_outlasts_the_reminder_and_a_retried_webhook_counts_once(airflow):
    agreed, undecided = (airflow.trigger("example_vote", {"request": number}) for number in (1, 2))
    for number, run in enumerate([agreed, undecided], 1):
        row_of(airflow, run, "wait")
        vote(airflow, number, "ana")
        resume(airflow, run, "wait")
    row_of(airflow, agreed, "wait_again")
    vote(airflow, 1, "ana")
    vote(airflow, 1, "cy")
    row_of(airflow, undecided, "wait_again")
    vote(airflow, 2, "ana")
    resume(airflow, undecided, "wait_again")

    reminded = {"ask", "wait", "remind", "wait_again"}
    assert (succeeded(agreed), agreed.xcom("remind")) == (reminded | {"approve_late"}, ["bo", "cy"])
    assert agreed.xcom("approve_late") == [{"name": "ana"}, {"name": "cy"}]
    assert (succeeded(undecided), undecided.xcom("escalate")) == (reminded | {"escalate"}, [{"name": "ana"}])


def test_two_quick_votes_need_no_reminder(airflow):
    run = airflow.trigger("example_vote", {"request": 3})
    vote(airflow, 3, "bo")
    vote(airflow, 3, "cy")
    assert succeeded(run) == {"ask", "wait", "approve"}
    assert run.xcom("approve") == [{"name": "bo"}, {"name": "cy"}]


def test_the_first_person_acknowledges_by_link_while_the_second_is_paged(airflow, web):
    run = airflow.trigger("example_on_call")
    row_of(airflow, run, "wait_for_primary")
    with httpx.Client(trust_env=False, timeout=30) as no_login:
        # A mail scanner opens the link.
        assert "Acknowledge incident 4" in no_login.get(web.links["primary"]).text
        resume(airflow, run, "wait_for_primary")
        row_of(airflow, run, "wait_for_secondary")
        assert [no_login.post(web.links["primary"]).status_code for _ in range(2)] == [200, 200]
        paged = {"page_primary", "wait_for_primary", "page_secondary", "wait_for_secondary"}
        assert succeeded(run) == paged | {"assign_after_secondary"}
        assert run.xcom("assign_after_secondary") == "primary"
        assert no_login.post(web.links["secondary"]).status_code == 409
    assert web.links["primary"].rpartition("/")[2] not in run.log("page_primary")


def ticket_changed(airflow, ticket, status):
    """Deliver a webhook, and return the working time that the ticket then has left."""
    run = airflow.trigger("example_ticket_changed", {"ticket": ticket, "status": status})
    assert run.await_end() == "success"
    seconds = run.xcom("follow_status")
    return None if seconds is None else seconds * SECOND


def test_an_sla_stops_for_the_customer_and_goes_on_with_what_it_had_left(airflow):
    run, other = (airflow.trigger("example_sla", {**ALWAYS_OPEN, "ticket": ticket}) for ticket in (1, 10))
    armed, other_armed = row_of(airflow, run, "clock"), row_of(airflow, other, "clock")
    left = ticket_changed(airflow, 1, "waiting for the customer")
    assert ticket_changed(airflow, 1, "waiting for the customer") == left < timedelta(hours=8)
    answered_at = utcnow()
    assert ticket_changed(airflow, 1, "open") <= left
    assert armed.scheduled_at < answered_at + left <= airflow.row(run).scheduled_at <= utcnow() + left
    assert airflow.row(other).scheduled_at == other_armed.scheduled_at
    # A ticket can be solved while its clock is stopped.
    ticket_changed(airflow, 1, "waiting for the customer")
    ticket_changed(airflow, 1, "solved")
    assert succeeded(run) == {"clock", "met"}
    airflow.act("cancel", other)


def test_an_sla_is_breached_only_by_time_that_counts(airflow):
    ticket_changed(airflow, 2, "waiting for the customer")
    run = airflow.trigger("example_sla", {**ALWAYS_OPEN, "ticket": 2, "within": "2s"})
    airflow.await_time(row_of(airflow, run, "clock").created_at, 3)
    answered_at = utcnow()
    ticket_changed(airflow, 2, "open")
    assert succeeded(run) == {"clock", "breached"}
    assert datetime.fromisoformat(run.tasks()["breached"]["start_date"]) >= answered_at + 2 * SECOND


def test_a_slow_job_is_polled_at_growing_intervals_until_it_is_done(airflow, web):
    hopeless = airflow.trigger("example_poll_job", {"job": "hopeless", "polls_left": 1})
    run = airflow.trigger("example_poll_job", {"job": "slow", "pause_seconds": 1.5})
    for _ in range(2):
        assert succeeded(run) == {"poll", "plan_next_poll", "poll_again"}
        run = run_started_by(airflow, airflow.row(run))
    assert succeeded(run) == {"poll", "collect"}
    first, second, third = web.polls["slow"]
    waits = [row.scheduled_at - row.created_at for row in rows_with_key(airflow, "job/slow")]
    assert waits == [1.5 * SECOND, 3 * SECOND]
    assert (second - first >= waits[0], third - second >= waits[1]) == (True, True)
    assert (hopeless.await_end(), airflow.rows(hopeless)) == ("failed", [])


def test_a_rollout_waits_for_its_window_and_an_alert_rolls_it_back_outside_it(airflow):
    opening = (utcnow() + 2 * DAY).astimezone(ZoneInfo("Europe/Madrid"))
    opening = opening.replace(hour=9, minute=0, second=0, microsecond=0)
    run = airflow.trigger("example_rollout", {"release": "3.0", "days": f"{opening:%a}"})
    assert row_of(airflow, run, "gate").scheduled_at == opening
    assert run.states()["deploy_5"] is None
    resume(airflow, run, "gate")
    resume(airflow, run, "soak_5")
    # It comes between two soaks, and the monitoring sends it twice.
    run.await_task("soak_5", "success")
    for _ in range(2):
        airflow.steer("/delays/signal", key="rollout/3.0", data={"alert": "errors"})
    assert succeeded(run) == {"gate", "deploy_5", "soak_5", "deploy_100", "soak_100", "roll_back_100"}
    assert run.xcom("roll_back_100") == {"alert": "errors"}


def test_a_rollout_without_an_alert_goes_through_and_an_early_alert_stops_the_next_stage(airflow):
    quiet = airflow.trigger("example_rollout", {**ALWAYS_OPEN, "release": "3.1", "soak": "1s"})
    alarming = airflow.trigger("example_rollout", {**ALWAYS_OPEN, "release": "3.2"})
    row_of(airflow, alarming, "soak_5")
    airflow.steer("/delays/signal", key="rollout/3.2", data={"alert": "latency"})
    assert succeeded(alarming) == {"gate", "deploy_5", "soak_5", "roll_back_5"}
    assert succeeded(quiet) == {"gate", "deploy_5", "soak_5", "deploy_100", "soak_100", "announce"}


def trial_changed(airflow, customer, event, ends_on):
    """Deliver a webhook, and return the days on which the customer is then to be reminded."""
    conf = {"customer": customer, "event": event, "ends_on": ends_on}
    assert airflow.trigger("example_trial_changed", conf).await_end() == "success"
    rows = rows_with_key(airflow, f"trial/{customer}")
    return [str(row.scheduled_at.date()) for row in rows if row.is_waiting]


def test_a_trial_reminder_follows_the_date_and_no_webhook_revives_it_after_the_upgrade(airflow):
    assert trial_changed(airflow, 1, "began", "2051-03-04") == ["2051-03-01"]
    assert trial_changed(airflow, 1, "extended", "2051-04-04") == ["2051-04-01"]
    assert trial_changed(airflow, 1, "began", "2051-03-04") == ["2051-04-01"]
    assert airflow.trigger("example_trial_upgraded", {"customer": 1}).await_end() == "success"
    assert trial_changed(airflow, 1, "extended", "2051-04-04") == []
    # This one was never delivered before the upgrade, and its reminder would be due at once.
    assert trial_changed(airflow, 1, "cut short", "2020-01-04") == []
    assert not any(row.executed_at for row in rows_with_key(airflow, "trial/1"))


def test_a_trial_that_is_cut_short_gets_one_reminder_with_the_new_date(airflow):
    trial_changed(airflow, 2, "2 began", "2051-03-04")
    trial_changed(airflow, 2, "2 cut short", "2020-01-04")
    (row,) = rows_with_key(airflow, "trial/2")
    reminder = run_started_by(airflow, row)
    assert (succeeded(reminder), reminder.xcom("remind")) == ({"remind"}, "2020-01-04")
    assert trial_changed(airflow, 2, "2 began", "2051-03-04") == []

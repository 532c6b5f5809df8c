"""A wait means the same through both operators, ``DelayedRun``, REST and the command line."""

import inspect
import json
import re
from dataclasses import fields
from datetime import UTC, datetime

import pytest
from airflow.sdk import DAG, get_current_context
from uuid6 import uuid7

from airflow_delay_provider import (
    Debounce,
    DelayedRun,
    DelayedRunOperator,
    DelayError,
    DelayHook,
    DelayOperator,
    Throttle,
    Window,
    commands,
    flow,
    wait,
)
from airflow_delay_provider.cli.compounds import PARTS
from airflow_delay_provider.ledger.keys.series import Outcome, Rule
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import DelayRequest
from airflow_delay_provider.ledger.store.options import Options, Rate
from airflow_delay_provider.operators.base import BaseDelayOperator
from airflow_delay_provider.operators.on_worker import launch
from airflow_delay_provider.service import callers
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.run_arguments import read_single
from airflow_delay_provider.timing.deadline import TimeRules
from tests.support import DAY, ROOT, on_sqlite
from tests.web.rest import Rest

at = datetime.fromisoformat
FRIDAY = at("2031-02-28 15:00Z")
OFFICE = {"days": "mon-fri", "hours": "09:00-17:00"}
AN_HOUR, A_DAY = {"duration": "1h"}, {"duration": "1d"}
MAIL = {"name": "mail", "limit": 5, "per": "1m"}

# For each argument, and each field of one: two waits that differ only in it, and so must have other effects.
PAIRS = {
    "duration": (AN_HOUR, {"duration": "2h"}),
    "delay_amount": ({"delay_amount": 1, "delay_unit": "days"}, {"delay_amount": 2, "delay_unit": "days"}),
    "delay_unit": ({"delay_amount": 1, "delay_unit": "days"}, {"delay_amount": 1, "delay_unit": "hours"}),
    "until": ({"until": "2031-03-04"}, {"until": "2031-03-05"}),
    "if_past": ({"until": FRIDAY.isoformat()}, {"until": FRIDAY.isoformat(), "if_past": "continue"}),
    "time_of_day": (A_DAY, A_DAY | {"time_of_day": "09:00 Asia/Tokyo"}),
    "window": (A_DAY, A_DAY | {"window": OFFICE}),
    "window.days": ({"window": {"days": "sat"}}, {"window": {"days": "sun"}}),
    "window.hours": ({"window": OFFICE}, {"window": OFFICE | {"hours": "09:00-12:00"}}),
    "window.timezone": ({"window": OFFICE}, {"window": OFFICE | {"timezone": "Asia/Tokyo"}}),
    "window.holidays": ({"window": OFFICE}, {"window": OFFICE | {"holidays": "2031-02-28"}}),
    "business_time": (A_DAY | {"window": OFFICE}, A_DAY | {"window": OFFICE, "business_time": True}),
    "jitter": (AN_HOUR, AN_HOUR | {"jitter": "50s"}),
    "if_waiting": (AN_HOUR, AN_HOUR | {"if_waiting": "add"}),
    "debounce": (AN_HOUR, AN_HOUR | {"debounce": {"max_wait": "10m"}}),
    "debounce.max_wait": (A_DAY | {"debounce": {"max_wait": "1h"}}, A_DAY | {"debounce": {"max_wait": "2h"}}),
    "debounce.collect": (AN_HOUR, AN_HOUR | {"debounce": {"collect": True}}),
    "debounce.max_items": (AN_HOUR, AN_HOUR | {"debounce": {"max_items": 2}}),
    "throttle": (AN_HOUR, AN_HOUR | {"throttle": MAIL}),
    "throttle.name": ({"throttle": MAIL}, {"throttle": MAIL | {"name": "post"}}),
    "throttle.limit": ({"throttle": MAIL}, {"throttle": MAIL | {"limit": 6}}),
    "throttle.per": ({"throttle": MAIL}, {"throttle": MAIL | {"per": "2m"}}),
    "expires_after": (AN_HOUR, AN_HOUR | {"expires_after": "1h"}),
    "lookback": (AN_HOUR, AN_HOUR | {"lookback": "1h"}),
}
COMPOUNDS = {"window": Window, "debounce": Debounce, "throttle": Throttle}
NAMES = [
    *wait.ARGUMENTS,
    *(f"{name}.{part.name}" for name, kind in COMPOUNDS.items() for part in fields(kind)),
]


def as_flags(arguments):
    flags = []
    for name, value in arguments.items():
        if name in PARTS:
            pairs = [(PARTS[name][part].flag, each) for part, each in value.items()]
        else:
            pairs = [(f"--{name.replace('_', '-')}", value)]
        for flag, each in pairs:
            flags += [flag] if each is True else [flag, str(each)]
    return flags


class Interfaces:
    """Each method asks for a wait under a key, and raises ``Refused`` with the error's code."""

    class Refused(Exception):
        pass

    def __init__(self, in_task, cli, rest):
        self._in_task, self._cli, self._rest = in_task, cli, rest

    def _in_a_new_run(self, work):
        with self._in_task(run_id=f"run_{uuid7()}"):
            try:
                work()
            except DelayError as error:
                raise self.Refused(error.code) from None

    def _arm(self, kind, arguments, own_terms):
        operator = kind(task_id="wait", dag=DAG("dag"), **arguments)
        self._in_a_new_run(lambda: launch.arm(operator, get_current_context(), lambda: own_terms))

    def operator(self, **arguments):
        self._arm(DelayOperator, arguments, {})

    def run_operator(self, **arguments):
        self._arm(DelayedRunOperator, arguments | {"trigger_dag_id": "target"}, {"target_dag_id": "target"})

    def listed(self, **arguments):
        self._in_a_new_run(lambda: DelayHook().schedule_runs([DelayedRun(dag_id="target", **arguments)]))

    def rest(self, **arguments):
        response = self._rest.post("/delays", target_dag_id="target", **arguments)
        if response.is_error:
            raise self.Refused(response.json()["code"])

    def cli(self, **arguments):
        result = self._cli("schedule --target-dag-id target", *as_flags(arguments))
        if result.code:
            raise self.Refused(result.err.partition(":")[0])


INTERFACES = ("operator", "run_operator", "listed", "rest", "cli")


@pytest.fixture
def rest(ledger, monkeypatch, any_target):
    monkeypatch.setattr(ledger, "now", lambda: FRIDAY)
    return Rest(monkeypatch)


@pytest.fixture
def effect(ledger, in_task, cli, rest):
    """Ask for a wait twice under a new key, and return what then waits, or the code of the refusal."""
    interfaces = Interfaces(in_task, cli, rest)

    def describe(row):
        window = json.loads(row.options.time_window or "{}")
        shown = rest.get(f"/delays/{row.id}").json()
        # Each interface draws a jitter of its own, of under a minute.
        minute = row.scheduled_at.replace(second=0, microsecond=0)
        is_jittered = row.scheduled_at != minute
        return (
            minute,
            is_jittered,
            window | {"draw": 0},
            shown["throttle"],
            shown["options"],
            shown["collects"],
        )

    def ask(interface, arguments):
        key = f"k{uuid7()}"
        try:
            for _ in range(2):
                getattr(interfaces, interface)(key=key, **{"if_waiting": "replace"} | arguments)
        except Interfaces.Refused as refusal:
            return str(refusal)
        return [describe(row) for row in queries.search(ledger, Filter(key=key, status="waiting"))]

    return ask


@on_sqlite
@pytest.mark.parametrize("name", NAMES)
def test_each_argument_makes_the_same_difference_through_every_interface(effect, name):
    without, given = PAIRS[name]
    expected = effect("operator", given)
    assert isinstance(expected, list)
    assert expected != effect("operator", without)
    assert {each: effect(each, given) for each in INTERFACES} == dict.fromkeys(INTERFACES, expected)


@pytest.mark.parametrize("name", NAMES)
def test_each_argument_is_part_of_the_content_of_a_request_id(name):
    without, given = ({"if_past": "continue"} | each for each in PAIRS[name])
    if name == "if_past":
        without, given = ({"until": "2031-03-04", "if_past": each} for each in ("fail", "continue"))
    assert content_of(without) != content_of(given)


@on_sqlite
@pytest.mark.parametrize("name", [name for name in wait.ARGUMENTS if name not in ("if_past", "if_waiting")])
def test_a_list_that_names_one_key_with_two_waits_is_refused(schedule, name):
    """If this fails for a new argument, see step 4 at the top of ``wait.py``."""
    with pytest.raises(DelayError, match="named twice"):
        schedule([DelayedRun(dag_id="target", key="k", **each) for each in PAIRS[name]])


@on_sqlite
def test_the_same_run_may_be_named_again_in_a_later_batch_of_its_list(ledger, schedule, monkeypatch):
    monkeypatch.setattr("airflow_delay_provider.service.scheduling.BULK_SIZE", 1)
    schedule([DelayedRun(dag_id="target", key="k", duration="1h", lookback="1d")] * 2)
    assert len(queries.search(ledger, Filter(key="k"))) == 1


@on_sqlite
def test_a_repeat_gets_its_answer_after_its_until_has_passed(ledger, rest, monkeypatch):
    body = {"target_dag_id": "target", "key": "k", "until": "2031-03-01", "request_id": "r"}
    first = rest.post("/delays", **body).json()
    monkeypatch.setattr(ledger, "now", lambda: FRIDAY + 2 * DAY)
    again = rest.post("/delays", **body).json()
    assert (again["id"], again["repeat"]) == (first["id"], True)


def test_the_operators_and_the_readers_know_the_same_arguments():
    taken = inspect.signature(BaseDelayOperator.__init__).parameters.keys()
    assert taken - {"self", "kwargs", "data", "client_id", "key"} == set(wait.ARGUMENTS)
    read = {field.name for field in fields(TimeRules)} | set(flow.ARGUMENTS)
    assert read - {"signals"} == set(wait.ARGUMENTS)


def test_the_ledger_has_a_place_for_all_flow_control():
    places = {*Options.model_fields, *Rate.model_fields, *Rule._fields, *DelayRequest._fields}
    assert set(flow.Flow._fields) <= places


@on_sqlite
@pytest.mark.parametrize(
    ("arguments", "deadline"),
    [
        ({"until": "2031-03-04", "time_of_day": "18:00 America/Los_Angeles"}, "2031-03-04 18:00-08:00"),
        ({"until": "2031-03-04", "time_of_day": "08:00 Asia/Tokyo"}, "2031-03-04 08:00+09:00"),
        ({"until": "2031-03-04 10:00", "window": {"timezone": "Asia/Tokyo"}}, "2031-03-04 10:00+09:00"),
        ({"window": {"days": "mon", "hours": "09:00-17:00"}}, "2031-03-03 09:00Z"),
        ({"window": OFFICE}, "2031-02-28 15:00Z"),
        ({"duration": "4h", "window": OFFICE, "business_time": True}, "2031-03-03 11:00Z"),
    ],
)
def test_deadlines(effect, arguments, deadline):
    for interface in INTERFACES:
        assert effect(interface, arguments)[0][0] == at(deadline), interface
    if "until" in arguments:
        with_at = {"at" if name == "until" else name: value for name, value in arguments.items()}
        for interface in ("listed", "rest", "cli"):
            assert effect(interface, with_at)[0][0] == at(deadline), interface


@on_sqlite
@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({}, "INVALID_DELAY_AMOUNT"),
        ({"at": "2031-03-04", "until": "2031-03-04"}, "INVALID_DELAY_AMOUNT"),
        ({"at": "2031-03-04", "duration": "1h"}, "INVALID_DELAY_AMOUNT"),
        ({"until": "2020-01-01"}, "INVALID_EXECUTION_TIME"),
        ({"at": "2020-01-01", "if_past": "fail"}, "INVALID_EXECUTION_TIME"),
        ({"window": {"days": "someday"}}, "INVALID_WINDOW"),
        ({"duration": "1h", "business_time": True}, "INVALID_ARGUMENT"),
    ],
)
def test_a_run_is_refused_with_the_same_code_everywhere(effect, arguments, code):
    assert [effect(interface, arguments) for interface in ("listed", "rest", "cli")] == [code] * 3


@on_sqlite
def test_a_delay_shows_its_options(rest):
    asked = {"duration": "1h", "lookback": "1d", "expires_after": "90m", "throttle": MAIL}
    shown = rest.post("/delays", target_dag_id="target", key="k", **asked).json()
    assert shown["options"] == {
        "expires_after": "PT1H30M",
        "lookback": "P1D",
        "rate": {"limit": 5, "per": "PT1M"},
    }


@on_sqlite
@pytest.mark.parametrize(
    "more",
    [{"lookback": "1h"}, {"expires_after": "1h"}, {"throttle": MAIL}, {"window": OFFICE}, {"jitter": "1h"}],
    ids=lambda more: next(iter(more)),
)
def test_a_later_request_gives_a_waiting_run_each_option_and_says_updated(rest, cli, more):
    def over_rest(key, arguments):
        return rest.post("/delays", target_dag_id="target", key=key, at="2031-03-01", **arguments).json()

    def over_cli(key, arguments):
        line = f"schedule --target-dag-id target --key {key} --at 2031-03-01 -o json"
        return json.loads(cli(line, *as_flags(arguments)).out)

    for send in (over_rest, over_cli):
        answers = [send(send.__name__, arguments) for arguments in ({}, more, more)]
        assert [answer["outcome"] for answer in answers] == ["armed", "updated", "same"]
        before, after = ((each["scheduled_at"], each["options"]) for each in answers[:2])
        assert before != after


def test_the_page_has_words_for_each_outcome():
    script = (ROOT / "airflow_delay_provider/web/static/schedule.js").read_text()
    for table in ("WILL", "DONE"):
        words = script.partition(f"const {table} = {{")[2].partition("\n};")[0]
        assert set(re.findall(r"^  (\w+): ", words, re.MULTILINE)) == set(Outcome)


def content_of(arguments):
    given = commands.read(
        commands.ScheduleRun, {"target_dag_id": "target", "key": "k", "request_id": "r"} | arguments, UTC
    )
    return callers.ticket(None, "schedule", read_single(given, "api", FRIDAY).content, Caller("api")).content


# These digests were made by release 0.3.0, and its receipts hold them.
@pytest.mark.parametrize(
    ("arguments", "digest"),
    [
        ({"at": "2031-03-04 09:00"}, "bdc7df06a8764cd5b48efb0fdd387781"),
        ({"duration": "1h30m", "data": {"a": 1}, "client_id": 5}, "b3d0b89fb7fb5c894e8cfd690da7e34e"),
        (
            {"delay_amount": 3, "delay_unit": "days", "if_waiting": "keep", "lookback": "1d"},
            "d95b526538eb5c19938c5668c9f6694c",
        ),
        (
            {"at": "2031-03-04", "time_of_day": "18:00 America/Los_Angeles", "timezone": "Europe/Madrid"},
            "b7da0632c4b15739be91b7063e2afa85",
        ),
        (
            {"throttle": MAIL, "debounce": {"max_wait": "10m", "collect": True}, "expires_after": "1h"},
            "2d08c585b692089e06933598fd01bf66",
        ),
    ],
)
def test_a_request_has_the_content_that_stored_receipts_know(arguments, digest):
    assert content_of(arguments) == digest

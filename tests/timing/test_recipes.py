"""The recipes that compute a time."""

import runpy
from datetime import UTC, datetime

import holidays
import pytest
import time_machine
from airflow.sdk import DAG

from airflow_delay_provider import DelayOperator, Window
from airflow_delay_provider.timing.deadline import TimeRules, plan
from tests.support import ROOT

at = datetime.fromisoformat


def deadline(now, **rules):
    return plan(TimeRules(**rules), now=now, zone=UTC, seed="").at


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        *(("120", "08:02"), ("1.5", "08:00:01.5"), ("0", "08:00")),
        *((header, "08:05") for header in ("1930377900", "1930377900000", "Tue, 04 Mar 2031 08:05:00 GMT")),
    ],
)
def test_retry_after_is_seconds_a_unix_time_or_a_date(mocker, header, expected):
    example = runpy.run_path(ROOT / "dags/example_retry_after.py")
    response = mocker.Mock(status_code=429, headers={"Retry-After": header})
    mocker.patch.object(example["HttpHook"], "run", return_value=response)
    now = at("2031-03-04T08:00Z")
    with time_machine.travel(now, tick=False):
        until = example["call"].function({"endpoint": "orders"})
    assert deadline(now, until=until, if_past="continue") == at(f"2031-03-04T{expected}Z")


def test_a_calendar_and_hours_by_day_survive_rendering():
    window = Window(hours={"mon-fri": "{{ hours }}"}, holidays=holidays.NYSE())
    with DAG("dag"):
        wait = DelayOperator(task_id="wait", duration="1h", window=window)
    wait.render_template_fields({"hours": "9:30-16:00"})
    assert deadline(at("2031-07-04T10:00Z"), duration="1h", window=wait.window) == at("2031-07-07T09:30Z")

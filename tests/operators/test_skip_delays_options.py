"""Senders, throttles and links under ``skip_delays()``. ``dag.test()`` needs Airflow's tables."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from tests.docs.pages import page
from tests.support import ROOT

# Too slow for `make quick`, because Airflow's tables have to be made.
pytestmark = pytest.mark.server

SCRIPT = """
import json, sys
from airflow.cli import cli_parser

arguments = cli_parser.get_parser().parse_args(["db", "migrate"])
arguments.func(arguments)

from airflow.dag_processing.dagbag import DagBag
from airflow_delay_provider.testing import Signal, skip_delays

dags = DagBag().dags
sent = {"wait": [Signal(by="ana"), Signal(by=" ana ")], "wait_again": Signal(by="cy", data=1)}
with skip_delays(signal=sent) as votes:
    vote = dags["example_vote"].test()
with skip_delays() as offers:
    runs = [dags["offer"].test(run_conf={"customer": customer}) for customer in (1, 1, 2)]
quotes = {}
for name, accepted in [("accepted", True), ("declined", False), ("silent", None)]:
    answer = {} if accepted is None else {"wait": Signal(by="ana", data={"accepted": accepted})}
    with skip_delays(signal=answer):
        quote = dags["quote"].test(run_conf={"customer": "ana"})
    succeeded = sorted(ti.task_id for ti in quote.get_task_instances() if ti.state == "success")
    quotes[name] = [quote.state, succeeded, quote.get_task_instance("book").xcom_pull(task_ids="book")]

seen = {
    "quotes": quotes,
    "silent": vote.get_task_instance("remind").xcom_pull(task_ids="remind"),
    "votes": [[each.output[name] for name in ("signal_senders", "signals", "signal")] for each in votes],
    "offers": [each.status for each in offers],
    "sends": [[run.state, run.get_task_instance("send").state] for run in runs],
}
with open(sys.argv[1], "w") as file:
    json.dump(seen, file)
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (dags := home / "dags").mkdir()
    (dags / "vote.py").write_text((ROOT / "dags/example_vote.py").read_text())
    for dag_id, name in [("offer", "at-most-once-in-a-period"), ("quote", "build-your-own")]:
        (recipe,) = page(f"guide/{name}.md").code("python")
        head = f'from airflow.sdk import DAG\nwith DAG("{dag_id}", params=dict(customer=0, quote=1)):\n'
        (dags / f"{dag_id}.py").write_text(head + textwrap.indent(recipe, "    "))

    settings = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    settings |= {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    command = [sys.executable, "-c", SCRIPT, home / "seen.json"]
    result = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads((home / "seen.json").read_text())


def test_a_sender_counts_once_and_the_next_task_learns_who_has_answered(seen):
    first_wait, second_wait = seen["votes"]
    assert first_wait == [["ana"], [{}], None]
    assert second_wait == [["ana", "cy"], [{}, {"value": 1}], {"value": 1}]
    assert seen["silent"] == ["bo", "cy"]


def test_the_guides_weekly_limit_drops_a_customers_second_offer(seen):
    assert seen["offers"] == ["executed", "cancelled", "executed"]
    assert seen["sends"] == [["success", "success"], ["success", "skipped"], ["success", "success"]]


def test_the_guides_quote_takes_each_branch_and_its_links_need_no_setting(seen):
    assert seen["quotes"] == {
        "accepted": ["success", ["book", "decide", "send_quote", "wait"], "Booked by ana"],
        "declined": ["success", ["ask_why", "decide", "send_quote", "wait"], None],
        "silent": ["success", ["lapse", "send_quote", "wait"], None],
    }

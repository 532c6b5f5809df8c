"""The code in the manual is either quoted from an example that a live test runs, or is run here."""

import ast
import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest
from airflow.cli.cli_parser import get_parser
from airflow.sdk import DAG

from airflow_delay_provider import DelayHook
from tests.docs.pages import ALL_PAGES, page, pages_in
from tests.support import ROOT, arm

# tests/live/test_skip_delays.py runs the code of these pages as it stands.
RUN_LIVE = [page("guide/tutorial.md"), page("guide/test-your-dags.md")]


def examples_of(source):
    return {file for file, _ in source.links if file.parent == ROOT / "dags"}


WITH_CODE = [each for each in pages_in(".") if each.code("python") and each not in RUN_LIVE]
QUOTING = [each for each in WITH_CODE if examples_of(each)]
SELF_CONTAINED = [each for each in WITH_CODE if not examples_of(each) and each != page("development.md")]
on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def run_code_of(source):
    """Run a page's blocks in order, inside a DAG, and return their variables."""
    variables = {}
    with DAG("manual"):
        for block in source.code("python"):
            exec(compile(block, str(source), "exec"), variables)
    return variables


@pytest.mark.parametrize("source", QUOTING, ids=str)
def test_each_statement_is_quoted_from_an_example_that_the_page_links_to(source):
    # Parsed statements are compared, so indentation, line breaks and comments may differ.
    nodes = [node for file in examples_of(source) for node in ast.walk(ast.parse(file.read_text()))]
    in_examples = {ast.unparse(node) for node in nodes if isinstance(node, ast.stmt)}
    shown = [ast.unparse(node) for block in source.code("python") for node in ast.parse(block).body]
    assert [statement for statement in shown if statement not in in_examples] == []


@pytest.mark.parametrize("example", sorted(ROOT.glob("dags/example_*.py")), ids=lambda file: file.name)
def test_a_live_test_names_a_dag_of_each_example(example):
    live_tests = "".join(file.read_text() for file in ROOT.glob("tests/live/test_*.py"))
    dag_ids = re.findall(r'DAG\(\s*("\w+")', example.read_text())
    assert any(dag_id in live_tests for dag_id in dag_ids)


@on_sqlite
@pytest.mark.parametrize("source", SELF_CONTAINED, ids=str)
def test_code_that_quotes_no_example_runs(source, ledger):
    run_code_of(source)
    # Each page that places a hold also shows how to release it.
    assert DelayHook().holds() == []


@on_sqlite
def test_the_guides_bulk_reschedule_moves_one_tenants_delays_by_a_day(ledger):
    ours, other = arm(ledger, client_id=7), arm(ledger, client_id=8)
    seconds_to_2052 = (datetime(2052, 1, 1, tzinfo=UTC) - ledger.now()).total_seconds()
    later = arm(ledger, client_id=7, seconds=seconds_to_2052)

    variables = run_code_of(page("guide/change-many-delays.md"))

    assert [delay.id for delay in variables["shown"]] == [ours.id]
    shifts = [DelayHook().get(delay.id).scheduled_at - delay.scheduled_at for delay in (ours, other, later)]
    assert shifts == [timedelta(days=1), timedelta(), timedelta()]


def commands_of(source):
    lines = "".join(source.code("sh", "bash")).replace("\\\n", " ").splitlines()
    return [line.partition(" > ")[0] for line in lines if line.startswith("airflow delays ")]


@pytest.mark.parametrize("source", [each for each in ALL_PAGES if commands_of(each)], ids=str)
def test_each_shell_command_is_one_that_airflow_accepts(source):
    for command in commands_of(source):
        _, *arguments = shlex.split(command, comments=True)
        assert get_parser().parse_args(arguments).subcommand == arguments[1]
